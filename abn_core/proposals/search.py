"""From fused snippet features to scored segments. Training, `predict` and the client all come through here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from abn_core.config import NetworkConfig
from abn_core.proposals.candidates import Candidates, SuppressionPool
from abn_core.proposals.coverage import CoveragePool
from abn_core.proposals.windows import Timeline, Window, plan_windows
from abn_core.stages import BOUNDARY_BATCH, Arrays

BoundaryFunction = Callable[[Arrays], Arrays]


class Pool(Protocol):
    """Gathers the maps of a video's windows, and chooses among all that they offer."""

    def add(self, maps: Arrays, window: Window, duration_seconds: float) -> None: ...

    def forget_before(self, seconds: float) -> None:
        """Lets go of segments with an earlier middle."""

    def best(self) -> Candidates:
        """Best first. The first is returned even if it is under the pool's `min_score`."""


def new_pool(network: NetworkConfig, top_k: int, min_score: float) -> Pool:
    if network.decoding.suppression == "coverage":
        return CoveragePool(network.decoding, network.boundary.max_duration_steps, top_k, min_score)
    return SuppressionPool(network.decoding, top_k, min_score)


def window_maps(
    boundary: BoundaryFunction, features: np.ndarray, timeline: Timeline, windows: Sequence[Window], dropped: int = 0
) -> Iterator[tuple[Window, Arrays]]:
    """Runs the boundary network on each window. `features` lacks the first `dropped` snippets of a live source."""
    for at in range(0, len(windows), BOUNDARY_BATCH):
        batch = windows[at : at + BOUNDARY_BATCH]
        resampled = [  # not `@`: the BLAS threads would go on spinning on the cores that the network needs next
            np.einsum("sn,nf->sf", weights, features[rows.start - dropped : rows.stop - dropped])
            for rows, weights in map(timeline.resampling, batch)
        ]
        time_scale = np.array([window.time_scale for window in batch], np.float32)
        outputs = boundary({"features": np.stack(resampled).astype(np.float32), "time_scale": time_scale})
        for index, window in enumerate(batch):
            yield window, {name: array[index] for name, array in outputs.items()}


@dataclass(frozen=True)
class BoundaryCurves:
    """The start and end probabilities of the finest level."""

    seconds: np.ndarray
    start: np.ndarray
    end: np.ndarray


def propose(
    boundary: BoundaryFunction,
    features: np.ndarray,
    timeline: Timeline,
    network: NetworkConfig,
    top_k: int,
    min_score: float = 0.0,
) -> tuple[Candidates, BoundaryCurves]:
    """The best proposal is returned even if it is under `min_score`."""
    windows, pool, curves = plan_windows(timeline.duration_seconds, network), new_pool(network, top_k, min_score), []
    for window, maps in window_maps(boundary, features, timeline, windows):
        pool.add(maps, window, timeline.duration_seconds)
        if window.step_seconds == windows[0].step_seconds:
            seconds = window.start_seconds + (np.arange(window.steps) + 0.5) * window.step_seconds
            low, high = window.owned_seconds
            owned = (low <= seconds) & (seconds < min(high, timeline.duration_seconds))
            curves.append(np.stack([seconds, maps["start"], maps["end"]])[:, owned])
    return pool.best(), BoundaryCurves(*np.concatenate(curves, axis=1))
