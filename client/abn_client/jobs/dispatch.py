"""Runs one task over many inputs, here or on Ray. A bad input is reported, and the rest go on."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as ProgressDisplay

from abn_client.jobs.task import T, Task, attempt
from abn_client.model_source import ModelSource
from abn_client.pipeline.side_by_side import side_by_side
from abn_client.runners.base import RunnerError
from abn_client.session import Session
from abn_client.video.inputs import Input
from abn_core.errors import AbnError, UsageError
from abn_core.support.console import log, printable


def _run_here(
    source: ModelSource, task: Task[T], items: Sequence[Input], timings: bool
) -> Iterator[tuple[Input, T | AbnError]]:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.completed:.0f} s"))
    display = ProgressDisplay(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal
    )

    def work(numbered: tuple[int, Input]) -> T | AbnError:
        number, item = numbered
        bar = display.add_task(printable(f"{item.key} ({number}/{len(items)})"), total=None)
        try:
            return attempt(model, task, item, lambda done, total: display.update(bar, completed=done, total=total))
        finally:
            display.remove_task(bar)

    with Session(source) as model, display:
        for (_, item), outcome in side_by_side(work, enumerate(items, start=1)):
            display.live.stop()  # results go to the same terminal
            yield item, outcome
            display.start()
        if timings:
            runner = model.pipeline.runner
            split = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in runner.timings.seconds.items())
            log.info("%s, summed over the decoders and %d workers: %s.", runner.description, runner.workers, split)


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
