"""Lays a batch of snippet groups end to end, as one window for the boundary network."""

import json
from typing import Any

import numpy as np
from abn_bridge import answer, arrays_of


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.shapes = {output["name"]: [int(size) for size in output["dims"]] for output in config["output"]}
        step_seconds = float(config["parameters"]["step_seconds"]["string_value"])
        self.step_snippets = int(config["parameters"].get("step_snippets", {"string_value": 1})["string_value"])
        self.time_scale = np.array([[step_seconds, step_seconds * self.shapes["features"][1]]], np.float32)

    def _answer(self, request: Any) -> Any:
        _, steps, width = self.shapes["features"]
        snippets = arrays_of(request)["feature"].reshape(-1, width)[: steps * self.step_snippets]
        features = snippets.reshape(1, steps, self.step_snippets, width).mean(axis=2)
        arrays = {"features": features, "time_scale": self.time_scale}
        return answer({name: arrays[name] for name in self.shapes})

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]
