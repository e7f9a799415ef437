"""What one video contributes to an output."""

from dataclasses import dataclass

from abn_client.result import Proposal, Result


@dataclass(frozen=True)
class Listing:
    key: str
    result: Result
    proposals: list[Proposal]


def clock(seconds: float, decimals: int = 1, with_hours: bool = False) -> str:
    minutes, ticks = divmod(round(seconds * 10**decimals), 60 * 10**decimals)
    hours, minutes = divmod(minutes, 60)
    rest = f"{ticks / 10**decimals:0{3 + decimals}.{decimals}f}"
    return (
        f"{hours:02}:{minutes:02}:{rest}"
        if with_hours
        else f"{hours}:{minutes:02}:{rest}"
        if hours
        else f"{minutes}:{rest}"
    )
