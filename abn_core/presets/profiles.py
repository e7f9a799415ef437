"""Speed profiles: the same trained weights, with more or less work spent on each second of video."""

from dataclasses import dataclass
from typing import Literal

from abn_core.config import ModelConfig

ProfileName = Literal["fast", "default", "accurate"]


@dataclass(frozen=True)
class Profile:
    detection_interval_scale: float = 1.0
    detector_size_scale: float = 1.0
    int8: bool = False
    still_threshold: float = 0.0

    def applied_to(self, config: ModelConfig) -> ModelConfig:
        detector = config.extractor.detector if config.extractor else None
        if detector is None:
            return config
        changes = {
            "every_snippets": min(64, max(1, round(detector.every_snippets * self.detection_interval_scale))),
            "height_pixels": max(32, round(detector.height_pixels * self.detector_size_scale)),
            "width_pixels": max(32, round(detector.width_pixels * self.detector_size_scale)),
        }
        return config.changed(extractor={"detector": changes})


PROFILES: dict[str, Profile] = {
    "fast": Profile(detection_interval_scale=2, detector_size_scale=0.8, int8=True, still_threshold=3.0),
    "default": Profile(),
    "accurate": Profile(detection_interval_scale=0.4, detector_size_scale=1.2),
}
