"""From fused snippet features to scored segments. Training, `predict` and the client all come through here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from abn_core.config import NetworkConfig
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.pools import open_pool
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Timeline, Window, plan_windows
from abn_core.stages import Arrays, batch_windows

BoundaryFunction = Callable[[Arrays], Arrays]


def window_maps(
    boundary: BoundaryFunction,
    network: NetworkConfig,
    features: np.ndarray,
    timeline: Timeline,
    windows: Sequence[Window],
    dropped: int = 0,
) -> Iterator[tuple[Window, Arrays]]:
    """Runs the head on each window. `features` lacks the first `dropped` snippets of a live source."""
    size = batch_windows(network)
    for at in range(0, len(windows), size):
        batch = windows[at : at + size]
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
    quota: Quota,
) -> tuple[Candidates, BoundaryCurves]:
    head, windows = network.head, plan_windows(timeline.duration_seconds, network)
    pool, curves = open_pool(network, quota), []
    for window, maps in window_maps(boundary, network, features, timeline, windows):
        pool.add(maps, window, timeline.duration_seconds)
        if window.step_seconds == windows[0].step_seconds:
            seconds = window.start_seconds + (np.arange(window.steps) + 0.5) * window.step_seconds
            low, high = window.owned_seconds
            owned = (low <= seconds) & (seconds < min(high, timeline.duration_seconds))
            curves.append(np.stack([seconds, *head.boundary_curves(maps)])[:, owned])
    return pool.best(), BoundaryCurves(*np.concatenate(curves, axis=1))
