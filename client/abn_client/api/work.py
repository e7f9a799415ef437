"""The queue of uploaded videos, and what became of each."""

import json
import secrets
import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from fastapi import HTTPException

from abn_client.api.metrics import Metrics
from abn_client.findings import damage_message
from abn_client.jobs.inferring import InferOptions
from abn_client.outputs.rendering import FORMATS
from abn_client.pipeline.side_by_side import videos_at_once
from abn_client.pipeline.whole_video import Pipeline
from abn_client.runners.base import RunnerError
from abn_client.session import Session
from abn_client.wording import without_options
from abn_core.errors import AbnError
from abn_core.support.console import log

State = Literal["uploading", "queued", "running", "done", "failed", "cancelled"]

KEPT_SECONDS, _SWEEP_SECONDS = 3600, 60
RETRY_AFTER = {"Retry-After": "5"}
_MAX_KEPT_JOBS = 100_000
_MAX_NAME_CHARACTERS = 255


@dataclass(frozen=True)
class Failure:
    status: int
    cause: str


def failure_of(error: AbnError) -> Failure:
    if isinstance(error, RunnerError):
        log.error("%s", error)  # it names the servers, which are no business of a caller's
        return Failure(503, "The model cannot be reached. Try again.")
    return Failure(422, without_options(str(error), {}))


@dataclass(eq=False)
class Job:
    id: str
    video_path: Path
    result_path: Path
    state: State = "uploading"
    file_name: str = ""
    options: InferOptions = field(default_factory=InferOptions)
    done_seconds: float = 0.0
    video_seconds: float | None = None
    failure: Failure | None = None  # a damaged video has one, and also a result
    ended: "Future[None]" = field(default_factory=Future)
    ended_at: float = 0.0
    task: "Future[None] | None" = None
    is_cancelled: bool = False

    def note_progress(self, done_seconds: float, video_seconds: float | None) -> None:
        if self.is_cancelled:
            raise CancelledError
        self.done_seconds, self.video_seconds = done_seconds, video_seconds

    def partial_result(self) -> Any:
        is_there = self.result_path.exists() and self.options.output_format == "json"
        return json.loads(self.result_path.read_bytes()) if is_there else None


class WorkQueue:
    """A place is taken before the upload begins, so the queue also bounds the disk."""

    def __init__(self, session: Session, folder: Path, max_waiting: int, metrics: Metrics) -> None:
        self._session, self._folder, self._metrics = session, folder, metrics
        self._places = videos_at_once() + max_waiting
        self._pool, self._lock = ThreadPoolExecutor(videos_at_once()), threading.Lock()
        self._active: dict[str, Job] = {}
        self._ended: dict[str, Job] = {}
        metrics.active.set_function(self._active.__len__)
        self._closing = threading.Event()
        threading.Thread(target=self._forget_expired, daemon=True).start()

    def reserve(self) -> Job:
        with self._lock:
            if len(self._active) >= self._places or len(self._ended) >= _MAX_KEPT_JOBS:
                raise HTTPException(429, "The queue is full. Try again shortly.", RETRY_AFTER)
            name = secrets.token_hex(16)
            self._active[name] = Job(name, self._folder / f"{name}.upload", self._folder / f"{name}.result")
            return self._active[name]

    def start(self, job: Job, file_name: str, options: InferOptions) -> None:
        job.file_name = PureWindowsPath(file_name).name[-_MAX_NAME_CHARACTERS:] or "video"
        job.options, job.state = options, "queued"
        job.task = self._pool.submit(self._run, job, time.monotonic())

    def _answer(self, job: Job, pipeline: Pipeline) -> None:
        result = pipeline.infer(job.video_path, job.options.request, job.note_progress)
        job.note_progress(result.duration_seconds, result.duration_seconds)
        if result.damage:
            result = replace(result, damage=result.damage.replace(str(job.video_path), job.file_name))
            job.failure = Failure(422, damage_message(result.damage))
        output_format, key = FORMATS[job.options.output_format], PureWindowsPath(job.file_name).stem
        listing = job.options.selection.listing(key, result, output_format.lists_all, pipeline.manifest.split)
        job.result_path.write_bytes(output_format.content([listing]))
        self._metrics.video_seconds.inc(result.duration_seconds)

    def _run(self, job: Job, queued_at: float) -> None:
        job.state = "running"
        self._metrics.wait.observe(time.monotonic() - queued_at)
        try:
            with self._metrics.work.time():
                self._session.on_one_model(partial(self._answer, job))
        except CancelledError:
            job.is_cancelled = True
        except AbnError as error:
            error.args = (str(error).replace(str(job.video_path), job.file_name),)
            job.failure = failure_of(error)
        except Exception as error:
            log.error("Job %s failed: %r", job.id, error)
            job.failure = Failure(500, "The server failed; its log has the cause.")
        self._end(job)

    def _end(self, job: Job) -> None:
        job.video_path.unlink(missing_ok=True)
        with self._lock:
            if self._active.pop(job.id, None) is None:
                return
            job.state = "cancelled" if job.is_cancelled else "failed" if job.failure else "done"
            job.ended_at = time.monotonic()
            if job.task:
                self._metrics.videos.labels(job.state).inc()
            if job.is_cancelled:
                job.result_path.unlink(missing_ok=True)
            self._ended[job.id] = job
        job.ended.set_result(None)

    def find(self, name: str) -> Job:
        with self._lock:
            if job := self._active.get(name) or self._ended.get(name):
                return job
        raise HTTPException(404, f"There is no such job. One that has ended is kept for {KEPT_SECONDS // 60} minutes.")

    def cancel(self, job: Job) -> None:
        """One that is running stops at its next batch."""
        job.is_cancelled = True
        if job.task is None or job.task.cancel():
            self._end(job)

    def discard(self, job: Job) -> None:
        """Cancels it, and forgets it once it has ended."""

        def forget(_: object) -> None:
            with self._lock:
                self._ended.pop(job.id, None)
            job.result_path.unlink(missing_ok=True)

        self.cancel(job)
        job.ended.add_done_callback(forget)

    def _forget_expired(self) -> None:
        while not self._closing.wait(_SWEEP_SECONDS):
            with self._lock:
                expired = [job for job in self._ended.values() if time.monotonic() - job.ended_at > KEPT_SECONDS]
            for job in expired:
                self.discard(job)

    def close(self) -> None:
        self._closing.set()
        for job in list(self._active.values()):
            self.cancel(job)
        self._session.close()  # which frees any that waits for a server
        self._pool.shutdown()
