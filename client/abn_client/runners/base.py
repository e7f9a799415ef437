"""The contract that every runner keeps: named arrays in, named arrays out."""

import itertools
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from abn_core.errors import AbnError
from abn_core.formats.repository import Manifest
from abn_core.stages import FINGERPRINT_SUFFIX, Arrays, fingerprint_words

_CLOSE_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class _Request:
    route: str
    inputs: Arrays
    outputs: Sequence[str]
    future: "Future[Arrays]" = field(default_factory=Future)

    @property
    def items(self) -> int:
        return len(next(iter(self.inputs.values())))


class RunnerError(AbnError):
    """The model cannot be run, so the next video would fail too."""


class ModelChangedError(RunnerError):
    pass


class Timings:
    """Seconds spent on each kind of work, summed over threads."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    @contextmanager
    def measure(self, name: str, is_excluded: bool = False) -> Iterator[None]:
        """`is_excluded` takes the block out of an enclosing measurement of the same name."""
        started = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[name] += (time.perf_counter() - started) * (-1 if is_excluded else 1)


class Runner(ABC):
    """Runs a route (`snippets`, `proposals` or `text`) on worker threads, so that the caller can go on decoding."""

    manifest: Manifest
    description: str
    batch_groups: int  # how many a caller should send at once
    merges_requests = False  # fills each batch with whatever waits, also from other videos

    def __init__(self, workers: int) -> None:
        self.workers, self.timings, self.closing = workers, Timings(), threading.Event()
        self._waiting, self._changed = deque[_Request](), threading.Condition()
        # Daemons, unlike ThreadPoolExecutor's threads: Ctrl-C must not wait for a server that hangs.
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for thread in self._threads:
            thread.start()

    @abstractmethod
    def _execute(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays: ...

    @abstractmethod
    def asset(self, name: str) -> bytes:
        """One of the repository's `ASSET_FILES`."""

    def is_superseded(self) -> bool:
        """Whether new work should go to another model."""
        return False

    def _check_fingerprints(self, outputs: Arrays, origin: str) -> None:
        words = fingerprint_words(self.manifest.fingerprint)
        if not all((array == words).all() for name, array in outputs.items() if name.endswith(FINGERPRINT_SUFFIX)):
            raise ModelChangedError(f"{origin} now has another model than {self.manifest.fingerprint}. Run again.")

    def _leave_thread(self) -> None:  # noqa: B027
        """Releases what the calling worker opened."""

    def _next_requests(self) -> list[_Request]:
        """Those that share the next batch; none once the runner closes."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.closing.is_set())
            taken = [self._waiting.popleft()] if self._waiting else []
            if taken and self.merges_requests:
                first = taken[0]
                room = self.manifest.route(first.route)[0].max_batch - first.items
                for other in list(self._waiting):
                    if (other.route, other.outputs) == (first.route, first.outputs) and other.items <= room:
                        self._waiting.remove(other)
                        taken.append(other)
                        room -= other.items
            return taken

    def _answer(self, requests: list[_Request]) -> None:
        first, ends = requests[0], list(itertools.accumulate(each.items for each in requests))
        try:
            inputs = first.inputs
            if len(requests) > 1:
                inputs = {name: np.concatenate([each.inputs[name] for each in requests]) for name in inputs}
            outputs = self._execute(first.route, inputs, first.outputs)
        except Exception as error:
            for each in requests:
                each.future.set_exception(error)
        else:
            for each, end in zip(requests, ends, strict=True):
                each.future.set_result({name: array[end - each.items : end] for name, array in outputs.items()})

    def _work(self) -> None:
        while requests := self._next_requests():
            if wanted := [each for each in requests if each.future.set_running_or_notify_cancel()]:
                self._answer(wanted)
        self._leave_thread()

    def submit(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> "Future[Arrays]":
        with self._changed:
            if self.closing.is_set():
                raise RunnerError("This model is closed.")
            self._waiting.append(request := _Request(route, inputs, outputs))
            self._changed.notify()
        return request.future

    def run(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        return self.submit(route, inputs, outputs).result()

    def close(self) -> None:
        with self._changed:
            self.closing.set()
            while self._waiting:
                self._waiting.popleft().future.cancel()
            self._changed.notify_all()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector may close us from any thread
                thread.join(max(0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
