"""Every setting of a model, as `config.json` stores it. docs/recipes.md is generated from the descriptions."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, field_validator, model_validator

from abn_core.calibration import Calibration
from abn_core.limits import MAX_LABELS, MAX_WINDOW_STEPS
from abn_core.parts import BACKBONES, DETECTORS, HEADS
from abn_core.support.settings import FORMAT_VERSION, Settings, added

if TYPE_CHECKING:
    from abn_core.model.heads import Head

Width = Annotated[int, Field(ge=1, le=16384)]
Pixels = Annotated[int, Field(ge=32, le=2048)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Depths = tuple[Width, Width, Width, Width]


def _listed_in(table: Mapping[str, Any]) -> Callable[[Any], str]:
    def check(kind: Any) -> str:
        if not isinstance(kind, str) or kind not in table:
            raise ValueError(f"{kind!r} is none of {', '.join(table)}")
        return kind

    return check


class Pretrained(Settings):
    weights: str = Field(description="A hub name, a folder, a file or a URL")
    revision: str | None = Field(None, description="The hub commit to load")


class Sampling(Settings):
    """Snippet i stands for [i, i + 1) / rate; its frames are spread evenly around the middle of that span."""

    snippets_per_second: float = Field(5.0, ge=0.01, le=120, description="How many features a second of video gives")
    frames: int = Field(2, ge=1, le=64, description="In each snippet. Motion is measured from the first to the last.")
    frame_gap_seconds: float = Field(0.2, gt=0, le=10, description="Between those frames")

    @property
    def frame_offsets_seconds(self) -> list[float]:
        """Each frame's time, from the start of its snippet."""
        middle = 0.5 / self.snippets_per_second
        return [middle + (index - (self.frames - 1) / 2) * self.frame_gap_seconds for index in range(self.frames)]

    @property
    def span_snippets(self) -> float:
        """From a snippet's first frame to its last."""
        return (self.frames - 1) * self.frame_gap_seconds * self.snippets_per_second


class BackboneConfig(Pretrained):
    kind: Annotated[str, AfterValidator(_listed_in(BACKBONES))] = Field(description=f"One of {', '.join(BACKBONES)}")
    frame_pixels: Pixels = Field(224, description="The side of the square that it sees. Optical flow sees half.")
    motion: bool = Field(False, description="Adds 24 channels of optical flow to its map")
    encoded_frames: int = Field(1, ge=1, description="How many frames X-CLIP sees, or any backbone that skips snippets")
    stage_depths: Depths = Field((3, 4, 6, 3), description="Blocks in each stage of a ResNet")
    stem_width: Width = Field(64, description="Channels of a ResNet's first layer")
    every_snippets: int = added(1, ge=1, le=64, description="Above 1, it runs once for so many; motion runs for each")


class DetectorConfig(Pretrained):
    kind: Annotated[str, AfterValidator(_listed_in(DETECTORS))] = Field(description=f"One of {', '.join(DETECTORS)}")
    height_pixels: Pixels = Field(320, description="Of the frame that it sees; `map` sees none")
    width_pixels: Pixels = Field(320, description="Of the same frame")
    every_snippets: int = Field(
        1, ge=1, le=64, description="It runs once for so many, and never more than the backbone"
    )
    min_score: Share = Field(0.5, description="A person must score more than this")
    max_agents: int = Field(5, ge=1, le=32, description="How many of the largest persons are kept")
    region_proposals: int = Field(1000, ge=32, le=2000, description="Faster R-CNN: regions that it classifies")
    stage_depths: Depths = Field((3, 4, 6, 3), description="Faster R-CNN: blocks in each stage of its ResNet")
    pyramid_width: Width = Field(256, description="Faster R-CNN: channels of its feature pyramid")

    @property
    def reads_map(self) -> bool:
        return DETECTORS[self.kind].reads_map


class ExtractorConfig(Settings):
    """The frozen, pretrained part: frames in, environment and agent features out."""

    sampling: Sampling
    backbone: BackboneConfig
    detector: DetectorConfig | None = None
    clip: Pretrained | None = None  # for objects and labels; X-CLIP's own pass serves when this is unset

    @model_validator(mode="after")
    def _frames_suit_backbone(self) -> Self:
        backbone, span = self.backbone, self.sampling.span_snippets
        if self.sampling.frames < max(backbone.encoded_frames, 2 if backbone.motion else 1):
            raise ValueError(f"{backbone.kind} cannot run on {self.sampling.frames} frames a snippet")
        if self.has_motion_frames and (round(span) < 1 or abs(span - round(span)) > 0.01):
            raise ValueError(
                f"a snippet's frames span {span:g} snippets, so snippets cannot share them for motion. Make that "
                "a whole number, or set backbone.every_snippets = 1"
            )
        return self

    @property
    def group_snippets(self) -> int:
        """Snippets that share one detection. They travel together, as one item of a batch."""
        return max(self.backbone.every_snippets, self.detector.every_snippets if self.detector else 1)

    @property
    def has_key_frames(self) -> bool:
        """Whether a group also shares one pass of the backbone."""
        return self.backbone.every_snippets > 1

    @property
    def has_motion_frames(self) -> bool:
        """Whether motion has small grey frames of its own, as the backbone's are too few."""
        return self.has_key_frames and self.backbone.motion

    @property
    def backbone_frames(self) -> int:
        """How many frames one pass of the backbone is given."""
        return self.backbone.encoded_frames if self.has_key_frames else self.sampling.frames

    @property
    def text_model(self) -> Pretrained | None:
        return self.clip or (self.backbone if BACKBONES[self.backbone.kind].has_text_tower else None)


class FeatureShape(Settings):
    """Widths of the stored features that a network reads; zero where a stream is absent."""

    environment: Width
    agents: Annotated[int, Field(ge=0, le=16384)] = 0
    objects: Annotated[int, Field(ge=0, le=16384)] = 0
    motion: Annotated[int, Field(ge=0)] = 0  # how many of the last environment and agent channels are motion
    snippets_per_second: Positive | None = None  # unset when it differs from video to video


class FusionConfig(Settings):
    environment: bool = Field(True, description="Uses the whole picture")
    agents: bool = Field(True, description="Uses the persons")
    objects: bool = Field(False, description="Uses the vocabulary's nearest words, as AOE-Net does")
    attention: Literal["soft", "adaptive"] = Field("soft", description="ABN's, or AOE-Net's")
    projected_width: Width | None = Field(None, description="Unset keeps the backbone's width, as ABN does")
    feedforward_width: Width = Field(1024, description="Inside each Transformer layer")
    heads: Width = Field(4, description="Attention heads")
    sketch_width: int = Field(0, ge=0, le=2048, description="Above 0, appearance is standardised and sketched to this")
    known_scenes: int = Field(
        0, ge=0, le=4096, description="Scenes that 0.1.0's starter remembers; no recipe sets this"
    )
    top_objects: int = Field(20, ge=1, le=256, description="Object words kept for each snippet")
    vocabulary_words: int = Field(0, ge=0, le=MAX_LABELS, description="`fit` sets this; 0 if objects come as features")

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


class HeadSettings(Settings):
    """What every head has. A head adds its own keys in a subclass."""

    kind: str = Field("released", description=f"The head: one of {', '.join(HEADS)}")
    window_steps: int = Field(100, ge=8, le=MAX_WINDOW_STEPS, description="Steps in a window (T)")
    max_duration_steps: int = Field(100, ge=2, le=MAX_WINDOW_STEPS, description="Steps in the longest segment (D)")

    @model_validator(mode="after")
    def _duration_fits(self) -> Self:
        if self.max_duration_steps > self.window_steps:
            raise ValueError("max_duration_steps cannot exceed window_steps")
        return self


def head_class(kind: Any) -> type["Head"]:
    return resolve_name(HEADS[_listed_in(HEADS)(kind)])


class TimeAxis(Settings):
    """How a video is cut into windows; see `abn_core.proposals.windows`."""

    kind: Literal["rescaled", "windows", "pyramid", "levels"] = Field("rescaled", description="How they cover a video")
    step_seconds: float = Field(0.2, ge=0.001, description="Of the finest level. Unless given or sized, one snippet.")
    level_ratio: float = Field(2.0, ge=1.5, le=16, description="A pyramid level's step, over the finer one's")
    max_window_seconds: Positive | None = Field(None, description="No coarser level of a pyramid is longer")
    max_segment_seconds: Positive | None = added(None, description="No proposal is longer; `--max-window` sets this")


class Decoding(Settings):
    candidates: Literal["peaks", "all"] = Field("peaks", description="Which steps may start or end a proposal")
    boundary_power: float = Field(1.0, ge=0, description="Exponent of the start and end probabilities in a score")
    regression_power: float = Field(0.5, ge=0, description="Exponent of the first confidence map")
    classification_power: float = Field(0.5, ge=0, description="Exponent of the second")
    suppression: Literal["soft", "hard", "coverage"] = Field("soft", description="What a proposal does to its rivals")
    density_power: Positive = Field(0.75, description="Coverage: below 1, it doubts the network and spreads wider")
    alpha: Positive = Field(0.4, description="Soft-NMS multiplies a rival's score by exp(-IoU² / alpha)")
    low_iou: Share = Field(0.5, description="Soft-NMS: the overlap that makes a rival of a very short proposal")
    high_iou: Share = Field(0.9, description="The same for one as long as its window")
    hard_iou: Share = Field(0.65, description="NMS: the overlap above which a rival is dropped")
    confident_score: Share = Field(0.3, description="The threshold for an event, unless `fit` calibrated one")


class NetworkConfig(Settings):
    """The trained part."""

    inputs: FeatureShape
    fusion: FusionConfig | None = None  # unset is plain BMN on the environment features
    boundary: SerializeAsAny[HeadSettings] = Field(default_factory=dict, validate_default=True)
    time_axis: TimeAxis = TimeAxis()
    decoding: Decoding = Decoding()
    classes: Annotated[tuple[str, ...], Field(max_length=MAX_LABELS)] = ()
    calibration: Calibration | None = added(None)

    @field_validator("boundary", mode="before")
    @classmethod
    def _as_the_heads_own(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        settings = head_class(kind := section.get("kind", "released")).settings_class
        for key in section.keys() - settings.model_fields.keys():
            if owners := [other for other in HEADS if key in head_class(other).settings_class.model_fields]:
                raise ValueError(f"{key} is not a key of the {kind} head. Set kind to one of {', '.join(owners)}")
        return settings.model_validate(section)

    @model_validator(mode="after")
    def _suits_the_head(self) -> Self:
        self.head.check()
        return self

    @property
    def head(self) -> "Head":
        return head_class(self.boundary.kind)(self)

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
