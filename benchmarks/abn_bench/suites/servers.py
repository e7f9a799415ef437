"""The suite through Triton, by transport and number of clients."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from abn_bench.report.measurements import Measurement, Suite, at_most
from abn_bench.timing import REAL_TIME, Subject, memory_mb, percent_slower, seconds_of
from abn_client import ConnectionOptions, Model
from abn_client.runners.status import ModelStatus, server_status
from abn_core.stages import frame_shapes

_PATIENT_SECONDS = 300


def _statistics(url: str) -> dict[str, ModelStatus]:
    return {each.name.removeprefix("abn_"): each for each in server_status(url).models}


def _split(before: dict[str, ModelStatus], after: dict[str, ModelStatus], client: dict[str, float]) -> dict[str, float]:
    def spent(field: str, names: tuple[str, ...]) -> float:
        return sum(getattr(after[name], field) - getattr(before[name], field) for name in names if name in after)

    stages, requests = (
        ("detector", "backbone", "fusion", "boundary"),
        client["snippets requests"] + client["proposals requests"],
    )
    return {
        "decoding": client["decoding"],
        "transfer": requests - spent("request_seconds", ("snippets", "proposals")),
        "queueing": spent("queue_seconds", stages),
        "compute": spent("compute_seconds", stages),
        "post-processing": client["post-processing"],
    }


def _repeated(subject: Subject, model: Model) -> list[float]:
    return [seconds_of(partial(model.infer, subject.video)) for _ in range(subject.repeats)]


def triton(subject: Subject) -> Suite:
    with subject.server_urls() as (urls, process_id), ExitStack() as stack:
        models = {} if subject.urls else {"embedded": stack.enter_context(Model(subject.repository.root))}
        addresses = {}
        for number, url in enumerate(urls, start=1):
            for shares in (True, False):
                name = f"server {number}" if subject.urls else url.partition("://")[0]
                name = f"{name}, shared memory" if shares else name
                options = ConnectionOptions(_PATIENT_SECONDS, shared_memory=shares)
                models[name], addresses[name] = stack.enter_context(Model(url=url, connection=options)), url
        extractor = models[name].pipeline.extractor
        group_bytes = sum(map(math.prod, frame_shapes(extractor).values()))
        sent_mb = group_bytes * extractor.sampling.snippets_per_second / extractor.group_snippets / 1e6
        times: dict[str, list[float]] = {name: [] for name in models}
        splits = {}
        for model in models.values():
            model.infer(subject.video)
        for name, model in list(models.items()) * subject.repeats:
            model.pipeline.runner.timings.seconds.clear()
            before = _statistics(addresses[name]) if name in addresses else None
            times[name].append(seconds_of(partial(model.infer, subject.video)))
            splits[name] = (
                _split(before, _statistics(addresses[name]), model.pipeline.runner.timings.seconds) if before else {}
            )
        found = {
            name: Measurement.of(name, each, subject.video_seconds, REAL_TIME, split_seconds=splits[name])
            for name, each in times.items()
        }
        for clients in (2, 4):
            several = [
                stack.enter_context(Model(url=urls[0], connection=ConnectionOptions(_PATIENT_SECONDS)))
                for _ in range(clients)
            ]
            with ThreadPoolExecutor(clients) as pool:
                started = time.perf_counter()
                seconds = [each for runs in pool.map(partial(_repeated, subject), several) for each in runs]
                wall_seconds, name = time.perf_counter() - started, f"{clients} clients"
            found[name] = Measurement.of(
                name,
                seconds,
                subject.video_seconds,
                REAL_TIME,
                wall_seconds,
                peak_memory_mb=memory_mb(process_id) if process_id else None,
            )
    slowdowns = [(name, percent_slower(times[name], times["embedded"])) for name in addresses if "embedded" in found]
    return Suite(
        method=f"Python API on {subject.video.name}, taking turns; each figure is the median over rounds. "
        "The split is of the last run and is summed "
        "over requests that overlap; queueing and compute are Triton's own statistics. Memory is the server's.",
        measurements=list(found.values()),
        figures=[
            *(at_most(f"Slower than embedded, {name}, %", value, 7) for name, value in slowdowns),
            at_most("Frames sent for a second of video, MB", sent_mb, 0.8),
        ],
    )
