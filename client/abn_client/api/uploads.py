"""Takes a multipart form as it arrives: its video goes to disk, and its other fields to memory."""

import asyncio
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import HTTPException, Request
from filelock import FileLock, Timeout
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.concurrency import run_in_threadpool

VIDEO_FIELD = "video"
_MAX_FIELDS, _MAX_FIELD_BYTES = 32, 1 << 20  # the second is for all of them together, with their headers
_SILENCE_SECONDS = 30
_FOLDER_PREFIX = "abn-api-"
_HOW = f"Send the file as multipart/form-data, as with `curl -F {VIDEO_FIELD}=@clip.mp4`."


@contextmanager
def uploads_folder() -> Iterator[Path]:
    """Private, and held under a lock, so that the next server can clear what a killed one left."""
    for lock_path in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*/lock"):
        with suppress(Timeout, OSError), FileLock(lock_path, timeout=0):
            shutil.rmtree(lock_path.parent)
    with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX) as folder, FileLock(Path(folder, "lock")):
        yield Path(folder)


@dataclass
class Form:
    file_name: str | None = None  # as the caller gave it; it is never used as a path
    fields: list[tuple[str, str]] = field(default_factory=list)


class _FormReader:
    def __init__(self, video: BinaryIO) -> None:
        self.form, self.is_complete = Form(), False
        self._video, self._field_bytes = video, 0
        self._headers, self._name, self._target = bytearray(), "", video

    def callbacks(self) -> Any:
        return {
            "on_header_field": self._add_header,
            "on_header_value": self._add_header,
            "on_header_end": lambda: self._headers.extend(b"\n"),
            "on_headers_finished": self._begin_part,
            "on_part_data": self._add_data,
            "on_part_end": self._end_part,
            "on_end": lambda: setattr(self, "is_complete", True),
        }

    def _count(self, size_bytes: int) -> None:
        self._field_bytes += size_bytes
        if self._field_bytes > _MAX_FIELD_BYTES or len(self.form.fields) > _MAX_FIELDS:
            raise HTTPException(413, f"The options are over the limit of {_MAX_FIELD_BYTES >> 20} MiB. {_HOW}")

    def _add_header(self, data: bytes, start: int, end: int) -> None:
        self._count(end - start)
        self._headers += data[start:end]

    def _begin_part(self) -> None:
        # A header's name and value lie end to end here, and only what follows the first semicolon is read.
        lines = [line for line in self._headers.split(b"\n") if line.lower().startswith(b"content-disposition")]
        options = parse_options_header(bytes(lines[0]))[1] if lines else {}
        self._headers, self._name = bytearray(), options.get(b"name", b"").decode(errors="replace")
        is_file = b"filename" in options
        if is_file != (self._name == VIDEO_FIELD):
            raise HTTPException(422, f"Only `{VIDEO_FIELD}` is a file, and it takes no URL or path. {_HOW}")
        if is_file and self.form.file_name is not None:
            raise HTTPException(422, "Send one video in each request.")
        if is_file:
            self.form.file_name = options[b"filename"].decode(errors="replace")
        self._target = self._video if is_file else io.BytesIO()

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._target is not self._video:
            self._count(end - start)
        self._target.write(data[start:end])

    def _end_part(self) -> None:
        if isinstance(self._target, io.BytesIO):
            try:
                self.form.fields.append((self._name, self._target.getvalue().decode("utf-8-sig")))
            except UnicodeDecodeError:
                raise HTTPException(422, f"`{self._name}` is not UTF-8. Send it in that encoding.") from None


async def receive_form(request: Request, video_path: Path, max_bytes: int) -> Form:
    too_large = HTTPException(413, f"The upload is over the limit of {max_bytes / 1e6:g} MB. Split the video.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise HTTPException(415, _HOW)
    with video_path.open("wb") as video:
        reader, received_bytes, chunks = _FormReader(video), 0, request.stream()
        try:
            parser = MultipartParser(options[b"boundary"], reader.callbacks())
            while chunk := await asyncio.wait_for(anext(chunks), _SILENCE_SECONDS):
                if (received_bytes := received_bytes + len(chunk)) > max_bytes:
                    raise too_large
                await run_in_threadpool(parser.write, chunk)
        except TimeoutError:
            raise HTTPException(408, f"The upload stalled for {_SILENCE_SECONDS} s. Send it again.") from None
        except FormParserError:
            raise HTTPException(400, f"The form is malformed. {_HOW}") from None
    if not reader.is_complete:
        raise HTTPException(400, "The form was cut short. Send it again.")
    if reader.form.file_name is None:
        raise HTTPException(422, f"The form has no `{VIDEO_FIELD}`. {_HOW}")
    return reader.form
