"""The sizes of a detection head, and where its anchors lie."""

from functools import cache
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from abn_core.config import HeadSettings, Share

DISTANCE_BINS = 14  # strides from an anchor to a boundary: 0, 1, 2 and so on
# A level is taught the actions that last this many of its strides, so each action has two levels.
SHORTEST_STRIDES, LONGEST_STRIDES = 4, 16
_COARSEST_ANCHORS = 4


class DetectionConfig(HeadSettings):
    width: int = Field(64, ge=8, le=2048, description="Channels of every layer")
    dropout: Share = Field(0.2, description="Of its inputs")

    @model_validator(mode="after")
    def _can_be_halved(self) -> Self:
        if self.window_steps % 8:
            raise ValueError("a detection head halves its window again and again, so window_steps is a multiple of 8")
        return self


@cache
def level_strides(steps: int) -> tuple[int, ...]:
    strides = [1]
    while steps % (2 * strides[-1]) == 0 and steps // (2 * strides[-1]) >= _COARSEST_ANCHORS:
        strides.append(2 * strides[-1])
    return tuple(strides)


@cache
def anchors(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the stride of every anchor, in steps, finest level first."""
    centres = [(np.arange(steps // stride) + 0.5) * stride for stride in level_strides(steps)]
    strides = [np.full(steps // stride, stride) for stride in level_strides(steps)]
    return np.concatenate(centres), np.concatenate(strides)
