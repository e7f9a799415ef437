"""The papers' self-attention module, and AOE-Net's adaptive selection."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.errors import AbnError

_DROPOUT = 0.1
_MASKED = 1e4  # finite, so that a snippet with nobody in it gives zeros and never NaN


class SetEncoder(nn.Module):
    """One post-norm Transformer layer without positions, then the mean of the real tokens."""

    def __init__(self, width: int, feedforward_width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise AbnError(f"A width of {width} does not divide into {heads} heads. Set fusion.projected_width.")
        self.heads = heads
        self.in_proj, self.out_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.linear1, self.linear2 = nn.Linear(width, feedforward_width), nn.Linear(feedforward_width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(_DROPOUT)

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """[N, slots, width] and a 0/1 mask to [N, width], and the share of attention that each slot received."""
        slots, width = int(tokens.shape[1]), int(tokens.shape[2])
        head_width = width // self.heads
        split = self.in_proj(tokens).reshape(-1, slots, 3, self.heads, head_width)
        query, key, value = split.permute(2, 0, 3, 1, 4).unbind(dim=0)  # each [N, heads, slots, head_width]
        logits = query @ key.transpose(2, 3) / math.sqrt(head_width)  # [N, heads, slots, slots]
        logits = logits + (mask[:, None, None] - 1) * _MASKED
        weights = logits.softmax(dim=-1)
        mixed = (weights @ value).transpose(1, 2).reshape(-1, slots, width)
        tokens = self.norm1(tokens + self.dropout(self.out_proj(mixed)))
        hidden = F.relu(self.linear1(tokens))
        tokens = self.norm2(tokens + self.dropout(self.linear2(hidden)))
        share = (mask / mask.sum(dim=1, keepdim=True).clamp(min=1))[..., None]  # [N, slots, 1]
        pooled = (tokens * share).sum(dim=1)
        received = (weights.mean(dim=1) * share).sum(dim=1) * mask
        return pooled, received


def adaptive_mask(environment: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
    """Keeps the tokens whose softmax over norm(environment + token) reaches 1/n, and always the best one."""
    combined = environment.float()[:, None] + tokens.float()
    norms = (combined * combined).sum(dim=2).sqrt()  # [N, slots]
    shares = (norms + (mask - 1) * _MASKED).softmax(dim=1)
    even_share = 1 / mask.sum(dim=1, keepdim=True).clamp(min=1)
    needed = torch.minimum(even_share, shares.amax(dim=1, keepdim=True))
    return mask * (shares >= needed).float()
