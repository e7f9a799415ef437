"""The one declaration of each stage's tensors. Tracing, TensorRT, Triton configs and runners derive from it."""

import math
from typing import Literal

import numpy as np

from abn_core.config import ExtractorConfig, ModelConfig, NetworkConfig, Settings

Arrays = dict[str, np.ndarray]

LABEL_TOKENS = 32
STORED_AGENT_SLOTS = 16
BOUNDARY_BATCH = 8
FINGERPRINT_SUFFIX = "_fingerprint"
SNIPPET_STAGES = ("detector", "backbone", "fusion")
_MAX_BATCH_FRAMES = 160


class TensorSpec(Settings):
    name: str
    shape: tuple[int, ...]  # without the batch
    dtype: Literal["uint8", "int32", "float32"] = "float32"

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class StageSpec(Settings):
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]  # as the PyTorch module gives them
    max_batch: int

    @property
    def fingerprint(self) -> TensorSpec:
        """An extra output of every exported graph, which says what weights gave each answer."""
        return TensorSpec(name=self.name + FINGERPRINT_SUFFIX, shape=(2,), dtype="int32")

    @property
    def graph_outputs(self) -> tuple[TensorSpec, ...]:
        return (*self.outputs, self.fingerprint)


def fingerprint_words(fingerprint: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(fingerprint), "<i4")


class MeasuredWidths(Settings):
    """Sizes that are known only once the modules are loaded."""

    candidate_boxes: int = 0
    map_channels: int = 0
    map_cells: int = 0
    embedding: int = 0
    feature: int = 0


def _tensors(**shapes: tuple[int, ...]) -> dict[str, TensorSpec]:
    dtypes = {"frames": "uint8", "detector_frame": "uint8", "token_ids": "int32"}
    return {
        name: TensorSpec.model_validate({"name": name, "shape": shape, "dtype": dtypes.get(name, "float32")})
        for name, shape in shapes.items()
    }


def _stage(
    name: str, tensors: dict[str, TensorSpec], inputs: list[str], outputs: list[str], max_batch: int
) -> StageSpec:
    return StageSpec(
        name=name,
        inputs=tuple(tensors[each] for each in inputs),
        outputs=tuple(tensors[each] for each in outputs),
        max_batch=max_batch,
    )


def _video_stages(extractor: ExtractorConfig, network: NetworkConfig | None, widths: MeasuredWidths) -> list[StageSpec]:
    group, detector, pixels = extractor.group_snippets, extractor.detector, extractor.backbone.frame_pixels
    slots = detector.max_agents if detector else 0
    tensors = _tensors(
        detector_frame=(detector.height_pixels, detector.width_pixels, 3) if detector else (),
        boxes=(widths.candidate_boxes, 4),
        box_scores=(widths.candidate_boxes,),
        frames=(group, extractor.sampling.frames, pixels, pixels, 3),
        feature_map=(group, widths.map_channels, widths.map_cells, widths.map_cells),
        embedding=(group, widths.embedding),
        environment=(group, widths.map_channels),
        agents=(group, slots, widths.map_channels),
        agent_boxes=(group, slots, 4),
        agent_scores=(group, slots),
        attention=(group, slots),
        feature=(group, widths.feature),
        token_ids=(LABEL_TOKENS,),
        text_embedding=(widths.embedding,),
    )
    # The window ensemble sends a whole window through these stages as one batch.
    window_groups = -(-network.boundary.window_steps // group) if network else 1
    max_batch = max(window_groups, _MAX_BATCH_FRAMES // (group * extractor.sampling.frames), 2)
    embedding = ["embedding"] if widths.embedding else []
    fusion_inputs, fusion_outputs, stages = ["feature_map"], ["environment"], []
    if detector:
        stages.append(_stage("detector", tensors, ["detector_frame"], ["boxes", "box_scores"], max_batch))
        fusion_inputs += ["boxes", "box_scores"]
        fusion_outputs += ["agents", "agent_boxes", "agent_scores"]
    if network:
        fusion_inputs += embedding if "embedding" in network.stream_names else []
        fusion_outputs += ["feature", "attention"] if "agents" in network.stream_names else ["feature"]
    stages.append(_stage("backbone", tensors, ["frames"], ["feature_map", *embedding], max_batch))
    stages.append(_stage("fusion", tensors, fusion_inputs, fusion_outputs, max_batch))
    if embedding and network:
        stages.append(_stage("text", tensors, ["token_ids"], ["text_embedding"], 64))
    return stages


def _stored_feature_fusion(network: NetworkConfig, widths: MeasuredWidths) -> list[StageSpec]:
    if network.fusion is None and network.boundary.kind != "context":
        return []  # nothing lies between the features and the boundary network
    shape, objects = network.inputs, network.fusion.top_objects if network.fusion else 0
    tensors = _tensors(
        environment=(shape.environment,),
        agents=(STORED_AGENT_SLOTS, shape.agents),
        agent_scores=(STORED_AGENT_SLOTS,),
        objects=(objects, shape.objects),
        object_scores=(objects,),
        feature=(widths.feature,),
    )
    return [_stage("fusion", tensors, network.stream_names, ["feature"], 64)]


def _boundary_stage(network: NetworkConfig, widths: MeasuredWidths) -> StageSpec:
    steps = network.boundary.window_steps
    tensors = _tensors(
        features=(steps, widths.feature),
        time_scale=(2,),  # seconds: of one step, and of the video
        start=(steps,),
        end=(steps,),
        confidence=(2, network.boundary.max_duration_steps, steps),
        class_logits=(steps, len(network.classes)),
    )
    inputs = ["features", "time_scale"] if network.boundary.kind == "context" else ["features"]
    outputs = ["start", "end", "confidence"] + (["class_logits"] if network.classes else [])
    return _stage("boundary", tensors, inputs, outputs, BOUNDARY_BATCH)


def declare_stages(config: ModelConfig, widths: MeasuredWidths) -> dict[str, StageSpec]:
    stages = _video_stages(config.extractor, config.network, widths) if config.extractor else []
    if config.network:
        stages += [] if config.extractor else _stored_feature_fusion(config.network, widths)
        stages.append(_boundary_stage(config.network, widths))
    return {stage.name: stage for stage in stages}


def chain_inputs(chain: list[StageSpec]) -> list[TensorSpec]:
    """What a caller must supply to stages that are wired together by tensor name."""
    produced = {tensor.name for stage in chain for tensor in stage.outputs}
    return [tensor for stage in chain for tensor in stage.inputs if tensor.name not in produced]
