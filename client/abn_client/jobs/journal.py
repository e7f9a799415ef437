"""Keeps each finished video's result beside the output, so that a rerun resumes."""

from pathlib import Path

from abn_client.jobs.inputs import Input
from abn_client.result import Proposal, Result
from abn_core.config import FORMAT_VERSION, Settings
from abn_core.errors import AbnError
from abn_core.support.atomic import remove_partial_files, write_text
from abn_core.support.console import printable
from abn_core.support.digests import digest
from abn_core.support.text_files import read_json


class _Entry(Settings):
    format_version: int = FORMAT_VERSION
    stamp: str
    source: str
    duration_seconds: float
    confident_score: float
    fingerprint: str
    proposals: list[Proposal]


class Journal:
    def __init__(self, output: Path) -> None:
        output = output.resolve()
        self._folder = output.with_name(f".{output.name}.abn-journal")
        remove_partial_files(self._folder)

    def _path(self, item: Input) -> Path:
        return self._folder / f"{digest(item.key)}.json"

    def finished(self, item: Input, stamp: str, own_file: Path | None) -> Result | None:
        """`own_file` is an output that holds this video alone."""
        try:
            entry = _Entry.parse(read_json(self._path(item)), item.key)
        except AbnError:  # not there, or damaged: either way the video is done again
            return None
        if own_file and own_file.exists():
            item.refuse_to_replace(own_file, entry.source)
        result = Result(item.path, entry.duration_seconds, entry.proposals, entry.confident_score, entry.fingerprint)
        return result if entry.stamp == stamp else None

    def record(self, item: Input, stamp: str, result: Result) -> None:
        entry = _Entry(
            stamp=stamp,
            source=printable(str(item.path.resolve())),
            **{name: getattr(result, name) for name in _Entry.model_fields if hasattr(result, name)},
        )
        write_text(self._path(item), entry.model_dump_json())
