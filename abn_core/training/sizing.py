"""Turns a recipe into a network configuration, filling what it leaves open from the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from abn_core.config import FeatureShape, NetworkConfig, merged
from abn_core.presets import Recipe
from abn_core.training.corpus import Video

_STEPS_PER_TYPICAL_ACTION = 12
_SHORT_VIDEO_STEPS = 96
_WIDE_NETWORK_ACTIONS = 2000


def _multiple_of_eight(value: float, low: int, high: int) -> int:
    return int(np.clip(8 * np.ceil(value / 8), low, high))


def _sized_from_data(videos: Sequence[Video], snippets_per_second: float) -> dict[str, Any]:
    lengths = np.concatenate([np.diff(video.actions()[0]).ravel() for video in videos])
    step_seconds = max(float(np.median(lengths)) / _STEPS_PER_TYPICAL_ACTION, 0.5 / snippets_per_second)
    video_steps = np.quantile([video.timeline.duration_seconds for video in videos], 0.9) / step_seconds
    if video_steps <= _SHORT_VIDEO_STEPS:
        steps = durations = _multiple_of_eight(video_steps, 32, _SHORT_VIDEO_STEPS)
    else:
        durations = _multiple_of_eight(float(np.quantile(lengths, 0.95)) / step_seconds, 16, 64)
        steps = 2 * durations
    # Coarser levels are added until all but the rarest long actions fit.
    longest_window_seconds = 3 * 2 * float(np.quantile(lengths, 0.995))
    return {
        "boundary": {
            "window_steps": steps,
            "max_duration_steps": durations,
            "temporal_width": 96 if len(lengths) >= _WIDE_NETWORK_ACTIONS else 64,
        },
        "time_axis": {
            "step_seconds": round(step_seconds, 4),
            "level_ratio": 3,
            "max_window_seconds": round(longest_window_seconds, 3),
        },
    }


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
    defaults = _sized_from_data(videos, rate) if recipe.auto else {"time_axis": {"step_seconds": 1 / rate}}
    if "window_steps" in recipe.boundary and "boundary" in defaults:
        defaults["boundary"]["max_duration_steps"] = recipe.boundary["window_steps"]
    return NetworkConfig.parse(merged(defaults, sections) | {"inputs": shape, "classes": classes}, "The recipe")
