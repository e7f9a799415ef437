"""What the suites share: the subject under test, and clocks."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil

from abn_client.model_source import ModelSource
from abn_client.video.reader import open_video
from abn_core.errors import AbnError
from abn_core.formats.repository import Repository
from abn_export.triton.server import serving

REAL_TIME = "x real time"
_SETTLE_SECONDS = 0.05  # for the previous work's threads to stop spinning


@dataclass(frozen=True)
class Subject:
    video: Path
    repository_path: Path | None
    urls: tuple[str, ...]
    data: Path | None
    repeats: int
    long_minutes: float
    soak_minutes: float
    scratch: Path

    @cached_property
    def repository(self) -> Repository:
        return ModelSource(self.repository_path).open_repository()

    @cached_property
    def video_seconds(self) -> float:
        with open_video(self.video) as video:
            return max(shown.end_seconds for shown in video.frames())

    @contextmanager
    def server_urls(self) -> Iterator[tuple[list[str], int | None]]:
        """The user's servers, or a local one with its process id."""
        if self.urls:
            yield list(self.urls), None
        else:
            with serving(self.repository) as server:
                yield [server.url("grpc"), server.url("http")], server.process.pid


def seconds_of(work: Callable[[], object]) -> float:
    time.sleep(_SETTLE_SECONDS)
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def alternating(works: dict[str, Callable[[], object]], repeats: int, warm_up: bool = True) -> dict[str, list[float]]:
    """Takes turns, so that a change in the machine's pace falls on all alike."""
    for work in works.values() if warm_up else ():
        work()
    rounds = [[seconds_of(work) for work in works.values()] for _ in range(repeats)]
    return {name: [each[index] for each in rounds] for index, name in enumerate(works)}


def percent_slower(seconds: Sequence[float], baseline_seconds: Sequence[float]) -> float:
    """The median over rounds of turns, as the machine's pace changes less within a round than between them."""
    return 100 * float(np.median(np.divide(seconds, baseline_seconds)) - 1)


def memory_mb(process_id: int) -> float:
    """Resident, with that of its descendants."""
    root, total_bytes = psutil.Process(process_id), 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total_bytes += process.memory_info().rss
    return total_bytes / 1e6


def run_client(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of one `abn-client` command."""
    started, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile() as messages:
        process = psutil.Popen(
            [sys.executable, "-m", "abn_client", *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=messages
        )
        # Sampled, because the kernel's own peak starts from that of this much larger process.
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        if process.returncode:
            messages.seek(0)
            raise AbnError(f"abn-client failed: {os.fsdecode(messages.read()).strip()[-300:]}")
    return time.perf_counter() - started, peak_bytes / 1e6
