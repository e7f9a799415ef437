"""Where `infer` puts its results: standard output, one file for all videos, or one for each."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from abn_client.findings import Findings
from abn_client.jobs.journal import Entry, Journal
from abn_client.outputs.listing import Listing, Selection
from abn_client.outputs.rendering import FORMATS, Format, version_1_json
from abn_client.video.inputs import Input
from abn_core.errors import OutputError
from abn_core.formats.checkpoint import Split
from abn_core.support.atomic import remove_partial_files
from abn_core.support.console import log, printable
from abn_core.support.digests import digest
from abn_core.support.overwriting import refuse_foreign_file

_REWRITE_SHARE = 0.05  # of the run's time, so that rewriting one large file never dominates


class Report(ABC):
    def __init__(self, output_format: Format, selection: Selection, split: Split | None) -> None:
        self._format, self._selection, self._split = output_format, selection, split

    def _listing(self, item: Input, result: Findings) -> Listing:
        return self._selection.listing(item.key, result, self._format.lists_all, self._split)

    def finished(self, item: Input, stamp: str) -> Findings | None:
        """The result that an earlier run saved for the same video, model and options."""
        return None

    @abstractmethod
    def add(self, item: Input, stamp: str, result: Findings) -> None: ...

    def flush(self) -> None:  # noqa: B027
        """Writes whatever still waits."""


def _without_curves(listing: Listing) -> Listing:
    return replace(listing, result=replace(listing.result, curves=None, agents=None))


class PrintedReport(Report):
    def __init__(
        self, output_format: Format, selection: Selection, split: Split | None, items: Sequence[Input]
    ) -> None:
        super().__init__(output_format, selection, split)
        self._order, self._waiting = {item.key: index for index, item in enumerate(items)}, list[Listing]()

    def add(self, item: Input, stamp: str, result: Findings) -> None:
        listing = self._listing(item, result)
        self._waiting.append(_without_curves(listing) if self._format.is_one_document else listing)
        if not self._format.is_one_document:
            self.flush()

    def flush(self) -> None:
        if listings := sorted(self._waiting, key=lambda each: self._order[each.key]):
            self._waiting.clear()
            sys.stdout.buffer.write(self._format.render(listings).encode(errors="backslashreplace"))
            sys.stdout.flush()
            if self._format.save_companion:
                self._format.save_companion(listings, None)


class _SavedReport(Report):
    def __init__(self, output_format: Format, selection: Selection, split: Split | None, output: Path) -> None:
        super().__init__(output_format, selection, split)
        self._output, self._journal = output, Journal(output)

    def _stored_listing(self, key: str, entry: Entry) -> Listing:
        result = entry.result(Path(entry.source))
        chosen = (entry.selection or self._selection).chosen(result, self._format.lists_all)
        return Listing(key, result, chosen, entry.is_training_video)

    def _is_edited(self, target: Path, keys: list[str]) -> bool:
        if not target.exists() or not (content := target.read_bytes()):
            return False
        if written := self._journal.written(target):
            return digest(content) not in written.digests
        # Format version 1 kept no record of what it wrote, so the file must still list what the journal does.
        entries = {key: entry for key in keys if (entry := self._journal.entry(key))}
        if self._format is FORMATS["html"]:
            return not entries  # a page cannot be made again from those, and is not something that people correct
        return not entries or not self._lists_just(content, entries)

    def _lists_just(self, content: bytes, entries: dict[str, Entry]) -> bool:
        """Whether `content` is what format version 1 wrote for these results, with CSV listing them all."""
        listings = []
        for key, entry in entries.items():
            result = entry.result(Path(entry.source))
            listings.append(Listing(key, result, self._selection.chosen(result, self._format.is_one_document)))
        if self._format is FORMATS["json"]:
            return content == version_1_json(listings).encode()
        return content == self._format.content(listings)

    def _refuse_if_edited(self, target: Path, keys: list[str]) -> None:
        if self._is_edited(target, keys):
            raise OutputError(
                f"{target} was edited, or holds results that this run would lose, so it is left as it is. Choose "
                "another --output, or move it away and run again: finished videos are not redone."
            )

    def _current(self, item: Input, stamp: str, target: Path, is_listed: bool) -> Entry | None:
        entry = self._journal.entry(item.key)
        if entry and is_listed:
            item.refuse_to_replace(target, entry.source)
        return entry if entry and entry.stamp == stamp and not entry.damage else None


class FilePerVideo(_SavedReport):
    def __init__(
        self, output_format: Format, selection: Selection, split: Split | None, output: Path, targets: dict[Input, Path]
    ) -> None:
        for item, target in targets.items():
            refuse_foreign_file(target, output_format.kind, inputs=[item.path])
        super().__init__(output_format, selection, split, output)
        self._targets = targets
        for folder in {target.parent for target in targets.values()}:
            remove_partial_files(folder)

    def finished(self, item: Input, stamp: str) -> Findings | None:
        target = self._targets[item]
        if (entry := self._current(item, stamp, target, target.exists())) and target.exists():
            return entry.result(item.path)
        self._refuse_if_edited(target, [item.key])
        if target.exists() and (written := self._journal.written(target)) and written.keys != [item.key]:
            raise OutputError(f"{target} holds the results of {written.keys[0]}. Choose another --output.")
        return None

    def add(self, item: Input, stamp: str, result: Findings) -> None:
        listing, target = self._listing(item, result), self._targets[item]
        self._refuse_if_edited(target, [item.key])
        self._journal.write(target, self._format.content([listing]), [item.key])
        self._journal.record(item.key, Entry.of(listing, stamp, self._selection))


class OneFile(_SavedReport):
    """Videos that earlier runs put there stay."""

    def __init__(
        self, output_format: Format, selection: Selection, split: Split | None, output: Path, items: Sequence[Input]
    ) -> None:
        refuse_foreign_file(output, output_format.kind, inputs=[item.path for item in items])
        super().__init__(output_format, selection, split, output)
        remove_partial_files(output.parent)
        own_keys = [item.key for item in items]
        self._refuse_if_edited(output, own_keys)
        written = self._journal.written(output) if output.exists() else None
        earlier_keys = written.keys if written else own_keys if output.exists() else []
        self._listings = self._earlier_listings(earlier_keys, items)
        redone = set(own_keys)
        self._order = [key for key in self._listings if key not in redone] + own_keys
        self._next_write_at, self._is_written = 0.0, True
        if output.exists() and not written:
            self._journal.write(output, output.read_bytes(), list(self._listings))

    def _earlier_listings(self, keys: list[str], items: Sequence[Input]) -> dict[str, Listing]:
        keys_now = {printable(str(item.path.resolve())): item.key for item in items}
        own_keys, listings = set(keys_now.values()), {}
        for key in keys:
            entry = self._journal.entry(key)
            if entry is None and key not in own_keys:
                raise OutputError(f"{self._output} holds {key}, which its journal has lost. Choose another --output.")
            if entry and (key in own_keys or entry.source not in keys_now):  # else a namesake has changed its key
                listings[key] = self._stored_listing(key, entry)
        return listings

    def finished(self, item: Input, stamp: str) -> Findings | None:
        if entry := self._current(item, stamp, self._output, item.key in self._listings):
            self._listings[item.key], self._is_written = self._stored_listing(item.key, entry), False
        return entry.result(item.path) if entry else None

    def add(self, item: Input, stamp: str, result: Findings) -> None:
        self._listings[item.key] = listing = _without_curves(self._listing(item, result))
        self._journal.record(item.key, Entry.of(listing, stamp, self._selection))
        self._is_written = False
        if time.monotonic() >= self._next_write_at:
            self._write()

    def _write(self) -> None:
        started, self._is_written = time.monotonic(), True
        keys = [key for key in self._order if key in self._listings]
        self._refuse_if_edited(self._output, keys)
        self._journal.write(self._output, self._format.content([self._listings[key] for key in keys]), keys)
        self._next_write_at = started + (time.monotonic() - started) / _REWRITE_SHARE

    def flush(self) -> None:
        if not self._is_written:
            self._write()
        if self._listings and self._format.save_companion:
            self._format.save_companion(list(self._listings.values()), self._output)
        if len({listing.result.fingerprint for listing in self._listings.values()}) > 1:
            log.warning("%s also holds videos that another model answered. Name them too, to redo them.", self._output)
