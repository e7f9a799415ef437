import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from hypothesis import HealthCheck, settings

from abn_client import Model
from abn_core.repository import Repository
from abn_export.server import serving
from footage import action_video

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT, COMMANDS = Path(__file__).parents[1], Path(sys.executable).parent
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


@pytest.fixture(scope="session")
def shared():
    if "ABN_TEST_DATA" not in os.environ:
        pytest.skip("set ABN_TEST_DATA to the folder of public videos and reference outputs")
    return Path(os.environ["ABN_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    from tiny_models import save_all

    save_all(folder := tmp_path_factory.mktemp("pretrained"))
    return folder


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Eight short videos with one action each, and one with none."""
    folder, random, database = tmp_path_factory.mktemp("dataset"), np.random.default_rng(0), {}
    (folder / "videos").mkdir()
    for index in range(9):
        start = round(random.uniform(0.5, 4), 1)
        actions = [(start, round(start + random.uniform(1.5, 3), 1))] if index else []
        action_video(folder / "videos" / f"video{index}.mp4", 8, actions, seed=index)
        database[f"video{index}"] = {
            "subset": "training" if index < 7 else "validation",
            "duration": 8.0,
            "annotations": [{"segment": each, "label": "slide"} for each in actions],
        }
    (folder / "annotations.json").write_text(json.dumps({"database": database}))
    return folder


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return action_video(tmp_path_factory.mktemp("clip") / "clip.mp4", 40, CLIP_ACTIONS, seed=20)


def extract_with(recipe, videos, folder):
    from abn_client.extracting import extract_all
    from abn_client.model import ModelSource
    from abn_core.presets import extractor_only
    from abn_export.exporter import ExportOptions, export_repository

    export_repository(extractor_only(str(recipe)), folder / "extractor", ExportOptions())
    assert extract_all([videos], ModelSource(folder / "extractor"), folder / "features", None)
    return folder / "features"


@pytest.fixture(scope="session")
def features(pretrained, dataset, tmp_path_factory):
    return extract_with(pretrained / "tiny.toml", dataset / "videos", tmp_path_factory.mktemp("extracted"))


@pytest.fixture(scope="session")
def checkpoint(pretrained, dataset, features, tmp_path_factory):
    from abn_core.training.fit import FitOptions, fit

    output = tmp_path_factory.mktemp("trained") / "checkpoint"
    fit(features, dataset / "annotations.json", output, FitOptions(str(pretrained / "tiny.toml")))
    return output


@pytest.fixture(scope="session")
def repository(checkpoint, tmp_path_factory):
    from abn_export.exporter import ExportOptions, export_repository

    return export_repository(checkpoint, tmp_path_factory.mktemp("exported") / "repository", ExportOptions()).root


@pytest.fixture(scope="session")
def other_checkpoint(checkpoint, tmp_path_factory):
    """The same tensors, with other weights."""
    from abn_core.checkpoint import read_config
    from abn_core.model.network import load_network, save_checkpoint

    network, output = load_network(checkpoint), tmp_path_factory.mktemp("other") / "checkpoint"
    network.fusion.projections["environment"].weight.data *= -1
    network.boundary.confidence.bias.data -= 0.5
    save_checkpoint(network, read_config(checkpoint), output)
    return output


@pytest.fixture(scope="session")
def other_repository(other_checkpoint):
    from abn_export.exporter import ExportOptions, export_repository

    return export_repository(other_checkpoint, other_checkpoint.with_name("repository"), ExportOptions()).root


@pytest.fixture(scope="session")
def model(repository):
    with Model(repository) as opened:
        yield opened


@pytest.fixture(scope="session")
def server(repository):
    with serving(Repository.open(repository)) as running:
        yield running
