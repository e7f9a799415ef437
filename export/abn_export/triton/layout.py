"""Lays out what one Triton process loads: links to a repository's files, with configs for the backends at hand."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from abn_core.engines.tensorrt import PLAN_FILE, local_plan_record
from abn_core.errors import AbnError, first_line
from abn_core.formats.repository import Repository, served_name
from abn_core.support.cache_folder import cache_directory
from abn_core.support.hardware import cpu_workers, gpu_name, usable_cores
from abn_export.triton.configs import (
    CONFIG_FILE,
    ON_CPU,
    ONNX_PLATFORM,
    config_text,
    copy_backend_model,
    model_configs,
    read_config,
)

_HEAVY_STAGES = ("detector", "backbone")


def _ready_plans(repository: Repository) -> Repository | None:
    """Where plans for this TensorRT and GPU are, once any that are missing or stale have been built."""
    record = local_plan_record(repository.manifest.fingerprint)
    if record is None:
        return None
    from abn_export.build.plans import build_plans

    home = cache_directory() / f"plans-{record.fingerprint}"
    target = repository if os.access(repository.folder("manifest"), os.W_OK) else replace(repository, root=home)
    with FileLock(f"{home}.lock"):
        build_plans(repository, record, target)
    return target


def _on_python_backend(config: Any, stage: str) -> None:
    workers = 1 if gpu_name() else cpu_workers()
    config.platform, config.backend = "", "python"
    del config.instance_group[:]
    config.instance_group.add(**ON_CPU | {"count": workers if stage in _HEAVY_STAGES else 1})
    if stage in _HEAVY_STAGES and workers > 1 and config.max_batch_size > 1:
        # A CPU gains little from larger batches, and one instance would take the whole queue while the other idles.
        config.dynamic_batching.preferred_batch_size[:] = [2]
        config.dynamic_batching.max_queue_delay_microseconds = 0  # with any delay, Triton joins waiting batches
    config.parameters["threads"].string_value = str(usable_cores() // workers)
    config.parameters["providers"].string_value = "CUDAExecutionProvider," * bool(gpu_name()) + "CPUExecutionProvider"


def lay_out(repository: Repository, backends: Path, folder: Path) -> str:
    """Returns a sentence that says how the stages run. Users' configs are kept, but for what a backend needs."""
    wants_plans = repository.manifest.tensorrt
    plans = _ready_plans(repository) if wants_plans and (backends / "tensorrt").is_dir() else None
    is_native = plans is not None or (backends / "onnxruntime").is_dir()
    stages = {served_name(name): name for name in repository.manifest.stages}
    for name in model_configs(repository.manifest):
        source, target = (root / name / str(repository.version) for root in (repository.root.resolve(), folder))
        try:
            config = read_config(source.parent / CONFIG_FILE)
        except Exception as error:  # protobuf's parse errors, or a missing file
            raise AbnError(
                f"{source.parent / CONFIG_FILE} cannot be read: {first_line(error)}. Export again."
            ) from None
        target.mkdir(parents=True)
        for file in source.glob("*"):
            if file.is_file() and file.name != PLAN_FILE:
                (target / file.name).symlink_to(file)
        if name in stages and plans:
            (target / PLAN_FILE).symlink_to((plans.folder(stages[name]) / PLAN_FILE).resolve())
        elif name in stages and is_native:
            config.platform = ONNX_PLATFORM
        elif name in stages:
            _on_python_backend(config, stages[name])
            copy_backend_model("graph", target)
        (target.parent / CONFIG_FILE).write_text(config_text(config), encoding="utf-8")
    if plans:
        return "The stages run as TensorRT plans."
    situation = (
        "its ONNX Runtime backend" if is_native else "ONNX Runtime in its Python backend, as it has no native one"
    )
    unmet = " TensorRT plans need its TensorRT backend, a GPU and the tensorrt package." * wants_plans
    return f"Triton runs the graphs through {situation}.{unmet}"
