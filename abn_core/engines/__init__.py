"""An engine runs a repository's stages. `abn_core.parts` lists them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, ClassVar

from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_core.parts import ENGINES
from abn_core.stages import Arrays, StageSpec
from abn_core.support.console import log
from abn_core.support.hardware import gpu_name, usable_cores

# Takes NumPy arrays, or tensors that the same engine gave, and gives tensors that may still lie on its device.
StageRun = Callable[[dict[str, Any]], dict[str, Any]]


class Engine(ABC):
    """Any number of threads may call it at once."""

    title: ClassVar[str]
    devices: ClassVar[tuple[str, ...]]  # of "gpu" and "cpu"

    def __init__(self, repository: Repository, on_gpu: bool = False, workers: int = 1, threads: int = 0) -> None:
        """On a CPU, each of `workers` callers gets `threads` threads: by default, its share of the cores."""
        self.repository, self.on_gpu, self.workers = repository, on_gpu, workers
        self.threads = threads or max(1, usable_cores() // workers)
        self._loaded: dict[str, StageRun] = {}
        self._locks = {name: threading.Lock() for name in repository.manifest.stages}

    @classmethod
    def why_unusable(cls, repository: Repository, on_gpu: bool) -> str | None:
        return None

    @classmethod
    def is_worth_choosing(cls) -> bool:
        """Whether `auto` should take it before the engines that follow it in the table."""
        return True

    @abstractmethod
    def _load(self, spec: StageSpec) -> StageRun: ...

    def to_host(self, tensors: dict[str, Any]) -> Arrays:
        """As arrays of the caller's own."""
        return tensors

    @property
    def description(self) -> str:
        return f"{self.title} on {gpu_name() if self.on_gpu else 'the CPU'}"

    def stage(self, name: str) -> StageRun:
        """Loaded on first use."""
        with self._locks[name]:
            if name not in self._loaded:
                self._loaded[name] = self._load(self.repository.manifest.stages[name])
            return self._loaded[name]

    def run_stage(self, name: str, inputs: Arrays) -> Arrays:
        return self.to_host(self.stage(name)(inputs))


def engine_class(name: str) -> type[Engine]:
    return resolve_name(ENGINES[name])


def _first_usable(repository: Repository, wanted: str, on_gpu: bool, reasons: list[str]) -> str | None:
    for name in ENGINES if wanted == "auto" else [wanted]:
        engine = engine_class(name)
        if ("gpu" if on_gpu else "cpu") in engine.devices and (name == wanted or engine.is_worth_choosing()):
            if not (reason := engine.why_unusable(repository, on_gpu)):
                return name
            reasons.append(f"{engine.title}: {reason}")
    return None


def choose_engine(repository: Repository, wanted: str = "auto") -> tuple[str, bool]:
    """An engine's name, and whether it runs on the GPU. Any that can use a GPU comes before those that cannot."""
    reasons: list[str] = []
    if gpu_name() and (name := _first_usable(repository, wanted, True, reasons)):
        return name, True
    gpu_reasons = "; ".join(reasons)
    if not (name := _first_usable(repository, wanted, False, reasons)):
        raise AbnError(f"--runner {wanted} cannot run {repository.root} ({'; '.join(reasons) or 'it needs a GPU'}).")
    if gpu_reasons:
        log.warning(
            "%s cannot be used, so this runs on the CPU (%s). CUDA 13 needs driver 580 or newer.",
            gpu_name(),
            gpu_reasons,
        )
    return name, False


def usable_engines(repository: Repository) -> list[tuple[str, bool]]:
    """Every engine that can run here, and whether on the GPU."""
    devices = (True, False) if gpu_name() else (False,)
    return [(name, on_gpu) for on_gpu in devices for name in ENGINES if _first_usable(repository, name, on_gpu, [])]
