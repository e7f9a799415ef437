"""The output formats, and which proposals each one lists."""

import csv
import html
import io
from collections.abc import Callable
from dataclasses import dataclass

from abn_client.outputs.listing import Listing, clock
from abn_client.result import Proposal, Result
from abn_core.formats.results import RESULTS_SIGNATURE, result_entry, results_json
from abn_core.support.console import printable

_TIMELINE_CHARACTERS = 32
_CSV_COLUMNS = ("video", "start", "end", "label", "score", "label_score")
_TABLE_HEADING = "start       end  score  timeline"


@dataclass(frozen=True)
class Format:
    render: Callable[[list[Listing]], str]
    signature: bytes  # by which we know a file as ours to replace
    lists_all: bool = False
    is_per_video: bool = False
    file_prefix: str = ""


@dataclass(frozen=True)
class Selection:
    """Programs get every proposal. People get the confident, distinct ones, unless they ask for more."""

    min_score: float | None = None
    is_count_given: bool = False
    is_ranking: bool = False

    def chosen(self, result: Result, lists_all: bool) -> list[Proposal]:
        if lists_all or self.is_count_given:
            return [each for each in result.proposals if each.score >= (self.min_score or 0)]
        highlights = result.highlights(self.min_score)
        return sorted(highlights, key=lambda each: -each.score) if self.is_ranking else highlights

    def listing(self, key: str, result: Result, output_format: Format) -> Listing:
        return Listing(key, result, self.chosen(result, output_format.lists_all))


def _table(listings: list[Listing]) -> str:
    lines = []
    for listing in listings:
        result = listing.result
        lines += [f"{printable(listing.key)}  ({clock(result.duration_seconds)}{', incomplete' * bool(result.damage)})"]
        lines += [f"    {_TABLE_HEADING}{' ' * (_TIMELINE_CHARACTERS - 6)}label"]
        for each in listing.proposals:
            first = min(
                _TIMELINE_CHARACTERS - 1, round(each.start_seconds / result.duration_seconds * _TIMELINE_CHARACTERS)
            )
            last = max(first + 1, round(each.end_seconds / result.duration_seconds * _TIMELINE_CHARACTERS))
            bar = "·" * first + "█" * (last - first) + "·" * (_TIMELINE_CHARACTERS - last)
            span = f"{clock(each.start_seconds):>9} {clock(each.end_seconds):>9}"
            lines += [f"{span}   {each.score:.2f}  {bar}  {printable(each.label or '')}"]
        if not listing.proposals:
            best = max((each.score for each in result.proposals), default=0)
            lines += [f"    No confident segment; the best scores {best:.2f}. --top-k 10 lists the best anyway."]
        lines += [""]
    return "".join(line.rstrip() + "\n" for line in lines)


def _json(listings: list[Listing]) -> str:
    results = {
        listing.key: [
            result_entry(each.start_seconds, each.end_seconds, each.score, each.label) for each in listing.proposals
        ]
        for listing in listings
    }
    damaged = {listing.key: listing.result.damage for listing in listings if listing.result.damage}
    return results_json(results, {"incomplete": damaged} if damaged else None)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r") else cell


def _csv(listings: list[Listing]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # quoted, as some locales split cells at semicolons
    text.write(",".join(_CSV_COLUMNS) + "\r\n")
    for listing in listings:
        for each in listing.proposals:
            entry = result_entry(each.start_seconds, each.end_seconds, each.score, each.label)
            share = "" if each.label_score is None else round(each.label_score, 4)
            writer.writerow(
                [_as_text(listing.key), *entry["segment"], _as_text(each.label or ""), entry["score"], share]
            )
    return text.getvalue()


def _vtt(listings: list[Listing]) -> str:
    cues = [
        f"{clock(each.start_seconds, 3, with_hours=True)} --> {clock(each.end_seconds, 3, with_hours=True)}\n"
        f"{html.escape(printable(each.label or 'action'), quote=False)} ({each.score:.2f})\n"
        for each in sorted(listings[0].proposals, key=lambda each: each.start_seconds)
    ]
    return "\n".join([f"WEBVTT - {RESULTS_SIGNATURE}\n", *cues])


def _html(listings: list[Listing]) -> str:
    from abn_client.outputs.result_page import render_page

    return render_page(listings[0])


FORMATS = {
    "table": Format(_table, _TABLE_HEADING.encode()),
    "json": Format(_json, RESULTS_SIGNATURE.encode(), lists_all=True),
    # Excel reads a file as UTF-8 only behind a byte order mark.
    "csv": Format(_csv, ",".join(_CSV_COLUMNS).encode(), lists_all=True, file_prefix="\ufeff"),
    "vtt": Format(_vtt, RESULTS_SIGNATURE.encode(), is_per_video=True),
    "html": Format(_html, RESULTS_SIGNATURE.encode(), is_per_video=True),
}
