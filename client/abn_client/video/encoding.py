"""Writes part of a video as an upright H.264 MP4 that any player opens."""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from abn_client.video.container import open_container, open_file
from abn_client.video.pixels import Resizer, display_size
from abn_client.video.reader import ShownFrame, VideoReader

ENCODED_SIGNATURE = "abn-serve clip"
_TICK = Fraction(1, 90000)
_BT601 = 6
_AUDIO_RATE, _AUDIO_PREROLL_SECONDS = 48000, 1.0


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
            "libx264", rate=video.stream.guessed_rate or 25, options={"preset": "veryfast"} | quality
        )
        self._audio_from = audio_from if video.container.streams.audio else None
        self._audio = self._output.add_stream("aac", rate=_AUDIO_RATE, layout="stereo") if self._audio_from else None
        self._resize: Resizer | None = None
        self._durations: dict[int, int] = {}
        self._last_tick = -1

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

    def _copy_audio(self, path: Path, stream: Any) -> None:
        resampler, origin = (
            av.AudioResampler("fltp", "stereo", _AUDIO_RATE),
            self._video.origin_seconds + self.start_seconds,
        )
        wanted, written = round((self.end_seconds - self.start_seconds) * _AUDIO_RATE), None
        with open_file(path) as file, open_container(file, str(path)) as source:
            source.seek(int(max(0, origin - _AUDIO_PREROLL_SECONDS) * av.time_base))
            for frame in (each for decoded in source.decode(audio=0) for each in resampler.resample(decoded)):
                at = round(((frame.time or 0) - origin) * _AUDIO_RATE) if written is None else written
                if at >= wanted:
                    break
                samples = np.ascontiguousarray(frame.to_ndarray()[:, max(0, -at) : wanted - at], np.float32)
                if samples.size:
                    part = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
                    part.sample_rate, part.time_base, part.pts = _AUDIO_RATE, Fraction(1, _AUDIO_RATE), max(0, at)
                    self._output.mux(stream.encode(part))
                    written = max(0, at) + samples.shape[1]

    def close(self) -> None:
        self._encode(None)
        if self._audio and self._audio_from:
            with suppress(av.FFmpegError):  # the picture is still worth having when the sound is damaged
                self._copy_audio(self._audio_from, self._audio)
            self._output.mux(self._audio.encode(None))
        self._output.close()
