"""Runs commands, and compares results."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton

from abn_client.result import Result
from abn_core.formats.annotations import read_annotations

ROOT, COMMANDS = Path(__file__).parents[2], Path(sys.executable).parent
CLIP_ACTIONS = [(3.0, 5.0), (9.0, 11.5), (16.0, 18.0), (24.0, 26.0), (33.0, 35.5)]
RUNS_SLOW_TESTS = bool(os.environ.get("ABN_SLOW_TESTS"))
slow = pytest.mark.skipif(not RUNS_SLOW_TESTS, reason="set ABN_SLOW_TESTS=1")


def command(name, *arguments):
    return [str(COMMANDS / name), *map(str, arguments)]


def run(name, *arguments, status=0, **options):
    """Runs an installed command as a user would. No outcome may show a traceback."""
    done = subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def running(name, *arguments, **options):
    with subprocess.Popen(command(name, *arguments), stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # or a failed assertion would wait for it for ever


def abn_serve(repository, ports):
    return running("abn-serve", repository, *(f"--{name}-port={port}" for name, port in vars(ports).items()))


def message(process, text):
    """Waits for it on standard error."""
    (give_up := threading.Timer(90, process.terminate)).start()
    try:
        return next(line for line in process.stderr if text in line)
    finally:
        give_up.cancel()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def once_at(seconds, action):
    """A progress callback that acts in the middle of the video."""
    done = []

    def progress(at_seconds, _):
        if at_seconds >= seconds and not done:
            done.append(action())

    return progress, done


def regions(server):
    with triton.InferenceServerClient(server.url().removeprefix("grpc://")) as client:
        return list(client.get_system_shared_memory_status().regions)


def table(result):
    return np.array([(each.start_seconds, each.end_seconds, each.score) for each in result.proposals])


def assert_same_proposals(first, second):
    assert len(first.proposals) > 0
    np.testing.assert_allclose(table(first), table(second), atol=1e-3)
    assert [each.label for each in first.proposals] == [each.label for each in second.proposals]


def extract_with(recipe, videos, folder):
    from abn_client.jobs.extracting import extract_all
    from abn_client.model_source import ModelSource
    from abn_core.presets import extractor_only
    from abn_export.build.exporter import ExportOptions, export_repository

    export_repository(extractor_only(str(recipe)), folder / "extractor", ExportOptions())
    assert extract_all([videos], ModelSource(folder / "extractor"), folder / "features", None)
    return folder / "features"


def saved(tmp_path, text, name="labels.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


def predicted(checkpoint, features, annotations, top_k, subset="validation"):
    from abn_core.training.predict import PredictOptions, predict_from_checkpoint

    options = PredictOptions(subset, top_k)
    return predict_from_checkpoint(checkpoint, features, read_annotations(annotations), options).videos


def results(path):
    return json.loads(path.read_text())["results"]


def result_of(path):
    return Result(path, 0, [], 0, "")
