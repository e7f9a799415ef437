"""`abn-client extract`: features for training, from the same decoder and graphs that serve."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from abn_client.findings import damage_message
from abn_client.jobs.dispatch import run_task
from abn_client.model_source import ModelSource
from abn_client.pipeline.whole_video import Pipeline, Progress
from abn_client.video.inputs import Input, find_inputs
from abn_core.errors import AbnError, UsageError
from abn_core.formats.checkpoint import STARTER, read_config
from abn_core.formats.features import (
    EXTRACTED_SUFFIX,
    FEATURES_KIND,
    FeatureHeader,
    is_extracted,
    read_header,
    write_features,
)
from abn_core.formats.repository import Manifest
from abn_core.stages import Arrays
from abn_core.support.atomic import remove_partial_files
from abn_core.support.console import log, printable
from abn_core.support.digests import digest
from abn_core.support.folders import fitted_path
from abn_core.support.overwriting import is_of_kind, refuse_foreign_file


def _stamp(item: Input, manifest: Manifest, frames_per_second: float | None) -> str:
    rate = [repr(frames_per_second)] if frames_per_second else []
    return digest(item.stamp(), manifest.extractor_fingerprint, *rate)


def _extract(
    frames_per_second: float | None, pipeline: Pipeline, item: Input, progress: Progress | None
) -> tuple[Arrays, FeatureHeader]:
    stamp = _stamp(item, pipeline.manifest, frames_per_second)  # first, so a file that changes meanwhile is redone
    streams, header = pipeline.extract(item.path, progress, frames_per_second)
    return streams, header.changed(stamp=stamp, source=printable(str(item.path.resolve())))


def _stored_header(path: Path) -> FeatureHeader | None:
    refuse_foreign_file(path, FEATURES_KIND)
    try:
        return read_header(path)
    except AbnError:  # not there yet, or cut short
        return None


def _as_begun(source: ModelSource, headers: Iterable[FeatureHeader | None], output: Path) -> ModelSource:
    """With no model named, a folder goes on with the extractor that it was begun with."""
    begun = next((header.extractor for header in headers if header), None)
    is_named = source.repository or source.urls or source.preset or source.profile != "default"
    if is_named or begun is None or begun == read_config(STARTER).extractor:
        return source
    log.info("%s was begun with another extractor than the default, so that one goes on.", output)
    return replace(source, extractor=begun)


def extract_all(
    paths: Sequence[Path],
    source: ModelSource,
    output: Path,
    ray_address: str | None,
    frames_per_second: float | None = None,
) -> bool:
    """Returns whether every video was read whole."""
    items = find_inputs(paths, frames_per_second)
    if extracted := next((item.path for item in items if is_extracted(item.path)), None):
        raise UsageError(f"{extracted} is extracted already. Give the videos.")
    targets = {item: fitted_path(output, item.key, EXTRACTED_SUFFIX) for item in items}
    headers = {item: _stored_header(target) for item, target in targets.items()}
    neighbours = (path for path in output.glob(f"*{EXTRACTED_SUFFIX}") if is_of_kind(path, FEATURES_KIND))
    source = _as_begun(source, itertools.chain(headers.values(), map(_stored_header, neighbours)), output)
    manifest, pending, is_whole = source.manifest(), [], True
    for item, header in headers.items():
        if header:
            item.refuse_to_replace(targets[item], header.source)
            if header.extractor != manifest.config.extractor:
                raise AbnError(
                    f"{targets[item]} is from another extractor or profile. Choose another --output, or delete it."
                )
        if header is None or header.damage or header.stamp != _stamp(item, manifest, frames_per_second):
            pending.append(item)
    if len(pending) < len(items):
        log.info("%d of %d videos are already extracted.", len(items) - len(pending), len(items))
    remove_partial_files(output)
    for item, outcome in run_task(source, partial(_extract, frames_per_second), pending, ray_address):
        if outcome:
            write_features(targets[item], *outcome)
            if outcome[1].damage:
                log.error("%s", damage_message(outcome[1].damage))
        is_whole &= bool(outcome and not outcome[1].damage)
    return is_whole
