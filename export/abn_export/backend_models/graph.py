"""Runs `model.onnx` in ONNX Runtime, for a Triton build that lacks the native backend."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils


def _refusal(message: str) -> Any:
    return pb_utils.InferenceResponse([], error=pb_utils.TritonError(message, pb_utils.TritonError.INVALID_ARG))


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        settings = {name: value["string_value"] for name, value in config["parameters"].items()}
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = int(settings["threads"])
        # Each stage is a process of its own, and a thread that spins takes a core from the others.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = settings["providers"].split(",")
        if "CUDAExecutionProvider" in providers:
            onnxruntime.preload_dlls()
        graph = Path(args["model_repository"], args["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(graph, options, providers=providers)
        self.output_names = [output["name"] for output in config["output"]]

    def _run(self, batch: list[dict[str, np.ndarray]]) -> list[Any]:
        """One run for all the requests that the dynamic batcher merged."""
        merged = {name: np.concatenate([inputs[name] for inputs in batch]) for name in batch[0]}
        try:
            outputs = self.session.run(self.output_names, merged)
        except Exception as error:  # find the request at fault, and answer the others
            return [_refusal(str(error))] if len(batch) == 1 else [self._run([inputs])[0] for inputs in batch]
        ends = np.cumsum([len(next(iter(inputs.values()))) for inputs in batch])[:-1]
        return [
            pb_utils.InferenceResponse(list(map(pb_utils.Tensor.from_dlpack, self.output_names, parts)))
            for parts in zip(*(np.split(output, ends) for output in outputs), strict=True)
        ]

    def execute(self, requests: list[Any]) -> list[Any]:
        # DLPack, because the backend's NumPy bridge returns empty tensors under NumPy 2.
        batch = [{tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()} for request in requests]
        finite = [
            all(np.isfinite(each).all() for each in inputs.values() if each.dtype.kind == "f") for inputs in batch
        ]
        accepted = [inputs for inputs, is_finite in zip(batch, finite, strict=True) if is_finite]
        answers = iter(self._run(accepted) if accepted else [])
        return [
            next(answers) if is_finite else _refusal("an input holds NaN or infinite values") for is_finite in finite
        ]
