"""Cuts a video's time into the fixed-length windows that the boundary network reads.

`rescaled` is one window over the whole video. `windows` slide at a fixed step, half overlapping. A `pyramid`
repeats that at ever longer steps and ends with the whole video, so one network covers seconds and minutes.
`levels` is a pyramid without that last window: no step depends on the video's length, and a short video is padded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from abn_core.config import NetworkConfig

MIN_ACTION_STEPS = 1.0  # no proposal is shorter than a step
_LEVEL_OVERLAP = 0.75  # a level starts a little below the longest segment that the finer one always holds
_FULLEST_SHARE = 0.75  # of a window, that the longest segment may take; more would need too many windows
_EDGE_STEPS = 2  # of a window, that no whole segment can use


@dataclass(frozen=True)
class Window:
    start_seconds: float
    step_seconds: float
    steps: int
    # A segment is proposed only by the window that owns its middle, so overlapping windows never repeat it.
    owned_seconds: tuple[float, float] = (-math.inf, math.inf)
    min_length_seconds: float = 0.0
    video_seconds: float = 0.0  # counted up to the longest window, so that a live source knows it in time
    max_length_seconds: float = math.inf

    @property
    def time_scale(self) -> tuple[float, float]:
        return self.step_seconds, max(self.video_seconds, self.steps * self.step_seconds)

    @property
    def end_seconds(self) -> float:
        return self.start_seconds + self.steps * self.step_seconds

    @property
    def opens_video(self) -> bool:
        return self.owned_seconds[0] == -math.inf

    @property
    def closes_video(self) -> bool:
        return self.owned_seconds[1] == math.inf

    def last_edge(self, duration_seconds: float) -> int:
        """The edge between steps at which this window, or the video, ends."""
        return max(1, min(self.steps, round((duration_seconds - self.start_seconds) / self.step_seconds)))

    def place(self, cells: np.ndarray, duration_seconds: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[n, 2] edges to seconds, which of them may be a whole action, and which of those this window proposes."""
        last_edge, (first, last) = self.last_edge(duration_seconds), cells.T
        segments = np.minimum(self.start_seconds + cells * self.step_seconds, duration_seconds)
        if self.closes_video:
            segments[last == last_edge, 1] = duration_seconds
        # A window's edge inside the video would only cut an action short.
        is_inside = ((first > 0) | self.opens_video) & (last < last_edge + self.closes_video)
        middles = segments.sum(axis=1) / 2 + 1e-6
        is_owned = (self.owned_seconds[0] <= middles) & (middles < self.owned_seconds[1])
        is_owned &= (last - first) * self.step_seconds >= self.min_length_seconds - 1e-6
        is_owned &= segments[:, 1] - segments[:, 0] <= self.max_length_seconds + 1e-6
        return segments, is_inside, is_inside & is_owned


def _fullest_steps(network: NetworkConfig) -> float:
    return min(network.boundary.max_duration_steps, _FULLEST_SHARE * network.boundary.window_steps)


def _sliding(first: Window, duration_seconds: float, network: NetworkConfig) -> Iterator[Window]:
    """Half overlapping, or more where that lets some window hold the longest segment wherever it lies."""
    length, stride_steps = first.end_seconds, first.steps / 2
    if (longest_steps := first.max_length_seconds / first.step_seconds - 1e-6) <= _fullest_steps(network):
        stride_steps = min(stride_steps, max(1, first.steps - _EDGE_STEPS - math.ceil(longest_steps)))
    stride, index, owned_from = stride_steps * first.step_seconds, 0, -math.inf
    while (start := index * stride) + length < duration_seconds - 1e-6:
        owned_until = start + (length + stride) / 2
        yield replace(first, start_seconds=start, owned_seconds=(owned_from, owned_until))
        index, owned_from = index + 1, owned_until
    yield replace(first, start_seconds=max(0, duration_seconds - length), owned_seconds=(owned_from, math.inf))


def longest_window_seconds(network: NetworkConfig) -> float:
    """The model's own limit, or that of the first level that holds the longest segment."""
    axis, steps = network.time_axis, network.boundary.window_steps
    needed_seconds = (axis.max_segment_seconds or math.inf) * steps / _fullest_steps(network)
    seconds = steps * axis.step_seconds
    if axis.kind in ("rescaled", "windows"):
        return needed_seconds if axis.kind == "rescaled" else seconds
    own_seconds = max(axis.max_window_seconds or math.inf, seconds)
    while seconds < needed_seconds - 1e-6 < math.inf:
        seconds *= axis.level_ratio
    return min(own_seconds, seconds) if axis.max_segment_seconds else own_seconds


def plan_levels(duration_seconds: float, network: NetworkConfig) -> list[Iterator[Window]]:
    """Each level's windows, finest first. With a longest window or segment set, the duration may be infinite."""
    axis, steps = network.time_axis, network.boundary.window_steps
    window = Window(0, axis.step_seconds, steps, max_length_seconds=axis.max_segment_seconds or math.inf)
    longest = longest_window_seconds(network)
    if axis.kind == "windows":
        return [_sliding(window, duration_seconds, network)]
    if axis.kind == "rescaled":  # past the longest window, each stretch of that length counts as a video
        return [
            _sliding(replace(window, step_seconds=min(duration_seconds, longest) / steps), duration_seconds, network)
        ]
    levels, longest = [], longest + 1e-6
    while window.end_seconds < longest:
        if axis.kind == "pyramid" and window.end_seconds >= duration_seconds - 1e-6:
            break
        if axis.kind == "levels" and window.min_length_seconds >= duration_seconds:
            break
        first = replace(window, video_seconds=min(duration_seconds, longest))
        levels.append(_sliding(first, duration_seconds, network))
        always_held_seconds = min(network.boundary.max_duration_steps, steps / 2) * window.step_seconds
        step_seconds = window.step_seconds * axis.level_ratio
        window = replace(window, step_seconds=step_seconds, min_length_seconds=_LEVEL_OVERLAP * always_held_seconds)
    if axis.kind == "pyramid" and duration_seconds <= longest:
        levels.append(iter([replace(window, step_seconds=duration_seconds / steps)]))
    return levels


def reach_seconds(network: NetworkConfig) -> float:
    """The longest segment that can be proposed wherever it lies, in a video of any length."""
    coarsest = next(plan_levels(math.inf, network)[-1])
    if coarsest.max_length_seconds <= _fullest_steps(network) * coarsest.step_seconds + 1e-6:
        return coarsest.max_length_seconds
    return min(network.boundary.max_duration_steps, coarsest.steps / 2 - _EDGE_STEPS) * coarsest.step_seconds


def trailing_windows(seconds: float, network: NetworkConfig) -> list[Window]:
    """One of each level that ends with the footage so far, or begins with it while that is too short."""
    windows = []
    for level in plan_levels(min(seconds, longest_window_seconds(network) + 1), network):
        window = next(level)
        start = max(0.0, seconds - window.end_seconds)
        owned_from = start + window.end_seconds / 4 if start > 1e-6 else -math.inf
        windows.append(replace(window, start_seconds=start, owned_seconds=(owned_from, seconds)))
    return windows


def plan_windows(duration_seconds: float, network: NetworkConfig) -> list[Window]:
    return [window for level in plan_levels(duration_seconds, network) for window in level]


@dataclass(frozen=True)
class Timeline:
    """Where snippets lie in time: snippet i covers [i, i + 1) / rate."""

    snippets: int
    snippets_per_second: float
    duration_seconds: float

    def spans(self, segments: np.ndarray) -> np.ndarray:
        """[n, 2] seconds to the range of snippets that each touches; never an empty one."""
        first = np.floor(segments[:, 0] * self.snippets_per_second + 1e-6).clip(0, self.snippets - 1)
        last = np.ceil(segments[:, 1] * self.snippets_per_second - 1e-6).clip(first + 1, self.snippets)
        return np.stack([first, last], axis=1).astype(int)

    def resampling(self, window: Window) -> tuple[slice, np.ndarray]:
        """Snippets and [steps, snippets] weights: means when steps are long, interpolation when they are short."""
        centres = window.start_seconds + (np.arange(window.steps) + 0.5) * window.step_seconds
        is_inside = centres <= self.duration_seconds  # the rest is zero padding
        centres = np.clip(centres * self.snippets_per_second, 0.5, self.snippets - 0.5)[:, None]
        half = max(1.0, window.step_seconds * self.snippets_per_second) / 2
        rows = slice(max(0, math.floor(centres[0, 0] - half)), min(self.snippets, math.ceil(centres[-1, 0] + half)))
        edges = np.arange(rows.start, rows.stop)
        weights = np.maximum(np.minimum(edges + 1, centres + half) - np.maximum(edges, centres - half), 0)
        return rows, (weights * (is_inside / weights.sum(axis=1))[:, None]).astype(np.float32)
