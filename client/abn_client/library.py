"""Runs one task over many inputs, here or on Ray. A bad input is reported, and the rest go on."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressDisplay

from abn_client.inputs import Input
from abn_client.model import Model, ModelSource
from abn_client.pipeline import Pipeline, Progress
from abn_client.runners.base import RunnerError
from abn_core.console import log, printable
from abn_core.errors import AbnError, UsageError

T = TypeVar("T")
Task = Callable[[Pipeline, Input, Progress | None], T]


def _attempt(model: Model, task: Task[T], item: Input, progress: Progress | None = None) -> T | AbnError:
    try:
        return model.on_one_model(lambda pipeline: task(pipeline, item, progress))
    except AbnError as error:
        return error


@contextmanager
def _progress_bar(title: str) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.completed:.0f} s"))
    with ProgressDisplay(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as display:
        bar = display.add_task(printable(title), total=None)
        yield lambda done_seconds, total_seconds: display.update(bar, completed=done_seconds, total=total_seconds)


def _run_here(
    source: ModelSource, task: Task[T], items: Sequence[Input], timings: bool
) -> Iterator[tuple[Input, T | AbnError]]:
    with Model(source) as model:
        for number, item in enumerate(items, start=1):
            with _progress_bar(item.key + f" ({number}/{len(items)})" * (len(items) > 1)) as progress:
                outcome = _attempt(model, task, item, progress)
            yield item, outcome
        if timings:
            runner = model.pipeline.runner
            split = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in runner.timings.seconds.items())
            log.info("%s, summed over the decoder and %d workers: %s.", runner.description, runner.workers, split)


class _RayWorker(Generic[T]):
    def __init__(self, source: ModelSource, task: Task[T]) -> None:
        self._source, self._task = source, task
        self._model: Model | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        outcome: T | AbnError
        try:
            self._model = self._model or Model(self._source)
            outcome = _attempt(self._model, self._task, pickle.loads(row["input"]))
        except AbnError as error:
            outcome = RunnerError(str(error))
        return {"index": row["index"], "outcome": pickle.dumps(outcome)}


def _run_on_ray(
    source: ModelSource, task: Task[T], items: Sequence[Input], address: str
) -> Iterator[tuple[Input, T | AbnError]]:
    """Only the driver writes, so a worker that dies and is retried leaves nothing half done."""
    try:
        import ray.data
    except ImportError:
        raise UsageError("--ray needs Ray. Install the project with its extra: `pip install '.[ray]'`.") from None
    source = replace(source, repository=source.repository and source.repository.absolute())
    try:
        ray.init(
            address,
            log_to_driver=False,
            logging_level="error",
            **({"include_dashboard": False} if address == "local" else {}),
        )
    except (ConnectionError, ValueError) as error:
        raise AbnError(f"Cannot reach Ray at {address}: {error}. Start it, or use `--ray local`.") from None
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars, context.print_on_execution_start = False, False
        context.max_tasks_in_flight_per_actor = 1
        cluster = ray.cluster_resources()
        gpus = int(not source.urls and cluster.get("GPU", 0) >= 1)
        cores = 1 if source.urls or gpus else min(2, int(cluster["CPU"]))
        workers = min(len(items), int(cluster["GPU"] if gpus else cluster["CPU"] // cores))
        rows = [
            {"index": index, "input": pickle.dumps(replace(item, path=item.path.absolute()))}
            for index, item in enumerate(items)
        ]
        done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            _RayWorker,
            fn_constructor_args=(source, task),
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


def run_task(
    source: ModelSource, task: Task[T], items: Sequence[Input], ray_address: str | None = None, timings: bool = False
) -> Iterator[tuple[Input, T | None]]:
    """Yields each input as it ends, with None if it failed. Stops only when no other input could succeed either."""
    if not items:
        return
    for item, outcome in (
        _run_on_ray(source, task, items, ray_address) if ray_address else _run_here(source, task, items, timings)
    ):
        if isinstance(outcome, RunnerError | UsageError):
            raise outcome
        if isinstance(outcome, AbnError):
            log.error("%s", outcome)
        yield item, None if isinstance(outcome, AbnError) else outcome
