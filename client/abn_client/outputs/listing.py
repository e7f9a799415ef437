"""What one video contributes to an output."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from abn_client.findings import Findings, Proposal
from abn_core.formats.checkpoint import Split
from abn_core.support.console import printable

_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Listing:
    key: str
    result: Findings
    proposals: list[Proposal]
    is_training_video: bool | None = None  # None if the model does not record them


def label_or_default(proposal: Proposal) -> str:
    return proposal.label or "action"


def xml_text(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return _NOT_XML.sub(lambda found: printable(found[0]), text)


def in_lanes(proposals: Iterable[Proposal]) -> Iterator[tuple[Proposal, int]]:
    """In order of time, each with the first lane in which it overlaps nothing."""
    lane_ends: list[float] = []
    for each in sorted(proposals, key=lambda each: each.start_seconds):
        lane = next((index for index, end in enumerate(lane_ends) if end <= each.start_seconds + 1e-6), len(lane_ends))
        lane_ends[lane : lane + 1] = [each.end_seconds]
        yield each, lane


def clock(seconds: float, decimals: int = 1, with_hours: bool = False) -> str:
    minutes, ticks = divmod(round(seconds * 10**decimals), 60 * 10**decimals)
    hours, minutes = divmod(minutes, 60)
    rest = f"{ticks / 10**decimals:0{3 + decimals}.{decimals}f}"
    if with_hours:
        return f"{hours:02}:{minutes:02}:{rest}"
    return f"{hours}:{minutes:02}:{rest}" if hours else f"{minutes}:{rest}"


@dataclass(frozen=True)
class Selection:
    """Programs get every proposal. People get the events, unless they ask for more."""

    min_score: float | None = None
    is_count_given: bool = False
    is_ranking: bool = False
    only_events: bool = False

    def chosen(self, result: Findings, lists_all: bool) -> list[Proposal]:
        if (lists_all or self.is_count_given) and not self.only_events:
            return [each for each in result.proposals if each.score >= (self.min_score or 0)]
        events = result.highlights(self.min_score)
        return sorted(events, key=lambda each: -each.score) if self.is_ranking or lists_all else events

    def listing(self, key: str, result: Findings, lists_all: bool, split: Split | None) -> Listing:
        is_training_video = split.trained_on(key, result.duration_seconds) if split else None
        return Listing(key, result, self.chosen(result, lists_all), is_training_video)
