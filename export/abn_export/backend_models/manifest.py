"""Hands clients the files that lie beside this one, so that they need nothing but the server's address."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        files = {
            name: folder / value["string_value"]
            for name, value in json.loads(args["model_config"])["parameters"].items()
        }
        self.files = {name: np.fromfile(path, np.uint8) for name, path in files.items() if path.exists()}

    def execute(self, requests: list[Any]) -> list[Any]:
        # DLPack, because the backend's NumPy bridge returns empty tensors under NumPy 2.
        return [
            pb_utils.InferenceResponse(
                [
                    pb_utils.Tensor.from_dlpack(name, self.files.get(name, np.zeros(1, np.uint8)))
                    for name in request.requested_output_names()
                ]
            )
            for request in requests
        ]
