"""Fuses a snippet's environment, agents and objects into the one feature that the boundary network reads.

With `sketch_width`, appearance first goes through a fixed random projection. That keeps distances between
snippets, so the sketches travel on beside the fused feature for the boundary network to compare over time.
In 0.1.0's starter and the models tuned from it, so does each snippet's familiarity: how near its sketch is to a known
scene's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.config import NetworkConfig
from abn_core.model.attention import SetEncoder, adaptive_mask
from abn_core.model.heads import FeatureLayout
from abn_core.motion_channels import MOTION_FLOOR

Streams = dict[str, Tensor]

# Cosines. On that starter's training videos, 99% of snippets stay under the first against another set's scenes.
_STRANGE_LIKENESS, _FAMILIAR_LIKENESS = 0.55, 0.7


class Standardiser(nn.Module):
    """Frozen: takes the logarithm of motion, centres and scales by the training set, then sketches appearance."""

    mean: Tensor
    scale: Tensor
    sketch: Tensor | None

    def __init__(self, width: int, motion_width: int, sketch_width: int) -> None:
        super().__init__()
        self.appearance_width = width - motion_width
        self.output_width = (sketch_width or self.appearance_width) + motion_width
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        sketch = torch.randn(self.appearance_width, sketch_width) / self.appearance_width**0.5
        self.register_buffer("sketch", sketch if sketch_width else None)

    def _compressed(self, rows: Tensor) -> Tensor:
        appearance, motion = rows[..., : self.appearance_width], rows[..., self.appearance_width :]
        return torch.cat([appearance, (motion + MOTION_FLOOR).log()], dim=-1) if int(motion.shape[-1]) else rows

    def fit(self, rows: Tensor) -> None:
        if len(rows) > 1:
            deviation, self.mean = torch.std_mean(self._compressed(rows), dim=0)
            # Part of the typical deviation is added, so that a channel that never varied is not blown up.
            self.scale = 1 / (0.8 * deviation + 0.2 * deviation.mean() + 1e-6)

    def forward(self, rows: Tensor) -> Tensor:
        rows = (self._compressed(rows) - self.mean) * self.scale
        if self.sketch is None:
            return rows
        sketch, motion = rows[..., : self.appearance_width] @ self.sketch, rows[..., self.appearance_width :]
        return torch.cat([sketch, motion], dim=-1) if int(motion.shape[-1]) else sketch


class Fusion(nn.Module):
    vocabulary: Tensor
    scenes: Tensor

    def __init__(self, network: NetworkConfig) -> None:
        super().__init__()
        self.config, self.inputs, self.stream_names = network.fusion, network.inputs, network.stream_names
        config = network.fusion
        widths = {"environment": self.inputs.environment, "agents": self.inputs.agents}
        widths = {name: width for name, width in widths.items() if name in self.stream_names}
        self.standardisers = nn.ModuleDict()
        sketch_width = config.sketch_width if config else 0
        if sketch_width or (config is None and network.head.standardises_input):
            for name, width in widths.items():
                self.standardisers[name] = standardiser = Standardiser(width, self.inputs.motion, sketch_width)
                widths[name] = standardiser.output_width
        if config is None:
            everything = slice(0, widths["environment"])
            self.layout = FeatureLayout(everything.stop, everything, (everything,))
            return
        if config.objects:
            widths["objects"] = self.inputs.objects
            vocabulary = torch.zeros(config.vocabulary_words, self.inputs.objects)
            self.register_buffer("vocabulary", vocabulary, persistent=bool(config.vocabulary_words))
        if config.known_scenes:
            self.register_buffer("scenes", torch.zeros(config.known_scenes, config.sketch_width))
        width = config.projected_width or self.inputs.environment
        self.projections = nn.ModuleDict(
            {name: nn.Linear(each, width) if config.projected_width else nn.Identity() for name, each in widths.items()}
        )
        self.sets = [name for name in ("agents", "objects") if name in widths]
        self.seen = [name for name in ("environment", "agents") if getattr(config, name)]
        encoded: list[str] = list(self.sets)
        if len({*self.seen, *self.sets}) > 1:
            encoded.append("interaction")
        self.encoders = nn.ModuleDict(
            {name: SetEncoder(width, config.feedforward_width, config.heads) for name in encoded}
        )
        self.layout = self._layout(width, config.sketch_width, bool(config.known_scenes))

    def _layout(self, fused_width: int, sketch_width: int, has_familiarity: bool) -> FeatureLayout:
        """The output is [fused | each stream's motion | anyone there | familiarity | each stream's sketch]."""
        if not sketch_width:
            return FeatureLayout(fused_width, slice(0, fused_width), (slice(0, fused_width),))
        motion_end = fused_width + self.inputs.motion * len(self.seen)
        content_end = motion_end + ("agents" in self.seen) + has_familiarity
        compared = [
            slice(content_end + i * sketch_width, content_end + (i + 1) * sketch_width) for i in range(len(self.seen))
        ]
        motion = [slice(fused_width, fused_width + self.inputs.motion)] if self.inputs.motion else []
        all_motion = [slice(fused_width, motion_end)] if self.inputs.motion else []
        return FeatureLayout(compared[-1].stop, slice(0, content_end), (*compared, *motion), *motion, *all_motion)

    def prepare(self, streams: Streams) -> Streams:
        """The frozen first half, which training does once a video."""
        prepared = {name: streams[name].float() for name in self.stream_names}
        for name, standardiser in self.standardisers.items():
            prepared[name] = standardiser(prepared[name])
        if self.config and self.config.known_scenes:
            looks = F.normalize(prepared["environment"][:, : self.config.sketch_width], dim=1)
            likeness = (looks @ self.scenes.T).amax(dim=1, keepdim=True) - _STRANGE_LIKENESS
            prepared["familiarity"] = (likeness / (_FAMILIAR_LIKENESS - _STRANGE_LIKENESS)).clamp(0, 1)
        return prepared

    def _objects(self, embedding: Tensor) -> Streams:
        assert self.config
        count = min(self.config.top_objects, self.config.vocabulary_words)
        best = (embedding @ self.vocabulary.T).topk(count, dim=1)
        return {"objects": self.vocabulary[best.indices], "object_scores": torch.ones_like(best.values)}

    def fuse(self, prepared: Streams) -> Streams:
        config = self.config
        if config is None:
            return {"feature": prepared["environment"]}
        if "embedding" in prepared:
            prepared = prepared | self._objects(prepared["embedding"])
        tokens = {name: projection(prepared[name]) for name, projection in self.projections.items()}
        parts = [tokens["environment"]] if config.environment else []  # each [N, width]
        outputs = Streams()
        for name in self.sets:
            mask = (prepared[f"{name.removesuffix('s')}_scores"] > 0).float()  # [N, slots]
            if config.attention == "adaptive":
                mask = adaptive_mask(tokens["environment"], tokens[name], mask)
            pooled, received = self.encoders[name](tokens[name], mask)
            parts.append(pooled)
            if name == "agents":
                outputs["attention"] = received
        fused = parts[0]
        if len(parts) > 1:
            stacked = torch.stack(parts, dim=1)
            fused, _ = self.encoders["interaction"](stacked, torch.ones_like(stacked[..., 0]))
        return outputs | {"feature": self._with_sketches(fused, prepared) if config.sketch_width else fused}

    def _with_sketches(self, fused: Tensor, prepared: Streams) -> Tensor:
        assert self.config
        rows, presence = [prepared["environment"]] if self.config.environment else [], []
        if self.config.agents:
            # The largest agent alone: a mean would jump whenever a bystander is found or lost.
            presence = [(prepared["agent_scores"][:, :1] > 0).float()]
            rows.append(prepared["agents"][:, 0] * presence[0])
        cut = self.config.sketch_width
        motion = [row[:, cut:] for row in rows] if self.inputs.motion else []
        familiarity = [prepared["familiarity"]] if self.config.known_scenes else []
        return torch.cat([fused.float(), *motion, *presence, *familiarity, *(row[:, :cut] for row in rows)], dim=1)

    def forward(self, streams: Streams) -> Streams:
        return self.fuse(self.prepare(streams))
