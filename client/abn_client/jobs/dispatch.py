"""Runs one task over many inputs, here or on Ray. A bad input is reported, and the rest go on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressDisplay

from abn_client.jobs.inputs import Input
from abn_client.jobs.task import T, Task, attempt
from abn_client.model import Model, ModelSource
from abn_client.pipeline.whole_video import Progress
from abn_client.runners.base import RunnerError
from abn_core.errors import AbnError, UsageError
from abn_core.support.console import log, printable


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
                outcome = attempt(model, task, item, progress)
            yield item, outcome
        if timings:
            runner = model.pipeline.runner
            split = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in runner.timings.seconds.items())
            log.info("%s, summed over the decoder and %d workers: %s.", runner.description, runner.workers, split)


def run_task(
    source: ModelSource, task: Task[T], items: Sequence[Input], ray_address: str | None = None, timings: bool = False
) -> Iterator[tuple[Input, T | None]]:
    """Yields each input as it ends, with None if it failed. Stops only when no other input could succeed either."""
    if not items:
        return
    from abn_client.jobs.ray_job import run_on_ray

    for item, outcome in (
        run_on_ray(source, task, items, ray_address) if ray_address else _run_here(source, task, items, timings)
    ):
        if isinstance(outcome, RunnerError | UsageError):
            raise outcome
        if isinstance(outcome, AbnError):
            log.error("%s", outcome)
        yield item, None if isinstance(outcome, AbnError) else outcome
