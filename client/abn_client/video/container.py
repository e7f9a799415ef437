"""Opens a local video safely, and finds the stream that a player shows."""

import io
import itertools
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.container import InputContainer
from av.video.stream import VideoStream

from abn_client.video.frame_folders import JoinedFiles, numbered_frames
from abn_core.errors import VideoError
from abn_core.limits import MAX_DURATION_SECONDS, MAX_FRAME_PIXELS
from abn_core.support.hardware import gpu_name

VIDEO_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,gif,flv,asf,ogg,mxf,nut,ivf,dv,rm,dhav,h264,hevc,m4v,mpegvideo,mjpeg,yuv4mpegpipe"
)
# Opened only so that the refusal can say what they are.
_OTHER_FORMATS = "mp3,wav,flac,aac,aiff,image2,png_pipe,jpeg_pipe,webp_pipe,bmp_pipe,tiff_pipe"
# Playlists and concat scripts are not on the list, and nothing may open a protocol, so input names no other input.
SELF_CONTAINED = {"format_whitelist": f"{VIDEO_FORMATS},{_OTHER_FORMATS}", "protocol_whitelist": "none"}
PICTURE_STREAMS = ("jpeg_pipe", "png_pipe")  # one picture is a still, and several are a video without times
_PROBED_PACKETS = 1000
_STILL_BRANDS = ("avif", "heic", "heix", "mif1")


def open_file(path: Path) -> BinaryIO:
    if path.is_dir():
        return io.BufferedReader(JoinedFiles(numbered_frames(path)))
    if not path.is_file():
        raise VideoError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}. Check the path.")
    if path.stat().st_size == 0:
        raise VideoError(f"{path} is empty (0 bytes). Copy or download it again.")
    try:
        return path.open("rb")
    except OSError as error:
        raise VideoError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def size_limit() -> dict[str, str]:
    """Options under which a decoder refuses an oversized frame before it makes room for one."""
    return {"max_pixels": str(MAX_FRAME_PIXELS)}


@cache
def nvdec() -> HWAccel | None:
    """NVIDIA's decoder, if it starts here. What it cannot decode falls back to software."""
    if gpu_name() is None or "cuda" not in hwdevices_available():
        return None
    decoder = HWAccel("cuda", allow_software_fallback=True)
    try:
        decoder.create(av.Codec("h264", "r"))
    except (av.FFmpegError, NotImplementedError):
        return None
    return decoder


def open_container(file: Any, name: str, hardware: HWAccel | None = None) -> InputContainer:
    """FFmpeg gets a file object and never the path, which it would read as a URL or a pattern."""
    try:
        return av.open(file, "r", options=SELF_CONTAINED | size_limit(), metadata_errors="replace", hwaccel=hardware)
    except (av.FFmpegError, OSError):
        raise VideoError(
            f"{name} is not a video, or was cut short before its index. Check that it plays, or copy it again."
        ) from None


def still_streams(container: InputContainer) -> set[int]:
    """Thumbnails that no header marks as such: streams with one picture, where another has many. Uses up packets."""
    counts = Counter[int]()
    with suppress(av.FFmpegError, OSError):
        packets = itertools.islice(container.demux(container.streams.video), _PROBED_PACKETS)
        counts.update(packet.stream.index for packet in packets if packet.size)
    return {index for index, count in counts.items() if count == 1}


def video_stream(container: InputContainer, name: str, stills: Collection[int] = ()) -> VideoStream:
    """The main picture: the largest that moves. A recorder often marks its small preview as the default."""
    kind = container.format.name
    is_picture_file = kind == "image2" or (kind.endswith("_pipe") and kind not in PICTURE_STREAMS)
    if is_picture_file or container.metadata.get("major_brand") in _STILL_BRANDS:
        raise VideoError(f"{name} is a still image. Give a video.")
    flags = av.stream.Disposition
    streams = [each for each in container.streams.video if not each.disposition & flags.attached_pic]
    if not streams:
        raise VideoError(f"{name} has {'only audio' if container.streams.audio else 'no picture'}. Give a video.")
    streams = [each for each in streams if each.codec_context is not None]
    if not streams:
        raise VideoError(f"{name} uses a codec that FFmpeg cannot decode. Convert it to H.264.")

    def rank(stream: VideoStream) -> tuple[bool, int, bool]:
        moves = stream.frames != 1 and stream.index not in stills
        return moves, stream.width * stream.height, bool(stream.disposition & flags.default)

    stream = max(streams, key=rank)
    if stream.width * stream.height > MAX_FRAME_PIXELS:
        raise VideoError(f"{name} is {stream.width}x{stream.height}, over the limit of 16K frames. Scale it down.")
    return stream


def last_seconds(container: InputContainer, stream: VideoStream) -> float:
    """The time of a packet at or after the limit on duration, or of the last one. Uses up packets."""
    if not stream.time_base:
        return 0.0
    first, last = stream.start_time or 0, 0
    with suppress(av.FFmpegError, OSError):
        container.seek(first + int(MAX_DURATION_SECONDS / stream.time_base), stream=stream)
    with suppress(av.FFmpegError, OSError):
        for packet in container.demux(stream):
            last = max(last, (packet.pts or first) - first)
            if last * stream.time_base > MAX_DURATION_SECONDS:
                break
    return float(last * stream.time_base)


def check_duration(seconds: float, name: str) -> None:
    if seconds > MAX_DURATION_SECONDS:
        raise VideoError(f"{name} is over the limit of {MAX_DURATION_SECONDS // 3600} hours. Split it.")
