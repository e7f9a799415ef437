"""Triton's model configurations, derived from the declared stages."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from abn_core.errors import AbnError, first_line
from abn_core.formats.repository import ASSET_FILES, Manifest, served_name
from abn_core.stages import StageSpec, TensorSpec, chain_inputs, snippets_per_step, window_groups
from abn_core.support.text_files import read_text

MODEL_CONFIG_FILE = "config.pbtxt"
ONNX_PLATFORM, PLAN_PLATFORM = "onnxruntime_onnx", "tensorrt_plan"
ON_CPU = {"kind": pb.ModelInstanceGroup.KIND_CPU, "count": 1}
ON_FIRST_GPU = {"kind": pb.ModelInstanceGroup.KIND_GPU, "count": 1, "gpus": [0]}  # the one that plans are built on
_BACKEND_MODELS = Path(__file__).with_name("backend_models")
_DATA_TYPES = {"uint8": pb.TYPE_UINT8, "int32": pb.TYPE_INT32, "float32": pb.TYPE_FP32}
_MAX_QUEUED_REQUESTS = 64
_QUEUE_TIMEOUT_MICROSECONDS = 120_000_000
_BATCHING_DELAY_MICROSECONDS = 500
_CHECKED = "checked_"


def _tensors(specs: Iterable[TensorSpec], prefix: str = "", leading: tuple[int, ...] = ()) -> list[dict[str, Any]]:
    return [
        {"name": prefix + spec.name, "data_type": _DATA_TYPES[spec.dtype], "dims": [*leading, *spec.shape]}
        for spec in specs
    ]


def _batching(delay_microseconds: int) -> dict[str, Any]:
    queue = {"max_queue_size": _MAX_QUEUED_REQUESTS, "default_timeout_microseconds": _QUEUE_TIMEOUT_MICROSECONDS}
    return {"max_queue_delay_microseconds": delay_microseconds, "default_queue_policy": queue}


def _stage_config(stage: StageSpec, platform: str) -> Any:
    warm_up = {
        each.name: {"data_type": _DATA_TYPES[each.dtype], "dims": each.shape, "zero_data": True}
        for each in stage.inputs
    }
    return pb.ModelConfig(
        name=served_name(stage.name),
        platform=platform,
        max_batch_size=stage.max_batch,
        input=_tensors(stage.inputs),
        output=_tensors(stage.graph_outputs),
        instance_group=[ON_FIRST_GPU] if platform == PLAN_PLATFORM else [],
        dynamic_batching=_batching(_BATCHING_DELAY_MICROSECONDS),
        model_warmup=[{"name": "one_item", "batch_size": 1, "inputs": warm_up}],
    )


def _python_config(name: str, **fields: Any) -> Any:
    return pb.ModelConfig(name=served_name(name), backend="python", instance_group=[ON_CPU], **fields)


def _step(name: str, inputs: dict[str, str], outputs: Iterable[str]) -> dict[str, Any]:
    return {
        "model_name": served_name(name),
        "model_version": -1,
        "input_map": inputs,
        "output_map": {each: each for each in outputs},
    }


def _stage_step(stage: StageSpec, renamed: dict[str, str] | None = None) -> dict[str, Any]:
    inputs = {each.name: each.name for each in stage.inputs} | (renamed or {})
    return _step(stage.name, inputs, (each.name for each in stage.graph_outputs))


def _ensemble(name: str, steps: list[dict[str, Any]], **fields: Any) -> Any:
    # Triton refuses an ensemble with a tensor that nothing reads.
    read = {each["name"] for each in fields["output"]} | {each for step in steps for each in step["input_map"].values()}
    steps = [step | {"output_map": {each: each for each in step["output_map"] if each in read}} for step in steps]
    return pb.ModelConfig(name=served_name(name), platform="ensemble", ensemble_scheduling={"step": steps}, **fields)


def _route_configs(route: str, chain: list[StageSpec]) -> list[Any]:
    """The route's ensemble. Float inputs pass a gate first, so that one client's NaN fails only its own request."""
    inputs, max_batch = chain_inputs(chain), chain[0].max_batch
    outputs = [each for stage in chain for each in stage.graph_outputs if each.name != "feature_map"]
    fields = {"max_batch_size": max_batch, "input": _tensors(inputs)}
    if inputs[0].dtype != "float32":
        return [_ensemble(route, [_stage_step(stage) for stage in chain], output=_tensors(outputs), **fields)]
    gate, checked = f"{route}_gate", {each.name: _CHECKED + each.name for each in inputs}
    steps = [_step(gate, {name: name for name in checked}, checked.values()), _stage_step(chain[0], checked)]
    return [
        _python_config(gate, output=_tensors(inputs, _CHECKED), dynamic_batching=_batching(0), **fields),
        _ensemble(route, steps, output=_tensors(outputs), **fields),
    ]


def _window_configs(manifest: Manifest) -> list[Any]:
    """One window of frames through all four stages: its groups are one batch, which the join lays end to end."""
    extractor, network = manifest.config.extractor, manifest.config.network
    assert extractor and network
    chain, boundary = manifest.route("snippets"), manifest.stages["boundary"]
    groups = (window_groups(extractor, network),)
    feature = [each for each in chain[-1].outputs if each.name == "feature"]
    step_snippets = snippets_per_step(extractor, network)
    settings = {"step_seconds": step_snippets / extractor.sampling.snippets_per_second, "step_snippets": step_snippets}
    join = _python_config(
        "join",
        input=_tensors(feature, leading=groups),
        output=_tensors(boundary.inputs, leading=(1,)),
        parameters={name: {"string_value": repr(value)} for name, value in settings.items()},
    )
    joined = _step("join", {"feature": "feature"}, (each.name for each in boundary.inputs))
    window = _ensemble(
        "window",
        [*map(_stage_step, chain), joined, _stage_step(boundary)],
        input=_tensors(chain_inputs(chain), leading=groups),
        output=_tensors(boundary.graph_outputs, leading=(1,))
        + _tensors((stage.fingerprint for stage in chain), leading=groups),
    )
    return [join, window]


def model_configs(manifest: Manifest) -> dict[str, Any]:
    platform = PLAN_PLATFORM if manifest.tensorrt else ONNX_PLATFORM
    configs = [_stage_config(stage, platform) for stage in manifest.stages.values()]
    for route in ("snippets", "proposals"):
        configs += _route_configs(route, chain) if (chain := manifest.route(route)) else []
    extractor, network = manifest.config.extractor, manifest.config.network
    if extractor and network and window_groups(extractor, network) <= manifest.stages["backbone"].max_batch:
        configs += _window_configs(manifest)
    configs.append(
        _python_config(
            "manifest",
            input=[{"name": "request", "data_type": pb.TYPE_UINT8, "dims": [1]}],
            output=[{"name": name, "data_type": pb.TYPE_UINT8, "dims": [-1]} for name in ASSET_FILES],
            parameters={name: {"string_value": file} for name, file in ASSET_FILES.items()},
        )
    )
    return {config.name: config for config in configs}


def alias_config(name: str, target: Any) -> Any:
    """An ensemble that only passes requests on to the model with the config `target`."""
    inputs, outputs = (
        [{"name": each.name, "data_type": each.data_type, "dims": each.dims} for each in tensors]
        for tensors in ([each for each in target.input if not each.optional], target.output)
    )
    step = _step(name, {each["name"]: each["name"] for each in inputs}, (each["name"] for each in outputs))
    step["model_name"] = target.name
    return _ensemble(name, [step], input=inputs, output=outputs, max_batch_size=target.max_batch_size)


def copy_backend_model(name: str, folder: Path) -> None:
    shutil.copyfile(_BACKEND_MODELS / f"{name}.py", folder / "model.py")
    shutil.copyfile(_BACKEND_MODELS / "abn_bridge.py", folder / "abn_bridge.py")


def config_text(config: Any) -> str:
    return text_format.MessageToString(config, use_short_repeated_primitives=True)


def read_model_config(path: Path) -> Any:
    try:
        return text_format.Parse(read_text(path), pb.ModelConfig())
    except text_format.ParseError as error:
        raise AbnError(
            f"{path} cannot be read: {first_line(error)}. Correct it, or delete it and export again."
        ) from None
