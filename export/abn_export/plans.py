"""Builds TensorRT engines from a repository's graphs."""

import os
from pathlib import Path
from types import ModuleType

from abn_core.engines.onnx_runtime import OnnxEngine
from abn_core.engines.parity import check_parity
from abn_core.engines.sample_inputs import sample_inputs
from abn_core.engines.tensorrt import TensorRtEngine
from abn_core.errors import AbnError
from abn_core.formats.plans import (
    PLAN_FILE,
    RECORD_FILE,
    PlanRecord,
    installed,
    local_plan_record,
    plan_homes,
    usable_plans,
    why_plan_is_unusable,
)
from abn_core.formats.repository import Repository
from abn_core.formats.words import tokenize
from abn_core.stages import Arrays, StageSpec
from abn_core.support.atomic import atomic_file, write_text
from abn_core.support.cache_folder import cache_directory, lock_for
from abn_core.support.console import log
from abn_core.support.digests import digest

RTX_ENGINE_FILE = "model.rtx.engine"  # not model.plan: Triton's TensorRT backend cannot load it


def build_engine(trt: ModuleType, graph: Path, spec: StageSpec, timing_cache: Path | None) -> bytes:
    """`trt` is `tensorrt` or `tensorrt_rtx`. The network is strongly typed, so its precision is the graph's own."""
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        raise AbnError(f"TensorRT {trt.__version__} cannot read the {spec.name} graph: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in spec.inputs:
        batches = (1, max(1, spec.max_batch // 2), spec.max_batch)
        profile.set_shape(tensor.name, *((batch, *tensor.shape) for batch in batches))
    config.add_optimization_profile(profile)
    if timing_cache:
        # TF32 is on by default, and would round the operands that the graph keeps in fp32 on purpose.
        config.clear_flag(trt.BuilderFlag.TF32)
        timings = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
        config.set_timing_cache(timings, ignore_mismatch=False)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise AbnError(f"TensorRT {trt.__version__} could not build the {spec.name} graph. Its message is above.")
    if timing_cache:
        with atomic_file(timing_cache) as scratch:
            scratch.write_bytes(config.get_timing_cache().serialize())
    return bytes(engine)


def build_plans(repository: Repository, record: PlanRecord, target: Repository) -> None:
    """Gives `target` a checked plan for every stage, and rebuilds any from another TensorRT, GPU or model."""
    import tensorrt

    image_version = os.environ.get("TRT_VERSION", tensorrt.__version__)  # set by NVIDIA's images
    if image_version.split(".")[:3] != tensorrt.__version__.split(".")[:3]:
        raise AbnError(
            f"Python has TensorRT {tensorrt.__version__} and this image's Triton has {image_version}, so it would "
            f"refuse the plans. Run `pip install tensorrt=={image_version}`."
        )
    reasons = {name: why_plan_is_unusable(target.folder(name), record) for name in repository.manifest.stages}
    if not any(reasons.values()):
        return
    timing_cache = cache_directory() / f"tensorrt-timings-{digest(record.tensorrt_version, record.gpu)}"
    upstream: Arrays = {}
    if "text" in reasons:
        upstream["token_ids"] = tokenize(repository.asset("tokenizer").read_bytes(), ["a person falls", "sit"])
    for name, spec in repository.manifest.stages.items():
        inputs = sample_inputs(spec, 2, upstream)
        upstream |= OnnxEngine(repository).run_stage(name, inputs)
        if not reasons[name]:
            continue
        log.info("Building the %s plan: %s.", name, reasons[name])
        (target.folder(name) / RECORD_FILE).unlink(missing_ok=True)
        with atomic_file(target.folder(name) / PLAN_FILE) as scratch:
            scratch.write_bytes(build_engine(tensorrt, repository.graph(name), spec, timing_cache))
            expected = {tensor.name: upstream[tensor.name] for tensor in spec.outputs}
            engine = TensorRtEngine(repository)
            actual = engine.to_host(engine.load_plan(scratch, spec)(inputs))
            log.info("%s", check_parity(f"{name} plan", expected, actual, repository.manifest.precision))
        write_text(target.folder(name) / RECORD_FILE, record.model_dump_json(indent=1))


def ready_plans(repository: Repository) -> Repository | None:
    """Where plans for this TensorRT and GPU are, once any that are missing or stale have been built."""
    record = local_plan_record(repository.manifest.fingerprint) if repository.manifest.tensorrt else None
    if record is None:
        return None
    own, cached = plan_homes(repository)
    with lock_for(cached.root):
        target = usable_plans(repository) or (own if os.access(own.folder("manifest"), os.W_OK) else cached)
        build_plans(repository, record, target)
    return target


def build_what_this_machine_can(repository: Repository) -> str:
    """Returns a sentence that says which situation applies."""
    if record := local_plan_record(repository.manifest.fingerprint):
        build_plans(repository, record, repository)
        return f"Built and checked the plans with TensorRT {record.tensorrt_version} on {record.gpu}."
    situation = (
        "No plan was built, as that needs TensorRT and a GPU. The graphs are checked, and abn-serve builds "
        "the plans on the serving GPU at first start."
    )
    if rtx := installed("tensorrt_rtx"):
        for name, spec in repository.manifest.stages.items():
            engine = build_engine(rtx, repository.graph(name), spec, timing_cache=None)  # it times no kernels
            (repository.folder(name) / RTX_ENGINE_FILE).write_bytes(engine)
            log.info("%s: compiled by TensorRT-RTX, %.1f MB", name, len(engine) / 1e6)
        situation += f" TensorRT-RTX {rtx.__version__} compiled every graph; those engines have not been run."
    return situation
