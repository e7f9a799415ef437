"""Writes part of a video as an upright H.264 MP4 that any player opens."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from abn_client.video.container import open_container, open_file
from abn_client.video.pixels import Resizer, display_size
from abn_client.video.reader import ShownFrame, VideoReader

ENCODED_SIGNATURE = "abn-serve clip"
_TICK = Fraction(1, 90000)
_BT601 = 6
_AUDIO_RATE, _AUDIO_PREROLL_SECONDS = 48000, 1.0
_AUDIO_GAP_SECONDS = 0.015


class Mp4Writer:
    """Takes the frames on screen from `start_seconds` to `end_seconds`, and keeps their own timing."""

    def __init__(
        self,
        target: Any,
        video: VideoReader,
        span_seconds: tuple[float, float],
        quality: dict[str, str],
        max_side_pixels: int | None = None,
        audio_from: Path | None = None,
    ) -> None:
        self._video, self._max_side_pixels = video, max_side_pixels
        self.start_seconds, self.end_seconds = span_seconds
        self._output = av.open(target, "w", format="mp4")
        self._output.metadata["comment"] = ENCODED_SIGNATURE
        self._stream = self._output.add_stream(
            "libx264",
            rate=Fraction(video.frames_per_second).limit_denominator(1001),
            options={"preset": "veryfast"} | quality,
        )
        self._audio_from = audio_from if video.container.streams.audio else None
        self._audio = self._output.add_stream("aac", rate=_AUDIO_RATE, layout="stereo") if self._audio_from else None
        self._resize: Resizer | None = None
        self._durations: dict[int, int] = {}
        self._last_tick = -1
        self.has_damaged_sound = False

    def _start(self, frame: av.VideoFrame) -> Resizer:
        size = np.array(display_size(frame, float(self._video.stream.sample_aspect_ratio or 1)))
        height, width = (
            max(2, 2 * round(side / 2)) for side in size * min(1, (self._max_side_pixels or np.inf) / size.max())
        )
        codec = self._stream.codec_context
        codec.height, codec.width, codec.pix_fmt, codec.colorspace = height, width, "yuv420p", _BT601
        codec.time_base, codec.max_b_frames = _TICK, 0  # without reordering, the last frame keeps its duration
        return Resizer(height, width)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts or 0)
            self._output.mux(packet)

    def add(self, shown: ShownFrame) -> np.ndarray:
        self._resize = self._resize or self._start(shown.frame)
        image = np.ascontiguousarray(self._resize(shown.frame))
        first, last = (
            round((min(max(seconds, self.start_seconds), self.end_seconds) - self.start_seconds) / _TICK)
            for seconds in (shown.start_seconds, shown.end_seconds)
        )
        if first > self._last_tick:
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = self._last_tick = first if self._last_tick >= 0 else 0
            frame.time_base, self._durations[frame.pts] = _TICK, max(1, last - frame.pts)
            self._encode(frame)
        return image

    def _decoded_sound(self, source: InputContainer, from_seconds: float, to_seconds: float) -> Iterator[av.AudioFrame]:
        """Steps over damage, as the picture and the rest of the sound are still worth having."""
        try:
            source.seek(int(max(0, from_seconds - _AUDIO_PREROLL_SECONDS) * av.time_base))
            for packet in source.demux(audio=0):
                try:
                    yield from (each for each in packet.decode() if isinstance(each, av.AudioFrame))
                except av.FFmpegError:
                    seconds = from_seconds if packet.pts is None else float(packet.pts * (packet.time_base or 0))
                    self.has_damaged_sound |= from_seconds <= seconds < to_seconds
                    if seconds >= to_seconds:
                        return
        except av.FFmpegError:
            self.has_damaged_sound = True

    def _write_sound(self, stream: Any, samples: np.ndarray, at: int) -> None:
        part = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", "stereo")
        part.sample_rate, part.time_base, part.pts = _AUDIO_RATE, Fraction(1, _AUDIO_RATE), at
        self._output.mux(stream.encode(part))

    def _copy_audio(self, path: Path, stream: Any) -> None:
        resampler, origin = (
            av.AudioResampler("fltp", "stereo", _AUDIO_RATE),
            self._video.origin_seconds + self.start_seconds,
        )
        wanted, written = round((self.end_seconds - self.start_seconds) * _AUDIO_RATE), 0
        with open_file(path) as file, open_container(file, str(path)) as source:
            for decoded in self._decoded_sound(source, origin, origin + wanted / _AUDIO_RATE):
                at = written if decoded.time is None else round((decoded.time - origin) * _AUDIO_RATE)
                if at >= wanted or written >= wanted:
                    break
                if at - written > _AUDIO_GAP_SECONDS * _AUDIO_RATE:  # silence keeps the rest in step
                    self._write_sound(stream, np.zeros((2, at - written)), written)
                    written = at
                try:
                    frames = resampler.resample(decoded)
                except ValueError:  # its format changed in mid-stream, as damage makes it seem to
                    self.has_damaged_sound, resampler = True, av.AudioResampler("fltp", "stereo", _AUDIO_RATE)
                    continue
                if frames:
                    samples = np.hstack([each.to_ndarray() for each in frames])[:, max(0, -at) :][:, : wanted - written]
                    if samples.size:
                        self._write_sound(stream, samples, written)
                        written += samples.shape[1]

    def close(self) -> None:
        self._encode(None)
        if self._audio and self._audio_from:
            self._copy_audio(self._audio_from, self._audio)
            self._output.mux(self._audio.encode(None))
        self._output.close()
