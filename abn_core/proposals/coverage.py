"""Chooses each proposal for the recall that it is expected to add to those before it.

A window believes in some places for an action, each with a chance. Where that belief is sharp, a few proposals use it
up and the rest go elsewhere; where it is vague, they spread out. Soft-NMS has one fixed decay for both.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from abn_core.proposals.candidates import Candidates
from abn_core.proposals.segments import recall_credit, temporal_iou
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window

_MIN_SCORE = 1e-30
_UNKNOWN = -1  # a window's best place, until it is opened


class Gains:
    """What each of a window's offers would add.

    Args:
        places: [n, 2] in seconds.
        chances: Of an action at each.
        offers: The indices of the places that may be proposed.
        credits: [proposed place, place]: the recall that the first earns if the action is at the second. Only the rows
            of offers are read, and windows may share it.
    """

    def __init__(self, places: np.ndarray, chances: np.ndarray, offers: np.ndarray, credits: np.ndarray) -> None:
        self.places, self._chances, self._offers, self._credits = places, chances, offers, credits
        self._earned = np.zeros(len(places), np.float32)

    def discount(self, proposals: list[np.ndarray]) -> None:
        credits = recall_credit(temporal_iou(np.reshape(proposals, (-1, 2)), self.places))
        np.maximum(self._earned, credits.max(axis=0, initial=0), out=self._earned)

    def best(self) -> tuple[float, int]:
        """The highest gain and its place."""
        added = self._credits[self._offers]
        added -= self._earned
        # Not `@`: the BLAS threads would go on spinning on the cores that the network needs next.
        gains = np.einsum("op,p->o", np.maximum(added, 0, out=added), self._chances)
        return float(gains.max()), int(self._offers[gains.argmax()])

    def take(self, place: int) -> None:
        np.maximum(self._earned, self._credits[place], out=self._earned)  # exact, where seconds would round


class Belief(Protocol):
    """Of a window that has something to offer."""

    window: Window
    highest_score: float  # its proposals are held to this

    def gains(self) -> Gains:
        """Large, so made only for windows that come near the top."""

    def score(self, gain: float) -> float: ...

    def proposal(self, place: int, segment: np.ndarray, score: float) -> Candidates: ...


def cover(beliefs: Sequence[Belief], quota: Quota, given: Candidates) -> Candidates:
    """Best first. The `given` proposals, also best first, keep their scores and use up belief like the others.

    Scores only fall, so a window is brought up to date only when its last known score is the highest.
    """
    queue = sorted((-each.highest_score, index, _UNKNOWN) for index, each in enumerate(beliefs))
    spans = np.reshape([(each.window.start_seconds, each.window.end_seconds) for each in beliefs], (-1, 2))
    opened: dict[int, Gains] = {}
    unseen: dict[int, list[np.ndarray]] = defaultdict(list)
    added, given_count = list[Candidates](), 0

    def announce(segment: np.ndarray) -> None:
        for overlapping in np.flatnonzero((spans[:, 0] < segment[1]) & (segment[0] < spans[:, 1])).tolist():
            unseen[overlapping].append(segment)

    while queue:
        loss, index, place = queue[0]
        count = given_count + len(added)
        if (count and -loss < _MIN_SCORE) or not quota.wants(-loss, count):
            break
        if given_count < len(given.scores) and given.scores[given_count] >= -loss:
            announce(given.segments[given_count])
            given_count += 1
            continue
        belief = beliefs[index]
        if index not in opened:
            opened[index] = belief.gains()
        gains = opened[index]
        if place != _UNKNOWN and index not in unseen:
            gains.take(place)
            added.append(belief.proposal(place, gains.places[place], -loss))
            announce(gains.places[place])
        gains.discount(unseen.pop(index, []))
        gain, place = gains.best()
        heapq.heapreplace(queue, (-min(belief.score(gain), -loss), index, place))

    found = Candidates.joined([given, *added])
    order = np.argsort(-found.scores, kind="stable")
    return found.take(order[[quota.wants(score, rank) for rank, score in enumerate(found.scores[order].tolist())]])
