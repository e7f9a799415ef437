"""Lays a batch of snippet groups end to end, as one window for the boundary network."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.shapes = {output["name"]: [int(size) for size in output["dims"]] for output in config["output"]}
        self.step_seconds = np.full((1, 1), float(config["parameters"]["step_seconds"]["string_value"]), np.float32)

    def _answer(self, request: Any) -> Any:
        _, steps, width = self.shapes["features"]
        features = np.from_dlpack(request.inputs()[0]).reshape(1, -1, width)[:, :steps].copy()
        arrays = {"features": features, "step_seconds": self.step_seconds}
        return pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack(name, arrays[name]) for name in self.shapes])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]
