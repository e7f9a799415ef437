"""Runs a repository's stages in this process, on the best hardware that is present."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from abn_client.runners.base import Runner
from abn_core.engines import choose_engine, engine_class
from abn_core.formats.repository import Repository
from abn_core.stages import FINGERPRINT_SUFFIX, Arrays
from abn_core.support.hardware import cpu_workers

_GPU_WORKERS = 2  # one batch is copied while another computes
_GPU_BATCH_SNIPPETS = 80


class EmbeddedRunner(Runner):
    def __init__(self, repository: Repository, engine_name: str = "auto") -> None:
        name, on_gpu = choose_engine(repository, engine_name)
        self.repository, self.manifest, self.merges_requests = repository, repository.manifest, on_gpu
        self.engine = engine_class(name)(repository, on_gpu, _GPU_WORKERS if on_gpu else cpu_workers())
        self.description = self.engine.description
        if extractor := self.manifest.config.extractor:
            gpu_groups = min(
                math.ceil(_GPU_BATCH_SNIPPETS / extractor.group_snippets), self.manifest.stages["backbone"].max_batch
            )
            self.batch_groups = gpu_groups if on_gpu else self.manifest.cpu_batch_groups
        # The text stage is large and seldom needed, so it loads on first use.
        with ThreadPoolExecutor(1 if on_gpu else 2) as pool:
            list(pool.map(self.engine.stage, [name for name in self.manifest.stages if name != "text"]))
        super().__init__(self.engine.workers)

    def _execute(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        tensors: dict[str, Any] = dict(inputs)
        for stage in self.manifest.route(route):
            run = self.engine.stage(stage.name)
            with self.timings.measure(stage.name):
                tensors |= run({each.name: tensors[each.name] for each in stage.inputs})
        wanted = {
            name: value for name, value in tensors.items() if name in outputs or name.endswith(FINGERPRINT_SUFFIX)
        }
        answer = self.engine.to_host(wanted)
        self._check_fingerprints(answer, str(self.repository.root))
        return {name: answer[name] for name in outputs}

    def asset(self, name: str) -> bytes:
        return self.repository.asset(name).read_bytes()
