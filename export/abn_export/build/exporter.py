"""From a checkpoint to a whole model repository."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from abn_core import __version__
from abn_core.config import ModelConfig
from abn_core.engines.onnx_runtime import OnnxEngine
from abn_core.engines.parity import check_parity
from abn_core.engines.sample_inputs import sample_inputs
from abn_core.formats.checkpoint import CHECKPOINT_FILES, SPLIT_FILE, Split, read_config, read_split
from abn_core.formats.repository import Manifest, Precision, Repository
from abn_core.formats.words import tokenize
from abn_core.model.extractors.text import TextEncoder
from abn_core.model.network import load_network
from abn_core.model.stage_modules import Stage, load_stages
from abn_core.presets.profiles import PROFILES
from abn_core.stages import PRETRAINED_STAGES, Arrays
from abn_core.support.atomic import replacing_directory, settled, write_text
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_core.support.hardware import gpu_name
from abn_export import plans
from abn_export.build import graphs
from abn_export.build.versions import OUR_FOLDERS, check_only_ours, make_room

_TRACED_BATCH, _CHECKED_BATCH = 1, 2  # different, so that a batch size frozen into a graph fails the check


@dataclass(frozen=True)
class ExportOptions:
    trt: Precision | None = None
    profile: str = "default"
    add_version: bool = False
    precision: Precision | None = None  # unset: that of `trt`, else fp16 with a GPU and fp32 without


def _weights_digest(module: nn.Module) -> str:
    return digest(*(digest(value.contiguous().numpy().tobytes()) for value in module.state_dict().values()))


def _kinetics_labels() -> tuple[str, ...]:
    from torchvision.models.video import R3D_18_Weights

    return tuple(R3D_18_Weights.KINETICS400_V1.meta["categories"])


def describe(config: ModelConfig, stages: dict[str, Stage], options: ExportOptions, split: Split | None) -> Manifest:
    profile = PROFILES[options.profile]
    precision: Precision = options.trt or options.precision or ("fp16" if gpu_name() else "fp32")
    frozen = [_weights_digest(stages[name]) for name in ("detector", "backbone") if name in stages]
    settings = config.model_dump_json(include={"extractor"})
    # The same in every precision, as features that differ only by rounding need not be extracted again.
    extractor_fingerprint = digest(*frozen, settings, "fp32", repr(profile.still_threshold))
    trained = [_weights_digest(stage) for name, stage in stages.items() if name not in ("detector", "backbone")]
    return Manifest(
        fingerprint=digest(extractor_fingerprint, *trained, config.model_dump_json(), precision, __version__),
        extractor_fingerprint=extractor_fingerprint,
        config=config,
        stages={name: stage.spec for name, stage in stages.items()},
        precision=precision,
        tensorrt=options.trt is not None,
        still_threshold=profile.still_threshold,
        default_labels=_kinetics_labels() if "text" in stages else (),
        judges_words="text" in stages,
        split=split and split.without_names(),
    )


def _write_text_assets(encoder: TextEncoder, repository: Repository) -> Arrays:
    """Returns sample input for the text stage."""
    repository.asset("tokenizer").write_bytes(encoder.tokenizer_json)
    if labels := repository.manifest.default_labels:
        np.save(repository.asset("label_embeddings"), encoder.embed(labels).numpy())
    return {"token_ids": tokenize(encoder.tokenizer_json, ["a person falls", "sit"])}


def _write_graph(stage: Stage, repository: Repository, upstream: Arrays) -> Arrays:
    """Writes one checked graph, and returns PyTorch's outputs for the next stage to be checked on."""
    spec, precision = stage.spec, repository.manifest.precision
    inputs = sample_inputs(spec, _CHECKED_BATCH, upstream)
    expected = stage.run(inputs)
    if spec.name not in PRETRAINED_STAGES:
        precision = "fp32"
    if precision == "fp16":
        stage.to_mixed_precision()
        graphs.spell_out_attention(stage)
    model = graphs.trace(stage, {name: array[:_TRACED_BATCH] for name, array in inputs.items()})
    if spec.name == "detector" and not repository.manifest.tensorrt:  # its frozen batch norms are slow to fold
        model = graphs.folded(model, repository.graph(spec.name))
    graphs.save(model, spec, repository.manifest.fingerprint, repository.graph(spec.name))
    actual = OnnxEngine(repository).run_stage(spec.name, inputs)
    log.info("%s", check_parity(spec.name, expected, actual, precision))
    return expected


def _write_version(repository: Repository, stages: dict[str, Stage], checkpoint: Path | None) -> None:
    manifest, upstream = repository.manifest, Arrays()
    for name in manifest.stages:
        stage = stages.pop(name)  # frees each one's weights before the next is traced
        if isinstance(stage.module, TextEncoder):
            upstream |= _write_text_assets(stage.module, repository)
        upstream |= _write_graph(stage, repository, upstream)
    if checkpoint:
        repository.checkpoint.mkdir()
        for file in (*CHECKPOINT_FILES, SPLIT_FILE):
            if (checkpoint / file).exists():
                shutil.copyfile(checkpoint / file, repository.checkpoint / file)
    sizes = {name: repository.graph(name).stat().st_size for name in manifest.stages}
    write_text(repository.asset("manifest"), manifest.changed(graph_bytes=sizes).model_dump_json(indent=1))


def export_repository(source: Path | ModelConfig, output: Path, options: ExportOptions) -> Repository:
    """`source` is a checkpoint, or the config of a repository that only extracts features."""
    check_only_ours(settled(output))
    checkpoint = source if isinstance(source, Path) else None
    config = PROFILES[options.profile].applied_to(read_config(source) if isinstance(source, Path) else source)
    with replacing_directory(output, OUR_FOLDERS.__contains__) as scratch, torch.no_grad():
        stages = load_stages(config, load_network(checkpoint) if checkpoint else None)
        manifest = describe(config, stages, options, read_split(checkpoint) if checkpoint else None)
        repository, notice = make_room(output, scratch, manifest, options.add_version)
        _write_version(repository, stages, checkpoint)
        if options.trt:
            log.info("%s", plans.build_what_this_machine_can(repository))
    if notice:
        log.info("%s", notice)
    return Repository.open(output)
