"""The text stage: words to embeddings in the space of the snippets' own."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.config import ExtractorConfig, Pretrained
from abn_core.errors import AbnError, first_line
from abn_core.formats.words import read_words, tokenize
from abn_core.model.extractors.clip import load_clip

_SHIPPED_VOCABULARY = Path(__file__).parents[2] / "data" / "objects.txt"


class TextEncoder(nn.Module):
    def __init__(self, source: Pretrained) -> None:
        super().__init__()
        from transformers.utils import cached_file

        model = load_clip(source)
        self.text, self.projection = model.text_model, model.text_projection
        try:
            self.tokenizer_json = Path(
                cached_file(source.weights, "tokenizer.json", revision=source.revision)
            ).read_bytes()
        except (OSError, TypeError) as error:
            raise AbnError(f"{source.weights} has no tokenizer.json: {first_line(error)}") from None

    def forward(self, token_ids: Tensor) -> dict[str, Tensor]:
        # Attention is causal and the summary is read at the end token, so padding needs no mask.
        summary = self.text(input_ids=token_ids.long()).pooler_output
        return {"text_embedding": F.normalize(self.projection(summary).float(), dim=-1)}

    @torch.no_grad()
    def embed(self, phrases: Sequence[str]) -> Tensor:
        token_ids = torch.from_numpy(tokenize(self.tokenizer_json, phrases))
        token_ids = token_ids[:, : int(token_ids.any(dim=0).nonzero().max()) + 1]
        return torch.cat([self(batch)["text_embedding"] for batch in token_ids.split(128)])


def embed_vocabulary(extractor: ExtractorConfig, vocabulary_file: str | None) -> Tensor:
    """The object words of AOE-Net: the user's file, or the shipped list."""
    if extractor.text_model is None:
        raise AbnError(
            "Objects need CLIP embeddings, and this extractor has none. Set [extractor.clip] and extract again."
        )
    words = read_words(Path(vocabulary_file) if vocabulary_file else _SHIPPED_VOCABULARY)
    return TextEncoder(extractor.text_model).embed(words)
