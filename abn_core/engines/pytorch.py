"""Runs the stages in PyTorch: eagerly on a CPU, and in fp16 with CUDA graphs on a GPU."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:  # `CudaGraph` itself needs nothing but torch, so that the GPU check script can use it
    from abn_core.engines import Engine
    from abn_core.formats.repository import Repository
    from abn_core.model.stage_modules import Stage
    from abn_core.stages import Arrays

_WARM_UP_RUNS = 3
_RECORDING = threading.Lock()


class CudaGraph:
    """One recorded run at a fixed batch size, with pinned buffers on both sides and a stream of its own."""

    def __init__(self, module: Callable[..., tuple[Tensor, ...]], examples: list[Tensor]) -> None:
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._host_inputs = [each.clone().pin_memory() for each in examples]
        with _RECORDING, torch.no_grad(), torch.cuda.stream(self._stream):
            self._inputs = [each.cuda() for each in examples]
            for _ in range(_WARM_UP_RUNS):
                module(*self._inputs)
            self._stream.synchronize()
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = module(*self._inputs)
        self._host_outputs = [torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for each in self._outputs]

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        """Takes any batch up to the recorded one. Items are independent, so the stale rest is harmless."""
        batch = len(inputs[0])
        with torch.cuda.stream(self._stream):
            for value, host, device in zip(inputs, self._host_inputs, self._inputs, strict=True):
                host[:batch].copy_(value)
                device[:batch].copy_(host[:batch], non_blocking=True)
            self._graph.replay()
            for device, host in zip(self._outputs, self._host_outputs, strict=True):
                host[:batch].copy_(device[:batch], non_blocking=True)
        self._stream.synchronize()
        return [host[:batch].clone() for host in self._host_outputs]


class CudaEngine:
    """Keeps a graph for each worker thread, so that one batch is copied while another computes."""

    def __init__(self, stage: "Stage") -> None:
        stage.to_mixed_precision()
        self._stage, self._local = stage.cuda(), threading.local()
        torch.cuda.synchronize()

    def __call__(self, inputs: "Arrays") -> "Arrays":
        spec, graphs = self._stage.spec, self._local.__dict__
        tensors = [torch.from_numpy(inputs[tensor.name]) for tensor in spec.inputs]
        size = 1 << (len(tensors[0]) - 1).bit_length()
        if str(size) not in graphs:
            graphs[str(size)] = CudaGraph(self._stage, [each[torch.arange(size) % len(each)] for each in tensors])
        return {
            tensor.name: value.numpy() for tensor, value in zip(spec.outputs, graphs[str(size)](tensors), strict=True)
        }


def load_engines(repository: "Repository") -> tuple[dict[str, "Engine"], bool]:
    """Every stage's engine, and whether they run on a GPU."""
    from abn_core.model.network import load_network
    from abn_core.model.stage_modules import load_stages

    config, on_gpu = repository.manifest.config, torch.cuda.is_available()
    stages = load_stages(config, load_network(repository.checkpoint) if config.network else None)
    return {name: CudaEngine(stage) if on_gpu else stage.run for name, stage in stages.items()}, on_gpu
