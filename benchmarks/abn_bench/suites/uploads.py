"""Suites through `abn-client api`: what HTTP costs, and a long run under load, updates and a crash."""

import http.client
import json
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from abn_bench.footage import looped, reencoded
from abn_bench.report.measurements import Figure, Measurement, Suite, at_least, at_most
from abn_bench.timing import REAL_TIME, Subject, alternating, memory_mb, percent_slower
from abn_client import AbnError, Model
from abn_core.formats.checkpoint import read_config
from abn_core.formats.repository import Repository
from abn_core.presets.profiles import PROFILES
from abn_export.triton.server import Ports

_UPLOADED_SECONDS, _LARGE_BYTES = 120, 2_000_000_000
_RELAY_SECONDS = 5
_CALLERS, _SAMPLES = 16, 40
_UPDATE_SAMPLE, _ROLLBACK_SAMPLE, _KILL_SAMPLE = 10, 17, 25


@contextmanager
def _running(*arguments: object) -> Iterator[psutil.Popen]:
    """A Python command, from when it says that it is ready."""
    with psutil.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        relay = threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True)
        try:
            if not any(line.startswith("Ready") for line in process.stderr):
                raise AbnError("A server did not start. Run it yourself to see why.")
            relay.start()
            yield process
        finally:
            process.terminate()
            process.wait()
            if relay.is_alive():
                relay.join(_RELAY_SECONDS)


def _upload(port: int, video: Path) -> tuple[int, Any]:
    opening = f'--part\r\nContent-Disposition: form-data; name="video"; filename="{video.name}"\r\n\r\n'.encode()

    def body() -> Iterator[bytes]:
        yield opening
        with video.open("rb") as file:
            yield from iter(partial(file.read, 1 << 20), b"")
        yield b"\r\n--part--\r\n"

    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST", "/v1/infer", body(), {"Content-Type": "multipart/form-data; boundary=part"})
        answer = connection.getresponse()
        return answer.status, json.load(answer)


def _answered(port: int, video: Path) -> None:
    status, body = _upload(port, video)
    if status != http.HTTPStatus.OK:
        raise AbnError(f"The API answered {status}: {body['detail']}")


def _padded(source: Path, target: Path) -> Path:
    """An MP4 file with a large box that players pass over."""
    with shutil.copyfile(source, target).open("ab") as file:
        file.write(_LARGE_BYTES.to_bytes(4, "big") + b"free")
        file.truncate(source.stat().st_size + _LARGE_BYTES)
    return target


def api(subject: Subject) -> Suite:
    short, video = reencoded(subject.video, subject.scratch / "short.mp4", 360), subject.scratch / "uploaded.mp4"
    seconds, port, root = looped(short, video, _UPLOADED_SECONDS), Ports.free().http, subject.repository.root
    with _running("-m", "abn_client", "api", "--repository", root, "--port", port) as server, Model(root) as model:
        works: dict[str, Callable[[], object]] = {
            "Model.infer": partial(model.infer, video),
            "POST /v1/infer": partial(_answered, port, video),
        }
        times = alternating(works, subject.repeats)
        before_mb = peak_mb = memory_mb(server.pid)
        with ThreadPoolExecutor(1) as pool:
            upload = pool.submit(_answered, port, _padded(short, subject.scratch / "large.mp4"))
            while not upload.done():
                peak_mb = max(peak_mb, memory_mb(server.pid))
                time.sleep(0.02)
            upload.result()
    return Suite(
        method=f"{subject.video.name} at 360p, repeated for two minutes, in turns; then padded to 2 GB.",
        measurements=[Measurement.of(name, each, seconds, REAL_TIME) for name, each in times.items()],
        figures=[
            at_most("Slower over HTTP, %", percent_slower(times["POST /v1/infer"], times["Model.infer"]), 10),
            at_most("Memory that a 2 GB upload adds, MB", peak_mb - before_mb, 100),
        ],
    )


def _two_versions(subject: Subject) -> list[Repository]:
    """A copy of the repository, in which the second version has the head's weights a little shrunk."""
    from abn_core.model.network import load_network, save_checkpoint
    from abn_export.build.exporter import ExportOptions, export_repository

    first = Repository.open(shutil.copytree(subject.repository.root, subject.scratch / "versions"))
    network, changed = load_network(first.checkpoint), subject.scratch / "changed"
    for weights in network.boundary.parameters():
        weights.data *= 0.97
    save_checkpoint(network, read_config(first.checkpoint), changed)
    manifest, config = first.manifest, read_config(changed)
    profile = next((name for name, each in PROFILES.items() if each.applied_to(config) == manifest.config), "default")
    options = ExportOptions(manifest.precision if manifest.tensorrt else None, profile, add_version=True)
    return [first, export_repository(changed, first.root, options)]


def _best_scores(model: Model, videos: list[Path]) -> dict[tuple[str, Path], list[float]]:
    """By fingerprint and video."""
    with model:
        results = {video: model.infer(video) for video in videos}
    return {(each.fingerprint, video): [row.score for row in each.proposals[:3]] for video, each in results.items()}


def _call_until(ends_at: float, port: int, expected: dict[tuple[str, Path], list[float]], video: Path) -> list[str]:
    """For each upload: the fingerprint that answered rightly, `crossed` or `failed`."""
    outcomes = []
    while time.monotonic() < ends_at:
        status, body = _upload(port, video)
        if status != http.HTTPStatus.OK:
            outcomes.append("failed")
            time.sleep(1)
            continue
        fingerprint, rows = body["external_data"]["model"], body["results"].get(video.stem, [])
        scores, wanted = [row["score"] for row in rows[:3]], expected.get((fingerprint, video), [])
        is_right = len(scores) == len(wanted) and np.allclose(scores, wanted, atol=1e-3)
        outcomes.append(fingerprint if is_right else "crossed")
    return outcomes


@contextmanager
def _own_server(versions: list[Repository]) -> Iterator[tuple[str, psutil.Popen]]:
    ports, command = Ports.free(), ("-c", "from abn_export.cli import serve_main; serve_main()", versions[0].root)
    with _running(*command, *(f"--{name}-port={port}" for name, port in vars(ports).items())) as process:
        yield f"127.0.0.1:{ports.grpc}", process


def _memory_figures(name: str, samples_mb: list[float]) -> list[Figure]:
    early_mb, late_mb = max(samples_mb[: _UPDATE_SAMPLE + 1]), max(samples_mb[-5:])
    return [
        Figure(name=f"{name} memory at its peak, MB", value=max(samples_mb)),
        at_most(f"{name} memory at the end, over its first quarter's", late_mb / early_mb, 1.1),
    ]


def soak(subject: Subject) -> Suite:
    # Each caller has a video of its own length, so an answer that went to the wrong one would show.
    videos = [
        reencoded(subject.video, subject.scratch / f"soak{index}.mp4", 234 + 18 * index, seconds=2 + 0.2 * index)
        for index in range(_CALLERS)
    ]
    urls, versions = subject.urls, [] if subject.urls else _two_versions(subject)
    expected = _best_scores(Model(url=urls), videos) if urls else {}
    for version in reversed(versions):
        version.activate()
        expected |= _best_scores(Model(version.root), videos)
    processes, acts, port = {}, dict[int, Callable[[], object]](), Ports.free().http
    with ExitStack() as stack:
        if versions:
            url, processes["Triton"] = stack.enter_context(_own_server(versions))
            urls, acts = (url,), {_UPDATE_SAMPLE: versions[1].activate, _ROLLBACK_SAMPLE: versions[0].activate}
            acts[_KILL_SAMPLE] = lambda: processes["Triton"].children()[0].kill()
        front = _running("-m", "abn_client", "api", "--port", port, *(f"--url={url}" for url in urls))
        processes["API"], pool = stack.enter_context(front), stack.enter_context(ThreadPoolExecutor(_CALLERS))
        calling = pool.map(partial(_call_until, time.monotonic() + 60 * subject.soak_minutes, port, expected), videos)
        memory: dict[str, list[float]] = {name: [] for name in processes}
        for sample in range(_SAMPLES):
            time.sleep(60 * subject.soak_minutes / _SAMPLES)
            for name, process in processes.items():
                memory[name].append(memory_mb(process.pid))
            if sample in acts:
                acts[sample]()
        outcomes = Counter(each for found in calling for each in found)
    figures = [Figure(name="Videos", value=outcomes.total())]
    figures += [at_most(f"Results {kind}", outcomes[kind], 0) for kind in ("failed", "crossed")]
    figures += [
        at_least(f"Videos on version {each.version}", outcomes[each.manifest.fingerprint], 1) for each in versions
    ]
    figures += [figure for name, samples in memory.items() for figure in _memory_figures(name, samples)]
    upsets = " Meanwhile a new version is activated, then the old one, and then Triton is killed." if acts else ""
    return Suite(
        method=f"{_CALLERS} callers upload to the API in front of Triton for {subject.soak_minutes:g} minutes.{upsets} "
        "Each answer is checked against its version's undisturbed result.",
        figures=figures,
    )
