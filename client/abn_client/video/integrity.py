"""Tells from a container's structure whether the file is whole. Stated durations are too often wrong to tell."""

import io
from typing import BinaryIO

from av.container import InputContainer
from av.video.stream import VideoStream

_SEGMENT, _CLUSTER, _CLUSTER_TIMESTAMP = map(bytes.fromhex, ("18538067", "1f43b675", "e7"))
_TS_PACKET_BYTES = (188, 192, 204)
_MAX_CLOSING_ZEROS = 24  # a last packet may itself end in some, as its error correction or its sound does
_BLOCK_BYTES = 1 << 16


class _BrokenChainError(Exception):
    """Its argument is the time, in seconds, of the last good cluster."""


def _matroska_bytes(file: BinaryIO, size_bytes: int) -> int:
    """Walks every element, as FFmpeg steps over a broken stretch without telling its caller."""
    at, end, promised, seconds = 0, size_bytes, 0, 0.0
    while at < end:
        file.seek(at)
        head = file.read(20).ljust(20, b"\xff")
        id_length = 9 - head[0].bit_length()
        size_length = 9 - head[id_length].bit_length()
        if id_length > 4 or size_length > 8:
            raise _BrokenChainError(seconds)
        name, header, unknown = head[:id_length], id_length + size_length, (1 << 7 * size_length) - 1
        size = int.from_bytes(head[id_length:header]) & unknown
        promised = max(promised, at + header + (0 if size == unknown else size))  # a live recorder writes no sizes
        if name == _SEGMENT and size != unknown:
            end = min(end, promised)
        elif name == _CLUSTER_TIMESTAMP:
            seconds = int.from_bytes(head[header : header + size]) / 1000
        at += header + (0 if name in (_SEGMENT, _CLUSTER) else size)
    return promised


def _avi_bytes(file: BinaryIO) -> int:
    end = 0
    while (header := file.read(8))[:4] == b"RIFF" and (size := int.from_bytes(header[4:], "little")) not in (
        0,
        2**32 - 1,
    ):
        end += 8 + size
        file.seek(end)
    return end


def _content_bytes(file: BinaryIO) -> int:
    """The size without the zeros that fill the rest of a file that a recorder made room for in advance."""
    end = file.seek(0, io.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK_BYTES))
        if content := file.read(end - start).rstrip(b"\0"):
            return start + len(content)
        end = start
    return 0


def has_read_all_but_padding(file: BinaryIO) -> bool:
    return file.tell() > _content_bytes(file)


def _ends_on_a_packet(file: BinaryIO) -> bool:
    """A capture may begin mid-packet, so this looks for MPEG-TS's sync bytes from the end."""
    content_bytes = _content_bytes(file)
    start = file.seek(max(0, content_bytes - 4 * max(_TS_PACKET_BYTES)))
    tail = file.read(content_bytes - start + _MAX_CLOSING_ZEROS)
    ends = [(packet, packet - 4 if packet == 192 else packet) for packet in _TS_PACKET_BYTES]
    lengths = range(content_bytes - start, len(tail) + 1)
    return any(tail[:length][-last::-packet][:3] == b"GGG" for length in lengths for packet, last in ends)


def _is_cut_short(file: BinaryIO, container: InputContainer, stream: VideoStream) -> bool:
    size, kind = file.seek(0, io.SEEK_END), container.format.name.split(",")[0]
    file.seek(0)
    if kind == "mov":
        return any(entry.pos + entry.size > size for entry in stream.index_entries)
    if kind == "matroska":
        return _matroska_bytes(file, size) > size
    if kind == "avi":
        return _avi_bytes(file) > size
    if kind == "gif":
        file.seek(max(0, size - 64))
        return not file.read().rstrip(b"\0\r\n").endswith(b";")
    if kind == "mpegts":
        return not _ends_on_a_packet(file)
    return False


def structural_fault(file: BinaryIO, container: InputContainer, stream: VideoStream, read_seconds: float) -> str | None:
    try:
        return f"is cut short: it stops at {read_seconds:.1f} s" if _is_cut_short(file, container, stream) else None
    except _BrokenChainError as error:
        return f"is damaged after {error.args[0]:.1f} s"
