"""Changes to prepared features that stand for another room, another camera, or a cut between two clips.

Rows are [appearance | standardised logarithm of motion]. On a few videos appearance is learned by heart long before
motion is understood, so it is disguised most.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from abn_core.model.fusion import Streams
from abn_core.motion_channels import MIRRORED_CHANNELS, MOTION_CHANNELS

_ELSEWHERE_SHARE, _MIRRORED_SHARE, _SCRAMBLED_SHARE = 0.5, 0.3, 0.7
# In deviations of the training features: in the same room, and elsewhere.
_MAX_SHIFTS, _ZOOMS = (0.2, 1.5), (0.2, 0.4)
_MOTION_NOISE = 0.25
_DRIFT_SNIPPETS = 8
_CUT_MOTION, _CUT_SPREAD = (0.5, 3.5), 0.7
_KEY_FRAME_LAG_SNIPPETS = 4


def _drift(rows: Tensor) -> Tensor:
    """Noise that changes about as fast as key frames do, shaped to be added to `rows`."""
    knots = torch.randn(1, rows.shape[-1], 2 + len(rows) // _DRIFT_SNIPPETS)
    drift = F.interpolate(knots, len(rows), mode="linear")[0].T  # [snippets, width]
    return drift if rows.ndim == 2 else drift[:, None]


def disguised(streams: Streams, motion_scales: dict[str, Tensor], speed: float, random: np.random.Generator) -> Streams:
    """`motion_scales` names the streams that hold motion. `speed`, or a closer crop, shifts its logarithm."""
    is_elsewhere = int(random.random() < _ELSEWHERE_SHARE)
    is_mirrored = is_elsewhere and random.random() < _MIRRORED_SHARE
    is_scrambled = random.random() < _SCRAMBLED_SHARE
    shift, zoom = random.uniform(0, _MAX_SHIFTS[is_elsewhere]), random.normal(np.log(speed), _ZOOMS[is_elsewhere])
    streams = dict(streams)
    for name, scale in motion_scales.items():
        appearance, motion = streams[name][..., :-MOTION_CHANNELS], streams[name][..., -MOTION_CHANNELS:]
        width = appearance.shape[-1]
        if is_scrambled:  # which leaves only the distances between moments
            appearance = appearance[..., torch.randperm(width)] * torch.randn(width).sign()
        appearance = appearance + shift * torch.randn(width) + _drift(appearance)
        if is_mirrored:
            motion = motion[..., MIRRORED_CHANNELS]
        motion = motion + zoom * scale + _MOTION_NOISE * torch.randn(MOTION_CHANNELS)
        streams[name] = torch.cat([appearance, motion], dim=-1)
    return streams


def add_cut(streams: list[Tensor], join: int, random: np.random.Generator) -> None:
    """As the extractor sees one: wild flow in the snippets that span it, and a look that changes a little off it."""
    lag = int(random.integers(-_KEY_FRAME_LAG_SNIPPETS, _KEY_FRAME_LAG_SNIPPETS + 1))
    misplaced, source = (slice(join, join + lag), join - 1) if lag > 0 else (slice(max(0, join + lag), join), join)
    wild = random.uniform(*_CUT_MOTION) + _CUT_SPREAD * torch.randn(MOTION_CHANNELS)
    for rows in streams:
        rows[misplaced, ..., :-MOTION_CHANNELS] = rows[source, ..., :-MOTION_CHANNELS]
        rows[join - 1 : join + 1, ..., -MOTION_CHANNELS:].clamp_(min=wild)
