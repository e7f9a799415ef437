"""Suites through Triton: by transport and number of clients, and a long run under load."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil

from abn_bench.footage import reencoded
from abn_bench.report.measurements import Figure, Measurement, Suite, at_least, at_most
from abn_bench.timing import REAL_TIME, Subject, percent_slower, seconds_of
from abn_client import AbnError, ConnectionOptions, Model, Result
from abn_client.runners.status import ModelStatus, server_status
from abn_core.stages import frame_shapes

_SOAK_CLIENTS = 8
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


def _memory_mb(process_id: int | None) -> float | None:
    if process_id is None:
        return None
    server = psutil.Process(process_id)
    return sum(each.memory_info().rss for each in (server, *server.children(recursive=True))) / 1e6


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
                name, seconds, subject.video_seconds, REAL_TIME, wall_seconds, peak_memory_mb=_memory_mb(process_id)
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


def _agrees(result: Result, expected: Result) -> bool:
    scores = [[each.score for each in found.proposals[:5]] for found in (result, expected)]
    return result.duration_seconds == expected.duration_seconds and np.allclose(scores[0], scores[1], atol=1e-3)


def soak(subject: Subject) -> Suite:
    # Each client has a video of its own length, so an answer that went to the wrong one would show.
    videos = [
        reencoded(subject.video, subject.scratch / f"soak{index}.mp4", 240 + 18 * index, seconds=2 + 0.4 * index)
        for index in range(_SOAK_CLIENTS)
    ]
    with subject.server_urls() as (urls, process_id), ExitStack() as stack:
        options = ConnectionOptions(_PATIENT_SECONDS, retry_seconds=0)
        models = [
            stack.enter_context(Model(url=urls[index % len(urls)], connection=options))
            for index in range(_SOAK_CLIENTS)
        ]
        expected = [models[0].infer(each) for each in videos]
        before, ends_at = _statistics(urls[0]), time.monotonic() + 60 * subject.soak_minutes

        def client(index: int) -> list[str]:
            outcomes = list[str]()
            while time.monotonic() < ends_at:
                try:
                    outcomes.append(
                        "right" if _agrees(models[index].infer(videos[index]), expected[index]) else "crossed"
                    )
                except AbnError:
                    outcomes.append("failed")
                    time.sleep(1)
            return outcomes

        with ThreadPoolExecutor(_SOAK_CLIENTS) as pool:
            running, memory = pool.map(client, range(_SOAK_CLIENTS)), []
            for _ in range(20):
                time.sleep(3 * subject.soak_minutes)
                memory.append(_memory_mb(process_id) or 0)
            outcomes = [each for found in running for each in found]
        after = _statistics(urls[0])
    merged = (after["backbone"].requests - before["backbone"].requests) / (
        after["backbone"].batches - before["backbone"].batches
    )
    figures = [
        Figure(name="Videos", value=len(outcomes)),
        *(at_most(f"Results {kind}", outcomes.count(kind), 0) for kind in ("failed", "crossed")),
    ]
    figures.append(at_least("Requests in each batch of the backbone", merged, 1.01))
    if process_id:
        figures.append(Figure(name="Server memory at the end, MB", value=memory[-1]))
        figures.append(
            at_most("Server memory, last quarter over second quarter", max(memory[15:]) / max(memory[5:10]), 1.05)
        )
    return Suite(
        method=f"{_SOAK_CLIENTS} clients for {subject.soak_minutes:g} minutes, "
        "each checked against its own undisturbed result.",
        figures=figures,
    )
