"""Picks the frames that the model needs, by time, and packs them into groups of snippets."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from abn_client.video.pixels import Resizer
from abn_client.video.reader import ShownFrame
from abn_core.config import ExtractorConfig
from abn_core.stages import Arrays

# Containers round timestamps to a millisecond, so a frame due exactly at a sample may be stamped just after it.
_ROUNDING_SECONDS = 0.002


@dataclass(frozen=True)
class Group:
    """One item of a batch: the snippets that share a detection."""

    inputs: Arrays
    snippets: int  # fewer than the tensors hold only at the end of the video


class SnippetSampler:
    def __init__(self, extractor: ExtractorConfig) -> None:
        self._rate = extractor.sampling.snippets_per_second
        self._offsets_seconds = [each + _ROUNDING_SECONDS for each in extractor.sampling.frame_offsets_seconds]
        self._group, side = extractor.group_snippets, extractor.backbone.frame_pixels
        self._frames_shape = (self._group, len(self._offsets_seconds), side, side, 3)
        self._resize = Resizer(side, side)
        detector = extractor.detector
        self._resize_for_detector = Resizer(detector.height_pixels, detector.width_pixels) if detector else None

    def is_wanted(self, start_seconds: float, end_seconds: float) -> bool:
        """Whether any sample falls in this span; it errs towards yes."""
        return start_seconds < 0.5 / self._rate or any(
            math.ceil((start_seconds - offset) * self._rate - 1e-6) <= (end_seconds - offset) * self._rate + 1e-6
            for offset in self._offsets_seconds
        )

    def snippet_count(self, duration_seconds: float) -> int:
        return max(1, math.floor(duration_seconds * self._rate + 0.5))

    def _samples(self, slot: int) -> Iterator[tuple[float, int, int]]:
        return ((snippet / self._rate + self._offsets_seconds[slot], snippet, slot) for snippet in itertools.count())

    def groups(self, frames: Iterable[ShownFrame]) -> Iterator[Group]:
        """Each sample takes the frame on screen at its time; the first and last frames stand in beyond the ends."""
        slots = len(self._offsets_seconds)
        samples = heapq.merge(*map(self._samples, range(slots)))  # in time order, also where snippets overlap
        seconds, snippet, slot = next(samples)
        filling: dict[int, Arrays] = {}
        for shown in frames:
            total = self.snippet_count(shown.end_seconds) if shown.is_last else math.inf
            image = None
            while shown.is_last or seconds < shown.end_seconds:
                index, place = divmod(snippet, self._group)
                is_complete = place == self._group - 1 and slot == slots - 1
                if index * self._group < total:
                    if index not in filling:
                        filling[index] = {"frames": np.empty(self._frames_shape, np.uint8)}
                    image = self._resize(shown.frame) if image is None else image
                    filling[index]["frames"][place, slot] = image
                    if self._resize_for_detector and (place, slot) == (self._group // 2, slots // 2):
                        filling[index]["detector_frame"] = self._resize_for_detector(shown.frame)
                    if is_complete:
                        yield Group(filling.pop(index), int(min(self._group, total - index * self._group)))
                elif is_complete:
                    return
                seconds, snippet, slot = next(samples)
