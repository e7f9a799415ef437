"""Videos made for tests."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

CLOCK_BITS = 12


def write_video(path, frames, **settings):
    """`frames` yields (seconds, RGB image or VideoFrame)."""
    # Under root, SVT-AV1 makes its caller a real-time thread for good, which would starve every later test.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_encode, path, frames, **settings).result()


def _encode(path, frames, codec="libx264", pix_fmt="yuv420p", rate=30, options=None, muxer=None, prepare=None):
    with open(path, "wb") as file, av.open(file, "w", options=muxer or {}) as output:  # noqa: PTH123
        defaults = {"libx264": {"preset": "veryfast", "crf": "14"}, "libx265": {"x265-params": "log-level=none"}}
        stream = output.add_stream(codec, rate=rate, options=defaults.get(codec, {}) | (options or {}))
        tick = Fraction(1, 1000) if rate == 1000 else 1 / Fraction(rate)
        for index, (seconds, image) in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(image, "rgb24") if isinstance(image, np.ndarray) else image
            if index == 0:
                stream.height, stream.width, stream.pix_fmt = frame.height, frame.width, pix_fmt
                if prepare:
                    prepare(stream)
            frame.pts, frame.time_base = round(seconds / tick), tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def clock_image(seconds, height=64, width=96):
    """Shows its own time, in hundredths of a second, as black and white bars."""
    bits = (round(seconds * 100) >> np.arange(CLOCK_BITS)) & 1
    row = 255 * bits[np.arange(width) * CLOCK_BITS // width].astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(row[None, :, None], (height, width, 3)))


def shown_seconds(image):
    columns = ((np.arange(CLOCK_BITS) + 0.5) * image.shape[1] / CLOCK_BITS).astype(int)
    return int((image[len(image) // 2, columns, 1] > 127) @ (1 << np.arange(CLOCK_BITS))) / 100


def clock_video(path, seconds=3.0, rate=30, start_seconds=0.0, **settings):
    times = np.arange(round(seconds * rate)) / float(rate)
    return write_video(path, ((start_seconds + each, clock_image(each)) for each in times), rate=rate, **settings)


def action_video(path, seconds, actions, seed=0, rate=10, **settings):
    """A textured room in which a square moves during each of `actions`."""
    random = np.random.default_rng(seed)
    room = random.integers(40, 120, (12, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)

    def frames():
        for index in range(round(seconds * rate)):
            image = room + random.integers(0, 3, room.shape, np.uint8)
            if any(start <= index / rate < end for start, end in actions):
                left = 4 + abs(index * 3 % 72 - 36)
                image[14:34, left : left + 20] = (250, 220, 40)
            yield index / rate, image

    return write_video(path, frames(), rate=rate, **settings)


def video_with_sound(path, picture_seconds, sound_seconds):
    """A clock at each of `picture_seconds`, over an unbroken tone."""
    with av.open(path, "w") as output:
        video, audio = (
            output.add_stream("libx264", rate=10, options={"tune": "zerolatency"}),
            output.add_stream("aac", rate=8000, layout="mono"),
        )
        video.width, video.height = 96, 64
        tone = av.AudioFrame.from_ndarray(
            np.sin(0.4 * np.arange(8000 * sound_seconds, dtype=np.float32))[None] / 2, "fltp", "mono"
        )
        tone.sample_rate, tone.pts = 8000, 0
        packets = audio.encode(tone) + audio.encode(None)
        for seconds in picture_seconds:
            frame = av.VideoFrame.from_ndarray(clock_image(seconds), "rgb24")
            frame.pts = round(10 * seconds)
            packets += video.encode(frame)
        output.mux(sorted(packets + video.encode(None), key=lambda each: each.dts * each.time_base))
    return path
