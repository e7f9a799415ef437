"""Cues from a window's self-similarity. They say where things change and not what is shown, so they carry over."""

import numpy as np
import torch
from torch import Tensor, nn

_NOVELTY_STEPS = (1, 2, 4, 8, 16)
_FLOOR = 0.02  # keeps the sensor noise of a still scene from being scaled up into structure
STEP_CUES, CELL_CUES = len(_NOVELTY_STEPS) + 3, 4


def _mean_weights(low: np.ndarray, high: np.ndarray, steps: int) -> np.ndarray:
    """Rows that average the steps in [low, high), clipped to the window."""
    low = np.clip(low, 0, steps - 1)[..., None]
    inside = (low <= np.arange(steps)) & (np.arange(steps) < np.maximum(high[..., None], low + 1))
    return inside / inside.sum(axis=-1, keepdims=True)


class SimilarityCues(nn.Module):
    contrasts: Tensor
    running_sum: Tensor
    corners: Tensor
    areas: Tensor

    def __init__(self, steps: int, durations: int) -> None:
        super().__init__()
        self.steps, self.durations = steps, durations
        at, reach = np.meshgrid(np.arange(steps), _NOVELTY_STEPS)
        contrasts = _mean_weights(at - reach, at, steps) - _mean_weights(at + 1, at + 1 + reach, steps)
        start, length = np.meshgrid(np.arange(steps), np.arange(1, durations + 1), indexing="ij")
        end, flank = np.minimum(start + length, steps), np.maximum(1, length // 4)
        inside = (start, end)
        before = (np.maximum(start - flank, 0), np.maximum(start, 1))
        after = (np.minimum(end, steps - 1), np.minimum(end + flank, steps))
        pairs = [(inside, inside), (before, before), (after, after), (inside, before), (inside, after), (before, after)]
        corners = [[rows[i] * (steps + 1) + columns[j] for rows, columns in pairs] for i in (0, 1) for j in (0, 1)]
        areas = [(rows[1] - rows[0]) * (columns[1] - columns[0]) for rows, columns in pairs]
        for name, array in (
            ("contrasts", contrasts.reshape(-1, steps)),
            ("running_sum", np.tri(steps + 1, steps, -1)),
            ("areas", np.reshape(areas, (len(pairs), -1))),
        ):
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32), persistent=False)
        self.register_buffer("corners", torch.tensor(np.ravel(corners)), persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, step, width] to [batch, step, STEP_CUES] and [batch, start, duration, CELL_CUES]."""
        centred = features - features.mean(dim=1, keepdim=True)
        oddness = (centred * centred).mean(dim=2)  # [batch, step]
        spread = oddness.mean(dim=1, keepdim=True) + _FLOOR  # [batch, 1]
        gram = centred @ centred.transpose(1, 2) / (spread[..., None] * int(features.shape[2]))  # [batch, step, step]
        distances = (oddness[:, :, None] + oddness[:, None]) / spread[..., None] - 2 * gram
        novelty = ((self.contrasts @ gram) * self.contrasts).sum(dim=2)  # between the stretches on either side
        novelty = novelty.reshape(-1, len(_NOVELTY_STEPS), self.steps)
        recurrence = torch.exp(-4 * distances).mean(dim=2)
        own = torch.stack([oddness / spread, recurrence], dim=1)
        step_cues = (torch.cat([novelty, own], dim=1).clamp(min=0) + 1e-4).sqrt()
        liveliness = (spread.log() / 2 + 1)[..., None].expand(-1, 1, self.steps)
        step_cues = torch.cat([step_cues, liveliness], dim=1)  # [batch, STEP_CUES, step]

        # The mean distance between any two stretches is four look-ups in a summed-area table.
        table = (self.running_sum @ distances @ self.running_sum.T).flatten(1)
        corner = table.index_select(1, self.corners).reshape(-1, 4, *map(int, self.areas.shape))
        means = (corner[:, 0] - corner[:, 1] - corner[:, 2] + corner[:, 3]) / self.areas
        inside, before, after, to_before, to_after, across = means.unbind(dim=1)
        gaps = [
            inside,
            to_before - (inside + before) / 2,
            to_after - (inside + after) / 2,
            across - (before + after) / 2,
        ]
        cell_cues = (torch.stack(gaps, dim=2).clamp(min=0) + 1e-2).sqrt()
        return step_cues.transpose(1, 2), cell_cues.reshape(-1, self.steps, self.durations, CELL_CUES)
