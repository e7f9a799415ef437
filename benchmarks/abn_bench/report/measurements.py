"""A benchmark report, as `report.json` stores it."""

import platform
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import psutil

from abn_core.support.hardware import gpu_name, processor_flags, usable_cores
from abn_core.support.settings import FORMAT_VERSION, Settings
from abn_core.support.text_files import read_json

_PACKAGES = (
    "abn-serve",
    "av",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "tensorrt",
    "torch",
    "transformers",
    "tritonclient",
)


class Measurement(Settings):
    name: str
    runs: int
    p50_ms: float
    p95_ms: float
    p99_ms: float
    throughput: float
    unit: str
    split_seconds: dict[str, float] = {}
    peak_memory_mb: float | None = None

    @classmethod
    def of(
        cls, name: str, seconds: Sequence[float], work: float, unit: str, wall_seconds: float | None = None, **more: Any
    ) -> Self:
        """`work` is done in each run. Give `wall_seconds` when the runs overlapped."""
        p50, p95, p99 = 1000 * np.percentile(seconds, [50, 95, 99])
        throughput = work * len(seconds) / wall_seconds if wall_seconds else 1000 * work / p50
        return cls(
            name=name, runs=len(seconds), p50_ms=p50, p95_ms=p95, p99_ms=p99, throughput=throughput, unit=unit, **more
        )


class Figure(Settings):
    """A ratio or other result within one run, and the target for it if there is one."""

    name: str
    value: float
    bound: Literal["at least", "at most"] | None = None
    target: float = 0

    @property
    def verdict(self) -> str:
        if self.bound is None:
            return ""
        is_met = self.value >= self.target if self.bound == "at least" else self.value <= self.target
        return f"{self.bound} {self.target:g}: {'met' if is_met else 'missed'}"


def at_least(name: str, value: float, target: float) -> Figure:
    return Figure(name=name, value=value, bound="at least", target=target)


def at_most(name: str, value: float, target: float) -> Figure:
    return Figure(name=name, value=value, bound="at most", target=target)


class Suite(Settings):
    method: str
    measurements: list[Measurement] = []
    figures: list[Figure] = []
    not_measured: list[str] = []


class Report(Settings):
    format_version: int = FORMAT_VERSION
    generator: str = "abn-bench"
    machine: dict[str, str]
    suites: dict[str, Suite] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        path = path / "report.json" if path.is_dir() else path
        return cls.parse(read_json(path), path)


def describe_machine() -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    vector = [name for name in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "asimd") if name in processor_flags()]
    versions = {each.name: each.version for each in distributions()}
    return {
        "processor": f"{facts.get('model name', platform.processor())} ({', '.join(vector)})",
        "cores": str(usable_cores()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "gpu": gpu_name() or "none",
        "python": platform.python_version(),
    } | {name: versions[name] for name in _PACKAGES if name in versions}


def comparison(before: Report, after: Report) -> str:
    lines = [
        f"{key}: {value} -> {after.machine.get(key)}"
        for key, value in before.machine.items()
        if after.machine.get(key) != value
    ]
    for name in (name for name in before.suites if name in after.suites):
        old, new = before.suites[name], after.suites[name]
        rates, values = {each.name: each for each in new.measurements}, {each.name: each.value for each in new.figures}
        lines += [f"\n{name}"]
        for each in (each for each in old.measurements if each.name in rates):
            now = rates[each.name].throughput
            lines += [
                f"  {each.name:<64}{each.throughput:9.2f} -> {now:9.2f} {each.unit} ({now / each.throughput - 1:+.0%})"
            ]
        lines += [
            f"  {each.name:<64}{each.value:9.2f} -> {values[each.name]:9.2f}"
            for each in old.figures
            if each.name in values
        ]
    return "\n".join(lines).strip()
