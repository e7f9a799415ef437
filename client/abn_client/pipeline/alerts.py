"""Gives each action one alert, and each alert one ending: its final segment, or a retraction."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from abn_client.findings import Proposal
from abn_core.formats.results import result_entry
from abn_core.proposals.events import is_same_action

Line = dict[str, Any]

_REMEMBERED_EVENTS = 256


class Alerts:
    """Of one source."""

    def __init__(self) -> None:
        self.labels_differ = True  # whether segments with other labels are other actions
        self._open: dict[int, Proposal] = {}  # as each was last seen
        self._final: deque[Proposal] = deque(maxlen=_REMEMBERED_EVENTS)
        self._ids = itertools.count(1)

    def _is_same(self, first: Proposal, second: Proposal) -> bool:
        spans = ((each.start_seconds, each.end_seconds) for each in (first, second))
        return (first.label == second.label or not self.labels_differ) and is_same_action(*spans)

    def _claim(self, event: Proposal, seconds: float) -> tuple[int, list[Line]]:
        """Its id, and its alert unless it has had one."""
        known = next((number for number, each in self._open.items() if self._is_same(each, event)), None)
        number = known or next(self._ids)
        self._open[number] = event
        entry = result_entry(event.start_seconds, seconds, event.score, event.label)
        start, seconds = entry.pop("segment")
        return number, [] if known else [
            {"event": "alert", "id": number} | entry | {"start": start, "seconds": seconds}
        ]

    def _new(self, events: Iterable[Proposal]) -> Iterator[Proposal]:
        return (event for event in events if not any(self._is_same(each, event) for each in self._final))

    def sighted(self, events: Iterable[Proposal], seconds: float) -> Iterator[Line]:
        for event in self._new(events):
            yield from self._claim(event, seconds)[1]

    def settled(self, events: Iterable[Proposal], final_until_seconds: float, seconds: float) -> Iterator[Line]:
        """`events` are final, and none is to come with a middle before `final_until_seconds`."""
        for event in self._new(events):
            number, late_alert = self._claim(event, seconds)
            self._final.append(self._open.pop(number))
            yield from late_alert
            entry = result_entry(event.start_seconds, event.end_seconds, event.score, event.label)
            yield {"event": "proposal", "id": number} | entry
        for number, event in list(self._open.items()):
            if event.end_seconds < final_until_seconds:
                del self._open[number]
                yield {
                    "event": "retraction",
                    "id": number,
                    "label": event.label,
                    "start": round(event.start_seconds, 3),
                }
