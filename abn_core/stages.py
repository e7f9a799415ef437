"""The one declaration of each stage's tensors. Tracing, TensorRT, Triton configs and runners derive from it."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from abn_core.config import ExtractorConfig, ModelConfig, NetworkConfig
from abn_core.support.settings import Settings

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]

LABEL_TOKENS = 32
STORED_AGENT_SLOTS = 16

FINGERPRINT_SUFFIX = "_fingerprint"
SNIPPET_STAGES = ("detector", "backbone", "fusion")
PRETRAINED_STAGES = ("detector", "backbone", "text")  # only these may run in reduced precision
_MAX_BATCH_FRAMES = 160
_MAX_BATCH_BYTES = 64 << 20  # of input frames. A network's largest tensor is some 30 times its input.
_MAX_BATCH_WINDOWS = 8
_MAX_BATCH_ROWS = 64  # of phrases, or of stored features
_DTYPES = {"frames": "uint8", "motion_frames": "uint8", "detector_frame": "uint8", "token_ids": "int32"}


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
    environment: int = 0  # the map's channels, with motion's
    embedding: int = 0
    feature: int = 0


def _stage(name: str, shapes: Shapes, inputs: Iterable[str], outputs: Iterable[str], max_batch: int) -> StageSpec:
    def tensors(names: Iterable[str]) -> list[dict[str, object]]:
        return [{"name": each, "shape": shapes[each], "dtype": _DTYPES.get(each, "float32")} for each in names]

    return StageSpec.model_validate(
        {"name": name, "inputs": tensors(inputs), "outputs": tensors(outputs), "max_batch": max_batch}
    )


def frame_shapes(extractor: ExtractorConfig) -> Shapes:
    """The pictures that a client sends for each group of snippets."""
    group, side, detector = extractor.group_snippets, extractor.backbone.frame_pixels, extractor.detector
    passes = 1 if extractor.has_key_frames else group
    shapes: Shapes = {"frames": (passes, extractor.backbone_frames, side, side, 3)}
    if extractor.has_motion_frames:
        shapes["motion_frames"] = (group + round(extractor.sampling.span_snippets), side // 2, side // 2)
    if detector and not detector.reads_map:
        shapes["detector_frame"] = (detector.height_pixels, detector.width_pixels, 3)
    return shapes


def snippets_per_step(extractor: ExtractorConfig, network: NetworkConfig) -> int:
    """In the window ensemble. Only a head on fixed levels knows no other step than its own."""
    axis = network.time_axis
    return max(1, round(axis.step_seconds * extractor.sampling.snippets_per_second)) if axis.kind == "levels" else 1


def window_groups(extractor: ExtractorConfig, network: NetworkConfig) -> int:
    """How many groups fill one window."""
    return math.ceil(network.boundary.window_steps * snippets_per_step(extractor, network) / extractor.group_snippets)


def _max_batch_groups(extractor: ExtractorConfig, network: NetworkConfig | None) -> int:
    shapes = frame_shapes(extractor)
    wanted = _MAX_BATCH_FRAMES // math.prod(shapes["frames"][:2])
    if network:  # the window ensemble sends a whole window through these stages as one batch
        wanted = max(wanted, window_groups(extractor, network))
    fitting = _MAX_BATCH_BYTES // sum(map(math.prod, shapes.values()))
    return max(2, min(wanted, fitting))


def _video_stages(extractor: ExtractorConfig, network: NetworkConfig | None, widths: MeasuredWidths) -> list[StageSpec]:
    group, detector, shapes = extractor.group_snippets, extractor.detector, frame_shapes(extractor)
    passes, slots = shapes["frames"][0], detector.max_agents if detector else 0
    shapes |= {
        "boxes": (widths.candidate_boxes, 4),
        "box_scores": (widths.candidate_boxes,),
        "feature_map": (passes, widths.map_channels, widths.map_cells, widths.map_cells),
        "embedding": (passes, widths.embedding),
        "environment": (group, widths.environment),
        "agents": (group, slots, widths.environment),
        "agent_boxes": (group, slots, 4),
        "agent_scores": (group, slots),
        "attention": (group, slots),
        "feature": (group, widths.feature),
        "token_ids": (LABEL_TOKENS,),
        "text_embedding": (widths.embedding,),
    }
    max_batch = _max_batch_groups(extractor, network)
    backbone_outputs = ["feature_map", "embedding"] if widths.embedding else ["feature_map"]
    stages = [_stage("backbone", shapes, ["frames"], backbone_outputs, max_batch)]
    fusion_inputs, fusion_outputs = ["feature_map"], ["environment"]
    if extractor.has_motion_frames:
        fusion_inputs.append("motion_frames")
    if detector:
        source, place = ("feature_map", 1) if detector.reads_map else ("detector_frame", 0)
        stages.insert(place, _stage("detector", shapes, [source], ["boxes", "box_scores"], max_batch))
        fusion_inputs += ["boxes", "box_scores"]
        fusion_outputs += ["agents", "agent_boxes", "agent_scores"]
    if network:
        fusion_outputs.append("feature")
        if "agents" in network.stream_names:
            fusion_outputs.append("attention")
        if "embedding" in network.stream_names:
            fusion_inputs.append("embedding")
    stages.append(_stage("fusion", shapes, fusion_inputs, fusion_outputs, max_batch))
    if widths.embedding and network:
        stages.append(_stage("text", shapes, ["token_ids"], ["text_embedding"], _MAX_BATCH_ROWS))
    return stages


def _stored_feature_fusion(network: NetworkConfig, widths: MeasuredWidths) -> list[StageSpec]:
    if network.fusion is None and not network.head.standardises_input:
        return []  # nothing lies between the features and the head
    inputs, objects = network.inputs, network.fusion.top_objects if network.fusion else 0
    shapes: Shapes = {
        "environment": (inputs.environment,),
        "agents": (STORED_AGENT_SLOTS, inputs.agents),
        "agent_scores": (STORED_AGENT_SLOTS,),
        "objects": (objects, inputs.objects),
        "object_scores": (objects,),
        "feature": (widths.feature,),
    }
    return [_stage("fusion", shapes, network.stream_names, ["feature"], _MAX_BATCH_ROWS)]


def batch_windows(network: NetworkConfig) -> int:
    return min(_MAX_BATCH_WINDOWS, network.head.windows_in_memory)


def _head_stage(network: NetworkConfig, widths: MeasuredWidths) -> StageSpec:
    inputs: Shapes = {"features": (network.boundary.window_steps, widths.feature)}
    if network.head.reads_time_scale:
        inputs["time_scale"] = (2,)  # seconds: of one step, and of the video
    outputs = network.head.output_shapes()
    return _stage("boundary", inputs | outputs, inputs, outputs, batch_windows(network))


def declare_stages(config: ModelConfig, widths: MeasuredWidths) -> dict[str, StageSpec]:
    """In an order in which they can run."""
    stages = []
    if config.extractor:
        stages += _video_stages(config.extractor, config.network, widths)
    elif config.network:
        stages += _stored_feature_fusion(config.network, widths)
    if config.network:
        stages.append(_head_stage(config.network, widths))
    return {stage.name: stage for stage in stages}


def chain_inputs(chain: list[StageSpec]) -> list[TensorSpec]:
    """What a caller must supply to stages that are wired together by tensor name."""
    produced = {tensor.name for stage in chain for tensor in stage.outputs}
    return [tensor for stage in chain for tensor in stage.inputs if tensor.name not in produced]
