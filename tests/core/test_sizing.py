"""From a recipe and the data to a network."""

import pytest
import torch

from abn_core.config import FeatureShape
from abn_core.errors import AbnError
from abn_core.formats.annotations.records import VideoTruth
from abn_core.model.network import Network
from abn_core.presets import TrainingConfig, load_recipe, preset_names
from abn_core.presets.reference import reference_page
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline
from abn_core.training.corpus import Video
from abn_core.training.sizing import check_time_axis, network_config
from support.helpers import ROOT


def annotated(seconds, segments, rate=5):
    truth = VideoTruth("")
    for start, end in segments:
        truth.add(start, end, "", "")
    return Video("a", "a", None, truth, Timeline(round(seconds * rate), rate, seconds), {}, None)


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_builds_a_network_that_proposes(name):
    recipe, shape = load_recipe(name), FeatureShape(environment=32, agents=32, objects=8)
    TrainingConfig.parse(recipe.training, name)
    if recipe.boundary.get("kind") != "detection":
        recipe = recipe.changed(boundary={"temporal_width": 8, "matching_width": 4, "map_width": 4, "bins": 2})
    network = Network(network_config(recipe, shape, [annotated(20, [(2, 8)])], (), 0)).eval()
    streams = {"environment": torch.randn(20, 32), "agents": torch.randn(20, 2, 32), "objects": torch.randn(20, 2, 8)}
    streams |= dict.fromkeys(("agent_scores", "object_scores"), torch.ones(20, 2))
    found = network.propose(network.fusion.prepare(streams), Timeline(20, 1, 20), Quota(3))
    assert len(found.scores) == 3
    assert 0 <= found.segments.min() < found.segments.max() <= 20


@pytest.mark.parametrize(
    ("video", "step_seconds", "steps", "durations", "width"),
    [
        (annotated(6, [(1, 2)]), 0.1, 64, 64, 64),  # no finer than half a snippet; one window holds the video
        (annotated(600, [(0, 6), (10, 16), (20, 32)]), 0.5, 48, 24, 64),
        (annotated(9000, [(4 * at, 4 * at + 3) for at in range(2000)]), 0.25, 32, 16, 96),
    ],
)
def test_a_context_network_is_sized_from_the_data(video, step_seconds, steps, durations, width):
    config = network_config(load_recipe("context"), FeatureShape(environment=8), [video], (), 0)
    sizes = (config.boundary.window_steps, config.boundary.max_duration_steps, config.boundary.temporal_width)
    assert (config.time_axis.step_seconds, *sizes, config.fusion) == (step_seconds, steps, durations, width, None)


def test_a_rescaled_axis_is_refused_where_actions_are_shorter_than_its_steps():
    config = network_config(load_recipe("bmn"), FeatureShape(environment=8), [short := annotated(60, [(1, 4)])], (), 0)
    check_time_axis(config, [short])
    with pytest.raises(AbnError, match=r"lasts 0\.17, .*--preset auto"):
        check_time_axis(config, [annotated(1800, [(1, 4)])])


def test_the_reference_of_recipe_keys_is_current():
    assert (ROOT / "docs/recipes.md").read_text() == reference_page(), "see the command at its top"
