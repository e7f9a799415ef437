"""Runs the stages in PyTorch: eagerly on a CPU, and in fp16 with CUDA graphs on a GPU."""

import threading
from typing import Any

import torch
from torch import Tensor

from abn_core.engines import Engine, StageRun
from abn_core.formats.repository import Repository
from abn_core.model.network import load_network
from abn_core.model.stage_modules import Stage, load_stages
from abn_core.stages import Arrays, StageSpec

_WARM_UP_RUNS = 3
_RECORDING = threading.Lock()


class _CudaGraph:
    """One recorded run at a fixed batch size, on the calling thread's stream."""

    def __init__(self, stage: Stage, examples: list[Tensor]) -> None:
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with _RECORDING, torch.no_grad():
            self._inputs = [each.cuda().clone() for each in examples]
            for _ in range(_WARM_UP_RUNS):
                stage(*self._inputs)
            stream.synchronize()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = stage(*self._inputs)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        """Takes any batch up to the recorded one. Items are independent, so the stale rest is harmless."""
        batch = len(inputs[0])
        for value, recorded in zip(inputs, self._inputs, strict=True):
            recorded[:batch].copy_(value if value.is_cuda else value.pin_memory(), non_blocking=True)
        self._graph.replay()
        return [each[:batch] for each in self._outputs]


class _ThreadState(threading.local):
    """A stream and graphs for each worker, so that one batch is copied while another computes."""

    def __init__(self) -> None:
        self.stream, self.graphs = torch.cuda.Stream(), dict[tuple[str, int], _CudaGraph]()


class TorchEngine(Engine):
    title, devices = "PyTorch", ("gpu", "cpu")

    def __init__(self, repository: Repository, on_gpu: bool = False, workers: int = 1, threads: int = 0) -> None:
        super().__init__(repository, on_gpu, workers if on_gpu else 1, threads)  # torch spreads over the cores itself
        config = repository.manifest.config
        self.stages = load_stages(config, load_network(repository.checkpoint) if config.network else None)
        self._local = _ThreadState() if on_gpu else None

    @classmethod
    def why_unusable(cls, repository: Repository, on_gpu: bool) -> str | None:
        return "it finds no CUDA device" if on_gpu and not torch.cuda.is_available() else None

    def _replayed(self, stage: Stage, local: _ThreadState, inputs: list[Tensor]) -> list[Tensor]:
        size = 1 << (len(inputs[0]) - 1).bit_length()
        with torch.cuda.stream(local.stream):
            if (key := (stage.spec.name, size)) not in local.graphs:
                local.graphs[key] = _CudaGraph(stage, [each[torch.arange(size) % len(each)] for each in inputs])
            return local.graphs[key](inputs)

    def _load(self, spec: StageSpec) -> StageRun:
        stage = self.stages[spec.name]
        if self.on_gpu:
            if self.repository.manifest.precision == "fp16":
                stage.to_mixed_precision()
            stage.cuda()
            torch.cuda.synchronize()

        @torch.no_grad()
        def run(inputs: dict[str, Any]) -> dict[str, Any]:
            tensors = [torch.as_tensor(inputs[tensor.name]) for tensor in spec.inputs]
            outputs = self._replayed(stage, self._local, tensors) if self._local else stage(*tensors)
            return {tensor.name: value for tensor, value in zip(spec.outputs, outputs, strict=True)}

        return run

    def to_host(self, tensors: dict[str, Any]) -> Arrays:
        if self._local:
            self._local.stream.synchronize()
        return {name: value.cpu().numpy() for name, value in tensors.items()}
