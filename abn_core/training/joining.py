"""Training windows over clips that are joined end to end, each at its own speed and in its own disguise.

A head that learns from these cannot tell where a video begins or how long it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from abn_core.config import NetworkConfig
from abn_core.model.fusion import Streams
from abn_core.model.heads import Actions
from abn_core.presets import TrainingConfig
from abn_core.proposals.windows import Window, plan_levels
from abn_core.training.batches import Sample, SampleMaker, named_actions, snippets_under, with_channels_dropped
from abn_core.training.corpus import FeatureLoader, Video
from abn_core.training.disguises import add_cut, disguised

_OPENING_SHARE, _CLOSING_SHARE = 0.25, 0.15  # of windows that begin with a video, and of videos that end a window
_SHORT_CLIPS_FACTOR = 2  # on both: a model of clips that fit in one window will mostly meet them whole and alone
_COARSE_LEVEL_SHARE = 0.1  # the fewest windows that a coarser level gets, beside the finest
_SAMPLED_VIDEOS, _USED_SLOT_SHARE = 50, 0.05


@dataclass(frozen=True)
class _Piece:
    streams: Streams
    resampling: torch.Tensor  # [its steps, snippets]
    actions: Actions  # in steps of the whole window


def _slots_in_use(videos: Sequence[Video], loader: FeatureLoader) -> int:
    """Fusing the agents is most of a training step, and an empty slot costs as much as a person."""
    sampled = videos[:: len(videos) // _SAMPLED_VIDEOS + 1]
    is_filled = torch.cat([loader.prepared(video)["agent_scores"] > 0 for video in sampled])  # [snippets, slots]
    return max(1, int((is_filled.float().mean(dim=0) > _USED_SLOT_SHARE).sum()))


class JoinedWindows:
    def __init__(
        self, videos: Sequence[Video], loader: FeatureLoader, network: NetworkConfig, training: TrainingConfig
    ) -> None:
        self._videos, self._loader, self._network, self._training = videos, loader, network, training
        self._actions = {video.name: named_actions(video, network.classes) for video in videos}
        self._seconds = np.array([video.timeline.duration_seconds for video in videos])
        are_short = np.median(self._seconds) < network.boundary.window_steps * network.time_axis.step_seconds
        factor = _SHORT_CLIPS_FACTOR if are_short else 1
        self._opening_share, self._closing_share = factor * _OPENING_SHARE, factor * _CLOSING_SHARE
        self._motion_scales = loader.motion_scales
        self._agent_slots = _slots_in_use(videos, loader) if "agents" in network.stream_names else 0

    def _first_clip(self, level: Window, random: np.random.Generator) -> tuple[Video, float]:
        """And where in it the window begins: at any moment of the footage alike, or with the video itself."""
        video = self._videos[random.choice(len(self._videos), p=self._seconds / self._seconds.sum())]
        seconds = video.timeline.duration_seconds
        opens = random.random() < self._opening_share * min(1, 2 * level.end_seconds / seconds)
        return video, 0.0 if opens else random.uniform(0, seconds)

    def _piece(
        self, video: Video, window: Window, first_step: int, speed: float, random: np.random.Generator
    ) -> _Piece:
        streams, resampling = snippets_under(self._loader.prepared(video), video.timeline, window, snippets_per_step=1)
        for name in streams.keys() & {"agents", "agent_scores"}:
            streams[name] = streams[name][:, : self._agent_slots]
        whole_window = Window(window.start_seconds - first_step * window.step_seconds, window.step_seconds, 0)
        actions = self._actions[video.name].in_steps_of(whole_window)
        return _Piece(disguised(streams, self._motion_scales, speed, random), resampling, actions)

    def _pieces(self, level: Window, random: np.random.Generator) -> list[_Piece]:
        pieces, filled_steps = list[_Piece](), 0
        video, start_seconds = self._first_clip(level, random)
        while True:
            speed = self._training.stretch ** random.uniform(-1, 1)
            step_seconds = speed * level.step_seconds
            steps_left = max(1, math.floor((video.timeline.duration_seconds - start_seconds) / step_seconds))
            window = Window(start_seconds, step_seconds, min(steps_left, level.steps - filled_steps))
            pieces.append(self._piece(video, window, filled_steps, speed, random))
            filled_steps += window.steps
            if filled_steps == level.steps or random.random() < self._closing_share:
                return pieces
            video, start_seconds = self._videos[int(random.integers(len(self._videos)))], 0.0

    def make(self, level: Window, random: np.random.Generator) -> Sample:
        pieces = self._pieces(level, random)
        streams = {name: torch.cat([piece.streams[name] for piece in pieces]) for name in pieces[0].streams}
        resampling = torch.block_diag(*(piece.resampling for piece in pieces))
        resampling = F.pad(resampling, (0, 0, 0, level.steps - len(resampling)))  # blank, as past a video's end
        actions = Actions(
            np.concatenate([piece.actions.segments for piece in pieces]),
            np.concatenate([piece.actions.classes for piece in pieces]),
            np.concatenate([piece.actions.ambiguous for piece in pieces]),
        )
        sample = Sample(streams, resampling, level.time_scale, self._network.head.targets(actions))
        if not self._motion_scales:  # nothing is known of these channels, so dropping some is their only disguise
            return with_channels_dropped(sample, self._loader.standardised_streams, self._training.channel_dropout)
        for join in np.cumsum([piece.resampling.shape[1] for piece in pieces])[:-1]:
            add_cut([streams[name] for name in self._motion_scales], int(join), random)
        return sample

    def samples(self, count: int) -> list[SampleMaker]:
        """About `count`, shared among the levels as it takes to cover the footage."""
        levels = [next(level) for level in plan_levels(self._seconds.max(), self._network)]
        shares = np.maximum([levels[0].end_seconds / level.end_seconds for level in levels], _COARSE_LEVEL_SHARE)
        counts = np.maximum(1, np.floor(count * shares / shares.sum())).astype(int)
        return [partial(self.make, level) for level, each in zip(levels, counts, strict=True) for _ in range(each)]
