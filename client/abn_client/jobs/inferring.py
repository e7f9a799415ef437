"""`abn-client infer`: many inputs to one report, saved as it goes."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from abn_client.jobs.dispatch import run_task
from abn_client.jobs.inputs import Input, find_inputs
from abn_client.jobs.journal import Journal
from abn_client.model import ModelSource
from abn_client.outputs.listing import Listing
from abn_client.outputs.rendering import FORMATS, Selection
from abn_client.pipeline.whole_video import Pipeline, Progress, Request
from abn_client.result import Result, damage_message
from abn_core.errors import UsageError
from abn_core.support.atomic import remove_partial_files, write_text
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.support.overwriting import refuse_foreign_file

_REWRITE_SHARE = 0.05  # of the run's time, so that rewriting one large file never dominates


@dataclass(frozen=True)
class InferOptions:
    request: Request = field(default_factory=Request)
    selection: Selection = field(default_factory=Selection)
    output_format: str = "table"
    output: Path | None = None
    clips: Path | None = None
    feature_seconds: float | None = None
    feature_rate: float | None = None


def _stamp(item: Input, fingerprint: str, options: InferOptions) -> str:
    return digest(item.stamp(), fingerprint, repr(replace(options, output=None)))


def _infer(options: InferOptions, pipeline: Pipeline, item: Input, progress: Progress | None) -> tuple[str, Result]:
    stamp = _stamp(item, pipeline.manifest.fingerprint, options)  # first, so a file that changes meanwhile is redone
    if item.features:
        return stamp, pipeline.infer_features(
            item.features, options.request, options.feature_seconds, options.feature_rate
        )
    return stamp, pipeline.infer(item.path, options.request, progress)


class _Report:
    """One document for all the videos or, in the formats that describe a single video, one file for each."""

    def __init__(self, items: Sequence[Input], options: InferOptions, is_one_file_given: bool) -> None:
        self._items, self._options, self._format = items, options, FORMATS[options.output_format]
        self._listings: dict[str, Listing] = {}
        self.is_folder = self._format.is_per_video and not is_one_file_given
        self._next_write_at, self._is_written = 0.0, True
        if self.is_folder and not options.output:
            raise UsageError(f"{options.output_format} describes one video. For several, give a folder as --output.")
        for target in {self.target(item) for item in items}:
            if target:
                refuse_foreign_file(target, self._format.signature)
        if options.output:
            remove_partial_files(options.output if self.is_folder else options.output.parent)

    def target(self, item: Input) -> Path | None:
        output = self._options.output
        return output / f"{item.key}.{self._options.output_format}" if output and self.is_folder else output

    def add(self, item: Input, result: Result, is_new: bool) -> None:
        listing, target = self._options.selection.listing(item.key, result, self._format), self.target(item)
        if target is None and self._options.output_format == "table":
            self._emit(None, [listing])
        elif not self._format.is_per_video:
            self._listings[item.key] = replace(listing, result=replace(result, curves=None, agents=None))
            self._is_written = False
            if target and is_new and time.monotonic() >= self._next_write_at:
                self.flush()
        elif is_new:
            self._emit(target, [listing])

    def _emit(self, target: Path | None, listings: list[Listing]) -> None:
        text = self._format.render(listings)
        if target:
            write_text(target, self._format.file_prefix + text)
        else:
            sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
            sys.stdout.flush()

    def flush(self) -> None:
        if not self._is_written:
            started = time.monotonic()
            self._emit(
                self._options.output, [self._listings[item.key] for item in self._items if item.key in self._listings]
            )
            self._is_written = True
            self._next_write_at = started + (time.monotonic() - started) / _REWRITE_SHARE


def infer_all(
    paths: Sequence[Path], source: ModelSource, options: InferOptions, ray_address: str | None, timings: bool
) -> bool:
    """Returns whether every input was read whole."""
    manifest = source.manifest()
    reads_video = manifest.config.extractor is not None
    if not reads_video and (options.clips or options.output_format == "html"):
        raise UsageError("This model reads feature files, so there is no video for --clips or --format html.")
    items = find_inputs(paths, reads_video, skipped_folder=options.clips)
    report = _Report(items, options, is_one_file_given=len(paths) == 1 and not paths[0].is_dir())
    journal, pending, is_whole = Journal(options.output) if options.output else None, [], True
    for item in items:
        target = report.target(item)
        kept = (
            journal.finished(item, _stamp(item, manifest.fingerprint, options), target if report.is_folder else None)
            if journal
            else None
        )
        if kept and target and (target.exists() or not FORMATS[options.output_format].is_per_video):
            report.add(item, kept, is_new=False)
            _cut_clips(item, kept, options, only_missing=True)
        else:
            pending.append(item)
    if len(pending) < len(items):
        log.info("%d of %d videos are already done.", len(items) - len(pending), len(items))
    try:
        for item, outcome in run_task(source, partial(_infer, options), pending, ray_address, timings):
            is_whole &= bool(outcome and not outcome[1].damage)
            if outcome:
                stamp, result = outcome
                report.add(item, result, is_new=True)
                _cut_clips(item, result, options, only_missing=False)
                if result.damage:
                    log.error("%s", damage_message(result.damage))
                elif journal:
                    journal.record(item, stamp, result)
    finally:
        report.flush()
    return is_whole


def _cut_clips(item: Input, result: Result, options: InferOptions, only_missing: bool) -> None:
    if options.clips:
        from abn_client.outputs.clips import cut_clips

        cut_clips(item.path, item.key, options.selection.chosen(result, lists_all=False), options.clips, only_missing)
