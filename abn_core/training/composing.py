"""Makes untrimmed videos out of trimmed clips, and disguises real ones, all in feature space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from abn_core.model.fusion import Streams
from abn_core.model.motion import MIRRORED_CHANNELS
from abn_core.model.network import Network

_APPEARANCE_STREAMS = ("environment", "agents")
_QUIET_SHARE, _ABRUPT_SHARE = 0.03, 0.01


@dataclass(frozen=True)
class Footage:
    streams: Streams
    segments_snippets: np.ndarray

    def __len__(self) -> int:
        return len(self.streams["environment"])


def _log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _any_of(sources: Sequence[Streams], random: np.random.Generator) -> Streams:
    return sources[int(random.integers(len(sources)))]


class Composer:
    """Works on prepared streams, whose rows are [appearance sketch | standardised log motion]."""

    def __init__(self, network: Network, clips: Sequence[Streams], scenes: Sequence[Streams]) -> None:
        assert network.config.fusion
        self._clips, self._scenes, self._cut = clips, scenes, network.config.fusion.sketch_width
        self._standardisers = {name: network.fusion.standardisers[name] for name in _APPEARANCE_STREAMS}
        motion = torch.cat([each["environment"][:, self._cut :] for each in scenes])
        motion = motion[motion.mean(dim=1).argsort()]
        no_motion = self._standardisers["environment"](
            torch.zeros(1, network.config.inputs.environment, device=network.device)
        )
        self._no_motion = no_motion[:, self._cut :].cpu()
        self._quiet, self._abrupt = (
            motion[: 1 + int(len(motion) * _QUIET_SHARE)],
            motion[-1 - int(len(motion) * _ABRUPT_SHARE) :],
        )

    def _played(self, source: Streams, snippets: int, random: np.random.Generator) -> Streams:
        """Forwards and backwards for as long as needed, so that there is never a cut."""
        period = max(1, 2 * len(source["environment"]) - 2)
        phase = (random.integers(period) + np.arange(snippets)) % period
        return {name: value[np.minimum(phase, period - phase)] for name, value in source.items()}

    def _still(
        self, source: Streams, row: int, snippets: int, offset: Tensor | None, random: np.random.Generator
    ) -> Streams:
        """One moment held under sensor noise. With `offset`, the people have left, which changes its look."""
        held = {name: value[[row] * snippets] for name, value in source.items()}
        noise, share = _log_uniform(random, 0.01, 0.25), random.random()
        quiet = self._quiet[random.integers(len(self._quiet), size=1 if random.random() < 0.5 else snippets)]
        quiet = torch.lerp(self._no_motion, quiet, share if random.random() < 0.8 else 0.0)
        for name in _APPEARANCE_STREAMS:
            appearance = held[name][..., : self._cut]
            appearance += noise * torch.randn_like(appearance) + (0 if offset is None else offset)
            held[name][..., self._cut :] = quiet[:, None] if name == "agents" else quiet
        if offset is not None:
            held["agent_scores"] *= 0
        return held

    def nothing_happens(self, snippets: int, random: np.random.Generator) -> Footage:
        source = _any_of(self._scenes, random)
        offset = 0.5 * torch.randn(self._cut) if random.random() < 0.7 else None
        return Footage(
            self._still(source, int(random.integers(len(source["environment"]))), snippets, offset, random),
            np.zeros((0, 2)),
        )

    def spliced(self, snippets: int, random: np.random.Generator) -> Footage:
        """Actions that start and stop in one scene, people who come and go, or an edited sequence of scenes."""
        style = random.choice(["pauses", "visits", "edited"], p=[0.35, 0.4, 0.25])
        typical = _log_uniform(random, max(4, snippets / 10), max(5, snippets / 1.5))
        pause, offset = typical * _log_uniform(random, 0.15, 2), random.uniform(0.3, 0.9) * torch.randn(self._cut)
        source = _any_of(self._clips, random)
        parts: list[Streams] = []
        segments, at, room = [], 0, self._still(source, 0, 1, offset, random)
        while at < 2 * snippets:
            source = _any_of(self._clips, random) if style == "edited" else source
            action = self._played(source, max(3, round(typical * random.lognormal(0, 0.4))), random)
            segments.append((at, at + len(action["environment"])))
            rest = max(2, round(pause * random.lognormal(0, 0.4)))
            if style == "visits":
                for name in _APPEARANCE_STREAMS:  # each visitor looks different
                    action[name][..., : self._cut] += 0.3 * torch.randn(self._cut)
                parts += [action, self._still(room, 0, rest, torch.zeros(self._cut), random)]
            elif style == "pauses" or random.random() < 0.4:
                parts += [action, self._still(action, -1, rest, None, random)]
            else:
                parts += [action]
            if style == "edited":
                action["environment"][0, self._cut :] = self._abrupt[random.integers(len(self._abrupt))]
            at = sum(len(part["environment"]) for part in parts)
        first = int(random.integers(at - snippets + 1))
        streams = {name: torch.cat([part[name] for part in parts])[first : first + snippets] for name in parts[0]}
        return Footage(streams, np.clip(np.array(segments, float) - first, 0, snippets))

    def disguised(self, streams: Streams, random: np.random.Generator) -> Streams:
        """The same changes over time in another-looking scene, so that the network cannot lean on knowing a room."""
        cut, streams = self._cut, {name: value.clone() for name, value in streams.items()}
        is_foreign, is_mirrored = random.random() < 0.7, random.random() < 0.5
        order, signs = torch.randperm(cut), torch.randn(cut).sign()
        gain, speed = _log_uniform(random, 0.7, 1.4), random.normal(0, 0.4)
        for name in _APPEARANCE_STREAMS:
            appearance, motion = streams[name][..., :cut], streams[name][..., cut:]
            appearance.copy_(gain * (appearance[..., order] * signs if is_foreign else appearance))
            motion.copy_((motion[..., MIRRORED_CHANNELS] if is_mirrored else motion) + speed)
        if random.random() < 0.15:
            streams["agent_scores"] *= 0
        return streams
