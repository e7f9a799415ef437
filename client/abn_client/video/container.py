"""Opens a local video safely, and finds the stream that a player shows."""

from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from abn_core.errors import AbnError
from abn_core.limits import MAX_DURATION_SECONDS, MAX_FRAME_PIXELS

_VIDEO_FORMATS = "mov,matroska,avi,mpegts,mpeg,gif,flv,asf,ogg,mxf,nut,ivf,dv,rm,h264,hevc,m4v,mpegvideo,yuv4mpegpipe"
# Opened only so that the refusal can say what they are.
_OTHER_FORMATS = "mp3,wav,flac,aac,aiff,image2,png_pipe,jpeg_pipe,webp_pipe,bmp_pipe,tiff_pipe"
# Playlists and concat scripts are not on the list, and nothing may open a protocol, so input names no other input.
SELF_CONTAINED = {"format_whitelist": f"{_VIDEO_FORMATS},{_OTHER_FORMATS}", "protocol_whitelist": "none"}
_STILL_BRANDS = ("avif", "heic", "heix", "mif1")


def open_file(path: Path) -> BinaryIO:
    if not path.is_file():
        raise AbnError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}. Check the path.")
    if path.stat().st_size == 0:
        raise AbnError(f"{path} is empty (0 bytes). Copy or download it again.")
    try:
        return path.open("rb")
    except OSError as error:
        raise AbnError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def open_container(file: Any, name: str) -> InputContainer:
    """FFmpeg gets a file object and never the path, which it would read as a URL or a pattern."""
    options = SELF_CONTAINED | {"max_pixels": str(MAX_FRAME_PIXELS)}
    try:
        return av.open(file, "r", options=options, metadata_errors="replace")
    except (av.FFmpegError, OSError):
        raise AbnError(
            f"{name} is not a video, or was cut short before its index. Check that it plays, or copy it again."
        ) from None


def video_stream(container: InputContainer, name: str) -> VideoStream:
    """The stream that a player shows."""
    kind = container.format.name
    if kind == "image2" or kind.endswith("_pipe") or container.metadata.get("major_brand") in _STILL_BRANDS:
        raise AbnError(f"{name} is a still image. Give a video.")
    flags = av.stream.Disposition
    streams = [each for each in container.streams.video if not each.disposition & flags.attached_pic]
    if not streams:
        raise AbnError(f"{name} has {'only audio' if container.streams.audio else 'no picture'}. Give a video.")
    streams = [each for each in streams if each.codec_context is not None]
    if not streams:
        raise AbnError(f"{name} uses a codec that FFmpeg cannot decode. Convert it to H.264.")
    stream = max(streams, key=lambda each: (each.frames != 1, bool(each.disposition & flags.default)))
    if stream.width * stream.height > MAX_FRAME_PIXELS:
        raise AbnError(f"{name} is {stream.width}x{stream.height}, over the limit of 16K frames. Scale it down.")
    return stream


def check_duration(seconds: float, name: str) -> None:
    if seconds > MAX_DURATION_SECONDS:
        raise AbnError(f"{name} is over the limit of {MAX_DURATION_SECONDS // 3600} hours. Split it.")
