"""BMN's boundary network, in three forms: start and end curves, and a confidence for every start and duration."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from abn_core.limits import MAX_COVERAGE_STEPS
from abn_core.model.heads import Actions, FeatureLayout, Head, Lengths
from abn_core.model.heads.boundary.coverage import CoveragePool
from abn_core.model.heads.boundary.decoding import decode_window
from abn_core.model.heads.boundary.settings import BoundaryConfig
from abn_core.model.heads.boundary.targets import window_labels
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.pools import Pool
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays, Shapes

if TYPE_CHECKING:
    from torch import Tensor, nn

_FIRST_DENSITY_LOGIT = -5.0  # few of a window's cells are actions

_STEPS_PER_TYPICAL_ACTION = 12
_SHORT_VIDEO_STEPS = 96
_WIDE_NETWORK_ACTIONS = 2000


def _multiple_of_eight(value: float, low: int, high: int) -> int:
    return int(np.clip(8 * np.ceil(value / 8), low, high))


class _BoundaryHead(Head):
    settings_class = BoundaryConfig
    trunk_name: ClassVar[str]  # a class in `layers`
    estimates_recall: ClassVar[bool] = False  # its first map does, and not the overlap

    @property
    def settings(self) -> BoundaryConfig:
        assert isinstance(self.network.boundary, BoundaryConfig)
        return self.network.boundary

    @property
    def uses_coverage(self) -> bool:
        return self.network.decoding.suppression == "coverage"

    @property
    def window_values(self) -> int:
        return (
            self.settings.window_steps
            * self.settings.max_duration_steps
            * max(self.settings.matching_width, self.settings.map_width)
        )

    def check(self) -> None:
        if self.uses_coverage and self.settings.window_steps > MAX_COVERAGE_STEPS:
            raise ValueError(f"coverage compares all pairs of cells, so window_steps is at most {MAX_COVERAGE_STEPS}")

    def output_shapes(self) -> Shapes:
        steps, durations = self.settings.window_steps, self.settings.max_duration_steps
        shapes: Shapes = {"start": (steps,), "end": (steps,), "confidence": (2, durations, steps)}
        if self.network.classes:
            shapes["class_logits"] = (steps, len(self.network.classes))
        return shapes

    def build(self, layout: FeatureLayout) -> "nn.Module":
        from abn_core.model.heads.boundary import layers

        trunk = getattr(layers, self.trunk_name)(self.settings, layout)
        module = layers.BoundaryNetwork(trunk, self.settings, len(self.network.classes))
        if self.uses_coverage:
            module.confidence.get_parameter("bias").data[1] = _FIRST_DENSITY_LOGIT
        return module

    def targets(self, actions: Actions) -> Arrays:
        return window_labels(actions, self.settings.window_steps, self.settings.max_duration_steps)

    def losses(self, logits: dict[str, "Tensor"], targets: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        from abn_core.model.heads.boundary.losses import boundary_losses

        return boundary_losses(logits, targets, self.uses_coverage, self.estimates_recall)

    def candidates(self, maps: Arrays, window: Window, duration_seconds: float) -> Candidates:
        return decode_window(maps, window, duration_seconds, self.network.decoding)

    def new_pool(self, quota: Quota) -> Pool:
        if self.uses_coverage:
            return CoveragePool(self.network.decoding, quota)
        return super().new_pool(quota)

    @classmethod
    def sized(cls, lengths: Lengths) -> dict[str, Any]:
        action_seconds = lengths.action_seconds
        step_seconds = max(
            float(np.median(action_seconds)) / _STEPS_PER_TYPICAL_ACTION, 0.5 / lengths.snippets_per_second
        )
        video_steps = float(np.quantile(lengths.video_seconds, 0.9)) / step_seconds
        if video_steps <= _SHORT_VIDEO_STEPS:
            steps = durations = _multiple_of_eight(video_steps, 32, _SHORT_VIDEO_STEPS)
        else:
            durations = _multiple_of_eight(float(np.quantile(action_seconds, 0.95)) / step_seconds, 16, 64)
            steps = 2 * durations
        # Coarser levels are added until all but the rarest long actions fit.
        longest_window_seconds = 3 * 2 * float(np.quantile(action_seconds, 0.995))
        return {
            "boundary": {
                "window_steps": steps,
                "max_duration_steps": durations,
                "temporal_width": 96 if len(action_seconds) >= _WIDE_NETWORK_ACTIONS else 64,
                "matching_width": 48,
                "map_width": 32,
                "bins": 12,
                "dropout": 0.2,
            },
            "decoding": {
                "candidates": "all",
                "regression_power": 1.0,
                "classification_power": 0.0,
                "alpha": 0.2,
                "low_iou": 0.6,
                "high_iou": 0.6,
            },
            "time_axis": {
                "kind": "pyramid",
                "step_seconds": round(step_seconds, 4),
                "level_ratio": 3,
                "max_window_seconds": round(longest_window_seconds, 3),
            },
        }


class ReleasedHead(_BoundaryHead):
    trunk_name = "ReleasedTrunk"


class PaperHead(_BoundaryHead):
    trunk_name = "PaperTrunk"


class ContextHead(_BoundaryHead):
    trunk_name = "ContextTrunk"
    standardises_input = reads_time_scale = estimates_recall = True
