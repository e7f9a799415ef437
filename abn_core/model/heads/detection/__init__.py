"""The detection head: every class is scored on its own, at anchors of several strides."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from abn_core.model.heads import Actions, FeatureLayout, Head, Lengths
from abn_core.model.heads.detection.alternatives import PoolWithAlternatives
from abn_core.model.heads.detection.decoding import decode_window
from abn_core.model.heads.detection.settings import DetectionConfig, anchors
from abn_core.model.heads.detection.targets import window_targets
from abn_core.proposals.candidates import Candidates
from abn_core.proposals.pools import Pool
from abn_core.proposals.suppression import Quota
from abn_core.proposals.windows import Window
from abn_core.stages import Arrays, Shapes

if TYPE_CHECKING:
    from torch import Tensor, nn

_STEPS_PER_TYPICAL_ACTION, _STEPS_PER_SHORT_ACTION = 12, 3
_WINDOW_STEPS = (64, 128, 256)
_TYPICAL_ACTIONS_PER_WINDOW = 6
_HEADROOM = 1.25  # over the longest actions that were annotated
_LEVEL_RATIO = 6
_MANY_ACTIONS = 1000  # enough to train a wider network that sees further


class DetectionHead(Head):
    settings_class = DetectionConfig
    standardises_input = reads_time_scale = scores_each_class = True

    @property
    def settings(self) -> DetectionConfig:
        assert isinstance(self.network.boundary, DetectionConfig)
        return self.network.boundary

    @property
    def _class_count(self) -> int:
        return max(1, len(self.network.classes))

    @property
    def window_values(self) -> int:
        return 2 * self.settings.window_steps * max(3 * self.settings.width, self._class_count)

    def check(self) -> None:
        if self.network.decoding.suppression == "coverage":
            raise ValueError("coverage needs a boundary network's map. Start the recipe from the preset context")

    def output_shapes(self) -> Shapes:
        steps, anchor_count = self.settings.window_steps, len(anchors(self.settings.window_steps)[0])
        return {
            "start": (steps,),
            "end": (steps,),
            "presence": (steps, self._class_count),
            "class_scores": (anchor_count, self._class_count),
            "distances": (anchor_count, 2),
        }

    def build(self, layout: FeatureLayout) -> "nn.Module":
        from abn_core.model.heads.detection.layers import DetectionNetwork

        return DetectionNetwork(self.settings, layout, self._class_count, self.network.time_axis.step_seconds)

    def targets(self, actions: Actions) -> Arrays:
        return window_targets(actions, self.settings.window_steps, len(self.network.classes))

    def losses(self, logits: dict[str, "Tensor"], targets: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        from abn_core.model.heads.detection.losses import detection_losses

        return detection_losses(logits, targets)

    def candidates(self, maps: Arrays, window: Window, duration_seconds: float) -> Candidates:
        return decode_window(maps, window, duration_seconds)

    def new_pool(self, quota: Quota) -> Pool:
        if self.network.decoding.suppression == "soft":
            return PoolWithAlternatives(self.network.decoding, quota)
        return super().new_pool(quota)

    @classmethod
    def sized(cls, lengths: Lengths) -> dict[str, Any]:
        typical_seconds, snippet_seconds = float(np.median(lengths.action_seconds)), 1 / lengths.snippets_per_second
        by_class = lengths.action_seconds_by_class.values()
        short_seconds = min(float(np.median(each)) for each in by_class)
        long_seconds = _HEADROOM * max(float(np.quantile(each, 0.98)) for each in by_class)
        wanted_seconds = min(typical_seconds / _STEPS_PER_TYPICAL_ACTION, short_seconds / _STEPS_PER_SHORT_ACTION)
        step_seconds = snippet_seconds * max(1, round(wanted_seconds / snippet_seconds))
        has_many = len(lengths.action_seconds) >= _MANY_ACTIONS
        wanted_steps = math.inf if has_many else _TYPICAL_ACTIONS_PER_WINDOW * typical_seconds / step_seconds
        steps = next((each for each in _WINDOW_STEPS if each >= wanted_steps), _WINDOW_STEPS[-1])
        # A window always holds what lasts half as long as itself.
        outer_levels = max(0, math.ceil(math.log(2 * long_seconds / (steps * step_seconds), _LEVEL_RATIO)))
        return {
            "boundary": {
                "window_steps": steps,
                "max_duration_steps": steps,
                "width": 96 if has_many else 64,
                "dropout": 0.2 if has_many else 0.3,
            },
            "time_axis": {
                "kind": "levels",
                "step_seconds": round(step_seconds, 4),
                "level_ratio": _LEVEL_RATIO,
                "max_window_seconds": round(1.01 * steps * step_seconds * _LEVEL_RATIO**outer_levels, 3),
            },
            "decoding": {"alpha": 0.2, "low_iou": 0.0, "high_iou": 0.0},
        }
