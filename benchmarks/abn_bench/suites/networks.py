"""Suites for single stages: the boundary network against its dense form, and each stage by runner."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from abn_bench.baselines.dense import DenseBoundary, looped_soft_nms
from abn_bench.report.measurements import Figure, Measurement, Suite, at_least, at_most
from abn_bench.timing import Subject, alternating
from abn_core.config import Decoding, FeatureShape, ModelConfig, NetworkConfig
from abn_core.engines import engine_class, usable_engines
from abn_core.engines.onnx_runtime import OnnxEngine
from abn_core.engines.sample_inputs import sample_inputs
from abn_core.model.heads import Actions
from abn_core.model.heads.boundary.decoding import decode_window
from abn_core.model.heads.boundary.settings import BoundaryConfig
from abn_core.model.importing import converted_weights
from abn_core.model.network import Network, save_checkpoint
from abn_core.model.weights import load_every_key
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.search import propose
from abn_core.proposals.suppression import Quota, suppress
from abn_core.proposals.windows import Timeline, Window
from abn_core.stages import Arrays
from abn_export.build.exporter import ExportOptions, export_repository

_RELEASED = NetworkConfig(inputs=FeatureShape(environment=400))
_STAGE_BATCHES = (1, 5)


def dense_proposals(dense: DenseBoundary, features: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        maps = {name: value[0].numpy() for name, value in dense(torch.from_numpy(features)[None]).items()}
    found = decode_window(maps, Window(0, 1, 100), 100, _RELEASED.decoding)
    rows = np.c_[found.segments, found.scores, found.relative_lengths]
    return np.array(looped_soft_nms(rows.tolist(), _RELEASED.decoding, 100))[:, :3]


def seeded_dense_network() -> tuple[DenseBoundary, np.ndarray]:
    """With sparse peaks, as a trained network has: flat curves would load the baseline with candidates."""
    torch.manual_seed(0)
    dense, features = DenseBoundary(400, BoundaryConfig()), torch.randn(100, 400)
    with torch.no_grad():
        hidden = dense.x_1d_b(features.T[None])
        for head in (dense.x_1d_s, dense.x_1d_e):
            deviation, mean = torch.std_mean(head(hidden))
            last = head[-1]
            assert isinstance(last, nn.Conv1d) and last.bias is not None
            last.weight *= 2 / deviation
            last.bias.copy_((last.bias - mean) * 2 / deviation - 3)
    return dense, features.numpy()


def _training_step(
    module: nn.Module, logits: Callable[[Tensor], dict[str, Tensor]], features: np.ndarray
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(module.parameters(), 1e-6, fused=True)
    labels = _RELEASED.head.targets(Actions.unnamed(np.array([[10.0, 40.0]])))
    batch = {name: torch.from_numpy(each)[None] for name, each in labels.items()}

    def step() -> None:
        optimizer.zero_grad()
        terms = _RELEASED.head.losses(logits(torch.from_numpy(features)[None]), batch)
        torch.stack(list(terms.values())).sum().backward()
        optimizer.step()

    return step


def boundary(subject: Subject) -> Suite:
    (dense, features), network = seeded_dense_network(), Network(_RELEASED)
    load_every_key(network, converted_weights(dense.state_dict()), "the dense network")
    save_checkpoint(network, ModelConfig(network=_RELEASED), subject.scratch / "released")
    repository = export_repository(
        subject.scratch / "released", subject.scratch / "released-repository", ExportOptions()
    )
    random = np.random.default_rng(0)
    segments, scores = np.sort(random.random((5000, 2))), random.random(5000)
    candidates = Candidates(segments, scores, np.diff(segments)[:, 0], np.zeros(5000, int), scores)
    stage, engine = repository.manifest.stages["boundary"], OnnxEngine(repository)  # on all cores, as the dense form is

    def graph(inputs: Arrays) -> Arrays:
        return engine.run_stage(stage.name, {each.name: inputs[each.name] for each in stage.inputs})

    ours = partial(propose, graph, features, Timeline(100, 1, 100), _RELEASED, Quota(100))
    error = np.abs(dense_proposals(dense, features)[:, 2] - ours()[0].scores).max()
    times = alternating(
        {"proposals, dense": partial(dense_proposals, dense, features), "proposals, ours": ours},
        2 * subject.repeats,
    )
    steps = {"training step, dense": _training_step(dense, dense.logits, features)}
    times |= alternating(
        steps | {"training step, ours": _training_step(network, network.boundary.logits, features)}, subject.repeats
    )
    times |= alternating({"Soft-NMS": partial(suppress, candidates, Decoding(), Quota(100))}, 50)
    median = {name: float(np.median(each)) for name, each in times.items()}
    return Suite(
        method="The released boundary network, seeded, on one window of 400-d features with T = D = 100. "
        "The dense form is eager PyTorch with looped Soft-NMS; ours is the exported graph. "
        "Training steps are PyTorch on both sides.",
        measurements=[Measurement.of(name, each, 1, "a second") for name, each in times.items()],
        figures=[
            at_least(
                "Features to proposals, times the dense form",
                median["proposals, dense"] / median["proposals, ours"],
                12,
            ),
            Figure(name="Largest difference in a score, in millionths", value=1e6 * error),
            at_least(
                "Training step, times the dense form", median["training step, dense"] / median["training step, ours"], 8
            ),
            at_most("Soft-NMS of 5,000 candidates to 100, ms", 1000 * median["Soft-NMS"], 5),
        ],
    )


def stages(subject: Subject) -> Suite:
    repository, measurements = subject.repository, []
    for name, on_gpu in usable_engines(repository):
        engine, upstream = engine_class(name)(repository, on_gpu), Arrays()
        for stage, spec in repository.manifest.stages.items():
            for batch in (size for size in _STAGE_BATCHES if size <= spec.max_batch):
                run = partial(engine.run_stage, stage, sample_inputs(spec, batch, upstream))
                upstream |= run()
                title = f"{stage}, {engine.description}, batch {batch}"
                seconds = alternating({title: run}, subject.repeats, warm_up=False)[title]
                unit = {"boundary": "windows", "text": "phrases"}.get(stage, "groups")
                measurements.append(Measurement.of(title, seconds, batch, f"{unit}/s"))
    return Suite(
        method="One call at a time, on all cores. A group is the snippets that share one detection.",
        measurements=measurements,
    )
