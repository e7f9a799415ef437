"""Keeps each finished video's result beside the output, and what was written there, so that a rerun loses nothing."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Self, TypeVar

from abn_client.findings import Findings, Proposal
from abn_client.outputs.listing import Listing, Selection
from abn_core.errors import AbnError
from abn_core.formats.results import journal_folder
from abn_core.support.atomic import remove_partial_files, write_bytes, write_text
from abn_core.support.console import printable
from abn_core.support.digests import digest
from abn_core.support.settings import FORMAT_VERSION, Settings, added
from abn_core.support.text_files import read_json

S = TypeVar("S", bound=Settings)


class Entry(Settings):
    format_version: int = FORMAT_VERSION
    stamp: str
    source: str
    duration_seconds: float
    confident_score: float
    fingerprint: str
    proposals: list[Proposal]
    damage: str | None = added(None)
    frames_per_second: float | None = added(None)
    selection: Selection | None = added(None)
    is_training_video: bool | None = added(None)
    class_thresholds: dict[str, float] = added({})
    classes_may_overlap: bool = added(False)

    @classmethod
    def of(cls, listing: Listing, stamp: str, selection: Selection) -> Self:
        result = listing.result
        kept = {name: getattr(result, name) for name in cls.model_fields if hasattr(result, name)}
        kept["damage"] = result.damage and printable(result.damage)
        source = printable(str(result.path.resolve()))
        return cls(stamp=stamp, source=source, selection=selection, is_training_video=listing.is_training_video, **kept)

    def result(self, path: Path) -> Findings:
        names = [each.name for each in fields(Findings) if each.name in type(self).model_fields]
        return Findings(path, **{name: getattr(self, name) for name in names})


class Written(Settings):
    """One output file as we left it."""

    format_version: int = FORMAT_VERSION
    digests: list[str]  # of its content, and of the one before, which a kill may have left in place
    keys: list[str]  # of the videos in it


class Journal:
    def __init__(self, output: Path) -> None:
        self._output, self._folder = output, journal_folder(output)
        remove_partial_files(self._folder)

    def _read(self, kind: type[S], name: str) -> S | None:
        try:
            return kind.parse(read_json(self._folder / name), name)
        except AbnError:  # not there, or damaged
            return None

    def entry(self, key: str) -> Entry | None:
        return self._read(Entry, f"{digest(key)}.json")

    def record(self, key: str, entry: Entry) -> None:
        write_text(self._folder / f"{digest(key)}.json", entry.model_dump_json())

    def _written_name(self, target: Path) -> str:
        return f"written-{digest(str(target.relative_to(self._output)))}.json"

    def written(self, target: Path) -> Written | None:
        return self._read(Written, self._written_name(target))

    def write(self, target: Path, content: bytes, keys: list[str]) -> None:
        digests = [digest(content), digest(target.read_bytes())] if target.exists() else [digest(content)]
        written = Written(digests=digests, keys=keys)
        write_text(self._folder / self._written_name(target), json.dumps(written.model_dump()))
        write_bytes(target, content)
