"""Decodes a video into frames stamped with the seconds that a player shows."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer

from abn_client.video.clock import UnbrokenClock
from abn_client.video.container import (
    PICTURE_STREAMS,
    check_duration,
    last_seconds,
    nvdec,
    open_container,
    open_file,
    size_limit,
    still_streams,
    video_stream,
)
from abn_client.video.integrity import has_read_all_but_padding, structural_fault
from abn_core.errors import UsageError, VideoError
from abn_core.limits import MAX_DURATION_SECONDS
from abn_core.support.console import log

_REORDER_PACKETS = 17  # H.264 and HEVC hold back at most 16 frames
_JOIN_PACKETS = 3
_USUAL_RATE = 25
_SKIPPING_CODECS = ("h264", "hevc")
_HARDWARE_FROM_PIXELS = 1280 * 720  # a smaller picture is decoded sooner than it is fetched from a GPU
_NO_TIMESTAMPS, _CLOCK_MAY_JUMP = 0x80, 0x200  # AVFMT_NOTIMESTAMPS and AVFMT_TS_DISCONT

SpanFilter = Callable[[float, float], bool]


@dataclass(frozen=True)
class ShownFrame:
    """A frame that is on screen from `start_seconds` until `end_seconds`."""

    frame: av.VideoFrame
    start_seconds: float
    end_seconds: float
    is_last: bool


class VideoReader:
    def __init__(
        self,
        container: InputContainer,
        name: str,
        file: BinaryIO | None = None,
        frames_per_second: float | None = None,
        stills: Collection[int] = (),
        is_prompt: bool = False,
    ) -> None:
        """`frames_per_second` applies to a bare stream, which has no timestamps.

        A reader that `is_prompt` holds no frames back, where others do to skip some or to decode several at once.
        """
        self.container, self.name, self._file, self._is_prompt = container, name, file, is_prompt
        self.stream = video_stream(container, name, stills)
        self.stream.thread_type = "SLICE" if is_prompt else "AUTO"
        self.stream.codec_context.options = {"err_detect": "crccheck"} | size_limit()
        self.origin_seconds = (container.start_time or 0) / av.time_base
        self.stated_seconds = container.duration / av.time_base if container.duration else None
        self.duration_seconds = 0.0  # measured, and final once the frames have run out
        self.damage: str | None = None
        self._tick_seconds = float(self.stream.time_base or 0)
        self.is_bare = bool(container.format.flags & _NO_TIMESTAMPS) or container.format.name in PICTURE_STREAMS
        stated_rate = self.stream.codec_context.framerate if self.is_bare else self.stream.guessed_rate
        given_rate = frames_per_second if self.is_bare else None
        self.frames_per_second = given_rate or float(stated_rate or _USUAL_RATE)
        self.is_rate_assumed = self.is_bare and not given_rate and not stated_rate
        self._is_timed_by_order = container.format.name == "avi"  # it stores only decoding order
        self._packet_seconds: list[float] = []
        if file is not None and len(index := self.stream.index_entries):
            check_duration((index[len(index) - 1].timestamp - index[0].timestamp) * self._tick_seconds, name)

    def _note_damage(self, cause: str) -> None:
        if self.damage is None:
            self.damage = f"{self.name} {cause} near {self.duration_seconds:.1f} s"

    def _packets(self) -> Iterator[av.Packet]:
        """Packets from the first key frame on, on one unbroken clock."""
        may_jump = bool(self.container.format.flags & _CLOCK_MAY_JUMP)
        has_started, clock = False, UnbrokenClock(self._tick_seconds)
        sound = self.container.streams.audio[:1] if may_jump else ()
        # A join also breaks the packet count, but only there does the clock go back.
        suspect_at, joined_at, count = math.inf, -math.inf, 0
        try:
            for packet in self.container.demux(self.stream, *sound):
                if packet.stream.index != self.stream.index:
                    clock.hear(packet)
                    continue
                has_started = has_started or packet.is_keyframe
                if not packet.size or not has_started:
                    continue
                if may_jump and clock.mend(packet):
                    joined_at = count
                suspect_at, count = min(suspect_at, count) if packet.is_corrupt else suspect_at, count + 1
                if abs(suspect_at - joined_at) <= _JOIN_PACKETS:
                    suspect_at = math.inf
                elif count > suspect_at + _JOIN_PACKETS:
                    self._note_damage("is damaged")
                yield packet
        except (av.FFmpegError, OSError):
            if not (self._file and has_read_all_but_padding(self._file)):
                self._note_damage("is damaged and could not be read on")
        if suspect_at < math.inf:
            self._note_damage("is damaged")

    def _packets_with_need(self, is_wanted: SpanFilter | None) -> Iterator[tuple[av.Packet, bool]]:
        """Looks ahead to learn how long each packet's frame stays on screen, and so whether anyone sees it."""
        has_times = not (self._is_timed_by_order or self.is_bare)
        can_skip = has_times and self.stream.codec_context.name in _SKIPPING_CODECS
        if is_wanted is None or self._is_prompt or not can_skip:
            yield from ((packet, True) for packet in self._packets())
            return
        waiting: deque[av.Packet] = deque()
        nearby_pts: deque[int] = deque(maxlen=2 * _REORDER_PACKETS)
        for upcoming in self._packets():
            waiting.append(upcoming)
            if upcoming.pts is not None:
                nearby_pts.append(upcoming.pts)
            if len(waiting) > _REORDER_PACKETS:
                packet = waiting.popleft()
                if packet.pts is None:
                    yield packet, True
                    continue
                following = min((pts for pts in nearby_pts if pts > packet.pts), default=math.inf)
                yield packet, following == math.inf or is_wanted(self._seconds(packet.pts), self._seconds(following))
        yield from ((packet, True) for packet in waiting)

    def _seconds(self, ticks: float) -> float:
        return ticks * self._tick_seconds - self.origin_seconds

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            return self.stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._note_damage("is damaged")
            return []

    def _decoded(self, is_wanted: SpanFilter | None) -> Iterator[av.VideoFrame]:
        for packet, is_needed in self._packets_with_need(is_wanted):
            self.stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
            if self._is_timed_by_order and packet.dts is not None:
                heapq.heappush(self._packet_seconds, self._seconds(packet.dts))
            yield from self._decode(packet)
        yield from self._decode(None)

    def _start_seconds(self, frame: av.VideoFrame) -> float:
        if self.is_bare:
            return self.duration_seconds
        if self._is_timed_by_order:
            return heapq.heappop(self._packet_seconds) if self._packet_seconds else self.duration_seconds
        return self.duration_seconds if frame.pts is None else self._seconds(frame.pts)

    def _shown_seconds(self, frame: av.VideoFrame) -> float:
        """Recorders write one tick as the duration of every frame."""
        stated_seconds = frame.duration * self._tick_seconds
        is_believable = not self.is_bare and stated_seconds > 1e-3
        return stated_seconds if is_believable else 1 / self.frames_per_second

    def frames(self, is_wanted: SpanFilter | None = None) -> Iterator[ShownFrame]:
        """Frames in display order. Those that `is_wanted` rejects and no other refers to are never decoded."""
        held, held_seconds, count = None, 0.0, 0
        for frame in self._decoded(is_wanted):
            start_seconds = max(self._start_seconds(frame), held_seconds)
            if self._file is not None:
                check_duration(start_seconds, self.name)
            if frame.is_corrupt:
                self._note_damage("is damaged")
            self.duration_seconds = start_seconds + self._shown_seconds(frame)
            if count == 1 and self.is_rate_assumed:
                log.warning(
                    "%s holds no frame rate, so %g a second is assumed. Give --frame-rate.", self.name, _USUAL_RATE
                )
            if held is not None:
                yield ShownFrame(held, held_seconds, start_seconds, is_last=False)
            held, held_seconds, count = frame, start_seconds, count + 1
        if self._file and (fault := structural_fault(self._file, self.container, self.stream, self.duration_seconds)):
            self.damage = f"{self.name} {fault}"
        if held is None and not (
            self.stream.width and self.stream.codec_context.width
        ):  # FFmpeg forgets a size that is over `max_pixels`
            raise VideoError(
                f"{self.name} is over the limit of 16K frames, or damaged. Scale it down, or copy it again."
            )
        if held is None:
            raise VideoError(
                f"{self.name} has no frame that can be decoded. It is damaged or cut short; copy it again."
            )
        if count == 1 and self.damage is None and self._file is not None:
            raise VideoError(f"{self.name} is a still image (one frame). Give a video.")
        check_duration(self.duration_seconds if self._file is not None else 0, self.name)
        yield ShownFrame(held, held_seconds, self.duration_seconds, is_last=True)


def _look_ahead(file: BinaryIO, name: str, container: InputContainer) -> set[int]:
    """Where headers cannot settle the choice of stream or the limit on duration, packets do. Returns the stills."""
    position = file.tell()
    stills: set[int] = set()
    if len(container.streams.video) > 1:
        file.seek(0)
        with open_container(file, name) as probe:
            stills = still_streams(probe)
    has_one_clock = not container.format.flags & (_CLOCK_MAY_JUMP | _NO_TIMESTAMPS)
    if has_one_clock and not 0 < (container.duration or 0) / av.time_base <= MAX_DURATION_SECONDS:
        file.seek(0)
        with open_container(file, name) as probe:
            check_duration(last_seconds(probe, video_stream(probe, name, stills)), name)
    file.seek(position)
    return stills


@contextmanager
def open_video(path: Path, frames_per_second: float | None = None) -> Iterator[VideoReader]:
    with ExitStack() as stack:
        file, name = stack.enter_context(open_file(path)), str(path)
        if path.is_dir() and not frames_per_second:
            raise UsageError(f"The frames in {path} carry no times. Give --frame-rate.")
        container = stack.enter_context(open_container(file, name))
        stills = _look_ahead(file, name, container)
        stream = video_stream(container, name, stills)
        is_heavy = (
            stream.width * stream.height >= _HARDWARE_FROM_PIXELS and stream.codec_context.name in _SKIPPING_CODECS
        )
        if is_heavy and (hardware := nvdec()):
            file.seek(0)
            container = stack.enter_context(open_container(file, name, hardware))
        yield VideoReader(container, name, file, frames_per_second, stills)
