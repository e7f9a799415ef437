"""What the pipeline finds in a video. `abn_client.result` adds the ways to save and show it."""

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from abn_core.proposals.events import EventRule, mark_events
from abn_core.proposals.search import BoundaryCurves


@dataclass(frozen=True)
class Proposal:
    """A scored segment. Times are seconds as a player shows them."""

    start_seconds: float
    end_seconds: float
    score: float
    label: str | None = None
    label_score: float | None = None  # the label's share among the labels offered


@dataclass(frozen=True)
class Agents:
    """For each snippet and slot; an empty slot has a zero box."""

    snippets_per_second: float
    boxes: np.ndarray  # [snippets, slots, 4]: left, top, right and bottom as shares of the upright frame
    attention: np.ndarray  # [snippets, slots]
    group_snippets: int = 1  # that share one detection


@dataclass(frozen=True)
class Findings:
    """What a model found in one video.

    Attributes:
        path: The video.
        duration_seconds: Its measured length.
        proposals: Best first.
        confident_score: The score that an event must reach, unless its class has a threshold of its own.
        fingerprint: Names the model that answered.
        damage: What was wrong with the file, if it could not be read whole.
        curves: The probability of a start and of an end, over time.
        agents: The persons in each snippet, and their shares of the model's attention.
        frames_per_second: The rate at which the video was read.
        class_thresholds: Those thresholds.
        classes_may_overlap: Whether events of different classes may cover the same time.
    """

    path: Path
    duration_seconds: float
    proposals: list[Proposal]  # best first
    confident_score: float
    fingerprint: str
    damage: str | None = None
    curves: BoundaryCurves | None = field(default=None, repr=False, compare=False)
    agents: Agents | None = field(default=None, repr=False, compare=False)
    frames_per_second: float | None = field(default=None, repr=False, compare=False)
    class_thresholds: dict[str, float] = field(default_factory=dict, repr=False)
    classes_may_overlap: bool = field(default=False, repr=False)

    def event_marks(self, min_score: float | None = None) -> list[bool]:
        """For each of `proposals`, whether it is an event.

        Args:
            min_score: One threshold in place of the model's. For a lower one, give it to `infer` too.
        """
        rule = EventRule(self.confident_score, self.class_thresholds, self.classes_may_overlap)
        if min_score is not None:
            rule = replace(rule, threshold=min_score, class_thresholds={})
        rows = ((each.start_seconds, each.end_seconds, each.score, each.label) for each in self.proposals)
        return mark_events(rows, rule)

    def highlights(self, min_score: float | None = None) -> list[Proposal]:
        """The events, in order of time. `min_score` is as for `event_marks`."""
        events = itertools.compress(self.proposals, self.event_marks(min_score))
        return sorted(events, key=lambda each: each.start_seconds)

    @property
    def events(self) -> list[Proposal]:
        """The segments that the model stands behind, each once, in order of time."""
        return self.highlights()


def damage_message(damage: str | None) -> str:
    return f"{damage}. The result covers only what could be read; copy or record the video again."
