"""Exports a model into the cache when it is first needed, for those who run it without an export of their own."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import abn_core
from abn_core.config import ModelConfig
from abn_core.engines import choose_engine, engine_class
from abn_core.errors import AbnError
from abn_core.formats.checkpoint import CHECKPOINT_FILES, SPLIT_FILE, STARTER, read_config
from abn_core.formats.plans import local_plan_record
from abn_core.formats.repository import Repository
from abn_core.support.cache_folder import cache_directory, cache_entry, tree_stamp
from abn_core.support.console import log, run_app
from abn_core.support.digests import digest, file_digest, source_digest
from abn_core.support.hardware import gpu_name

_CACHE_BYTES = 6 << 30


@cache
def code_digest() -> str:
    return source_digest(Path(abn_core.__file__).parent, Path(__file__).parent)


def cached_repository(source: Path | ModelConfig = STARTER, profile: str = "default") -> Repository:
    """`source` is a checkpoint, or the config of an extractor. An entry that was tampered with is made anew."""
    if isinstance(source, ModelConfig) and source.extractor == read_config(STARTER).extractor:
        source = STARTER
    config = read_config(source) if isinstance(source, Path) else source
    parts = (config.extractor.backbone, config.extractor.detector, config.extractor.clip) if config.extractor else ()
    local_weights = [tree_stamp(Path(part.weights)) for part in parts if part and Path(part.weights).exists()]
    stored = [source / name for name in (*CHECKPOINT_FILES, SPLIT_FILE)] if isinstance(source, Path) else []
    contents = [file_digest(path) for path in stored if path.exists()]
    machine = f"{gpu_name()} {local_plan_record('')}"
    key = digest(config.model_dump_json(), profile, machine, code_digest(), *local_weights, *contents)
    home = cache_directory() / "models" / key
    with cache_entry(home, key, _CACHE_BYTES) as is_ready:
        if not is_ready:
            log.info("Preparing the model in %s. This happens once, and may download about 1 GB.", home)
            job = {"output": str(home), "profile": profile, "source": str(source) if stored else config.model_dump()}
            # In its own process, so that this one never carries torch.
            export = subprocess.run(
                [sys.executable, "-m", __name__], input=json.dumps(job).encode(), stdout=2, check=False
            )
            if export.returncode:
                raise AbnError("The model could not be prepared; the cause is above.")
        return Repository.open(home)


def _export_job() -> None:
    from abn_export.build.exporter import ExportOptions, export_repository

    job = json.load(sys.stdin)
    source = Path(job["source"]) if isinstance(job["source"], str) else ModelConfig.parse(job["source"], "The preset")
    options = ExportOptions("fp16" if local_plan_record("") else None, job["profile"])
    repository = export_repository(source, Path(job["output"]), options)
    name, on_gpu = choose_engine(repository)
    engine = engine_class(name)(repository, on_gpu)
    for stage in repository.manifest.stages:  # whatever an engine keeps for next time, it makes now
        engine.stage(stage)


if __name__ == "__main__":
    run_app(_export_job)
