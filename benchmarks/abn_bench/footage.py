"""The subject's footage at other sizes and lengths."""

import itertools
from fractions import Fraction
from pathlib import Path

import av

from abn_client.video.inputs import find_inputs
from abn_client.video.pixels import Resizer
from abn_client.video.reader import open_video
from abn_core.formats.annotations import read_annotations
from abn_core.formats.annotations.records import VideoTruth
from abn_core.formats.video_names import match_names

_RATE = 30
_ENCODERS = {
    "libx264": {"preset": "veryfast", "crf": "23"},
    "libx265": {"preset": "ultrafast", "crf": "26", "x265-params": "log-level=none"},
}


def reencoded(source: Path, target: Path, lines: int, codec: str = "libx264", seconds: float = 10) -> Path:
    """Its first `seconds`, at 16:9 and 30 frames a second."""
    resize, written = Resizer(360, 640), 0
    with open_video(source) as video, av.open(target, "w") as output:
        stream = output.add_stream(codec, rate=_RATE, options=_ENCODERS[codec])
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = lines, lines * 16 // 9, "yuv420p"
        for shown in itertools.takewhile(lambda each: each.start_seconds < seconds, video.frames()):
            while written < _RATE * min(shown.end_seconds, seconds) - 0.5:
                is_large = shown.frame.height > 360 and not shown.frame.rotation
                frame = shown.frame if is_large else av.VideoFrame.from_ndarray(resize(shown.frame).copy(), "rgb24")
                frame = frame.reformat(stream.width, stream.height, "yuv420p")
                frame.pts, frame.time_base, frame.pict_type = written, Fraction(1, _RATE), 0
                output.mux(stream.encode(frame))
                written += 1
        output.mux(stream.encode(None))
    return target


def looped(source: Path, target: Path, seconds: float) -> float:
    """Repeats a file from `reencoded` without encoding again, and returns the length that it came to."""
    with av.open(target, "w") as output:
        stream, ticks, tick_seconds = None, 0, 0.0
        while ticks * tick_seconds < seconds - 0.01:
            with av.open(source) as container:
                original = container.streams.video[0]
                stream = stream or output.add_stream_from_template(original)
                for packet in container.demux(original):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
                        output.mux(packet)
                ticks, tick_seconds = ticks + (original.duration or 0), float(original.time_base or 0)
    return ticks * tick_seconds


def decode_everything(path: Path) -> None:
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for _ in container.decode(video=0):
            pass


def validation_videos(folder: Path) -> dict[str, tuple[Path, VideoTruth]]:
    """Of a set with `videos/` and `annotations.json`."""
    truths = read_annotations(folder / "annotations.json").subset("validation")
    paths = {each.key: each.path for each in find_inputs([folder / "videos"])}
    return {name: (paths[key], truths[name]) for name, key in match_names(truths, paths).items()}
