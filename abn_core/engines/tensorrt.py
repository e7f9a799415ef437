"""Runs a TensorRT plan, and tells whether a plan on disk suits this machine."""

import importlib
import importlib.util
import threading
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from abn_core.config import Settings
from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_core.stages import Arrays, StageSpec
from abn_core.support.hardware import gpu_name
from abn_core.support.text_files import read_json

PLAN_FILE, RECORD_FILE = "model.plan", "plan.json"


class PlanRecord(Settings):
    """What a plan was built by, on and from. TensorRT loads it only where the first two are the same."""

    tensorrt_version: str
    gpu: str
    fingerprint: str


def installed(module_name: str) -> ModuleType | None:
    return importlib.import_module(module_name) if importlib.util.find_spec(module_name) else None


def local_plan_record(fingerprint: str) -> PlanRecord | None:
    """The record that a plan built here would carry, or None without TensorRT and a GPU."""
    gpu = gpu_name()
    trt = installed("tensorrt") if gpu else None
    return PlanRecord(tensorrt_version=trt.__version__, gpu=gpu, fingerprint=fingerprint) if trt and gpu else None


def why_plan_is_unusable(folder: Path, wanted: PlanRecord) -> str | None:
    if not (folder / PLAN_FILE).is_file():
        return "there is no plan yet"
    try:
        found = PlanRecord.parse(read_json(folder / RECORD_FILE), folder / RECORD_FILE)
    except AbnError:
        return "nothing records what built its plan"
    if found.tensorrt_version != wanted.tensorrt_version:
        return f"its plan is from TensorRT {found.tensorrt_version}, and this is {wanted.tensorrt_version}"
    if found.gpu != wanted.gpu:
        return f"its plan is for {found.gpu}, and this is {wanted.gpu}"
    return None if found.fingerprint == wanted.fingerprint else "its plan is of other weights"


def has_usable_plans(repository: Repository) -> bool:
    wanted = local_plan_record(repository.manifest.fingerprint) if repository.manifest.tensorrt else None
    return wanted is not None and not any(
        why_plan_is_unusable(repository.folder(stage), wanted) for stage in repository.manifest.stages
    )


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise AbnError(f"CUDA failed with {status.name}. Check the driver and free GPU memory, or use --runner onnx.")
    return values[0] if values else None


class TensorRtEngine:
    def __init__(self, plan: Path, spec: StageSpec) -> None:
        import tensorrt as trt

        self._cuda = cuda = importlib.import_module("cuda.bindings.runtime")
        self._spec, self._lock = spec, threading.Lock()
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._runtime = trt.Runtime(self._logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if self._engine is None:
            raise AbnError(f"TensorRT {trt.__version__} cannot load {plan}. Delete it, and it will be built again.")
        self._context = self._engine.create_execution_context()
        self._stream = _checked(cuda.cudaStreamCreate())
        weakref.finalize(self, cuda.cudaStreamDestroy, self._stream)
        self._addresses = {}
        for tensor in (*spec.inputs, *spec.graph_outputs):
            self._addresses[tensor.name] = address = _checked(cuda.cudaMalloc(spec.max_batch * tensor.item_bytes))
            weakref.finalize(self, cuda.cudaFree, address)
            self._context.set_tensor_address(tensor.name, int(address))

    def __call__(self, inputs: Arrays) -> Arrays:
        cuda, kinds = self._cuda, self._cuda.cudaMemcpyKind
        inputs = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        batch = len(next(iter(inputs.values())))
        outputs = {each.name: np.empty((batch, *each.shape), each.dtype) for each in self._spec.graph_outputs}
        with self._lock:
            for name, array in inputs.items():
                if not self._context.set_input_shape(name, array.shape):
                    raise AbnError(f"{name} has shape {array.shape}, which the {self._spec.name} plan does not take.")
                ends = (self._addresses[name], array.ctypes.data)
                _checked(cuda.cudaMemcpyAsync(*ends, array.nbytes, kinds.cudaMemcpyHostToDevice, self._stream))
            if not self._context.execute_async_v3(int(self._stream)):
                raise AbnError(f"TensorRT could not run the {self._spec.name} plan. Its message is above.")
            for name, array in outputs.items():
                ends = (array.ctypes.data, self._addresses[name])
                _checked(cuda.cudaMemcpyAsync(*ends, array.nbytes, kinds.cudaMemcpyDeviceToHost, self._stream))
            _checked(cuda.cudaStreamSynchronize(self._stream))
        return outputs
