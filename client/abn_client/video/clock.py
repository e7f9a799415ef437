"""Tells, in formats whose timestamps may jump, a pause of the picture from the start of a new clock."""

import math
from collections import deque

import av

_CLOCK_JUMP_SECONDS = 10.0  # a longer step is a new clock, unless the sound ran on through it
_WRAPPED_SECONDS = 3600.0  # FFmpeg reads a step back as the 26-hour clock wrapping round


class UnbrokenClock:
    def __init__(self, tick_seconds: float) -> None:
        self._tick_seconds = tick_seconds
        self._shift, self._step = 0, 0
        self._last_dts: int | None = None
        self._sound_runs = deque([(math.inf, -math.inf)], maxlen=2)  # the latest stretches without a jump, in seconds

    def hear(self, packet: av.Packet) -> None:
        if packet.dts is not None and packet.time_base:
            seconds, (first, last) = float(packet.dts * packet.time_base), self._sound_runs[-1]
            if abs(seconds - last) <= _CLOCK_JUMP_SECONDS:
                self._sound_runs[-1] = (first, seconds)
            else:
                self._sound_runs.append((seconds, seconds))

    def _sound_spans(self, start_dts: int, end_dts: int) -> bool:
        start, end = ((each - self._shift) * self._tick_seconds for each in (start_dts, end_dts))
        slack = _CLOCK_JUMP_SECONDS / 2  # the two streams are not written exactly in step
        return any(first <= start + slack and end - slack <= last for first, last in self._sound_runs)

    def mend(self, packet: av.Packet) -> bool:
        """Moves a picture's timestamps onto the clock so far. Returns whether two recordings were joined here."""
        if packet.dts is None:
            return False
        is_join = False
        if self._last_dts is not None:
            gap = packet.dts + self._shift - self._last_dts
            if 0 <= gap * self._tick_seconds <= _CLOCK_JUMP_SECONDS:
                self._step = gap
            elif gap < 0 or not self._sound_spans(self._last_dts, self._last_dts + gap):
                is_join = not 0 < gap * self._tick_seconds < _WRAPPED_SECONDS
                self._shift += self._step - gap
        self._last_dts = packet.dts = packet.dts + self._shift
        packet.pts = None if packet.pts is None else packet.pts + self._shift
        return is_join
