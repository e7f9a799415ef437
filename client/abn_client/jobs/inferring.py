"""`abn-client infer`: many inputs to one report, saved as it goes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from abn_client.findings import Findings, damage_message
from abn_client.jobs.dispatch import run_task
from abn_client.jobs.report import FilePerVideo, OneFile, PrintedReport, Report
from abn_client.model_source import ModelSource
from abn_client.outputs.clips import cut_clips, is_own_clip
from abn_client.outputs.listing import Selection
from abn_client.outputs.rendering import FORMATS, across_videos
from abn_client.pipeline.whole_video import Pipeline, Progress, Request
from abn_client.video.inputs import Input, find_feature_inputs, find_inputs
from abn_core.errors import AbnError, UsageError
from abn_core.formats.checkpoint import Split
from abn_core.formats.features import FeatureOrder, is_extracted
from abn_core.proposals.events import warn_if_unproven
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.support.folders import fitted_path


@dataclass(frozen=True)
class InferOptions:
    request: Request = field(default_factory=Request)
    selection: Selection = field(default_factory=Selection)
    output_format: str = "table"
    output: Path | None = None
    clips: Path | None = None
    feature_seconds: float | None = None
    feature_rate: float | None = None
    feature_order: FeatureOrder | None = None

    @classmethod
    def for_format(cls, name: str, request: Request, only_events: bool) -> Self:
        """Asks the pipeline for no more proposals than that format shows."""
        if not (FORMATS[name].lists_all or FORMATS[name].shows_near_misses):
            request = replace(request, at_least=1)
        is_count_given, is_ranking = request.top_k is not None, request.query is not None
        return cls(request, Selection(request.strictness.min_score, is_count_given, is_ranking, only_events), name)


def _stamp(item: Input, fingerprint: str, options: InferOptions) -> str:
    return digest(item.stamp(), fingerprint, repr(replace(options, output=None, clips=None)))


def _infer(options: InferOptions, pipeline: Pipeline, item: Input, progress: Progress | None) -> tuple[str, Findings]:
    stamp = _stamp(item, pipeline.manifest.fingerprint, options)  # first, so a file that changes meanwhile is redone
    if item.features:
        return stamp, pipeline.infer_features(
            item.features, options.request, options.feature_seconds, options.feature_rate
        )
    return stamp, pipeline.infer(item.path, options.request, progress)


def _new_report(items: Sequence[Input], options: InferOptions, split: Split | None, is_one_file_given: bool) -> Report:
    output_format, output = FORMATS[options.output_format], options.output
    if options.selection.is_ranking and len(items) > 1:
        output_format = across_videos(options.output_format, options.request.top_k)
    if output is None:
        if output_format.is_per_video and not is_one_file_given:
            raise UsageError(f"{options.output_format} describes one video. For several, give a folder as --output.")
        return PrintedReport(output_format, options.selection, split, items)
    if not output_format.is_per_video:
        return OneFile(output_format, options.selection, split, output, items)
    ending = f".{options.output_format}"
    targets = {item: output if is_one_file_given else fitted_path(output, item.key, ending) for item in items}
    return FilePerVideo(output_format, options.selection, split, output, targets)


def save_findings(item: Input, result: Findings, split: Split | None, options: InferOptions) -> None:
    report, stamp = _new_report([item], options, split, is_one_file_given=True), digest(repr(result))
    report.finished(item, stamp)  # refuses to replace a namesake
    report.add(item, stamp, result)
    report.flush()


def _cut_clips(item: Input, result: Findings, options: InferOptions, only_missing: bool) -> bool:
    """Returns whether the clips are whole. One video's failure does not end the others."""
    if not options.clips:
        return True
    try:
        cut_clips(result, item.key, options.selection.chosen(result, lists_all=False), options.clips, only_missing)
    except AbnError as error:
        log.error("%s", error)
        return False
    return True


def infer_all(
    paths: Sequence[Path], source: ModelSource, options: InferOptions, ray_address: str | None, timings: bool
) -> bool:
    """Returns whether every input was read whole."""
    manifest = source.manifest()
    if network := manifest.config.network:
        warn_if_unproven(network.calibration, options.request.strictness)
    if manifest.config.extractor:
        rate = options.request.frames_per_second
        items = find_inputs(paths, rate, is_own_clip) if options.clips else find_inputs(paths, rate)
    else:
        items = find_feature_inputs(paths, options.feature_order)
    needs_video = options.clips or options.output_format == "html"
    if needs_video and any(item.features or is_extracted(item.path) for item in items):
        raise UsageError("These are feature files, so there is no video for --clips or --format html.")
    report = _new_report(items, options, manifest.split, is_one_file_given=len(paths) == 1 and not paths[0].is_dir())
    pending, is_whole = [], True
    for item in items:
        if kept := options.output and report.finished(item, _stamp(item, manifest.fingerprint, options)):
            is_whole &= _cut_clips(item, kept, options, only_missing=True)
        else:
            pending.append(item)
    if len(pending) < len(items):
        log.info("%d of %d videos are already done.", len(items) - len(pending), len(items))
    try:
        for item, outcome in run_task(source, partial(_infer, options), pending, ray_address, timings):
            is_whole &= bool(outcome and not outcome[1].damage)
            if outcome:
                stamp, result = outcome
                report.add(item, stamp, result)
                is_whole &= _cut_clips(item, result, options, only_missing=False)
                if result.damage:
                    log.error("%s", damage_message(result.damage))
    finally:
        report.flush()
    return is_whole
