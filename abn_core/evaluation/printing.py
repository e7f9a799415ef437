"""An evaluation as text."""

from dataclasses import asdict
from typing import Any

from abn_core.evaluation.event_scores import FIGURES, ClassScores, Estimate, EventScores
from abn_core.evaluation.scoring import Evaluation
from abn_core.support.console import printable

_HEADINGS = ("class", "segments", "events", "AP", "precision", "recall", "F1", "false/hour", "start s", "end s")
EVENTS_NOTE = "Events at tIoU 0.5, with 95% intervals over videos. The last two columns are mean errors."


def class_name(label: str) -> str:
    return printable(label) or "(no label)"


def _cell(estimate: Estimate, decimals: int) -> str:
    if estimate.value is None:
        return "-"
    interval = "" if estimate.low is None else f" ({estimate.low:.{decimals}f}-{estimate.high:.{decimals}f})"
    return f"{estimate.value:.{decimals}f}{interval}"


def event_rows(scores: EventScores) -> list[list[str]]:
    """Headings, each class, and all together where there are several."""
    named = [(class_name(label), each) for label, each in scores.classes.items()]
    rows = [list(_HEADINGS)]
    for name, each in [*named, ("all", scores.overall)] if len(named) > 1 else named:
        cells = [_cell(each.figures[figure], 2 if figure.endswith("seconds") else 0) for figure in FIGURES]
        rows.append([name, str(each.segments), str(each.events), *cells])
    return rows


def as_table(result: Evaluation) -> str:
    beside = f"  ({result.caveat})" if result.caveat else ""
    lines = [f"{name:<12}{value:7.2f}{beside}" for name, value in result.scores.items()]
    if result.events:
        rows = event_rows(result.events)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", EVENTS_NOTE + beside, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines)


def _plain(scores: ClassScores) -> dict[str, Any]:
    figures = {name: asdict(each) for name, each in scores.figures.items()}
    return {"segments": scores.segments, "events": scores.events} | figures


def as_dict(result: Evaluation) -> dict[str, Any]:
    document: dict[str, Any] = dict(result.scores)
    if result.events:
        classes = {label: _plain(each) for label, each in result.events.classes.items()}
        document["events"] = {"overall": _plain(result.events.overall), "classes": classes}
    return document | ({"caveat": result.caveat} if result.caveat else {})
