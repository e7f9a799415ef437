"""Annotations and predictions in memory, and the checks that every form of them goes through."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from abn_core.errors import AnnotationError, name_some
from abn_core.formats.words import tidy
from abn_core.support.console import log

_SUBSETS = {
    "training": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "testing": ("test", "testing"),
}
_ROUNDING_SECONDS = 0.1  # stated durations and times are often rounded differently


@lru_cache(maxsize=64)
def known_subset(spelling: str) -> str | None:
    return next((name for name, spellings in _SUBSETS.items() if tidy(spelling).lower() in spellings), None)


def subset_name(spelling: str, where: str) -> str:
    if name := known_subset(spelling):
        return name
    raise AnnotationError(f"{where}: unknown subset {spelling!r}. Use training, validation or testing.")


@dataclass
class VideoTruth:
    where: str  # the file and row that name this video
    subset: str | None = None
    duration_seconds: float | None = None
    labels: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)  # where each segment stands
    reversed_rows: list[str] = field(default_factory=list)  # what is wrong with each that was left out
    is_in_frames: bool = False  # until `count_in_seconds`
    frame_count: int | None = None  # of a file that labels every frame
    _segments: list[tuple[float, float]] = field(default_factory=list)
    _ambiguous: list[tuple[float, float]] = field(default_factory=list)

    @property
    def segments(self) -> np.ndarray:
        return np.array(self._segments, np.float64).reshape(-1, 2)

    @property
    def ambiguous(self) -> np.ndarray:
        return np.array(self._ambiguous, np.float64).reshape(-1, 2)

    def set_duration(self, seconds: float, where: str) -> None:
        if not 0 < seconds < math.inf:
            raise AnnotationError(f"{where}: a video duration of {seconds:g} s. Correct it or leave it out.")
        self.duration_seconds = seconds

    def add(self, start: float, end: float, label: str, where: str) -> None:
        if not (math.isfinite(start) and math.isfinite(end)):
            raise AnnotationError(f"{where}: the segment {start} to {end} is not finite. Correct or remove it.")
        if end < start:
            self.reversed_rows.append(f"{where}: the segment ends ({end:g} s) before it starts ({start:g} s)")
        elif label.lower() == "ambiguous":
            self._ambiguous.append((start, end))
        else:
            self._segments.append((start, end))
            self.labels.append(label)
            self.rows.append(where)

    def extend(self, other: "VideoTruth") -> None:
        for name in ("labels", "rows", "reversed_rows", "_segments", "_ambiguous"):
            getattr(self, name).extend(getattr(other, name))

    def count_in_seconds(self, frames_per_second: float) -> None:
        for spans in (self._segments, self._ambiguous):
            spans[:] = [(start / frames_per_second, end / frames_per_second) for start, end in spans]
        if self.frame_count:
            self.duration_seconds = self.frame_count / frames_per_second
        self.is_in_frames = False

    def rows_out_of_range(self, duration_seconds: float | None) -> list[str]:
        last = math.inf if duration_seconds is None else duration_seconds + _ROUNDING_SECONDS
        return [row for row, (start, end) in zip(self.rows, self._segments, strict=True) if start < 0 or end > last]


Videos = dict[str, VideoTruth]


@dataclass(frozen=True)
class Annotations:
    path: Path
    videos: dict[str, VideoTruth]
    taxonomy: list[Any] = field(default_factory=list)

    @property
    def names_subsets(self) -> bool:
        return any(truth.subset for truth in self.videos.values())

    def unseen(self, trained: Collection[str]) -> dict[str, VideoTruth]:
        """The videos to score by default: validation, else whatever else the model did not train on, else all."""
        fresh = {name: truth for name, truth in self.videos.items() if name not in trained}
        for wanted in ("validation", "testing", None):
            if chosen := {name: truth for name, truth in fresh.items() if truth.subset == wanted}:
                if wanted != "validation":
                    which = f"{wanted} videos" if wanted else "videos that are not known to be training videos"
                    log.info("Using the %d of %d %s; --subset chooses others.", len(chosen), len(self.videos), which)
                return chosen
        log.warning("%s has only training videos, so those are used.", self.path)
        return self.videos

    def subset(self, spelling: str | None) -> dict[str, VideoTruth]:
        """A file that names no subsets is one subset, whatever it is called."""
        present = {truth.subset for truth in self.videos.values()}
        if spelling is None or spelling == "all":
            return self.videos
        name = subset_name(spelling, "--subset")
        if present == {None}:
            log.info("%s names no subsets, so all %d videos are used.", self.path, len(self.videos))
            return self.videos
        if name not in present:
            raise AnnotationError(
                f"{self.path} has no {name} videos. It has: {', '.join(sorted(filter(None, present)))}."
            )
        return {video: truth for video, truth in self.videos.items() if truth.subset == name}

    def under_class(self, node_name: str | None) -> "Annotations":
        """The videos whose actions all lie under one node of the class tree."""
        if not node_name:
            return self
        try:  # not keyed by id, as ActivityNet's own tree uses one id twice
            nodes = [(node["nodeId"], node["parentId"], tidy(node["nodeName"])) for node in self.taxonomy]
            chosen = {node for node in nodes if node[2].lower() == tidy(node_name).lower()}
            while children := {node for node in nodes if node[1] in {each[0] for each in chosen}} - chosen:
                chosen |= children
        except (KeyError, TypeError, AttributeError):
            raise AnnotationError(f"{self.path}: each taxonomy entry needs nodeId, nodeName and parentId.") from None
        if not chosen:
            raise AnnotationError(f"{self.path} has no class {node_name!r} in its taxonomy. Check the spelling.")
        names = {name.casefold() for _, _, name in chosen}
        labels = {label.casefold() for truth in self.videos.values() for label in truth.labels}
        if unplaced := sorted(labels - {name.casefold() for _, _, name in nodes}):
            log.warning("The class tree lacks %s, so those videos are left out.", name_some(unplaced))
        videos = {
            key: truth
            for key, truth in self.videos.items()
            if truth.labels and names.issuperset(map(str.casefold, truth.labels))
        }
        log.info("%d of %d videos lie under %r.", len(videos), len(self.videos), node_name)
        return Annotations(self.path, videos, self.taxonomy)
