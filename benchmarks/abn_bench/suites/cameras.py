"""How many live cameras one process carries, and how late it decides."""

import math
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import av
import numpy as np

from abn_bench.footage import looped, reencoded
from abn_bench.report.measurements import Figure, Measurement, Suite, at_least
from abn_bench.timing import Subject
from abn_client import LiveOptions, Model
from abn_client.jobs.cameras import stream_lines
from abn_client.jobs.streaming import StreamRequest
from abn_core.support.hardware import usable_cores

_PLAYED_SECONDS, _OPENING_SECONDS = 30, 8  # FFmpeg first reads some seconds to learn the format
_ALLOWED_DELAY_SECONDS = 2.0


def _play(recording: Path, pipe: Path, starts_at: float) -> None:
    """Sends each frame when its moment has passed, as a camera does."""
    with (
        suppress(OSError, av.FFmpegError),
        av.open(recording) as source,
        pipe.open("wb", buffering=0) as file,
        av.open(file, "w", format="mpegts", options={"flush_packets": "1"}) as output,
    ):
        track = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.pts is not None and packet.time_base:
                time.sleep(max(0, starts_at + float(packet.pts * packet.time_base) - time.monotonic()))
                packet.stream = track
                output.mux(packet)


def _delays(model: Model, recording: Path, count: int, scratch: Path) -> list[float]:
    """From moments spread over the footage to the first decision that had seen each."""
    names, now = [str(number) for number in range(count)], time.monotonic()
    starts_at = {name: now + number / count for number, name in enumerate(names)}
    pipes = [scratch / f"camera-{name}-of-{count}" for name in names]
    for name, pipe in zip(names, pipes, strict=True):
        os.mkfifo(pipe)
        threading.Thread(target=_play, args=(recording, pipe, starts_at[name]), daemon=True).start()
    decisions: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def note(name: str, seconds: float) -> None:
        decisions[name].append((seconds, time.monotonic() - starts_at[name]))

    for _ in stream_lines(model, list(map(str, pipes)), StreamRequest(), LiveOptions(is_live=True), names, note):
        pass
    moments, delays = np.arange(_OPENING_SECONDS, _PLAYED_SECONDS - 1, 0.05), list[float]()
    for name in names:
        seen_seconds, decided_seconds = np.array([*decisions[name], (np.inf, 2 * _PLAYED_SECONDS)]).T
        delays += (decided_seconds[seen_seconds.searchsorted(moments)] - moments).tolist()
    return delays


def cameras(subject: Subject) -> Suite:
    recording, cores = subject.scratch / "camera.mp4", usable_cores()
    looped(reencoded(subject.video, subject.scratch / "360p.mp4", 360), recording, _PLAYED_SECONDS)
    measurements: dict[int, Measurement] = {}
    count, carried, too_many = 3 * cores, 0, math.inf
    with Model(url=subject.urls) if subject.urls else Model(subject.repository.root) as model:
        while carried < count < too_many:
            delays = _delays(model, recording, count, subject.scratch)
            measurement = Measurement.of(f"Delay with {count} cameras", delays, 1, "cameras for each core")
            measurements[count] = measurement.changed(throughput=count / cores)
            if measurement.p95_ms > 1000 * _ALLOWED_DELAY_SECONDS:
                too_many, count = count, count - cores
            else:
                carried, count = count, count + cores
    shown = measurements[carried or min(measurements)]
    return Suite(
        method=f"{subject.video.name} at 360p and 30 frames a second, played into pipes by the clock for "
        f"{_PLAYED_SECONDS} s. The delay runs from any moment to the first decision that saw it. A number of cameras "
        f"is carried if its p95 is at most {_ALLOWED_DELAY_SECONDS:g} s.",
        measurements=list(measurements.values()),
        figures=[
            at_least("Cameras for each core", carried / cores, 3),
            Figure(name=f"{shown.name}, p50, s", value=shown.p50_ms / 1000),
            Figure(name=f"{shown.name}, p95, s", value=shown.p95_ms / 1000),
        ],
    )
