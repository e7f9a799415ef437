"""Where TensorRT plans lie, and whether one suits this machine."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_core.support.cache_folder import cache_directory
from abn_core.support.hardware import gpu_name
from abn_core.support.settings import Settings
from abn_core.support.text_files import read_json

PLAN_FILE, RECORD_FILE = "model.plan", "plan.json"


class PlanRecord(Settings):
    """What a plan was built by, on and from. TensorRT loads it only where the first two are the same."""

    tensorrt_version: str
    gpu: str
    fingerprint: str


def installed(module_name: str) -> ModuleType | None:
    return importlib.import_module(module_name) if importlib.util.find_spec(module_name) else None


def local_plan_record(fingerprint: str) -> PlanRecord | None:
    """The record that a plan built here would carry, or None without TensorRT and a GPU."""
    gpu = gpu_name()
    trt = installed("tensorrt") if gpu else None
    return PlanRecord(tensorrt_version=trt.__version__, gpu=gpu, fingerprint=fingerprint) if trt and gpu else None


def why_plan_is_unusable(folder: Path, wanted: PlanRecord) -> str | None:
    if not (folder / PLAN_FILE).is_file():
        return "there is no plan yet"
    try:
        found = PlanRecord.parse(read_json(folder / RECORD_FILE), folder / RECORD_FILE)
    except AbnError:
        return "nothing records what built its plan"
    if found.tensorrt_version != wanted.tensorrt_version:
        return f"its plan is from TensorRT {found.tensorrt_version}, and this is {wanted.tensorrt_version}"
    if found.gpu != wanted.gpu:
        return f"its plan is for {found.gpu}, and this is {wanted.gpu}"
    return None if found.fingerprint == wanted.fingerprint else "its plan is of other weights"


def plan_homes(repository: Repository) -> tuple[Repository, Repository]:
    """Plans lie in the repository or, if that was read-only when they were built, in the cache."""
    return repository, replace(repository, root=cache_directory() / f"plans-{repository.manifest.fingerprint}")


def usable_plans(repository: Repository) -> Repository | None:
    """The home that has a plan of every stage for this TensorRT and GPU."""
    wanted = local_plan_record(repository.manifest.fingerprint) if repository.manifest.tensorrt else None
    for home in plan_homes(repository) if wanted else ():
        if wanted and not any(why_plan_is_unusable(home.folder(stage), wanted) for stage in home.manifest.stages):
            return home
    return None
