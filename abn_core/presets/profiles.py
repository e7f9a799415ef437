"""Speed profiles: the same trained weights, with more or less work spent on each second of video."""

from dataclasses import dataclass
from typing import Any

from abn_core.config import ModelConfig

_MAX_GROUP_SNIPPETS = 64


@dataclass(frozen=True)
class Profile:
    group_seconds_scale: float = 1.0  # of the time between passes of the detector, and of a backbone that skips
    detector_size_scale: float = 1.0
    thins_snippets: bool = False  # where snippets overlap, keeps only those that meet end to end
    still_threshold: float = 0.0

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        extractor = config.extractor
        if extractor is None or self == Profile():
            return config
        thinning = round(extractor.sampling.span_snippets) if self.thins_snippets and extractor.has_motion_frames else 1
        # A network that learned from key frames does worse when they come more often.
        scale = max(1, self.group_seconds_scale) if extractor.has_key_frames else self.group_seconds_scale
        group = round(extractor.group_snippets * scale / thinning)
        group = min(_MAX_GROUP_SNIPPETS, max(2 if extractor.has_key_frames else 1, group))
        changes: dict[str, Any] = {
            "sampling": {"snippets_per_second": extractor.sampling.snippets_per_second / thinning}
        }
        if extractor.has_key_frames:
            changes["backbone"] = {"every_snippets": group}
        if detector := extractor.detector:
            changes["detector"] = {
                "every_snippets": group,
                "height_pixels": max(32, round(detector.height_pixels * self.detector_size_scale)),
                "width_pixels": max(32, round(detector.width_pixels * self.detector_size_scale)),
            }
        return config.changed(extractor=changes)


PROFILES: dict[str, Profile] = {
    "fast": Profile(group_seconds_scale=4, detector_size_scale=0.8, thins_snippets=True, still_threshold=3.0),
    "default": Profile(),
    "accurate": Profile(group_seconds_scale=0.4, detector_size_scale=1.2),
}
