"""One live source's lines: its alerts and events, across gaps and changes of model."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

from abn_client.findings import Proposal
from abn_client.pipeline.alerts import Alerts, Line
from abn_client.pipeline.labelling import Labels
from abn_client.pipeline.live_proposer import LiveProposer, middle_seconds
from abn_client.pipeline.snippet_stream import stream_snippets
from abn_client.pipeline.whole_video import Pipeline
from abn_client.runners.base import ModelChangedError
from abn_client.session import Session
from abn_client.video.live import Event, LiveSource, RunEnd, RunStart
from abn_client.video.snippets import Group
from abn_core.proposals.events import Strictness
from abn_core.proposals.windows import reach_seconds
from abn_core.stages import Arrays
from abn_core.support.console import log

_HANDED_OVER_SECONDS = 8.0  # of footage that both models see, so that an action at the change is not cut
_MODEL_CHECK_SECONDS = 2.0


@dataclass(frozen=True)
class StreamRequest:
    max_window_seconds: float = 20.0
    labels: Sequence[str] | None = None
    strictness: Strictness = field(default_factory=Strictness)


class _Run:
    """Unbroken footage, whose last groups can be read again."""

    def __init__(self, start_seconds: float, events: Iterator[Event], group_seconds: float) -> None:
        self._events, self._group_seconds, self._groups = events, group_seconds, deque[Group]()
        self.start_seconds = start_seconds  # of the first group that is kept
        self.end_seconds: float | None = None

    def groups(self) -> Iterator[Group]:
        yield from list(self._groups)
        while self.end_seconds is None:
            event = next(self._events)
            if isinstance(event, RunEnd):
                self.end_seconds = event.seconds
            else:
                assert isinstance(event, Group)
                self._groups.append(event)
                yield event

    def forget_before(self, seconds: float) -> None:
        while self._groups and self.start_seconds + self._group_seconds <= seconds:
            self._groups.popleft()
            self.start_seconds += self._group_seconds


class SourceStream:
    """`on_decided` is called with the seconds of footage that each decision rests on."""

    def __init__(
        self,
        session: Session,
        source: LiveSource,
        request: StreamRequest,
        on_decided: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._session, self._source, self._request, self._on_decided = session, source, request, on_decided
        self._alerts, self._fingerprint = Alerts(), ""
        self._decided_seconds = self._handed_over_seconds = -math.inf
        self._next_check_at = time.monotonic() + _MODEL_CHECK_SECONDS

    def _should_move(self, pipeline: Pipeline) -> bool:
        if time.monotonic() < self._next_check_at:
            return False
        self._next_check_at = time.monotonic() + _MODEL_CHECK_SECONDS
        newest = self._session.newest()
        if newest is not pipeline and not self._source.suits(newest.extractor):
            log.warning("The new model takes other frames, so %s stays on the old. Restart it.", self._source.name)
            self._next_check_at = math.inf
            return False
        return newest is not pipeline

    def _settled(self, events: list[Proposal], until_seconds: float) -> Iterator[Line]:
        ours = [each for each in events if self._handed_over_seconds <= middle_seconds(each) < until_seconds]
        return self._alerts.settled(ours, until_seconds, self._decided_seconds)

    def _decide(self, proposer: LiveProposer, group: Arrays) -> Iterator[Line]:
        events = proposer.add(group)
        is_new = proposer.seconds > self._decided_seconds + 1e-6  # and not what an earlier model has judged
        self._decided_seconds = max(self._decided_seconds, proposer.seconds)
        yield from self._settled(events, proposer.final_until_seconds)
        if is_new:
            yield from self._alerts.sighted(proposer.sightings(), proposer.seconds)
            self._on_decided(proposer.seconds)

    def _follow(
        self, run: _Run, pipeline: Pipeline, labels: Labels, proposer: LiveProposer
    ) -> Generator[Line, None, bool]:
        """Returns whether it reached the end of the run; if not, another model is to go on."""
        outputs, group = pipeline.available(["feature", *labels.streams]), pipeline.extractor.group_snippets
        with closing(stream_snippets(pipeline.runner, run.groups(), outputs, self._source.is_waiting)) as chunks:
            for chunk in chunks:
                # A group at a time, so that the alerts do not depend on how the footage was batched.
                for at in range(0, len(chunk["feature"]), group):
                    yield from self._decide(proposer, {name: array[at : at + group] for name, array in chunk.items()})
                run.forget_before(self._decided_seconds - _HANDED_OVER_SECONDS)
                if self._should_move(pipeline):
                    return False
        assert run.end_seconds is not None
        proposer.run_to_the_end(run.end_seconds)
        yield from self._settled(proposer.finish(run.end_seconds), math.inf)
        return True

    def _hand_over(self, proposer: LiveProposer) -> Iterator[Line]:
        """The old model decides up to the middle of the footage that both see, and the new one from there."""
        with suppress(ModelChangedError):  # it is gone, so only the windows that have run count
            proposer.run_to_the_end(proposer.seconds)
        until_seconds = max(self._handed_over_seconds, self._decided_seconds - _HANDED_OVER_SECONDS / 2)
        yield from self._settled(proposer.finish(proposer.seconds), until_seconds)
        self._handed_over_seconds = until_seconds

    def _on_one_model(self, run: _Run, pipeline: Pipeline) -> Generator[Line, None, bool]:
        if not self._source.suits(pipeline.extractor):
            raise ModelChangedError("The new model takes other frames, and the old one is gone. Restart the stream.")
        network = pipeline.network(self._request.max_window_seconds)
        labels = pipeline.labeller.choose(self._request.labels)
        rule = labels.event_rule(network, self._request.strictness)
        proposer = LiveProposer(pipeline, network, labels, rule, run.start_seconds)
        self._alerts.labels_differ = labels.tell_actions_apart
        if pipeline.manifest.fingerprint != self._fingerprint:
            change = {"event": "model", "seconds": round(max(self._decided_seconds, run.start_seconds), 3)}
            yield (change if self._fingerprint else {"event": "start"}) | {
                "model": pipeline.manifest.fingerprint,
                "delay_seconds": round(proposer.delay_seconds, 1),
                "longest_seconds": round(reach_seconds(network), 1),
            }
            self._fingerprint = pipeline.manifest.fingerprint
        try:
            if (yield from self._follow(run, pipeline, labels, proposer)):
                return True
        except ModelChangedError:
            self._session.replace(pipeline)
            if self._session.pipeline.manifest.fingerprint == self._fingerprint:
                raise  # a server whose graphs are not those of its manifest
        yield from self._hand_over(proposer)
        return False

    def stop(self) -> None:
        """From any thread."""
        self._source.stop()

    def lines(self) -> Generator[Line, None, None]:
        end_seconds = None
        with closing(self._source.events()) as events:
            for start in events:
                assert isinstance(start, RunStart)
                if end_seconds is not None:
                    missed = [round(end_seconds, 3), round(start.seconds, 3)]
                    yield {"event": "gap", "segment": missed, "cause": start.cause}
                run, is_over = _Run(start.seconds, events, self._source.group_seconds), False
                while not is_over:
                    with self._session.held() as pipeline:
                        is_over = yield from self._on_one_model(run, pipeline)
                end_seconds = run.end_seconds
        yield {"event": "end", "seconds": round(end_seconds or 0, 3)}
