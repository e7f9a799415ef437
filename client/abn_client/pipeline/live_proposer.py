"""Finds events in footage that is still arriving, in flat memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from abn_client.findings import Proposal
from abn_client.pipeline.labelling import Labels
from abn_client.pipeline.whole_video import Pipeline
from abn_core.config import NetworkConfig
from abn_core.formats.features import stored_precision
from abn_core.proposals.events import EventRule, mark_events
from abn_core.proposals.pools import Pool, open_pool
from abn_core.proposals.search import window_maps
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline, Window, longest_window_seconds, plan_levels, trailing_windows
from abn_core.stages import Arrays
from abn_core.words.steering import Footage, word_streams

_MARGIN_SNIPPETS = 2  # resampling reads a little past a window's end
_RIVAL_CHAIN = 4  # how many rivals back a suppression is still followed
_JUST_OVER_SECONDS, _JUST_OVER_SHARE = 3.0, 0.25  # the second is of the action's length


def middle_seconds(proposal: Proposal) -> float:
    return (proposal.start_seconds + proposal.end_seconds) / 2


class LiveProposer:
    """Runs the windows that `infer` would, each as soon as its snippets are there. Its times start from `offset`."""

    def __init__(
        self, pipeline: Pipeline, network: NetworkConfig, labels: Labels, rule: EventRule, offset_seconds: float = 0
    ) -> None:
        self._pipeline, self._network, self._labels, self._rule = pipeline, network, labels, rule
        self._rate, self._offset_seconds = pipeline.extractor.sampling.snippets_per_second, offset_seconds
        self._levels = plan_levels(math.inf, network)
        self._upcoming, self._done = [next(level) for level in self._levels], [0] * len(self._levels)
        coarsest, self._longest_seconds = self._upcoming[-1], longest_window_seconds(network)
        # A proposal is final once all that could suppress it is known: those with a middle this near.
        self._rival_seconds = min(coarsest.end_seconds, coarsest.max_length_seconds) / 2
        self._quota = Quota(1, rule.lowest_threshold)
        self._pool = self._new_pool()
        self._streams: Arrays = {}
        self._snippets, self._dropped, self._final_until = 0, 0, -math.inf
        # The most footage that passes between a segment's middle and its being final.
        self.delay_seconds = max(self._longest_seconds, coarsest.owned_seconds[1] + self._rival_seconds)
        self.delay_seconds += _MARGIN_SNIPPETS / self._rate

    @property
    def seconds(self) -> float:
        """The end of the footage so far."""
        return self._offset_seconds + self._snippets / self._rate

    @property
    def final_until_seconds(self) -> float:
        """No event with an earlier middle is still to come."""
        return self._offset_seconds + self._final_until

    def _new_pool(self) -> Pool:
        return open_pool(*self._labels.asked_of_head(self._network, self._quota))

    def _timeline(self, duration_seconds: float | None = None) -> Timeline:
        return Timeline(self._snippets, self._rate, duration_seconds or self._snippets / self._rate)

    def _run(self, windows: Sequence[Window], timeline: Timeline, pool: Pool) -> None:
        for window, maps in window_maps(
            self._pipeline.boundary, self._network, self._streams["feature"], timeline, windows, self._dropped
        ):
            pool.add(maps, window, timeline.duration_seconds)

    def _events(self, pool: Pool, timeline: Timeline) -> list[Proposal]:
        """In order of time."""
        footage = Footage(self._streams, timeline, self._pipeline.extractor, self._dropped)
        longest_seconds = self._network.time_axis.max_segment_seconds
        proposals = self._labels.proposals(pool.best(), footage, self._quota, longest_seconds)
        rows = ((each.start_seconds, each.end_seconds, each.score, each.label) for each in proposals)
        events = sorted(
            itertools.compress(proposals, mark_events(rows, self._rule)), key=lambda each: each.start_seconds
        )
        offset = self._offset_seconds
        return [
            replace(each, start_seconds=offset + each.start_seconds, end_seconds=offset + each.end_seconds)
            for each in events
        ]

    def _finalise(self, until_seconds: float, timeline: Timeline) -> list[Proposal]:
        if until_seconds <= self._final_until:
            return []
        events, since_seconds = self._events(self._pool, timeline), self.final_until_seconds
        self._pool.forget_before(until_seconds - _RIVAL_CHAIN * self._rival_seconds)
        self._final_until = until_seconds
        return [each for each in events if since_seconds <= middle_seconds(each) < self.final_until_seconds]

    def _keep(self, chunk: Arrays) -> None:
        kept_seconds = self.delay_seconds + (_RIVAL_CHAIN + 1) * self._rival_seconds
        spare = max(0, self._snippets - self._dropped - math.ceil(kept_seconds * self._rate))
        spare -= spare % self._pipeline.extractor.group_snippets
        self._streams = {
            name: np.concatenate([self._streams.get(name, array[:0])[spare:], array])
            for name, array in word_streams(stored_precision(chunk)).items()
        }
        self._snippets, self._dropped = self._snippets + len(chunk["feature"]), self._dropped + spare

    def add(self, chunk: Arrays) -> list[Proposal]:
        """Returns the events that have become final."""
        self._keep(chunk)
        settled_seconds, ready = (self._snippets - _MARGIN_SNIPPETS) / self._rate, []
        if settled_seconds <= self._longest_seconds:  # if it ended now, its windows would be other ones
            return []
        for index, level in enumerate(self._levels):
            while self._upcoming[index].end_seconds <= settled_seconds:
                ready.append(self._upcoming[index])
                self._upcoming[index], self._done[index] = next(level), self._done[index] + 1
        self._run(ready, self._timeline(), self._pool)
        known_until = min(window.owned_seconds[0] for window in self._upcoming)
        return self._finalise(known_until - self._rival_seconds, self._timeline())

    def sightings(self) -> list[Proposal]:
        """The events that are under way or just over, by the footage so far."""
        timeline, pool = self._timeline(), self._new_pool()
        self._run(trailing_windows(timeline.duration_seconds, self._network), timeline, pool)
        return [
            each
            for each in self._events(pool, timeline)
            if self.seconds - each.end_seconds
            <= _JUST_OVER_SECONDS + _JUST_OVER_SHARE * (each.end_seconds - each.start_seconds)
        ]

    def run_to_the_end(self, end_seconds: float) -> None:
        """Runs the windows that are left, as the footage ends there."""
        if self._snippets:
            timeline = self._timeline(end_seconds - self._offset_seconds)
            levels = plan_levels(timeline.duration_seconds, self._network)
            pairs = zip(levels, itertools.chain(self._done, [0]), strict=False)
            windows = [window for level, done in pairs for window in itertools.islice(level, done, None)]
            self._run(windows, timeline, self._pool)

    def finish(self, end_seconds: float) -> list[Proposal]:
        """The last events, from the windows that have run."""
        return self._finalise(math.inf, self._timeline(end_seconds - self._offset_seconds)) if self._snippets else []
