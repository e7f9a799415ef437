"""Turns a recipe into a network configuration, filling what it leaves open from the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from abn_core.config import FeatureShape, NetworkConfig, head_class
from abn_core.errors import AbnError
from abn_core.model.heads import Lengths
from abn_core.parts import HEADS
from abn_core.presets import Recipe
from abn_core.proposals.windows import MIN_ACTION_STEPS
from abn_core.support.settings import merged
from abn_core.training.corpus import Video, action_seconds


def _lengths(videos: Sequence[Video], rate: float) -> Lengths:
    labels, seconds = np.array([label for video in videos for label in video.actions()[1]]), action_seconds(videos)
    by_class = {label: seconds[labels == label] for label in np.unique(labels).tolist()}
    return Lengths(by_class, np.array([video.timeline.duration_seconds for video in videos]), rate)


def network_config(
    recipe: Recipe, shape: FeatureShape, videos: Sequence[Video], classes: tuple[str, ...], vocabulary_words: int
) -> NetworkConfig:
    rate = float(np.median([video.timeline.snippets_per_second for video in videos]))
    sections = recipe.model_dump(include={"fusion", "boundary", "time_axis", "decoding"})
    fusion = sections["fusion"]
    if fusion is not None:
        fusion["vocabulary_words"] = vocabulary_words
        if recipe.auto and not shape.agents and not fusion.get("objects") and "environment" not in fusion:
            sections["fusion"] = None  # one stream: there is nothing to fuse
    defaults: dict[str, Any] = {"time_axis": {"step_seconds": 1 / rate}}
    if recipe.auto and (kind := recipe.boundary.get("kind")) in HEADS:
        defaults = head_class(kind).sized(_lengths(videos, rate))
    if "window_steps" in recipe.boundary and "boundary" in defaults:
        defaults["boundary"]["max_duration_steps"] = recipe.boundary["window_steps"]
    return NetworkConfig.parse(merged(defaults, sections) | {"inputs": shape, "classes": classes}, "The recipe")


def check_time_axis(network: NetworkConfig, videos: Sequence[Video]) -> None:
    """Refuses a rescaled axis on which most annotated actions are too short to be proposed."""
    lengths = [action_seconds([video]) for video in videos]
    shares = np.concatenate(
        [each / video.timeline.duration_seconds for each, video in zip(lengths, videos, strict=True)]
    )
    if network.time_axis.kind == "rescaled" and len(shares):
        steps = float(np.median(shares)) * network.boundary.window_steps
        if steps < MIN_ACTION_STEPS:
            raise AbnError(
                f"This time axis rescales each video to {network.boundary.window_steps} steps, where the median action "
                f"lasts {steps:.2g}, so it would find next to none. Train with --preset auto, or abn-thumos for the "
                "papers' sliding windows."
            )
