"""Checks and times every engine on this machine, on the product's own stages and the subject's own frames."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from abn_bench.baselines.seeded import seeded_checkpoint
from abn_bench.report.measurements import Figure, Measurement, Suite, at_least
from abn_bench.timing import REAL_TIME, Subject, alternating
from abn_client.model import Model
from abn_client.runners.base import Runner
from abn_client.video.reader import open_video
from abn_client.video.snippets import SnippetSampler
from abn_core.config import ExtractorConfig
from abn_core.engines import usable_engines
from abn_core.errors import AbnError, UsageError
from abn_core.formats.repository import Repository
from abn_core.model.network import load_network
from abn_core.model.stage_modules import Stage, load_stages
from abn_core.stages import Arrays
from abn_core.support.hardware import gpu_name
from abn_export.cache import cached_repository

_CHECKED_OUTPUTS = ("feature_map", "embedding", "environment")
_MIN_COSINE = 0.999


def _repository(subject: Subject) -> tuple[Repository, str]:
    try:
        return subject.repository, "its own weights"
    except AbnError:
        if subject.repository_path:
            raise
        return cached_repository(seeded_checkpoint(subject.scratch / "seeded")), "seeded weights"


def _batch(video_path: Path, extractor: ExtractorConfig, size: int) -> Arrays:
    with open_video(video_path) as video:
        groups = list(itertools.islice(SnippetSampler(extractor).groups(video.frames()), size))
    return {name: np.stack([groups[at % len(groups)].inputs[name] for at in range(size)]) for name in groups[0].inputs}


@torch.no_grad()
def _eager(stages: list[Stage], inputs: Arrays, device: str) -> Arrays:
    tensors = {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}
    for stage in stages:
        outputs = stage(*(tensors[each.name] for each in stage.spec.inputs))
        tensors |= {each.name: value for each, value in zip(stage.spec.outputs, outputs, strict=True)}
    return {name: tensors[name].cpu().numpy() for name in _CHECKED_OUTPUTS if name in tensors}


def _lowest_cosine(expected: np.ndarray, found: np.ndarray) -> float:
    rows = [torch.from_numpy(each).flatten(0, 1).flatten(1).double() for each in (expected, found)]
    return float(F.cosine_similarity(rows[0], rows[1]).min())


def _on_every_worker(runner: Runner, inputs: Arrays) -> None:
    for future in [runner.submit("snippets", inputs, ["environment"]) for _ in range(runner.workers)]:
        future.result()


def gpu(subject: Subject) -> Suite:
    repository, weights = _repository(subject)
    config, device = repository.manifest.config, "cuda" if torch.cuda.is_available() else "cpu"
    if config.extractor is None:
        raise UsageError("This model reads no video, so it has no pipeline to time.")
    size = (
        repository.manifest.stages["backbone"].max_batch if device == "cuda" else repository.manifest.cpu_batch_groups
    )
    inputs = _batch(subject.video, config.extractor, size)
    batch_seconds = size * config.extractor.group_snippets / config.extractor.sampling.snippets_per_second
    loaded = load_stages(config, load_network(repository.checkpoint))
    eager = partial(
        _eager, [loaded[spec.name].to(device) for spec in repository.manifest.route("snippets")], inputs, device
    )
    expected, times = eager(), alternating({"eager": eager}, subject.repeats)["eager"]
    baseline = Measurement.of(f"Stages, eager fp32 on {device}", times, batch_seconds, REAL_TIME)
    measurements, figures = [baseline], []
    for name in dict(usable_engines(repository)):
        with Model(repository.root, runner=name) as model:
            runner = model.pipeline.runner
            found = runner.run("snippets", inputs, list(expected))
            works: dict[str, Callable[[], object]] = {
                "Stages": partial(_on_every_worker, runner, inputs),
                "Video": partial(model.infer, subject.video),
            }
            timed = alternating(works, subject.repeats)
        title, cosine = runner.description, min(_lowest_cosine(expected[key], found[key]) for key in expected)
        stages = Measurement.of(f"Stages, {title}", timed["Stages"], runner.workers * batch_seconds, REAL_TIME)
        measurements += [stages, Measurement.of(f"Video, {title}", timed["Video"], subject.video_seconds, REAL_TIME)]
        figures.append(at_least(f"{title}: lowest cosine with eager fp32, %", 100 * cosine, 100 * _MIN_COSINE))
        figures.append(Figure(name=f"{title}: times eager fp32", value=stages.throughput / baseline.throughput))
    return Suite(
        method=f"In {repository.manifest.precision}, with {weights}. Stages are those before the head, on "
        f"{batch_seconds:g} s of {subject.video.name} at a time, copies included; a video is the whole Python API.",
        measurements=measurements,
        figures=figures,
        not_measured=[] if gpu_name() else ["TensorRT and CUDA: this machine has no GPU."],
    )
