"""`abn-client stream`: events from a source that may never end, in flat memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from abn_client.findings import Proposal
from abn_client.pipeline.labelling import Labels
from abn_client.pipeline.snippet_stream import stream_snippets
from abn_client.pipeline.whole_video import Pipeline
from abn_client.video.live import Event, LiveSource, RunEnd, RunStart
from abn_client.video.snippets import Group
from abn_core.config import NetworkConfig
from abn_core.formats.features import stored_precision
from abn_core.formats.results import result_entry
from abn_core.proposals.events import EventRule, Strictness, mark_events, warn_if_unproven
from abn_core.proposals.pools import open_pool
from abn_core.proposals.search import window_maps
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline, Window, plan_levels
from abn_core.stages import Arrays

_MARGIN_SNIPPETS = 2  # resampling reads a little past a window's end


class LiveProposer:
    """Runs the windows that `infer` would, each as soon as its snippets are there."""

    def __init__(self, pipeline: Pipeline, network: NetworkConfig, labels: Labels, rule: EventRule) -> None:
        self._pipeline, self._network, self._labels, self._rule = pipeline, network, labels, rule
        self._rate = pipeline.extractor.sampling.snippets_per_second
        self._levels = plan_levels(math.inf, network)
        self._upcoming, self._done = [next(level) for level in self._levels], [0] * len(self._levels)
        self._longest_seconds = max(self._upcoming[-1].end_seconds, network.time_axis.max_window_seconds or 0)
        # A proposal is final once all that could suppress it is known: those with a middle this near.
        self._rival_seconds = self._upcoming[-1].end_seconds / 2
        self._streams: Arrays = {}
        self._pool = open_pool(network, Quota(1, rule.lowest_threshold))
        self._snippets, self._dropped, self._final_until = 0, 0, -math.inf

    @property
    def delay_seconds(self) -> float:
        """The most footage that passes between a segment's middle and its being final."""
        return max(self._longest_seconds, 2.5 * self._rival_seconds) + _MARGIN_SNIPPETS / self._rate

    def _run(self, windows: Sequence[Window], timeline: Timeline) -> None:
        for window, maps in window_maps(
            self._pipeline.boundary, self._network, self._streams["feature"], timeline, windows, self._dropped
        ):
            self._pool.add(maps, window, timeline.duration_seconds)

    def _finalise(self, until_seconds: float, timeline: Timeline) -> list[Proposal]:
        if until_seconds <= self._final_until:
            return []
        best = self._pool.best()
        middles = best.segments.mean(axis=1)
        is_final = (self._final_until <= middles) & (middles < until_seconds)
        # Only rivals' places and classes matter, so the others, whose snippets may be gone, are not named from words.
        names = self._network.classes or ("",)
        rows = zip(*best.segments.T, best.scores, (names[index] for index in best.class_indices), strict=True)
        final = best.take(is_final & np.array(mark_events(rows, self._rule), bool))
        self._pool.forget_before(until_seconds - 4 * self._rival_seconds)
        self._final_until = until_seconds
        proposals = self._labels.proposals(final, self._streams.get("embedding"), timeline, self._dropped)
        return sorted(proposals, key=lambda each: each.start_seconds)

    def add(self, chunk: Arrays) -> list[Proposal]:
        spare = max(
            0, self._snippets - self._dropped - math.ceil((self.delay_seconds + self._longest_seconds) * self._rate)
        )
        self._streams = {
            name: np.concatenate([self._streams.get(name, array[:0])[spare:], array])
            for name, array in stored_precision(chunk).items()
        }
        self._snippets, self._dropped = self._snippets + len(chunk["feature"]), self._dropped + spare
        timeline = Timeline(self._snippets, self._rate, self._snippets / self._rate)
        settled_seconds, ready = (self._snippets - _MARGIN_SNIPPETS) / self._rate, []
        if settled_seconds <= self._longest_seconds:  # if it ended now, its windows would be other ones
            return []
        for index, level in enumerate(self._levels):
            while self._upcoming[index].end_seconds <= settled_seconds:
                ready.append(self._upcoming[index])
                self._upcoming[index], self._done[index] = next(level), self._done[index] + 1
        self._run(ready, timeline)
        return self._finalise(min(window.owned_seconds[0] for window in self._upcoming) - self._rival_seconds, timeline)

    def finish(self, duration_seconds: float) -> list[Proposal]:
        if not self._snippets:
            return []
        timeline = Timeline(self._snippets, self._rate, duration_seconds)
        levels = zip(plan_levels(duration_seconds, self._network), itertools.chain(self._done, [0]), strict=False)
        self._run([window for level, done in levels for window in itertools.islice(level, done, None)], timeline)
        return self._finalise(math.inf, timeline)


def _run_groups(events: Iterator[Event], ends: list[float]) -> Iterator[Group]:
    for event in events:
        if isinstance(event, RunEnd):
            ends.append(event.seconds)
            return
        assert isinstance(event, Group)
        yield event


def stream_lines(
    pipeline: Pipeline,
    source: LiveSource,
    max_window_seconds: float,
    label_names: Sequence[str] | None,
    strictness: Strictness,
) -> Iterator[dict[str, Any]]:
    network, labels = pipeline.network(max_window_seconds), pipeline.labeller.choose(label_names)
    rule = labels.event_rule(network, strictness)
    warn_if_unproven(network.calibration, strictness)
    outputs = ["feature"] if labels.embeddings is None else ["feature", "embedding"]
    events, ends = source.events(), list[float]()

    def lines(proposals: list[Proposal], offset: float) -> Iterator[dict[str, Any]]:
        for each in proposals:
            yield {"event": "proposal"} | result_entry(
                offset + each.start_seconds, offset + each.end_seconds, each.score, each.label
            )

    for start in events:
        assert isinstance(start, RunStart)
        proposer = LiveProposer(pipeline, network, labels, rule)
        if ends:
            yield {"event": "gap", "segment": [round(ends.pop(), 3), round(start.seconds, 3)], "cause": start.cause}
        else:
            yield {
                "event": "start",
                "model": pipeline.manifest.fingerprint,
                "delay_seconds": round(proposer.delay_seconds, 1),
            }
        for chunk in stream_snippets(pipeline.runner, _run_groups(events, ends), outputs, batch_groups=1):
            yield from lines(proposer.add(chunk), start.seconds)
        yield from lines(proposer.finish(ends[-1] - start.seconds), start.seconds)
    yield {"event": "end", "seconds": round(ends[-1], 3)}
