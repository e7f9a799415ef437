"""What one video contributes to an output."""

from dataclasses import dataclass

from abn_client.result import Proposal, Result


@dataclass(frozen=True)
class Listing:
    key: str
    result: Result
    proposals: list[Proposal]
    is_training_video: bool | None = None  # None if the model does not record them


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

    def chosen(self, result: Result, lists_all: bool) -> list[Proposal]:
        if (lists_all or self.is_count_given) and not self.only_events:
            return [each for each in result.proposals if each.score >= (self.min_score or 0)]
        events = result.highlights(self.min_score)
        return sorted(events, key=lambda each: -each.score) if self.is_ranking or lists_all else events
