"""`abn-client extract`: features for training, from the same decoder and graphs that serve."""

from collections.abc import Sequence
from pathlib import Path

from abn_client.jobs.dispatch import run_task
from abn_client.jobs.inputs import Input, find_inputs
from abn_client.model import ModelSource
from abn_client.pipeline.whole_video import Pipeline, Progress
from abn_client.result import damage_message
from abn_core.errors import AbnError
from abn_core.formats.features import EXTRACTED_SUFFIX, HEADER_KEY, FeatureHeader, read_header, write_features
from abn_core.formats.repository import Manifest
from abn_core.stages import Arrays
from abn_core.support.atomic import remove_partial_files
from abn_core.support.console import log, printable
from abn_core.support.digests import digest
from abn_core.support.overwriting import refuse_foreign_file


def _stamp(item: Input, manifest: Manifest) -> str:
    return digest(item.stamp(), manifest.extractor_fingerprint)


def _extract(pipeline: Pipeline, item: Input, progress: Progress | None) -> tuple[Arrays, FeatureHeader]:
    stamp = _stamp(item, pipeline.manifest)  # before reading, so that a file that changes meanwhile is redone
    streams, header = pipeline.extract(item.path, progress)
    return streams, header.changed(stamp=stamp, source=printable(str(item.path.resolve())))


def extract_all(paths: Sequence[Path], source: ModelSource, output: Path, ray_address: str | None) -> bool:
    """Returns whether every video was read whole."""
    items = find_inputs(paths)
    manifest, pending, is_whole = source.manifest(), [], True
    targets = {item: output / (item.key + EXTRACTED_SUFFIX) for item in items}
    for item, target in targets.items():
        refuse_foreign_file(target, HEADER_KEY.encode())
        try:
            header = read_header(target)
        except AbnError:  # not there yet, or cut short
            header = None
        if header:
            item.refuse_to_replace(target, header.source)
        if header is None or header.damage or header.stamp != _stamp(item, manifest):
            pending.append(item)
    if len(pending) < len(items):
        log.info("%d of %d videos are already extracted.", len(items) - len(pending), len(items))
    remove_partial_files(output)
    for item, outcome in run_task(source, _extract, pending, ray_address):
        if outcome:
            write_features(targets[item], *outcome)
            if outcome[1].damage:
                log.error("%s", damage_message(outcome[1].damage))
        is_whole &= bool(outcome and not outcome[1].damage)
    return is_whole
