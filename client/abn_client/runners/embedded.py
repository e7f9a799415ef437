"""Runs a repository's stages in this process, on the best hardware that is present."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from abn_client.runners.base import SMALL_BATCH_SNIPPETS, Runner
from abn_core.engines import Engine
from abn_core.engines.onnx_runtime import OnnxEngine, has_cuda_provider
from abn_core.engines.tensorrt import PLAN_FILE, TensorRtEngine, has_usable_plans
from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_core.stages import SNIPPET_STAGES, Arrays
from abn_core.support.console import log
from abn_core.support.hardware import cpu_workers, gpu_name, usable_cores

_GPU_BATCH_SNIPPETS = 80


class EmbeddedRunner(Runner):
    def __init__(
        self, repository: Repository, load_engine: Callable[[str], Engine], description: str, on_gpu: bool, workers: int
    ) -> None:
        self.repository, self.manifest, self.description = repository, repository.manifest, description
        self.batch_snippets = _GPU_BATCH_SNIPPETS if on_gpu else SMALL_BATCH_SNIPPETS
        self._load_engine, self._lock = load_engine, threading.Lock()
        # The text stage is large and seldom needed, so it loads on first use.
        names = [name for name in self.manifest.stages if name != "text"]
        with ThreadPoolExecutor(1 if on_gpu else 2) as pool:
            self._engines = dict(zip(names, pool.map(load_engine, names), strict=True))
        super().__init__(workers)

    def engine(self, stage: str) -> Engine:
        with self._lock:
            if stage not in self._engines:
                self._engines[stage] = self._load_engine(stage)
            return self._engines[stage]

    def _execute(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        tensors = dict(inputs)
        for stage in self.manifest.route(route):
            engine = self.engine(stage.name)
            with self.timings.measure(stage.name):
                tensors |= engine({each.name: tensors[each.name] for each in stage.inputs})
        self._check_fingerprints(tensors, str(self.repository.root))
        return {name: tensors[name] for name in outputs}

    def asset(self, name: str) -> bytes:
        return self.repository.asset(name).read_bytes()


def _tensorrt(repository: Repository) -> EmbeddedRunner:
    if not has_usable_plans(repository):
        raise AbnError(f"{repository.root} has no TensorRT plans for this machine. Run `abn-export --trt fp16` here.")

    def load(stage: str) -> Engine:
        return TensorRtEngine(repository.folder(stage) / PLAN_FILE, repository.manifest.stages[stage])

    return EmbeddedRunner(repository, load, f"TensorRT on {gpu_name()}", on_gpu=True, workers=2)


def _onnx_runtime(repository: Repository, cuda: bool) -> EmbeddedRunner:
    workers = 2 if cuda else cpu_workers()

    def load(stage: str) -> Engine:
        return OnnxEngine(repository.graph(stage), cuda, usable_cores() // (workers if stage in SNIPPET_STAGES else 1))

    return EmbeddedRunner(repository, load, f"ONNX Runtime on {gpu_name() if cuda else 'the CPU'}", cuda, workers)


def _pytorch(repository: Repository) -> EmbeddedRunner:
    from abn_core.engines.pytorch import load_engines

    engines, on_gpu = load_engines(repository)
    description = f"PyTorch on {gpu_name() if on_gpu else 'the CPU'}"
    return EmbeddedRunner(repository, engines.__getitem__, description, on_gpu, workers=2 if on_gpu else 1)


def open_embedded(repository: Repository, name: str = "auto") -> EmbeddedRunner:
    """`auto` takes TensorRT, then ONNX Runtime with CUDA, then PyTorch with CUDA, then the CPU."""
    if name == "torch":
        return _pytorch(repository)
    if name == "tensorrt" or (name == "auto" and has_usable_plans(repository)):
        return _tensorrt(repository)
    if gpu_name() is None:
        return _onnx_runtime(repository, cuda=False)
    smallest = min(repository.manifest.graph_bytes, key=repository.manifest.graph_bytes.__getitem__)
    if has_cuda_provider() and OnnxEngine(repository.graph(smallest), cuda=True).is_on_gpu:
        return _onnx_runtime(repository, cuda=True)
    if name == "auto":
        import torch

        if torch.cuda.is_available():
            return _pytorch(repository)
    log.warning("%s is present but CUDA does not load, so the CPU is used. Check the driver.", gpu_name())
    return _onnx_runtime(repository, cuda=False)
