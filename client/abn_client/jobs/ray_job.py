"""Runs a task over many inputs as a Ray Data job."""

import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic

from abn_client.jobs.task import T, Task, attempt
from abn_client.model_source import ModelSource
from abn_client.runners.base import RunnerError
from abn_client.session import Session
from abn_client.video.inputs import Input
from abn_core.errors import AbnError, UsageError, first_line
from abn_core.support.atomic import write_text
from abn_core.support.cache_folder import cache_directory
from abn_core.support.hardware import CORES_VARIABLE, usable_cores


def _connect(address: str) -> Any:
    if address == "local":  # Ray has no authentication by default, so ours stays on loopback and reports nothing
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    try:
        import ray.data
    except ImportError:
        raise UsageError("--ray needs Ray. Install the project with its extra: `pip install '.[ray]'`.") from None
    options, home = {"log_to_driver": False, "logging_level": "error"}, str(Path.home())
    if address != "local":
        try:
            ray.init(address, **options)
        except (ConnectionError, ValueError) as error:
            raise AbnError(f"Cannot reach Ray: {first_line(error)} Start it, or use `--ray local`.") from None
        return ray
    # Even with reporting off, a new Ray asks cloud metadata services where it is, unless this file is in its home.
    scratch_home = cache_directory() / "ray-home"
    write_text(scratch_home / "ray_bootstrap_config.yaml", "{}\n")
    try:
        os.environ["HOME"] = str(scratch_home)
        ray.init(address, num_cpus=usable_cores(), include_dashboard=False, **options)
    finally:
        os.environ["HOME"] = home
    return ray


def plan_workers(nodes: Sequence[dict[str, float]], is_remote: bool) -> tuple[int, int, int]:
    """The cores and GPUs of each worker, and how many fit. A head node may have neither.

    A cluster that has yet to grow gets one worker, which waits for its node.
    """
    gpus = int(not is_remote and any(node.get("GPU", 0) >= 1 for node in nodes))
    usable = [node for node in nodes if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus]
    if gpus and usable:
        cores = max(1, int(min(node["CPU"] / node["GPU"] for node in usable)))
        return cores, gpus, sum(int(min(node["GPU"], node["CPU"] // cores)) for node in usable)
    cores = 1 if is_remote else int(min(2, max((node["CPU"] for node in usable), default=1)))
    return cores, gpus, max(1, sum(int(node["CPU"] // cores) for node in usable))


class _RayWorker(Generic[T]):
    def __init__(self, source: ModelSource, task: Task[T], environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self._source, self._task = source, task
        self._model: Session | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        outcome: T | AbnError
        try:
            self._model = self._model or Session(self._source)
            outcome = attempt(self._model, self._task, pickle.loads(row["input"]))
        except AbnError as error:
            outcome = RunnerError(str(error))
        if self._model and self._source.urls:  # Ray ends its workers without notice, which would leak shared memory
            self._model.close()
            self._model = None
        return {"index": row["index"], "outcome": pickle.dumps(outcome)}


def run_on_ray(
    source: ModelSource, task: Task[T], items: Sequence[Input], address: str
) -> Iterator[tuple[Input, T | AbnError]]:
    """Only the driver writes, so a worker that dies and is retried leaves nothing half done."""
    source = replace(source, repository=source.repository and source.repository.absolute())
    ray = _connect(address)
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars, context.print_on_execution_start = False, False
        context.max_tasks_in_flight_per_actor = 1
        cores, gpus, workers = plan_workers(
            [node["Resources"] for node in ray.nodes() if node["Alive"]], bool(source.urls)
        )
        workers = min(workers, len(items))
        environment = {CORES_VARIABLE: str(cores)} | ({"HOME": str(Path.home())} if address == "local" else {})
        rows = [
            {"index": index, "input": pickle.dumps(replace(item, path=item.path.absolute()))}
            for index, item in enumerate(items)
        ]
        done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            _RayWorker,
            fn_constructor_args=(source, task, environment),
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            num_cpus=cores,
            num_gpus=gpus,
            max_restarts=5,
            max_task_retries=5,
        )
        for batch in done.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
            for row in batch.to_pylist():
                yield items[row["index"]], pickle.loads(row["outcome"])
    except ray.exceptions.RayError as error:
        raise RunnerError(f"The Ray job failed ({str(error).splitlines()[0]}). Run again to resume.") from None
    finally:
        ray.shutdown()
