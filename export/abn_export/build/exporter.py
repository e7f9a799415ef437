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
from abn_core.errors import AbnError, UsageError
from abn_core.formats.checkpoint import CHECKPOINT_FILES, read_config
from abn_core.formats.repository import MODEL_NAMES, Manifest, Precision, Repository, served_name
from abn_core.formats.words import label_prompt, tokenize
from abn_core.model.extractors.text import TextEncoder
from abn_core.model.network import Network, load_network
from abn_core.model.stage_modules import HALVED_STAGES, Stage, load_stages
from abn_core.presets.profiles import PROFILES
from abn_core.stages import Arrays
from abn_core.support.atomic import link_tree, replacing_directory, settled, write_text
from abn_core.support.console import log
from abn_core.support.digests import digest
from abn_export.build import graphs, plans
from abn_export.build.parity import check_parity
from abn_export.build.sample_inputs import sample_inputs
from abn_export.triton.configs import CONFIG_FILE, config_text, copy_backend_model, model_configs

_TRACED_BATCH, _CHECKED_BATCH = 1, 2  # different, so that a batch size frozen into a graph fails the check
_OUR_FOLDERS = {served_name(name) for name in MODEL_NAMES}


@dataclass(frozen=True)
class ExportOptions:
    trt: Precision | None = None
    profile: str = "default"
    add_version: bool = False


def _weights_digest(module: nn.Module) -> str:
    return digest(*(digest(value.contiguous().numpy().tobytes()) for value in module.state_dict().values()))


def _kinetics_labels() -> tuple[str, ...]:
    from torchvision.models.video import R3D_18_Weights

    return tuple(R3D_18_Weights.KINETICS400_V1.meta["categories"])


def describe(config: ModelConfig, stages: dict[str, Stage], options: ExportOptions) -> Manifest:
    profile = PROFILES[options.profile]
    precision: Precision = options.trt or ("int8" if profile.int8 else "fp32")
    frozen = [_weights_digest(stages[name]) for name in ("detector", "backbone") if name in stages]
    settings = config.model_dump_json(include={"extractor"})
    extractor_fingerprint = digest(*frozen, settings, precision, repr(profile.still_threshold))
    trained = [_weights_digest(stage) for name, stage in stages.items() if name not in ("detector", "backbone")]
    has_own_classes = bool(config.network and config.network.classes)
    return Manifest(
        fingerprint=digest(extractor_fingerprint, *trained, config.model_dump_json(), __version__),
        extractor_fingerprint=extractor_fingerprint,
        config=config,
        stages={name: stage.spec for name, stage in stages.items()},
        precision=precision,
        tensorrt=options.trt is not None,
        still_threshold=profile.still_threshold,
        default_labels=_kinetics_labels() if "text" in stages and not has_own_classes else (),
    )


def _write_text_assets(encoder: TextEncoder, repository: Repository) -> Arrays:
    """Returns sample input for the text stage."""
    repository.asset("tokenizer").write_bytes(encoder.tokenizer_json)
    if labels := repository.manifest.default_labels:
        np.save(repository.asset("label_embeddings"), encoder.embed([label_prompt(each) for each in labels]).numpy())
    return {"token_ids": tokenize(encoder.tokenizer_json, ["a person falls", "sit"])}


def _write_graph(stage: Stage, repository: Repository, upstream: Arrays) -> Arrays:
    """Writes one checked graph, and returns PyTorch's outputs for the next stage to be checked on."""
    spec, precision = stage.spec, repository.manifest.precision
    inputs = sample_inputs(spec, _CHECKED_BATCH, upstream)
    expected = stage.run(inputs)
    if spec.name not in {"fp16": HALVED_STAGES, "int8": ("backbone",)}.get(precision, ()):
        precision = "fp32"
    if precision == "fp16":
        stage.to_mixed_precision()
        graphs.spell_out_attention(stage)
    model = graphs.trace(stage, {name: array[:_TRACED_BATCH] for name, array in inputs.items()})
    if spec.name == "detector" and not repository.manifest.tensorrt:  # its frozen batch norms are slow to fold
        model = graphs.folded(model, repository.graph(spec.name))
    model = graphs.quantised(model) if precision == "int8" else model
    graphs.save(model, spec, repository.manifest.fingerprint, repository.graph(spec.name))
    actual = OnnxEngine(repository.graph(spec.name))(inputs)
    log.info("%s", check_parity(spec.name, expected, actual, precision))
    return expected


def write_triton_files(repository: Repository) -> None:
    for name, config in model_configs(repository.manifest).items():
        folder = repository.root / name / str(repository.version)
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder.parent / CONFIG_FILE, config_text(config))
        if config.backend == "python":
            copy_backend_model(name.rpartition("_")[2], folder)


def _check_only_ours(output: Path) -> None:
    """Model folders are replaced whole, so one that holds anything but ours is not ours to replace."""
    for folder in (output / name for name in _OUR_FOLDERS if (output / name).exists()):
        is_exported = bool(Repository.versions(output))
        if not folder.is_dir():
            raise AbnError(f"{folder} is in the way, and abn-export did not write it. Move it.")
        for entry in folder.iterdir():
            if not (entry.name in (CONFIG_FILE, ".DS_Store") or (is_exported and entry.name.isdecimal())):
                raise AbnError(f"{entry} is in the way, and abn-export did not write it. Move it.")


def _keep_older_versions(output: Path, scratch: Path, manifest: Manifest) -> int:
    """Returns the new version's number."""
    older = Repository.open(output)
    if model_configs(older.manifest) != model_configs(manifest):
        raise AbnError(
            f"The model in {output} has other tensors or another backend, and Triton gives all versions one "
            "config. Export to a new folder."
        )
    link_tree(older.root, scratch, skip=lambda name: name not in _OUR_FOLDERS)
    return older.version + 1


def export_repository(source: Path | ModelConfig, output: Path, options: ExportOptions) -> Repository:
    """`source` is a checkpoint, or the config of a repository that only extracts features."""
    if options.trt and PROFILES[options.profile].int8:
        raise UsageError("The fast profile's int8 graphs are for CPUs. Use it without --trt.")
    _check_only_ours(settled(output))
    checkpoint = source if isinstance(source, Path) else None
    config = PROFILES[options.profile].applied_to(read_config(source) if isinstance(source, Path) else source)
    network: Network | None = load_network(checkpoint) if checkpoint else None
    with replacing_directory(output, _OUR_FOLDERS.__contains__) as scratch, torch.no_grad():
        stages = load_stages(config, network)
        manifest = describe(config, stages, options)
        version = _keep_older_versions(output, scratch, manifest) if options.add_version else 1
        repository = Repository(scratch, version, manifest)
        write_triton_files(repository)
        upstream: Arrays = {}
        for name in manifest.stages:
            stage = stages.pop(name)  # frees each one's weights before the next is traced
            if isinstance(stage.module, TextEncoder):
                upstream |= _write_text_assets(stage.module, repository)
            upstream |= _write_graph(stage, repository, upstream)
        if checkpoint:
            repository.checkpoint.mkdir()
            for file in CHECKPOINT_FILES:
                shutil.copyfile(checkpoint / file, repository.checkpoint / file)
        sizes = {name: repository.graph(name).stat().st_size for name in manifest.stages}
        write_text(repository.asset("manifest"), manifest.changed(graph_bytes=sizes).model_dump_json(indent=1))
        if options.trt:
            log.info("%s", plans.build_what_this_machine_can(repository))
    return Repository.open(output)
