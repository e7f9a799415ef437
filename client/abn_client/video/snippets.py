"""Picks the frames that the model needs, by time, and packs them into groups of snippets."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from abn_client.video.pixels import Resizer
from abn_client.video.reader import ShownFrame
from abn_core.config import ExtractorConfig
from abn_core.stages import Arrays, frame_shapes

# Containers round timestamps to a millisecond, so a frame due exactly at a sample may be stamped just after it.
_ROUNDING_SECONDS = 0.002


@dataclass(frozen=True)
class Group:
    """One item of a batch: the snippets that share a detection."""

    inputs: Arrays
    snippets: int  # fewer than the tensors hold only at the end of the video


@dataclass(frozen=True, order=True)
class _Sample:
    """One picture of a group's tensors."""

    seconds: float  # from the group's start
    tensor: str
    place: tuple[int, ...]


def _group_samples(extractor: ExtractorConfig) -> list[_Sample]:
    """In order of time."""
    sampling, shapes, group = extractor.sampling, frame_shapes(extractor), extractor.group_snippets
    offsets, rate = sampling.frame_offsets_seconds, sampling.snippets_per_second
    # The moment that stands for the whole group: a frame of its middle snippet, which is decoded anyway.
    key_seconds = group // 2 / rate + offsets[len(offsets) // 2]
    if extractor.has_key_frames:
        key_seconds = offsets[0] + (group + round(sampling.span_snippets)) // 2 / rate
        slots = range(extractor.backbone_frames)
        gaps = [(slot - len(slots) // 2) * sampling.frame_gap_seconds for slot in slots]
        samples = [_Sample(key_seconds + gap, "frames", (0, slot)) for slot, gap in enumerate(gaps)]
    else:
        places = itertools.product(range(group), range(len(offsets)))
        samples = [_Sample(snippet / rate + offsets[slot], "frames", (snippet, slot)) for snippet, slot in places]
    if "motion_frames" in shapes:
        samples += [_Sample(offsets[0] + at / rate, "motion_frames", (at,)) for at in range(shapes["motion_frames"][0])]
    if "detector_frame" in shapes:
        samples.append(_Sample(key_seconds, "detector_frame", ()))
    return sorted(replace(each, seconds=each.seconds + _ROUNDING_SECONDS) for each in samples)


class SnippetSampler:
    def __init__(self, extractor: ExtractorConfig) -> None:
        self._rate, self._group = extractor.sampling.snippets_per_second, extractor.group_snippets
        self._group_seconds = self._group / self._rate
        self._shapes, self._samples = frame_shapes(extractor), _group_samples(extractor)
        phases = sorted({round(each.seconds % self._group_seconds, 9) for each in self._samples})
        self._phases = [*phases, phases[0] + self._group_seconds]
        self._resizers = {
            name: Resizer(shape[1], shape[2], is_grey=True)
            if name == "motion_frames"
            else Resizer(shape[-3], shape[-2])
            for name, shape in self._shapes.items()
        }

    def is_wanted(self, start_seconds: float, end_seconds: float) -> bool:
        """Whether any sample falls in this span; it errs towards yes."""
        phase = (start_seconds - 1e-6) % self._group_seconds
        wait_seconds = self._phases[bisect.bisect_left(self._phases, phase)] - phase
        return start_seconds < 0.5 / self._rate or wait_seconds <= end_seconds - start_seconds + 2e-6

    def snippet_count(self, duration_seconds: float) -> int:
        return max(1, math.floor(duration_seconds * self._rate + 0.5))

    def _due(self) -> Iterator[tuple[float, int, int]]:
        """Every sample's time, its group and its number there: in time order, also where groups overlap."""

        def times(number: int) -> Iterator[tuple[float, int, int]]:
            seconds = self._samples[number].seconds
            return ((index * self._group / self._rate + seconds, index, number) for index in itertools.count())

        return heapq.merge(*map(times, range(len(self._samples))))

    def groups(self, frames: Iterable[ShownFrame]) -> Iterator[Group]:
        """Each sample takes the frame on screen at its time; the first and last frames stand in beyond the ends."""
        due = self._due()
        seconds, index, number = next(due)
        filling: dict[int, Arrays] = {}
        for shown in frames:
            total = self.snippet_count(shown.end_seconds) if shown.is_last else math.inf
            images: Arrays = {}
            while shown.is_last or seconds < shown.end_seconds:
                sample, is_complete = self._samples[number], number == len(self._samples) - 1
                if index * self._group < total:
                    if index not in filling:
                        filling[index] = {name: np.empty(shape, np.uint8) for name, shape in self._shapes.items()}
                    if sample.tensor not in images:
                        images[sample.tensor] = self._resizers[sample.tensor](shown.frame)
                    filling[index][sample.tensor][sample.place] = images[sample.tensor]
                    if is_complete:
                        yield Group(filling.pop(index), int(min(self._group, total - index * self._group)))
                elif is_complete:
                    return
                seconds, index, number = next(due)
