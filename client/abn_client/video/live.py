"""Sources without a known end: a pipe, a growing file or a URL."""

import math
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from abn_client.video.container import open_container, open_file
from abn_client.video.network import open_url
from abn_client.video.reader import VideoReader, open_video
from abn_client.video.snippets import Group, SnippetSampler
from abn_core.config import ExtractorConfig
from abn_core.errors import AbnError, UsageError, VideoError
from abn_core.stages import frame_shapes
from abn_core.support.console import log

_SCHEMES = ("http", "https", "rtsp", "rtsps")
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class LiveOptions:
    follow_seconds: float | None = None  # a file: wait this long for it to grow
    reconnect_seconds: float = 30.0
    max_lag_seconds: float = 30.0
    is_live: bool = False  # treat a pipe or a file as unable to wait, as a camera is
    frames_per_second: float | None = None  # of a bare stream
    authority: Path | None = None  # the certificates to trust, instead of this machine's


@dataclass(frozen=True)
class RunStart:
    """Unbroken footage begins; what lies between the last run's end and here was missed."""

    seconds: float
    cause: str


@dataclass(frozen=True)
class RunEnd:
    seconds: float


Event = RunStart | Group | RunEnd


class _GrowingFile:
    """Has no `seek`, so FFmpeg reads it as a pipe and never trusts its present size."""

    def __init__(self, file: BinaryIO, wait_seconds: float, stopping: threading.Event) -> None:
        self._file, self._wait_seconds, self._stopping = file, wait_seconds, stopping

    def read(self, size: int) -> bytes:
        deadline = time.monotonic() + self._wait_seconds
        while not (data := self._file.read(size)) and time.monotonic() < deadline:
            if self._stopping.wait(_POLL_SECONDS):
                break
        self._wait_seconds = self._wait_seconds if data else 0
        return data


class LiveSource:
    """Decodes on a thread of its own into a bounded queue. A live source that outruns the model loses footage."""

    def __init__(self, location: str, extractor: ExtractorConfig, options: LiveOptions) -> None:
        self._location, self._extractor, self._options = location, extractor, options
        self._is_url, self._is_live = "://" in location, options.is_live
        self.name = "standard input" if location == "-" else location
        if self._is_url:
            parts = urlsplit(location)
            if parts.scheme not in _SCHEMES:
                raise UsageError(f"A stream's URL starts with one of: {', '.join(_SCHEMES)}.")
            # Messages name only the host: cameras keep secrets before it, in the path and in the query.
            host = re.split("[/?#]", location.partition("://")[2].rpartition("@")[2])[0]
            self.name = f"{parts.scheme}://{host}"
        self._rate = extractor.sampling.snippets_per_second
        self.group_seconds = extractor.group_snippets / self._rate
        self._capacity = max(2, math.ceil(options.max_lag_seconds / self.group_seconds))
        self._events: deque[Event | Exception | None] = deque()
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._seconds, self._last_frame_at = 0.0, time.monotonic()

    def suits(self, extractor: ExtractorConfig) -> bool:
        """Whether its groups hold the frames that this extractor takes."""
        ours = self._extractor
        return (ours.sampling, frame_shapes(ours)) == (extractor.sampling, frame_shapes(extractor))

    def is_waiting(self) -> bool:
        return not self._events

    @contextmanager
    def _opened(self) -> Iterator[VideoReader]:
        path = Path(self._location)
        with ExitStack() as stack:
            if self._is_url:
                container = open_url(self._location, self.name, self._options.authority)
                self._is_live |= container.duration is None and (container.size or 0) <= 0
            elif self._location == "-":
                container = open_container(_GrowingFile(sys.stdin.buffer.raw, 0, self._stopping), self.name)  # type: ignore[union-attr]
            elif path.is_fifo() or self._options.follow_seconds:
                file = stack.enter_context(path.open("rb", buffering=0) if path.exists() else open_file(path))
                container = open_container(
                    _GrowingFile(file, self._options.follow_seconds or 0, self._stopping), self.name
                )
            else:
                yield stack.enter_context(open_video(path, self._options.frames_per_second))
                return
            rate = self._options.frames_per_second
            yield VideoReader(stack.enter_context(container), self.name, frames_per_second=rate, is_prompt=True)

    def _put(self, event: Event | Exception | None) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_live or len(self._events) < self._capacity or self._stopping.is_set()
            )
            self._events.append(event)
            self._changed.notify_all()

    def _read(self, video: VideoReader, cause: str) -> None:
        sampler, origin, snippets, is_in_run = SnippetSampler(self._extractor), None, 0, False
        try:
            for group in sampler.groups(video.frames(sampler.is_wanted)):
                if self._stopping.is_set():
                    return
                if origin is None:  # a new connection has a new clock, so the wall clock bridges the gap
                    origin = self._seconds + (time.monotonic() - self._last_frame_at if cause else 0)
                seconds, self._last_frame_at = origin + snippets / self._rate, time.monotonic()
                if is_in_run and self._is_live and len(self._events) >= self._capacity:
                    self._put(RunEnd(seconds))
                    is_in_run, cause = False, "the model fell behind"
                elif not is_in_run and (not snippets or len(self._events) <= self._capacity // 2):
                    self._put(RunStart(seconds, cause))
                    is_in_run = True
                if is_in_run:
                    self._put(group)
                snippets += group.snippets
        finally:
            if origin is not None:
                self._seconds = origin + min(video.duration_seconds, (snippets + 0.5) / self._rate)
                if not is_in_run:
                    self._put(RunStart(self._seconds, cause))
                self._put(RunEnd(self._seconds))

    def _read_until_gone(self) -> None:
        with self._opened() as video:
            self._read(video, cause="")
        if not (self._is_url and self._is_live):
            if video.damage:
                raise VideoError(f"{video.damage}. The proposals cover only what could be read.")
            return
        log.warning("%s broke off at %.1f s; reconnecting.", self.name, self._seconds)
        pause_seconds = _POLL_SECONDS
        while time.monotonic() - self._last_frame_at < self._options.reconnect_seconds and not self._stopping.wait(
            pause_seconds
        ):
            try:
                with self._opened() as video:
                    self._read(video, cause="the connection was lost")
                pause_seconds = _POLL_SECONDS
            except AbnError:
                pause_seconds = min(2 * pause_seconds, 2.0)
        raise VideoError(
            f"{self.name} has been gone for {self._options.reconnect_seconds:g} s. Check it, or raise --reconnect."
        )

    def _work(self) -> None:
        try:
            self._read_until_gone()
            self._put(None)
        except Exception as error:
            self._put(error)

    def stop(self) -> None:
        """From any thread. `events` then fails, at once even if the source has stalled."""
        self._stopping.set()
        self._put(VideoError(f"{self.name} was stopped."))

    def events(self) -> Generator[Event, None, None]:
        threading.Thread(target=self._work, daemon=True).start()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._events)
                    event = self._events.popleft()
                    self._changed.notify_all()
                if isinstance(event, Exception):
                    raise event
                if event is None:
                    return
                yield event
        finally:
            self.stop()
