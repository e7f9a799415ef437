"""Loads the PyTorch module of every stage. Each takes and returns tensors named as `abn_core.stages` declares."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from abn_core.config import ExtractorConfig, ModelConfig
from abn_core.errors import AbnError
from abn_core.model.extractors.backbone import Backbone
from abn_core.model.extractors.detr import load_detector
from abn_core.model.extractors.text import TextEncoder
from abn_core.model.network import Network
from abn_core.model.pooling import pool_agents, select_agents
from abn_core.stages import Arrays, MeasuredWidths, StageSpec, declare_stages


class FusionStage(nn.Module):
    """Pools the environment and the agents from the map, then fuses them when there is a trained network."""

    def __init__(self, extractor: ExtractorConfig | None, network: Network | None) -> None:
        super().__init__()
        self.extractor, self.fusion = extractor, network.fusion if network else None

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        if self.extractor is None:
            assert self.fusion is not None
            return self.fusion(inputs)
        group, feature_map = self.extractor.group_snippets, inputs["feature_map"].flatten(0, 1)
        streams = {"environment": feature_map.mean(dim=(2, 3))}
        if self.extractor.detector:
            selected = select_agents(inputs["boxes"], inputs["box_scores"], self.extractor.detector)
            boxes, scores = (torch.stack([each] * group, dim=1).flatten(0, 1) for each in selected)
            streams |= {"agents": pool_agents(feature_map, boxes, scores), "agent_boxes": boxes, "agent_scores": scores}
        if "embedding" in inputs:
            streams["embedding"] = inputs["embedding"].flatten(0, 1)
        if self.fusion is not None:
            streams |= self.fusion(streams)
        return {name: value.reshape(-1, group, *map(int, value.shape[1:])) for name, value in streams.items()}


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
        """Halves the pretrained weights. Pixels, flow, boxes, fusion and the boundary network stay in fp32."""
        if self.spec.name in HALVED_STAGES:
            self.half()


HALVED_STAGES = ("detector", "backbone", "text")


@dataclass(frozen=True)
class _Loaded:
    modules: dict[str, nn.Module]
    widths: dict[str, int]


@torch.no_grad()
def _load_extractor(extractor: ExtractorConfig) -> _Loaded:
    backbone, side = Backbone(extractor).eval(), extractor.backbone.frame_pixels
    probe = backbone(torch.zeros(1, 1, extractor.sampling.frames, side, side, 3, dtype=torch.uint8))
    modules: dict[str, nn.Module] = {"backbone": backbone}
    widths = {"map_channels": probe["feature_map"].shape[2], "map_cells": probe["feature_map"].shape[3]}
    if "embedding" in probe:
        widths["embedding"] = probe["embedding"].shape[2]
    if config := extractor.detector:
        modules["detector"] = detector = load_detector(config).eval()
        frame = torch.zeros(1, config.height_pixels, config.width_pixels, 3, dtype=torch.uint8)
        widths["candidate_boxes"] = detector(frame)["boxes"].shape[1]
    return _Loaded(modules, widths)


def load_stages(config: ModelConfig, network: Network | None) -> dict[str, Stage]:
    loaded = _load_extractor(config.extractor) if config.extractor else _Loaded({}, {})
    modules, widths = loaded.modules | {"fusion": FusionStage(config.extractor, network)}, loaded.widths
    if network:
        expected = network.config.inputs.environment
        if widths.get("map_channels", expected) != expected:
            raise AbnError(
                f"The backbone gives {widths['map_channels']}-d features and the network was trained on "
                f"{expected}-d ones. Use the backbone that its features came from."
            )
        modules["boundary"], widths["feature"] = network.boundary, network.fusion.layout.width
        if config.extractor and config.extractor.text_model:
            modules["text"] = TextEncoder(config.extractor.text_model)
    specs = declare_stages(config, MeasuredWidths(**widths))
    return {name: Stage(spec, modules[name]) for name, spec in specs.items()}
