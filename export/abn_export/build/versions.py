"""Makes room for a new model in a repository, and loses neither an earlier model nor anyone's tuning."""

import shutil
from pathlib import Path

from abn_core.errors import AbnError, OutputError, name_some
from abn_core.formats.checkpoint import is_checkpoint
from abn_core.formats.repository import ACTIVE_FILE, ASSET_FILES, MODEL_NAMES, Manifest, Repository, served_name
from abn_core.support.atomic import link_tree, write_text
from abn_core.support.digests import digest
from abn_export.triton.configs import MODEL_CONFIG_FILE, copy_backend_model, model_configs
from abn_export.triton.tuning import tuned_text

OUR_FOLDERS = {served_name(name) for name in MODEL_NAMES}
# Under a model, where Triton passes over a folder that is not a number; at the top it would be taken for a model.
_RETIRED = Path(served_name("manifest"), "retired")


def check_only_ours(output: Path) -> None:
    """Model folders are replaced whole, so one that holds anything but ours is not ours to replace."""
    if is_checkpoint(output):
        raise OutputError(f"{output} is a checkpoint. To export it, give it as --checkpoint, and another --output.")
    is_exported = bool(Repository.versions(output))
    for folder in (output / name for name in OUR_FOLDERS if (output / name).exists()):
        if not folder.is_dir():
            raise OutputError(f"{folder} is in the way, and abn-export did not write it. Move it.")
        for entry in folder.iterdir():
            is_stored = is_exported and (entry.name.isdecimal() or entry == output / _RETIRED)
            if not (is_stored or entry.name in (MODEL_CONFIG_FILE, ACTIVE_FILE, ".DS_Store")):
                raise OutputError(f"{entry} is in the way, and abn-export did not write it. Move it.")


def _link_models(source: Path, target: Path, left_out: str) -> None:
    for name in OUR_FOLDERS:
        if (source / name).is_dir():
            link_tree(source / name, target / name, skip=lambda entry: entry in (left_out, _RETIRED.name, ACTIVE_FILE))


def _newest_manifest(output: Path) -> Manifest | None:
    try:
        return Repository.open(output, max(Repository.versions(output), default=None), is_checked=False).manifest
    except AbnError:  # there is none, or it is damaged, or from a later release
        return None


def _retire(output: Path, scratch: Path) -> Path:
    """Keeps every version as a repository of its own. The same models, retired again, take their own place."""
    models = (output / _RETIRED.parent).glob(f"[0-9]*/{ASSET_FILES['manifest']}")
    home = _RETIRED / digest(*(path.read_bytes() for path in sorted(models)), *_config_texts(output))
    shutil.rmtree(scratch / home, ignore_errors=True)
    _link_models(output, scratch / home, left_out="")
    return output / home


def _config_texts(output: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(output.glob(f"abn_*/{MODEL_CONFIG_FILE}"))]


def _write_triton_files(repository: Repository, output: Path, earlier: Manifest | None) -> None:
    # Configs without a model, as in a checkout of this project, are those of a plain export.
    untuned = model_configs(earlier or repository.manifest.changed(tensorrt=False))
    for name, config in model_configs(repository.manifest).items():
        folder = repository.root / name / str(repository.version)
        folder.mkdir(parents=True)
        write_text(
            folder.parent / MODEL_CONFIG_FILE, tuned_text(config, output / name / MODEL_CONFIG_FILE, untuned.get(name))
        )
        if config.backend == "python":
            copy_backend_model(name.rpartition("_")[2], folder)


def make_room(output: Path, scratch: Path, manifest: Manifest, must_add: bool) -> tuple[Repository, str | None]:
    """Fills `scratch` with all but the new version's own files. Also returns what became of the earlier ones."""
    versions, earlier, version, notice = Repository.versions(output), _newest_manifest(output), 1, None
    if (output / _RETIRED).is_dir():
        link_tree(output / _RETIRED, scratch / _RETIRED, skip=lambda _: False)
    if earlier and (earlier.stages, earlier.tensorrt) == (manifest.stages, manifest.tensorrt):
        version = versions[-1] if earlier.fingerprint == manifest.fingerprint and not must_add else versions[-1] + 1
        _link_models(output, scratch, left_out=str(version))
        if kept := [str(each) for each in versions if each != version]:
            notice = f"Earlier versions are kept beside it: {name_some(kept)}."
    elif must_add:
        cause = "has other tensors or another backend" if versions else "is not there yet"
        raise OutputError(
            f"The model in {output} {cause}, and Triton gives all versions one config. Leave out --add-version."
        )
    elif versions:
        notice = f"The earlier versions need another Triton config, so they moved to {_retire(output, scratch)}."
    repository = Repository(scratch, version, manifest)
    _write_triton_files(repository, output, earlier)
    return repository, notice
