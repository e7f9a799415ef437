"""What inference returns."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from abn_core.errors import AbnError
from abn_core.proposals.search import BoundaryCurves

_SAME_ACTION_SHARE = 0.5  # of the shorter segment


@dataclass(frozen=True)
class Proposal:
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
    path: Path
    duration_seconds: float
    proposals: list[Proposal]  # best first
    confident_score: float
    fingerprint: str
    damage: str | None = None
    curves: BoundaryCurves | None = field(default=None, repr=False, compare=False)
    agents: Agents | None = field(default=None, repr=False, compare=False)

    def highlights(self, min_score: float | None = None) -> list[Proposal]:
        """The confident proposals that mostly do not overlap a better one, in order of time."""
        bar = self.confident_score if min_score is None else min_score
        confident = [each for each in self.proposals if each.score >= bar]
        starts, ends = np.array([(each.start_seconds, each.end_seconds) for each in confident]).reshape(-1, 2).T
        is_covered, kept = np.zeros(len(confident), bool), []
        for index, each in enumerate(confident):
            if not is_covered[index]:
                kept.append(each)
                overlap = np.minimum(ends, ends[index]) - np.maximum(starts, starts[index])
                is_covered |= overlap > _SAME_ACTION_SHARE * np.minimum(ends - starts, ends[index] - starts[index])
        return sorted(kept, key=lambda each: each.start_seconds)


class DamagedVideoError(AbnError):
    """The video could be read only in part. `result` covers that part."""

    def __init__(self, result: Result) -> None:
        super().__init__(damage_message(result.damage))
        self.result = result


def damage_message(damage: str | None) -> str:
    return f"{damage}. The result covers only what could be read; copy or record the video again."
