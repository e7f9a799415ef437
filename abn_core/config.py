"""Every setting of a model, as `config.json` stores it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from abn_core.errors import AbnError
from abn_core.limits import MAX_COVERAGE_STEPS, MAX_LABELS, MAX_WINDOW_STEPS

FORMAT_VERSION = 1

Width = Annotated[int, Field(ge=1, le=16384)]
Pixels = Annotated[int, Field(ge=32, le=2048)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, data: Any, origin: str | Path) -> Self:
        """Validates `data`, and names `origin` and the key at fault when it is wrong."""
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise AbnError(
                f"{origin} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade abn-serve."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = [
                ".".join(map(str, problem["loc"]))
                + ": "
                + ("unknown key" if problem["type"] == "extra_forbidden" else problem["msg"])
                for problem in error.errors()[:3]
            ]
            raise AbnError(f"{origin}: {'; '.join(problems)}.") from None

    def changed(self, **changes: Any) -> Self:
        """A validated copy; a dict changes only the keys that it names in a nested section."""
        return self.parse(merged(self.model_dump(), changes), "settings")


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if nested else value
    return result


class Pretrained(Settings):
    weights: str  # a hub name, a folder, a file or a URL
    revision: str | None = None


class Sampling(Settings):
    """Snippet i stands for [i, i + 1) / rate; its frames are spread evenly around the middle of that span."""

    snippets_per_second: Annotated[float, Field(ge=0.01, le=120)] = 5.0
    frames: Annotated[int, Field(ge=1, le=64)] = 2
    frame_gap_seconds: Annotated[float, Field(gt=0, le=10)] = 0.2

    @property
    def frame_offsets_seconds(self) -> list[float]:
        """Each frame's time, from the start of its snippet."""
        middle = 0.5 / self.snippets_per_second
        return [middle + (index - (self.frames - 1) / 2) * self.frame_gap_seconds for index in range(self.frames)]


class BackboneConfig(Pretrained):
    kind: Literal["xclip", "slowonly", "slowfast", "two-stream"]
    frame_pixels: Pixels = 224
    motion: bool = False  # appends optical-flow channels to the map
    encoded_frames: Annotated[int, Field(ge=1)] = 1  # xclip: how many middle frames the transformer sees
    stage_depths: tuple[Width, Width, Width, Width] = (3, 4, 6, 3)  # the ResNets
    stem_width: Width = 64


class DetectorConfig(Pretrained):
    kind: Literal["detr", "faster-rcnn"]
    height_pixels: Pixels = 320
    width_pixels: Pixels = 320
    every_snippets: Annotated[int, Field(ge=1, le=64)] = 1
    min_score: Share = 0.5
    max_agents: Annotated[int, Field(ge=1, le=32)] = 5
    region_proposals: Annotated[int, Field(ge=32, le=2000)] = 1000  # faster-rcnn, like the next two
    stage_depths: tuple[Width, Width, Width, Width] = (3, 4, 6, 3)
    pyramid_width: Width = 256


class ExtractorConfig(Settings):
    """The frozen, pretrained part: frames in, environment and agent features out."""

    sampling: Sampling
    backbone: BackboneConfig
    detector: DetectorConfig | None = None
    clip: Pretrained | None = None  # for objects and labels; X-CLIP's own pass serves when this is unset

    @model_validator(mode="after")
    def _frames_suit_backbone(self) -> Self:
        backbone, frames = self.backbone, self.sampling.frames
        needed = max(backbone.encoded_frames, 2 if backbone.motion or backbone.kind == "two-stream" else 1)
        if frames < needed or (backbone.kind == "slowfast" and frames % 4):
            raise ValueError(f"{backbone.kind} cannot run on {frames} frames a snippet")
        return self

    @property
    def group_snippets(self) -> int:
        """Snippets that share one detection. They travel together, as one item of a batch."""
        return self.detector.every_snippets if self.detector else 1

    @property
    def text_model(self) -> Pretrained | None:
        return self.clip or (self.backbone if self.backbone.kind == "xclip" else None)


class FeatureShape(Settings):
    """Widths of the stored features that a network reads; zero where a stream is absent."""

    environment: Width
    agents: Annotated[int, Field(ge=0, le=16384)] = 0
    objects: Annotated[int, Field(ge=0, le=16384)] = 0
    motion: Annotated[int, Field(ge=0)] = 0  # how many of the last environment and agent channels are motion
    snippets_per_second: Positive | None = None  # unset when it differs from video to video


class FusionConfig(Settings):
    environment: bool = True
    agents: bool = True
    objects: bool = False
    attention: Literal["soft", "adaptive"] = "soft"
    projected_width: Width | None = None  # unset keeps the backbone's width, as ABN does
    feedforward_width: Width = 1024
    heads: Width = 4
    sketch_width: Annotated[int, Field(ge=0, le=2048)] = 0  # above zero: see `abn_core.model.fusion`
    known_scenes: Annotated[int, Field(ge=0, le=4096)] = 0  # how many the starter remembers; see the same module
    top_objects: Annotated[int, Field(ge=1, le=256)] = 20
    vocabulary_words: Annotated[int, Field(ge=0, le=MAX_LABELS)] = 0  # zero: objects come as features

    @model_validator(mode="after")
    def _has_a_stream(self) -> Self:
        if not (self.environment or self.agents):
            raise ValueError("fusion needs the environment, the agents or both")
        if self.projected_width is None and self.objects:
            raise ValueError("objects need projected_width, as their width differs from the backbone's")
        if self.projected_width is None and self.sketch_width:
            raise ValueError("sketch_width needs projected_width")
        if self.known_scenes and not (self.sketch_width and self.environment):
            raise ValueError("known_scenes needs sketch_width and the environment")
        return self


class BoundaryConfig(Settings):
    kind: Literal["released", "paper", "context"] = "released"
    window_steps: Annotated[int, Field(ge=8, le=MAX_WINDOW_STEPS)] = 100  # T
    max_duration_steps: Annotated[int, Field(ge=2, le=MAX_WINDOW_STEPS)] = 100  # D
    temporal_width: Annotated[int, Field(ge=8, le=2048, multiple_of=4)] = 256
    matching_width: Annotated[int, Field(ge=1, le=2048)] = 512
    map_width: Annotated[int, Field(ge=1, le=2048)] = 128
    bins: Annotated[int, Field(ge=2, le=64)] = 32
    dropout: Share = 0.0

    @model_validator(mode="after")
    def _duration_fits(self) -> Self:
        if self.max_duration_steps > self.window_steps:
            raise ValueError("max_duration_steps cannot exceed window_steps")
        return self


class TimeAxis(Settings):
    """How a video is cut into windows; see `abn_core.windows`."""

    kind: Literal["rescaled", "windows", "pyramid"] = "rescaled"
    step_seconds: Annotated[float, Field(ge=0.001)] = 0.2
    level_ratio: Annotated[float, Field(ge=1.5, le=16)] = 2.0
    max_window_seconds: Positive | None = None  # pyramid: no level is longer


class Decoding(Settings):
    candidates: Literal["peaks", "all"] = "peaks"
    boundary_power: Annotated[float, Field(ge=0)] = 1.0
    regression_power: Annotated[float, Field(ge=0)] = 0.5
    classification_power: Annotated[float, Field(ge=0)] = 0.5
    suppression: Literal["soft", "hard", "coverage"] = "soft"
    density_power: Positive = 0.75  # coverage: below 1, it doubts the network and spreads proposals wider
    alpha: Positive = 0.4
    low_iou: Share = 0.5
    high_iou: Share = 0.9
    hard_iou: Share = 0.65
    confident_score: Share = 0.3


class NetworkConfig(Settings):
    """The trained part."""

    inputs: FeatureShape
    fusion: FusionConfig | None = None  # unset is plain BMN on the environment features
    boundary: BoundaryConfig = BoundaryConfig()
    time_axis: TimeAxis = TimeAxis()
    decoding: Decoding = Decoding()
    classes: Annotated[tuple[str, ...], Field(max_length=MAX_LABELS)] = ()

    @model_validator(mode="after")
    def _coverage_fits(self) -> Self:
        if self.decoding.suppression == "coverage" and self.boundary.window_steps > MAX_COVERAGE_STEPS:
            raise ValueError(f"coverage compares all pairs of cells, so window_steps is at most {MAX_COVERAGE_STEPS}")
        return self

    @property
    def stream_names(self) -> list[str]:
        """The stored streams that this network reads."""
        fusion = self.fusion
        if fusion is None:
            return ["environment"]
        names = ["environment"] if fusion.environment or fusion.attention == "adaptive" else []
        names += ["agents", "agent_scores"] if fusion.agents else []
        if fusion.objects:
            names += ["embedding"] if fusion.vocabulary_words else ["objects", "object_scores"]
        return names


class ModelConfig(Settings):
    format_version: int = FORMAT_VERSION
    extractor: ExtractorConfig | None = None  # unset when the network was trained on outside features
    network: NetworkConfig | None = None  # unset in a repository that only extracts
