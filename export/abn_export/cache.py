"""The cache of exported models: the one place where the client calls the exporter."""

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from abn_core import __version__
from abn_core.engines.tensorrt import local_plan_record
from abn_core.errors import AbnError
from abn_core.formats.checkpoint import CHECKPOINT_FILES, STARTER, read_config
from abn_core.formats.repository import Repository
from abn_core.presets import extractor_only
from abn_core.presets.profiles import PROFILES
from abn_core.support.cache_folder import cache_directory, is_sealed, seal, tree_stamp
from abn_core.support.console import log
from abn_core.support.digests import digest, file_digest


def cached_repository(profile: str = "default", preset: str | None = None) -> Repository:
    """The starter model, or only a preset's extractor. A cache that is stale or was tampered with is made anew."""
    config = extractor_only(preset) if preset else read_config(STARTER)
    assert config.extractor
    if preset and config.extractor == read_config(STARTER).extractor:
        return cached_repository(profile)
    name = f"extractor-{digest(config.model_dump_json())}" if preset else "starter"
    home = cache_directory() / f"{name}-{profile}-{__version__}"
    plans = None if PROFILES[profile].int8 else local_plan_record("")
    parts = (config.extractor.backbone, config.extractor.detector, config.extractor.clip)
    local_weights = [tree_stamp(Path(part.weights)) for part in parts if part and Path(part.weights).exists()]
    key = digest(repr(plans), *local_weights, *(file_digest(STARTER / file) for file in CHECKPOINT_FILES if not preset))
    with FileLock(f"{home}.lock"):
        if not is_sealed(home, key):
            log.info("Preparing the model in %s. This happens once, and may download about 1 GB.", home)
            source = ["--preset", preset] if preset else []
            # In its own process, so that this one never carries torch.
            export = [sys.executable, "-m", "abn_export", "--output", str(home), "--profile", profile, *source]
            if subprocess.run(
                export + ["--trt", "fp16"] * bool(plans), stdin=subprocess.DEVNULL, stdout=2, check=False
            ).returncode:
                raise AbnError("The model could not be prepared; the cause is above.")
            seal(home, key)
        return Repository.open(home)
