"""Loads the PyTorch module of every stage. Each takes and returns tensors named as `abn_core.stages` declares."""

from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from abn_core.config import ExtractorConfig, ModelConfig
from abn_core.errors import AbnError
from abn_core.model.extractors.backbone import BackboneStage
from abn_core.model.extractors.motion import motion_map
from abn_core.model.extractors.text import TextEncoder
from abn_core.model.network import Network
from abn_core.model.pooling import pool_agents, select_agents
from abn_core.model.tensors import in_groups, repeated
from abn_core.motion_channels import MOTION_CHANNELS
from abn_core.parts import DETECTORS
from abn_core.stages import PRETRAINED_STAGES, Arrays, MeasuredWidths, StageSpec, declare_stages, frame_shapes


class FusionStage(nn.Module):
    """Measures motion, pools the environment and the agents, then fuses them when there is a trained network."""

    def __init__(self, extractor: ExtractorConfig | None, network: Network | None) -> None:
        super().__init__()
        self.extractor, self.fusion = extractor, network.fusion if network else None

    def _pooled(self, extractor: ExtractorConfig, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """One row a snippet. A map that several snippets share is pooled once."""
        group, maps = extractor.group_snippets, [inputs["feature_map"]]  # each [batch, passes, channels, cells, cells]
        if extractor.has_motion_frames:
            pictures = inputs["motion_frames"].float() / 255
            first, last = pictures[:, :group].flatten(0, 1), pictures[:, -group:].flatten(0, 1)
            maps.append(in_groups(motion_map(first, last, int(maps[0].shape[-1])), group))
        selected = extractor.detector and select_agents(inputs["boxes"], inputs["box_scores"], extractor.detector)
        environments, agents = [], []
        for each in maps:
            passes, rows = int(each.shape[1]), each.flatten(0, 1)
            environments.append(repeated(rows.mean(dim=(2, 3)), group // passes))
            if selected:
                boxes, scores = (repeated(tensor, passes) for tensor in selected)
                agents.append(repeated(pool_agents(rows, boxes, scores), group // passes))
        streams = {"environment": torch.cat(environments, dim=-1)}
        if selected:
            streams["agents"] = torch.cat(agents, dim=-1)
            streams["agent_boxes"], streams["agent_scores"] = (repeated(tensor, group) for tensor in selected)
        if "embedding" in inputs:
            embedding = inputs["embedding"]
            streams["embedding"] = repeated(embedding.flatten(0, 1), group // int(embedding.shape[1]))
        return streams

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        if self.extractor is None:
            assert self.fusion is not None
            return self.fusion(inputs)
        streams = self._pooled(self.extractor, inputs)
        if self.fusion is not None:
            streams |= self.fusion(streams)
        return {name: in_groups(value, self.extractor.group_snippets) for name, value in streams.items()}


class Stage(nn.Module):
    """A module with its declaration: tensors in and out in the declared order, as a tracer needs them."""

    def __init__(self, spec: StageSpec, module: nn.Module) -> None:
        super().__init__()
        self.spec, self.module = spec, module
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.module(**{tensor.name: value for tensor, value in zip(self.spec.inputs, inputs, strict=True)})
        return tuple(outputs[tensor.name] for tensor in self.spec.outputs)

    @torch.no_grad()
    def run(self, inputs: Arrays) -> Arrays:
        outputs = self(*(torch.from_numpy(inputs[tensor.name]) for tensor in self.spec.inputs))
        return {tensor.name: value.numpy() for tensor, value in zip(self.spec.outputs, outputs, strict=True)}

    def to_mixed_precision(self) -> None:
        """Halves the pretrained weights. Pixels, flow, boxes, fusion and the head stay in fp32."""
        if self.spec.name in PRETRAINED_STAGES:
            self.half()


@torch.no_grad()
def _load_extractor(extractor: ExtractorConfig) -> tuple[dict[str, nn.Module], dict[str, int]]:
    """Its modules, and the widths that they give for black frames."""
    blank = {name: torch.zeros(1, *shape, dtype=torch.uint8) for name, shape in frame_shapes(extractor).items()}
    modules: dict[str, nn.Module] = {"backbone": BackboneStage(extractor).eval()}
    blank |= modules["backbone"](blank["frames"])
    _, _, channels, cells, _ = blank["feature_map"].shape
    motion_channels = MOTION_CHANNELS if extractor.has_motion_frames else 0
    widths = {"map_channels": channels, "map_cells": cells, "environment": channels + motion_channels}
    if "embedding" in blank:
        widths["embedding"] = blank["embedding"].shape[2]
    if config := extractor.detector:
        modules["detector"] = detector = resolve_name(DETECTORS[config.kind].location)(extractor).eval()
        if config.reads_map:
            detector.check_backbone(blank["feature_map"][0, 0])
        found = detector(blank["feature_map" if config.reads_map else "detector_frame"])
        widths["candidate_boxes"] = found["boxes"].shape[1]
    return modules, widths


def load_stages(config: ModelConfig, network: Network | None) -> dict[str, Stage]:
    modules, widths = _load_extractor(config.extractor) if config.extractor else ({}, {})
    modules["fusion"] = FusionStage(config.extractor, network)
    if network:
        expected = network.config.inputs.environment
        if widths.get("environment", expected) != expected:
            raise AbnError(
                f"The backbone gives {widths['environment']}-d features and the network was trained on "
                f"{expected}-d ones. Use the backbone that its features came from."
            )
        modules["boundary"], widths["feature"] = network.boundary, network.fusion.layout.width
        if config.extractor and config.extractor.text_model:
            modules["text"] = TextEncoder(config.extractor.text_model)
    specs = declare_stages(config, MeasuredWidths(**widths))
    return {name: Stage(spec, modules[name]) for name, spec in specs.items()}
