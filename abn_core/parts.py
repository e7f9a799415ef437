"""The tables of backbones, detectors, heads and engines. A new part is one file, and one line here.

Entries name a class as `module:Class`, so that reading a table imports no framework.
"""

from typing import NamedTuple


class BackboneEntry(NamedTuple):
    location: str
    has_text_tower: bool = False  # its weights also embed words, in the space of its own embedding


class DetectorEntry(NamedTuple):
    location: str
    reads_map: bool = False  # takes the backbone's map, and no frame of its own


# See `abn_core.model.extractors` for what these classes take and give.
BACKBONES = {
    "xclip": BackboneEntry("abn_core.model.extractors.clip:ClipBackbone", has_text_tower=True),
    "timm": BackboneEntry("abn_core.model.extractors.image_models:TimmBackbone"),
    "transformers": BackboneEntry("abn_core.model.extractors.image_models:TransformersBackbone"),
    "slowonly": BackboneEntry("abn_core.model.extractors.kinetics:SlowOnlyBackbone"),
    "slowfast": BackboneEntry("abn_core.model.extractors.kinetics:SlowFastBackbone"),
    "two-stream": BackboneEntry("abn_core.model.extractors.two_stream:TwoStream"),
}
DETECTORS = {
    "map": DetectorEntry("abn_core.model.extractors.map_detector:MapDetector", reads_map=True),
    "detr": DetectorEntry("abn_core.model.extractors.detr:Detr"),
    "faster-rcnn": DetectorEntry("abn_core.model.extractors.faster_rcnn:StaticFasterRcnn"),
}

# Subclasses of `abn_core.model.heads.Head`.
HEADS = {
    "detection": "abn_core.model.heads.detection:DetectionHead",
    "released": "abn_core.model.heads.boundary:ReleasedHead",
    "paper": "abn_core.model.heads.boundary:PaperHead",
    "context": "abn_core.model.heads.boundary:ContextHead",
}

# Subclasses of `abn_core.engines.Engine`, in the order in which `auto` tries them on each kind of device.
ENGINES = {
    "tensorrt": "abn_core.engines.tensorrt:TensorRtEngine",
    "openvino": "abn_core.engines.openvino:OpenVinoEngine",
    "onnx": "abn_core.engines.onnx_runtime:OnnxEngine",
    "torch": "abn_core.engines.pytorch:TorchEngine",
}
