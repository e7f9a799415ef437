"""The output formats, and which proposals each one lists."""

import csv
import html
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from abn_client.findings import Findings, Proposal
from abn_client.outputs.elan import EAF_KIND, render_eaf
from abn_client.outputs.label_studio import TASKS_KIND, render_tasks, save_labelling_config
from abn_client.outputs.listing import Listing, clock, label_or_default
from abn_core.errors import UsageError
from abn_core.formats.annotations.spreadsheet import CSV_COLUMNS
from abn_core.formats.results import RESULTS_KIND, RESULTS_SIGNATURE, describe_run, result_entry, results_json
from abn_core.formats.video_names import VideoFacts
from abn_core.support.console import printable
from abn_core.support.tables import as_cell

_TIMELINE_CHARACTERS = 32
_TABLE_HEADING = "start       end  score  timeline"


@dataclass(frozen=True)
class Format:
    render: Callable[[list[Listing]], str]
    kind: re.Pattern[bytes]  # how its files begin
    media_type: str = "text/plain"
    lists_all: bool = False
    is_per_video: bool = False
    is_one_document: bool = False  # so it cannot be printed a video at a time
    file_prefix: str = ""
    shows_near_misses: bool = False  # so it needs the best hundred proposals, though it lists events
    save_companion: Callable[[list[Listing], Path | None], None] | None = None  # what goes with the file

    def content(self, listings: list[Listing]) -> bytes:
        return (self.file_prefix + self.render(listings)).encode(errors="backslashreplace")


def _table_line(result: Findings, proposal: Proposal, text: str) -> str:
    scale = _TIMELINE_CHARACTERS / result.duration_seconds
    first = min(_TIMELINE_CHARACTERS - 1, round(proposal.start_seconds * scale))
    last = max(first + 1, round(proposal.end_seconds * scale))
    bar = "·" * first + "█" * (last - first) + "·" * (_TIMELINE_CHARACTERS - last)
    span = f"{clock(proposal.start_seconds):>9} {clock(proposal.end_seconds):>9}"
    return f"{span}   {proposal.score:.2f}  {bar}  {printable(text)}".rstrip()


def _table_block(title: str, last_heading: str, lines: list[str], listings: list[Listing]) -> str:
    best = max((each.score for listing in listings for each in listing.result.proposals), default=0)
    lines = lines or [f"    No event; the best proposal scores {best:.2f}. --top-k 10 lists the best anyway."]
    heading = f"    {_TABLE_HEADING}{' ' * (_TIMELINE_CHARACTERS - 6)}{last_heading}"
    return "\n".join([title, heading, *lines, "", ""])


def _table(listings: list[Listing]) -> str:
    blocks = []
    for listing in listings:
        result = listing.result
        title = f"{printable(listing.key)}  ({clock(result.duration_seconds)}{', incomplete' if result.damage else ''})"
        lines = [_table_line(result, each, each.label or "") for each in listing.proposals]
        blocks.append(_table_block(title, "label", lines, [listing]))
    return "".join(blocks)


def _best_moments(listings: list[Listing], count: int | None) -> list[tuple[Listing, Proposal]]:
    moments = [(listing, each) for listing in listings for each in listing.proposals]
    return sorted(moments, key=lambda moment: -moment[1].score)[:count]


def _ranked_table(count: int | None, listings: list[Listing]) -> str:
    lines = [_table_line(listing.result, each, listing.key) for listing, each in _best_moments(listings, count)]
    return _table_block(f"The best moments of {len(listings)} videos", "video", lines, listings)


def _ranked_csv(count: int | None, listings: list[Listing]) -> str:
    return _csv([replace(listing, proposals=[each]) for listing, each in _best_moments(listings, count)])


def _entries(listing: Listing) -> list[dict[str, Any]]:
    events = {id(each) for each in listing.result.events}
    return [
        result_entry(each.start_seconds, each.end_seconds, each.score, each.label, id(each) in events)
        for each in listing.proposals
    ]


def _json(listings: list[Listing]) -> str:
    results = {listing.key: _entries(listing) for listing in listings}
    damaged = {listing.key: listing.result.damage for listing in listings if listing.result.damage}
    is_known = any(listing.is_training_video is not None for listing in listings)
    trained = [listing.key for listing in listings if listing.is_training_video] if is_known else None
    facts = {each.key: VideoFacts(each.result.duration_seconds, each.result.frames_per_second) for each in listings}
    described = describe_run((listing.result.fingerprint for listing in listings), facts, trained)
    return results_json(results, described | {"incomplete": damaged} if damaged else described)


def version_1_json(listings: list[Listing]) -> str:
    """Without events or the model's name: only to tell whether a stored file was edited."""
    results = {
        listing.key: [{key: value for key, value in entry.items() if key != "event"} for entry in _entries(listing)]
        for listing in listings
    }
    return results_json(results, {})


def _csv(listings: list[Listing]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # quoted, as some locales split cells at semicolons
    text.write(",".join(CSV_COLUMNS) + "\r\n")
    for listing in listings:
        if not listing.proposals:
            writer.writerow([as_cell(listing.key), *[""] * (len(CSV_COLUMNS) - 1)])
        for each in listing.proposals:
            entry = result_entry(each.start_seconds, each.end_seconds, each.score, each.label)
            share = "" if each.label_score is None else round(each.label_score, 4)
            writer.writerow([as_cell(listing.key), *entry["segment"], as_cell(each.label or ""), entry["score"], share])
    return text.getvalue()


def _vtt(listings: list[Listing]) -> str:
    cues = [
        f"{clock(each.start_seconds, 3, with_hours=True)} --> {clock(each.end_seconds, 3, with_hours=True)}\n"
        f"{html.escape(printable(label_or_default(each)), quote=False)} ({each.score:.2f})\n"
        for each in sorted(listings[0].proposals, key=lambda each: each.start_seconds)
    ]
    return "\n".join([f"WEBVTT - {RESULTS_SIGNATURE}\n", *cues])


def _html(listings: list[Listing]) -> str:
    from abn_client.outputs.result_page import render_page

    return render_page(listings[0])


FORMATS = {
    "table": Format(_table, re.compile(rb".*\n +" + _TABLE_HEADING.encode())),
    "json": Format(_json, RESULTS_KIND, "application/json", lists_all=True, is_one_document=True),
    # Excel reads a file as UTF-8 only behind a byte order mark.
    "csv": Format(
        _csv,
        re.compile(rb"(\xef\xbb\xbf)?" + ",".join(CSV_COLUMNS).encode()),
        "text/csv",
        is_one_document=True,
        file_prefix="\ufeff",
    ),
    "vtt": Format(_vtt, re.compile(f"WEBVTT - {RESULTS_SIGNATURE}".encode()), "text/vtt", is_per_video=True),
    "html": Format(
        _html,
        re.compile(f'(?s)<!doctype html>.*"generator" content="{RESULTS_SIGNATURE}'.encode()),
        "text/html",
        is_per_video=True,
        shows_near_misses=True,
    ),
    "eaf": Format(render_eaf, EAF_KIND, "application/xml", is_per_video=True),
    "label-studio": Format(
        render_tasks,
        TASKS_KIND,
        "application/json",
        is_one_document=True,
        shows_near_misses=True,
        save_companion=save_labelling_config,
    ),
}


def across_videos(name: str, count: int | None) -> Format:
    """For a query. What people read becomes one ranking of all the videos, of at most `count` rows."""
    render = {"table": _ranked_table, "csv": _ranked_csv}.get(name)
    return replace(FORMATS[name], render=partial(render, count), is_one_document=True) if render else FORMATS[name]


def format_name(given: str | None, output: Path | None) -> str:
    if given is not None and given not in FORMATS:
        raise UsageError(f"Unknown format {given!r}. The formats are {', '.join(FORMATS)}.")
    suffix = output.suffix[1:].lower() if output else ""
    return given or (suffix if suffix in FORMATS else "table")
