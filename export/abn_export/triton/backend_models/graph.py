"""Runs `model.onnx` in ONNX Runtime, for a Triton build that lacks the native backend."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from abn_bridge import answer, arrays_of, refusal, refusal_if_not_finite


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
            return [refusal(str(error))] if len(batch) == 1 else [self._run([inputs])[0] for inputs in batch]
        ends = np.cumsum([len(next(iter(inputs.values()))) for inputs in batch])[:-1]
        parts = zip(*(np.split(output, ends) for output in outputs), strict=True)
        return [answer(dict(zip(self.output_names, each, strict=True))) for each in parts]

    def execute(self, requests: list[Any]) -> list[Any]:
        batch = list(map(arrays_of, requests))
        refusals = list(map(refusal_if_not_finite, batch))
        accepted = [inputs for inputs, refused in zip(batch, refusals, strict=True) if not refused]
        answers = iter(self._run(accepted) if accepted else [])
        return [refused or next(answers) for refused in refusals]
