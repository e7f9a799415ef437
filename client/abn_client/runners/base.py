"""The contract that every runner keeps: named arrays in, named arrays out."""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Self

from abn_core.errors import AbnError
from abn_core.formats.repository import Manifest
from abn_core.stages import FINGERPRINT_SUFFIX, Arrays, fingerprint_words

SMALL_BATCH_SNIPPETS = 5  # on a CPU a larger one is no faster, and leaves a worker idle for longer at the end
_CLOSE_SECONDS = 2.0

_Request = tuple["Future[Arrays]", str, Arrays, Sequence[str]]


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
    batch_snippets: int

    def __init__(self, workers: int) -> None:
        self.workers, self.timings, self.closing = workers, Timings(), threading.Event()
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        # Daemons, unlike ThreadPoolExecutor's threads: Ctrl-C must not wait for a server that hangs.
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for thread in self._threads:
            thread.start()

    @abstractmethod
    def _execute(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays: ...

    @abstractmethod
    def asset(self, name: str) -> bytes:
        """One of the repository's `ASSET_FILES`."""

    def _check_fingerprints(self, outputs: Arrays, origin: str) -> None:
        words = fingerprint_words(self.manifest.fingerprint)
        if not all((array == words).all() for name, array in outputs.items() if name.endswith(FINGERPRINT_SUFFIX)):
            raise ModelChangedError(f"{origin} now has another model than {self.manifest.fingerprint}. Run again.")

    def _leave_thread(self) -> None:  # noqa: B027
        """Releases what the calling worker opened."""

    def _work(self) -> None:
        while (request := self._requests.get()) is not None:
            future, route, inputs, outputs = request
            if self.closing.is_set():
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._execute(route, inputs, outputs))
                except Exception as error:
                    future.set_exception(error)
        self._leave_thread()

    def submit(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> "Future[Arrays]":
        if self.closing.is_set():
            raise RuntimeError("This model is closed.")
        future: Future[Arrays] = Future()
        self._requests.put((future, route, inputs, outputs))
        return future

    def run(self, route: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        return self.submit(route, inputs, outputs).result()

    def close(self) -> None:
        self.closing.set()
        for _ in self._threads:
            self._requests.put(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
