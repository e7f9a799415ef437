"""Lays out one version for Triton: under names of its own, with configs for the backends at hand."""

import shutil
from pathlib import Path
from typing import Any

from abn_core.engines import choose_engine, engine_class
from abn_core.formats.plans import PLAN_FILE
from abn_core.formats.repository import Manifest, Repository, served_name
from abn_core.stages import StageSpec, chain_inputs
from abn_core.support.hardware import cpu_workers, gpu_name, usable_cores
from abn_export.plans import ready_plans
from abn_export.triton.configs import (
    MODEL_CONFIG_FILE,
    ON_CPU,
    ON_FIRST_GPU,
    ONNX_PLATFORM,
    config_text,
    copy_backend_model,
    model_configs,
    read_model_config,
)


def _is_heavy(stage: StageSpec) -> bool:
    return any(tensor.dtype == "uint8" for tensor in stage.inputs)


def _on_python_backend(config: Any, repository: Repository, stage: StageSpec, engine: str, on_gpu: bool) -> None:
    """Instances and batching that the user set are kept."""
    untuned = model_configs(repository.manifest)[config.name]
    count = cpu_workers() if _is_heavy(stage) and not on_gpu else 1
    if config.instance_group != untuned.instance_group:
        count = max(1, sum(group.count or 1 for group in config.instance_group))
    config.platform, config.backend = "", "python"
    del config.instance_group[:]
    config.instance_group.add(**ON_CPU | {"count": count})  # the engine, not Triton, moves tensors to a GPU
    if count > 1 and _is_heavy(stage) and not on_gpu and config.dynamic_batching == untuned.dynamic_batching:
        # A CPU gains little from larger batches, and one instance would take the whole queue while the other idles.
        config.dynamic_batching.preferred_batch_size[:] = [
            min(config.max_batch_size, 2 * repository.manifest.cpu_batch_groups)
        ]
        config.dynamic_batching.max_queue_delay_microseconds = 0  # with any delay, Triton joins waiting batches
    settings = {"repository": repository.root.resolve(), "stage": stage.name, "engine": engine, "on_gpu": int(on_gpu)}
    for name, value in (settings | {"threads": max(1, usable_cores() // max(count, cpu_workers()))}).items():
        config.parameters[name].string_value = str(value)


def _parallel_stages(manifest: Manifest) -> list[StageSpec]:
    """Those that an ensemble would start together. Triton 2.51 never answers if one of them is refused."""
    chain = manifest.route("snippets")
    given = set(chain_inputs(chain))
    first = [stage for stage in chain if given.issuperset(stage.inputs)]
    return first if len(first) > 1 else []


def _run_in_turn(config: Any, detector: StageSpec, backbone: StageSpec) -> None:
    """Makes the detector wait for an output of the backbone, whose bounded queue can then refuse a request."""
    signal = backbone.fingerprint
    if config.name == served_name(detector.name):
        config.input.add(name=signal.name, data_type="TYPE_INT32", dims=signal.shape, optional=True)
    for step in config.ensemble_scheduling.step:
        if step.model_name == served_name(detector.name):
            step.input_map[signal.name] = signal.name


def pinned(name: str, manifest: Manifest) -> str:
    return served_name(name.removeprefix(served_name("")), manifest.fingerprint)


def _pin_names(config: Any, manifest: Manifest) -> None:
    config.name = pinned(config.name, manifest)
    for step in config.ensemble_scheduling.step:
        step.model_name = pinned(step.model_name, manifest)


def _copy_files(source: Path, target: Path, with_graph: bool) -> None:
    """Not links: an export replaces the repository's folder, and Triton would then load everything again."""
    target.mkdir(parents=True)
    (target / "__pycache__").touch()  # blocks the Python backend's bytecode, which would count as a change too
    for file in source.glob("*"):
        is_heavy = file.suffix in (".onnx", ".plan", ".engine")
        if file.is_file() and (not is_heavy or (with_graph and file.suffix == ".onnx")):
            shutil.copyfile(file, target / file.name)


def lay_out(repository: Repository, backends: Path, folder: Path) -> str:
    """Returns a sentence that says how the stages run. Users' configs are kept, but for what a backend needs."""
    manifest = repository.manifest
    plans = ready_plans(repository)
    native_plans = plans if (backends / "tensorrt").is_dir() else None
    is_native = native_plans is not None or (plans is None and (backends / "onnxruntime").is_dir())
    engine, on_gpu = ("", False) if is_native else choose_engine(repository)
    parallel = _parallel_stages(manifest)
    stages = {served_name(name): spec for name, spec in manifest.stages.items()}
    for name, untuned in model_configs(manifest).items():
        source, stage = repository.root / name / str(repository.version), stages.get(name)
        target = folder / pinned(name, manifest) / str(repository.version)
        config = read_model_config(source.parent / MODEL_CONFIG_FILE)
        _copy_files(source, target, with_graph=is_native and not native_plans)
        if stage and native_plans:
            shutil.copyfile(native_plans.folder(stage.name) / PLAN_FILE, target / PLAN_FILE)
            if not config.instance_group:
                config.instance_group.add(**ON_FIRST_GPU)
        elif stage and is_native:
            config.platform = ONNX_PLATFORM
            if config.instance_group == untuned.instance_group:
                del config.instance_group[:]  # a graph, unlike a plan, runs on any device
        elif stage:
            _on_python_backend(config, repository, stage, engine, on_gpu)
            copy_backend_model("graph", target)
        if parallel and not is_native:
            _run_in_turn(config, *parallel)
        elif stage in parallel and config.HasField("dynamic_batching"):  # a native graph takes no extra input
            config.dynamic_batching.default_queue_policy.max_queue_size = 0
        _pin_names(config, manifest)
        (target.parent / MODEL_CONFIG_FILE).write_text(config_text(config), encoding="utf-8")
    if is_native:
        situation = f"Triton runs the stages through its {'TensorRT' if plans else 'ONNX Runtime'} backend."
    else:
        device = gpu_name() if on_gpu else "the CPU"
        situation = f"Triton runs the stages in its Python backend, with {engine_class(engine).title} on {device}."
    return situation + (
        " TensorRT plans need a GPU and the `tensorrt` extra." if manifest.tensorrt and not plans else ""
    )
