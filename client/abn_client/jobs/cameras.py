"""`abn-client stream`: any number of live sources at once, on one model."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial

from abn_client.jobs.streaming import SourceStream, StreamRequest
from abn_client.pipeline.alerts import Line
from abn_client.session import Session
from abn_client.video.live import LiveOptions, LiveSource
from abn_core.errors import AbnError, UsageError
from abn_core.proposals.events import warn_if_unproven
from abn_core.support.console import log

_WAITING_LINES = 1024  # beyond these the sources wait for the reader, and live ones then report a gap


def _source_names(locations: Sequence[str], names: Sequence[str]) -> list[str]:
    """Not the locations themselves, as a camera's URL holds its password."""
    if locations.count("-") > 1:
        raise UsageError("Standard input can be only one of the sources.")
    if names and not len(names) == len(set(names)) == len(locations):
        raise UsageError(f"Give one --name for each of the {len(locations)} sources, all different, or none.")
    return list(names) or [str(number) for number in range(1, len(locations) + 1)]


def _side_by_side(streams: dict[str, SourceStream]) -> Generator[Line, None, None]:
    """Each on a thread of its own, so that one that stalls or fails holds up no other."""
    lines: queue.Queue[Line | Exception | None] = queue.Queue(_WAITING_LINES)
    is_wanted, failed = True, []

    def follow(name: str) -> None:
        try:
            for line in streams[name].lines():
                if not is_wanted:
                    break
                lines.put(line | {"source": name})
        except AbnError as error:
            if is_wanted:
                log.error("Source %s: %s", name, error)
            failed.append(name)
            lines.put({"event": "error", "cause": str(error), "source": name})
        except Exception as error:
            lines.put(error)
        finally:
            lines.put(None)

    for name in streams:
        threading.Thread(target=follow, args=(name,), daemon=True).start()
    try:
        for _ in streams:
            for line in iter(lines.get, None):
                if isinstance(line, Exception):
                    raise line
                yield line
    finally:
        is_wanted = False
        for stream in streams.values():
            stream.stop()
    if failed:
        raise AbnError(f"{len(failed)} of {len(streams)} sources failed; the causes are above.")


def stream_lines(
    session: Session,
    locations: Sequence[str],
    request: StreamRequest,
    options: LiveOptions,
    names: Sequence[str] = (),
    on_decided: Callable[[str, float], None] = lambda *_: None,
) -> Generator[Line, None, None]:
    """Each line names its source. `on_decided` gets that name, and the seconds of footage that were judged."""
    pipeline, streams = session.pipeline, {}
    network = pipeline.network()
    pipeline.labeller.choose(request.labels).event_rule(network, request.strictness)  # fails before any source opens
    warn_if_unproven(network.calibration, request.strictness)
    for name, location in zip(_source_names(locations, names), locations, strict=True):
        source = LiveSource(location, pipeline.extractor, options)
        streams[name] = SourceStream(session, source, request, partial(on_decided, name))
    if len(streams) > 1:
        yield from _side_by_side(streams)
    else:
        with closing(streams[name].lines()) as lines:
            yield from (line | {"source": name} for line in lines)
