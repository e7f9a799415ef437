"""Runs a stage in one of our own engines, for a Triton build that lacks the native backend."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from abn_bridge import answer, arrays_of, refusal, refusal_if_not_finite

from abn_core.engines import engine_class
from abn_core.formats.repository import Repository
from abn_core.stages import fingerprint_words


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        settings = {name: value["string_value"] for name, value in config["parameters"].items()}
        repository = Repository.open(Path(settings["repository"]), int(args["model_version"]))
        on_gpu, threads = settings["on_gpu"] == "1", int(settings["threads"])
        self.engine = engine_class(settings["engine"])(repository, on_gpu, threads=threads)
        self.spec = repository.manifest.stages[settings["stage"]]
        self.engine.stage(self.spec.name)
        self.output_names = [output["name"] for output in config["output"]]

    def _outputs(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        outputs = self.engine.run_stage(self.spec.name, inputs)
        if self.spec.fingerprint.name not in outputs:  # PyTorch runs the modules, not the graphs that carry it
            words = fingerprint_words(self.engine.repository.manifest.fingerprint)
            outputs[self.spec.fingerprint.name] = np.tile(words, (len(outputs[self.spec.outputs[0].name]), 1))
        return [outputs[name] for name in self.output_names]

    def _run(self, batch: list[dict[str, np.ndarray]]) -> list[Any]:
        """One run for all the requests that the dynamic batcher merged."""
        merged = {each.name: np.concatenate([inputs[each.name] for inputs in batch]) for each in self.spec.inputs}
        try:
            outputs = self._outputs(merged)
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
