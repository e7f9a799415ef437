"""Annotations and predictions in memory, and the checks that every form of them goes through."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from abn_core.errors import AbnError, name_some
from abn_core.formats.words import tidy
from abn_core.support.console import log

_VIDEO_EXTENSIONS = "3gp asf avi dv flv gif h264 h265 hevc m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv"
VIDEO_SUFFIXES = tuple(f".{name}" for name in _VIDEO_EXTENSIONS.split())
_SUBSETS = {
    "training": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "testing": ("test", "testing"),
}
_ROUNDING_SECONDS = 0.1  # stated durations and times are often rounded differently


def subset_name(spelling: str, where: str) -> str:
    for name, spellings in _SUBSETS.items():
        if tidy(spelling).lower() in spellings:
            return name
    raise AbnError(f"{where}: unknown subset {spelling!r}. Use training, validation or testing.")


@dataclass
class VideoTruth:
    where: str  # the file and row that name this video
    subset: str | None = None
    duration_seconds: float | None = None
    labels: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)  # where each segment stands
    _segments: list[tuple[float, float]] = field(default_factory=list)
    _ambiguous: list[tuple[float, float]] = field(default_factory=list)

    @property
    def segments(self) -> np.ndarray:
        return np.array(self._segments, np.float64).reshape(-1, 2)

    @property
    def ambiguous(self) -> np.ndarray:
        return np.array(self._ambiguous, np.float64).reshape(-1, 2)

    def add(self, start: float, end: float, label: str, where: str) -> None:
        if not (math.isfinite(start) and math.isfinite(end)):
            raise AbnError(f"{where}: the segment {start} to {end} is not finite. Correct or remove it.")
        if end < start:
            raise AbnError(f"{where}: the segment ends ({end:g} s) before it starts ({start:g} s). Swap the times.")
        if label.lower() == "ambiguous":
            self._ambiguous.append((start, end))
            return
        self._segments.append((start, end))
        self.labels.append(label)
        self.rows.append(where)

    def rows_out_of_range(self, duration_seconds: float | None) -> list[str]:
        last = math.inf if duration_seconds is None else duration_seconds + _ROUNDING_SECONDS
        return [row for row, (start, end) in zip(self.rows, self._segments, strict=True) if start < 0 or end > last]


@dataclass(frozen=True)
class Predicted:
    segments: np.ndarray
    scores: np.ndarray
    labels: list[str]


@dataclass(frozen=True)
class Annotations:
    path: Path
    videos: dict[str, VideoTruth]
    taxonomy: list[Any] = field(default_factory=list)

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
            raise AbnError(f"{self.path} has no {name} videos. It has: {', '.join(sorted(filter(None, present)))}.")
        return {video: truth for video, truth in self.videos.items() if truth.subset == name}

    def select(self, subset: str, under_class: str | None) -> dict[str, VideoTruth]:
        return (self.under_class(under_class) if under_class else self).subset(subset)

    def under_class(self, node_name: str) -> "Annotations":
        """The videos whose actions all lie under one node of the class tree."""
        try:  # not keyed by id, as ActivityNet's own tree uses one id twice
            nodes = [(node["nodeId"], node["parentId"], tidy(node["nodeName"])) for node in self.taxonomy]
            chosen = {node for node in nodes if node[2].lower() == tidy(node_name).lower()}
            while children := {node for node in nodes if node[1] in {each[0] for each in chosen}} - chosen:
                chosen |= children
        except (KeyError, TypeError, AttributeError):
            raise AbnError(f"{self.path}: each taxonomy entry needs nodeId, nodeName and parentId.") from None
        if not chosen:
            raise AbnError(f"{self.path} has no class {node_name!r} in its taxonomy. Check the spelling.")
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


def without_video_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if (dot + suffix).lower() in VIDEO_SUFFIXES else name


def _spellings(name: str) -> list[str]:
    """From the most exact to the loosest."""
    exact = tidy(name).replace("\\", "/")
    bare = without_video_suffix(exact)
    base = PureWindowsPath(bare).name
    return [exact, bare, base, re.sub("^v_", "", base), re.sub("^v_", "", base).casefold()]


def match_names(wanted: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Pairs video names one to one, across `v_` prefixes, extensions, folders and case. Exact pairs go first."""
    left, right = ({name: _spellings(name) for name in names} for names in (wanted, available))
    pairs = {}
    for looseness in range(len(_spellings(""))):
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, names in enumerate((left, right)):
            for name, spellings in names.items():
                groups[spellings[looseness]][side].append(name)
        for ours, theirs in groups.values():
            if ours and theirs:
                if len(ours) + len(theirs) > 2:
                    raise AbnError(
                        f"Cannot tell which of {name_some(ours)} is {name_some(theirs)}. Use the same names."
                    )
                pairs[ours[0]] = theirs[0]
                del left[ours[0]], right[theirs[0]]
    return pairs
