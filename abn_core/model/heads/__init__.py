"""A head turns a window of snippet features into segments. It owns its settings, tensors, targets, loss and decoding.

The client decodes with a head and never loads torch, so a head imports torch only inside `build` and `losses`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from abn_core.config import HeadSettings, NetworkConfig
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.pools import Pool, SuppressionPool
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays, Shapes

if TYPE_CHECKING:
    from torch import Tensor, nn

NO_CLASS = -100
_BATCH_VALUES = 1 << 26  # in a head's largest tensor


@dataclass(frozen=True)
class FeatureLayout:
    """Which channels of a snippet feature say what is shown, and which are to be compared over time."""

    width: int
    content: slice
    compared: tuple[slice, ...]
    log_motion: slice | None = None  # of the first stream
    all_motion: slice | None = None  # of every stream


@dataclass(frozen=True)
class Actions:
    """What happens in a stretch of video. Segments are [n, 2], and may reach outside it."""

    segments: np.ndarray
    classes: np.ndarray  # NO_CLASS where a segment has no label
    ambiguous: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # neither action nor background

    @classmethod
    def unnamed(cls, segments: np.ndarray) -> Self:
        return cls(segments, np.full(len(segments), NO_CLASS))

    def in_steps_of(self, window: Window) -> Self:
        """From seconds of the video to steps from the window's start."""
        segments, ambiguous = (
            (each - window.start_seconds) / window.step_seconds for each in (self.segments, self.ambiguous)
        )
        return replace(self, segments=segments, ambiguous=ambiguous)


@dataclass(frozen=True)
class Lengths:
    """Of the training actions and videos, for `auto` to size a head from."""

    action_seconds_by_class: dict[str, np.ndarray]
    video_seconds: np.ndarray
    snippets_per_second: float

    @property
    def action_seconds(self) -> np.ndarray:
        return np.concatenate(list(self.action_seconds_by_class.values()))


class Head(ABC):
    settings_class: ClassVar[type[HeadSettings]] = HeadSettings  # of the `[boundary]` section
    standardises_input: ClassVar[bool] = False  # even when there is no fusion to do it
    reads_time_scale: ClassVar[bool] = False
    scores_each_class: ClassVar[bool] = False  # segments of different classes are then no rivals

    def __init__(self, network: NetworkConfig) -> None:
        self.network = network

    @abstractmethod
    def output_shapes(self) -> Shapes:
        """For one window."""

    @abstractmethod
    def build(self, layout: FeatureLayout) -> "nn.Module":
        """A module whose `forward(features, time_scale)` gives the outputs, and whose `logits` feeds `losses`."""

    @abstractmethod
    def targets(self, actions: Actions) -> Arrays:
        """What one window should predict. `actions` are measured in its steps."""

    @abstractmethod
    def losses(self, logits: dict[str, "Tensor"], targets: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        """The terms of a batch's loss, already weighted."""

    @abstractmethod
    def candidates(self, maps: Arrays, window: Window, duration_seconds: float) -> Candidates:
        """The scored segments that one window's outputs offer."""

    def new_pool(self, quota: Quota) -> Pool:
        return SuppressionPool(self.candidates, self.network.decoding, quota, self.scores_each_class)

    def boundary_curves(self, maps: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The chance of a start and of an end at each step, for the result page."""
        return maps["start"], maps["end"]

    def check(self) -> None:  # noqa: B027
        """Raises ValueError if the other sections of the network do not suit this head."""

    @classmethod
    def sized(cls, lengths: Lengths) -> dict[str, Any]:
        """The sections of a recipe that `auto` fills in."""
        return {"time_axis": {"kind": "pyramid", "step_seconds": 1 / lengths.snippets_per_second}}

    @property
    def window_values(self) -> int:
        """The size of its largest tensor, for one window."""
        return self.network.boundary.window_steps

    @property
    def windows_in_memory(self) -> int:
        """How many windows may pass through at once."""
        return max(1, _BATCH_VALUES // self.window_values)
