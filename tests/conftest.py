import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from abn_client import Model
from abn_core.formats.repository import Repository
from abn_export.triton.server import serving
from support.footage import action_video
from support.helpers import CLIP_ACTIONS, extract_with

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    if "ABN_TEST_DATA" not in os.environ:
        pytest.skip("set ABN_TEST_DATA to the folder of public videos and reference outputs")
    return Path(os.environ["ABN_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    from support.tiny_models import save_all, save_key_frame_recipe

    save_all(folder := tmp_path_factory.mktemp("pretrained"))
    save_key_frame_recipe(folder)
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


@pytest.fixture(scope="session")
def features(pretrained, dataset, tmp_path_factory):
    return extract_with(pretrained / "tiny.toml", dataset / "videos", tmp_path_factory.mktemp("extracted"))


@pytest.fixture(scope="session")
def checkpoint(pretrained, dataset, features, tmp_path_factory):
    from abn_core.training.fit import fit
    from abn_core.training.splitting import FitOptions

    output = tmp_path_factory.mktemp("trained") / "checkpoint"
    fit(features, dataset / "annotations.json", output, FitOptions(str(pretrained / "tiny.toml")))
    return output


@pytest.fixture(scope="session")
def repository(checkpoint, tmp_path_factory):
    from abn_export.build.exporter import ExportOptions, export_repository

    return export_repository(checkpoint, tmp_path_factory.mktemp("exported") / "repository", ExportOptions()).root


@pytest.fixture(scope="session")
def other_checkpoint(checkpoint, tmp_path_factory):
    """The same tensors, with other weights."""
    from abn_core.formats.checkpoint import read_config
    from abn_core.model.network import load_network, save_checkpoint

    network, output = load_network(checkpoint), tmp_path_factory.mktemp("other") / "checkpoint"
    network.fusion.projections["environment"].weight.data *= -1
    network.boundary.confidence.bias.data -= 0.5
    save_checkpoint(network, read_config(checkpoint), output)
    return output


@pytest.fixture(scope="session")
def other_repository(other_checkpoint):
    from abn_export.build.exporter import ExportOptions, export_repository

    return export_repository(other_checkpoint, other_checkpoint.with_name("repository"), ExportOptions()).root


@pytest.fixture(scope="session")
def model(repository):
    with Model(repository) as opened:
        yield opened


@pytest.fixture(scope="session")
def server(repository):
    with serving(Repository.open(repository)) as running:
        yield running


@pytest.fixture
def videos(dataset, tmp_path):
    return shutil.copytree(dataset / "videos", tmp_path / "videos")
