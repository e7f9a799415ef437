"""What `fit` learned about a model's scores from held-out videos, as `config.json` stores it."""

import numpy as np
from pydantic import field_validator

from abn_core.support.settings import Settings

_SMALLEST = 1e-12
LOG_ODDS_LIMIT = 28.0  # just beyond that of `_SMALLEST`


def log_odds(scores: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(scores, _SMALLEST)) - np.log(np.maximum(1 - scores, _SMALLEST))


def chance_of(odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -odds))


class OperatingPoint(Settings):
    """What a threshold gave on the held-out videos."""

    threshold: float
    recall: float
    false_alarms_per_hour: float


class ClassCalibration(Settings):
    threshold: float  # at best F1
    points: tuple[OperatingPoint, ...]  # from the highest threshold down


class Calibration(Settings):
    """A rising curve from the head's scores to the chance of being right, so their order is kept."""

    curve: tuple[tuple[float, float], ...]  # straight between these points: a score's log odds, and its chance's
    segments: int  # annotated in the held-out videos
    hours: float  # of those videos
    overall: ClassCalibration
    classes: dict[str, ClassCalibration]

    @field_validator("curve")
    @classmethod
    def _rises(cls, curve: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
        if len(curve) < 2 or (np.diff(curve, axis=0) <= 0).any():
            raise ValueError("it needs two or more points, each above and to the right of the last")
        return curve

    def chances(self, scores: np.ndarray) -> np.ndarray:
        of_scores, of_chances = np.transpose(self.curve)
        return chance_of(np.interp(log_odds(scores), of_scores, of_chances))

    def score_with(self, chance: float) -> float:
        """The inverse of `chances`."""
        of_scores, of_chances = np.transpose(self.curve)
        return float(chance_of(np.interp(log_odds(np.array(chance)), of_chances, of_scores))) if chance > 0 else 0.0
