"""Gives a file object, or frames in memory, a path for as long as anything refers to it."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from abn_core.errors import UsageError

_FRAMES = "RGB or grey frames of one size, as uint8 arrays of [height, width, 3] or [height, width]"


def _write_frames(frames: Iterable[Any], frames_per_second: float, path: Path) -> None:
    """Uncompressed, so that the model sees the very pixels."""
    rate, first_shape = Fraction(frames_per_second).limit_denominator(1001), None
    with av.open(path, "w", format="nut") as output:
        stream = output.add_stream("rawvideo", rate=rate)
        for index, image in enumerate(map(np.asarray, frames)):
            first_shape = first_shape or image.shape
            is_picture = image.size and (image.ndim == 2 or (image.ndim == 3 and image.shape[2] == 3))
            if not is_picture or image.dtype != np.uint8 or image.shape != first_shape:
                raise UsageError(f"Frame {index} is {image.dtype} {list(image.shape)}. Give {_FRAMES}.")
            layout = "rgb24" if image.ndim == 3 else "gray"
            if index == 0:
                stream.height, stream.width, stream.pix_fmt = *image.shape[:2], layout
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), layout)
            frame.pts, frame.time_base = index, 1 / rate
            output.mux(stream.encode(frame))
        if first_shape is None:
            raise UsageError(f"There is no frame. Give {_FRAMES}.")
        output.mux(stream.encode(None))


class Spool:
    def __init__(self, video: Any, frames_per_second: float | None) -> None:
        folder = Path(tempfile.mkdtemp(prefix="abn-video-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        name = getattr(video, "name", None)
        self.path = folder / ((Path(name).name if isinstance(name, str) else "") or "video")
        if isinstance(video, bytes | bytearray):
            self.path.write_bytes(video)
        elif hasattr(video, "read"):
            if not isinstance(video.read(0), bytes):
                raise UsageError("The file object gives text. Open it with mode 'rb'.")
            with self.path.open("wb") as file:
                shutil.copyfileobj(video, file)
        elif not isinstance(video, Iterable):
            raise UsageError(f"A video is a path, a binary file object, or {_FRAMES}; not {type(video).__name__}.")
        elif not frames_per_second:
            raise UsageError("Frames carry no times. Give `frames_per_second`.")
        else:
            _write_frames(video, frames_per_second, self.path)
