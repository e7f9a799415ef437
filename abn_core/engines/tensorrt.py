"""Runs TensorRT plans. Tensors stay on the GPU from one stage to the next."""

import importlib
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from abn_core.engines import Engine, StageRun
from abn_core.errors import AbnError
from abn_core.formats.plans import PLAN_FILE, installed, usable_plans
from abn_core.formats.repository import Repository
from abn_core.stages import Arrays, StageSpec


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise AbnError(f"CUDA failed with {status.name}. Check the driver and free GPU memory, or use --runner onnx.")
    return values[0] if values else None


def _cuda() -> Any:
    return importlib.import_module("cuda.bindings.runtime")


@dataclass(frozen=True)
class _OnDevice:
    address: int
    shape: tuple[int, ...]
    dtype: str


class _Context:
    """One thread's way into one plan, with device memory for its largest batch."""

    def __init__(self, plan: Any, spec: StageSpec) -> None:
        self._spec, self._context = spec, plan.create_execution_context()
        if self._context is None:
            raise AbnError(f"TensorRT has no room for the {spec.name} plan. Free GPU memory, or use --runner onnx.")
        self._addresses = {}
        for tensor in (*spec.inputs, *spec.graph_outputs):
            self._addresses[tensor.name] = address = int(
                _checked(_cuda().cudaMalloc(spec.max_batch * tensor.item_bytes))
            )
            weakref.finalize(self, _cuda().cudaFree, address)
            self._context.set_tensor_address(tensor.name, address)

    def run(self, inputs: dict[str, Any], stream: Any) -> dict[str, Any]:
        cuda = _cuda()
        for name, value in inputs.items():
            if not self._context.set_input_shape(name, value.shape):
                raise AbnError(f"{name} has shape {value.shape}, which the {self._spec.name} plan does not take.")
            address = value.address if isinstance(value, _OnDevice) else self._addresses[name]
            if not isinstance(value, _OnDevice):
                # From pageable memory, the copy is staged before the call returns, so the array may then go.
                array, kind = np.ascontiguousarray(value), cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
                _checked(cuda.cudaMemcpyAsync(address, array.ctypes.data, array.nbytes, kind, stream))
            self._context.set_tensor_address(name, address)
        if not self._context.execute_async_v3(int(stream)):
            raise AbnError(f"TensorRT could not run the {self._spec.name} plan. Its message is above.")
        batch = next(iter(inputs.values())).shape[0]
        return {
            each.name: _OnDevice(self._addresses[each.name], (batch, *each.shape), each.dtype)
            for each in self._spec.graph_outputs
        }


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream, self.contexts = _checked(_cuda().cudaStreamCreate()), dict[str, _Context]()
        weakref.finalize(self, _cuda().cudaStreamDestroy, self.stream)


class TensorRtEngine(Engine):
    title, devices = "TensorRT", ("gpu",)

    def __init__(self, repository: Repository, on_gpu: bool = True, workers: int = 1, threads: int = 0) -> None:
        super().__init__(repository, on_gpu, workers, threads)
        import tensorrt as trt

        self._logger = trt.Logger(trt.Logger.ERROR)
        self._runtime, self._local = trt.Runtime(self._logger), _ThreadState()

    @classmethod
    def why_unusable(cls, repository: Repository, on_gpu: bool) -> str | None:
        if installed("tensorrt") is None:
            return "it needs the `tensorrt` extra"
        return (
            None
            if usable_plans(repository)
            else "there are no plans for this machine; run `abn-export --trt fp16` here"
        )

    def load_plan(self, path: Path, spec: StageSpec) -> StageRun:
        plan = self._runtime.deserialize_cuda_engine(path.read_bytes())
        if plan is None:
            raise AbnError(f"TensorRT cannot load {path}. Delete it, and it will be built again.")

        def run(inputs: dict[str, Any]) -> dict[str, Any]:
            if spec.name not in self._local.contexts:
                self._local.contexts[spec.name] = _Context(plan, spec)
            return self._local.contexts[spec.name].run(inputs, self._local.stream)

        return run

    def _load(self, spec: StageSpec) -> StageRun:
        return self.load_plan((usable_plans(self.repository) or self.repository).folder(spec.name) / PLAN_FILE, spec)

    def to_host(self, tensors: dict[str, Any]) -> Arrays:
        cuda, arrays = _cuda(), {name: np.empty(each.shape, each.dtype) for name, each in tensors.items()}
        for name, array in arrays.items():
            kind = cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
            _checked(
                cuda.cudaMemcpyAsync(array.ctypes.data, tensors[name].address, array.nbytes, kind, self._local.stream)
            )
        _checked(cuda.cudaStreamSynchronize(self._local.stream))
        return arrays
