"""Hands clients the files that lie beside this one, so that they need nothing but the server's address."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from abn_bridge import answer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        files = {
            name: folder / value["string_value"]
            for name, value in json.loads(args["model_config"])["parameters"].items()
        }
        self.files = {name: np.fromfile(path, np.uint8) for name, path in files.items() if path.exists()}

    def execute(self, requests: list[Any]) -> list[Any]:
        absent = np.zeros(1, np.uint8)
        return [
            answer({name: self.files.get(name, absent) for name in each.requested_output_names()}) for each in requests
        ]
