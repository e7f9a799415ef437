"""What inference returns."""

import bisect
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from abn_core.errors import AbnError
from abn_core.proposals.search import BoundaryCurves

_SAME_ACTION_SHARE = 0.5  # of the shorter segment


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


@dataclass(frozen=True)
class Result:
    """What a model found in one video.

    Attributes:
        path: The video.
        duration_seconds: Its measured length.
        proposals: Best first.
        confident_score: The bar that `highlights` uses.
        fingerprint: Names the model that answered.
        damage: What was wrong with the file, if it could not be read whole.
        curves: The probability of a start and of an end, over time.
        agents: The persons in each snippet, and their shares of the model's attention.
        frames_per_second: The rate at which the video was read.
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

    def highlights(self, min_score: float | None = None) -> list[Proposal]:
        """The confident proposals that mostly do not overlap a better one, in order of time.

        Args:
            min_score: Another bar than `confident_score`. For a lower one, give it to `infer` too.
        """
        bar = self.confident_score if min_score is None else min_score
        kept: list[Proposal] = []  # none lies inside another, so they are in order of their ends as well
        for each in (each for each in self.proposals if each.score >= bar):
            first = bisect.bisect_right(kept, each.start_seconds, key=lambda other: other.end_seconds)
            last = bisect.bisect_left(kept, each.end_seconds, key=lambda other: other.start_seconds)
            if not any(_is_same_action(each, other) for other in kept[first:last]):
                bisect.insort(kept, each, key=lambda other: other.start_seconds)
        return kept


def _is_same_action(first: Proposal, second: Proposal) -> bool:
    overlap = min(first.end_seconds, second.end_seconds) - max(first.start_seconds, second.start_seconds)
    return overlap > _SAME_ACTION_SHARE * min(each.end_seconds - each.start_seconds for each in (first, second))


class DamagedVideoError(AbnError):
    """The video could be read only in part. `result` covers that part."""

    def __init__(self, result: Result) -> None:
        super().__init__(damage_message(result.damage))
        self.result = result


def damage_message(damage: str | None) -> str:
    return f"{damage}. The result covers only what could be read; copy or record the video again."
