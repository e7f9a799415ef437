"""Makes untrimmed videos out of trimmed clips, and disguises real ones, all in feature space."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from abn_core.model.fusion import Streams
from abn_core.model.network import Network
from abn_core.motion_channels import MIRRORED_CHANNELS, REVERSED_CHANNELS, SPEED_CHANNELS, VERTICAL_CHANNELS

T = TypeVar("T")

_APPEARANCE_STREAMS = ("environment", "agents")
_QUIET_SHARE, _ABRUPT_SHARE = 0.03, 0.01
_MOTION_NOISE = 0.4
_RUN_SHARE = 0.2
_SCRAMBLED_SHARE = 0.4


@dataclass(frozen=True)
class Footage:
    streams: Streams
    segments_snippets: np.ndarray

    def __len__(self) -> int:
        return len(self.streams["environment"])


def log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def any_of(choices: Sequence[T], random: np.random.Generator) -> T:
    return choices[int(random.integers(len(choices)))]


def _smoothed(rows: np.ndarray, reach: float) -> np.ndarray:
    nearness = np.exp(-(((np.arange(len(rows))[:, None] - np.arange(len(rows))) / reach) ** 2))
    return nearness / nearness.sum(axis=1, keepdims=True) @ rows


def _with_appearance(streams: Streams, cut: int, change: Callable[[Tensor], Tensor]) -> Streams:
    changed = {
        name: torch.cat([change(streams[name][..., :cut]), streams[name][..., cut:]], dim=-1)
        for name in _APPEARANCE_STREAMS
    }
    return streams | changed


def between_key_frames(streams: Streams, cut: int, group_snippets: int) -> Streams:
    """Appearance that glides from one key frame to the next, so that a clip can be played at any speed."""
    snippets = len(streams["environment"])
    neighbours = (torch.arange(snippets)[:, None] + torch.arange(group_snippets) - group_snippets // 2).clamp(
        0, snippets - 1
    )
    return _with_appearance(streams, cut, lambda rows: rows[neighbours].mean(dim=1))


def at_key_frames(streams: Streams, cut: int, group_snippets: float, random: np.random.Generator) -> Streams:
    """Appearance that is held for a group at a time, as the extractor gives it. Its steps then mark no boundary."""
    if group_snippets <= 1:
        return streams
    snippets, phase = len(streams["environment"]), group_snippets * random.random()
    middles = ((np.arange(snippets) + phase) // group_snippets + 0.5) * group_snippets - phase
    keys = middles.astype(int).clip(0, snippets - 1)
    return _with_appearance(streams, cut, lambda rows: rows[keys])


class Composer:
    """Works on prepared streams, whose rows are [appearance sketch | standardised log motion]."""

    def __init__(self, network: Network, clips: Sequence[Streams], scenes: Sequence[Streams]) -> None:
        assert network.config.fusion
        self._clips, self._cut = clips, network.config.fusion.sketch_width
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

    def played(self, source: Streams, snippets: int, random: np.random.Generator) -> Streams:
        """Forwards, and back and forth if more is needed, so that there is never a cut."""
        period, spare = max(1, 2 * len(source["environment"]) - 2), len(source["environment"]) - snippets
        phase = (random.integers(spare + 1 if spare >= 0 else period) + np.arange(snippets)) % period
        return {name: value[np.minimum(phase, period - phase)] for name, value in source.items()}

    def _held(
        self, source: Streams, row: int, snippets: int, offset: Tensor | None, random: np.random.Generator
    ) -> Streams:
        """One moment held under sensor noise. With `offset`, the people have left, which changes its look."""
        held = {name: value[[row] * snippets] for name, value in source.items()}
        noise, share = log_uniform(random, 0.01, 0.25), random.random()
        quiet = self._quiet[random.integers(len(self._quiet), size=1 if random.random() < 0.5 else snippets)]
        quiet = torch.lerp(self._no_motion, quiet, share if random.random() < 0.8 else 0.0)
        for name in _APPEARANCE_STREAMS:
            appearance = held[name][..., : self._cut]
            appearance += noise * torch.randn_like(appearance) + (0 if offset is None else offset)
            held[name][..., self._cut :] = quiet[:, None] if name == "agents" else quiet
        if offset is not None:
            held["agent_scores"] *= 0
        return held

    def still(self, source: Streams, snippets: int, _: float, random: np.random.Generator) -> Footage:
        offset = 0.5 * torch.randn(self._cut) if random.random() < 0.7 else None
        return Footage(
            self._held(source, int(random.integers(len(source["environment"]))), snippets, offset, random),
            np.zeros((0, 2)),
        )

    def _visit(self, action: Streams, random: np.random.Generator) -> Streams:
        """Each visitor looks different, moves about, rests at times, and is not always detected."""
        snippets = len(action["environment"])
        for first, last in itertools.pairwise(
            [0, *np.sort(random.integers(snippets, size=random.integers(5))), snippets]
        ):
            look, calm = random.uniform(0.15, 0.5) * torch.randn(self._cut), random.uniform(0, 0.8) ** 2
            for name in _APPEARANCE_STREAMS:
                action[name][first:last, ..., : self._cut] += look
                action[name][first:last, ..., self._cut :].lerp_(self._no_motion, calm)
            action["agent_scores"][first:last] *= random.random() > 0.15
        return action

    def spliced(self, source: Streams, snippets: int, typical: float, random: np.random.Generator) -> Footage:
        """Actions that start and stop in one scene, people who come and go, or an edited sequence of scenes."""
        style = random.choice(["pauses", "visits", "edited"], p=[0.25, 0.55, 0.2])
        pause, offset = typical * log_uniform(random, 0.15, 2), random.uniform(0.3, 0.9) * torch.randn(self._cut)
        parts: list[Streams] = []
        segments, at, room = [], 0, self._held(source, 0, 1, offset, random)
        while at < 2 * snippets:
            source = any_of(self._clips, random) if style == "edited" else source
            action = self.played(source, max(3, round(typical * random.lognormal(0, 0.4))), random)
            segments.append((at, at + len(action["environment"])))
            rest = max(2, round(pause * random.lognormal(0, 0.4)))
            if style == "visits":
                parts += [self._visit(action, random), self._held(room, 0, rest, torch.zeros(self._cut), random)]
            elif style == "pauses" or random.random() < 0.4:
                parts += [action, self._held(action, -1, rest, None, random)]
            else:
                parts += [action]
            if style == "edited":
                action["environment"][0, self._cut :] = self._abrupt[random.integers(len(self._abrupt))]
            at = sum(len(part["environment"]) for part in parts)
        first = int(random.integers(at - snippets + 1))
        streams = {name: torch.cat([part[name] for part in parts])[first : first + snippets] for name in parts[0]}
        return Footage(streams, np.clip(np.array(segments, float) - first, 0, snippets))

    def burst(self, source: Streams, snippets: int, typical_snippets: float, random: np.random.Generator) -> Footage:
        """A clip whose strongest motion, or strongest rise or fall, is labelled as its action."""
        streams, length = self.played(source, snippets, random), min(0.85 * typical_snippets, 0.8 * snippets)
        channels = any_of([SPEED_CHANNELS, VERTICAL_CHANNELS], random)
        speed = streams["environment"][:, self._cut :][:, channels].exp().mean(dim=1).numpy()
        middle = _smoothed(speed, length / 3).argmax() + 0.5 + length * random.normal(0, 0.12)
        return Footage(streams, np.array([[middle - length / 2, middle + length / 2]]))

    def phases(self, source: Streams, snippets: int, typical_snippets: float, random: np.random.Generator) -> Footage:
        """One scene, labelled as back-to-back actions that meet where it changes most."""
        streams = self.played(source, snippets, random)
        change = np.diff(_smoothed(streams["environment"].numpy(), max(1.0, typical_snippets / 7)), axis=0) ** 2
        parts = (change[:, : self._cut].mean(axis=1), change[:, self._cut :].mean(axis=1))
        novelty = np.pad(
            sum(np.sqrt(each / (each.mean() + 1e-9)) for each in parts) * random.lognormal(0, 0.08, snippets - 1), 1
        )
        peaks = 1 + np.flatnonzero((novelty[1:-1] > novelty[:-2]) & (novelty[1:-1] >= novelty[2:]))
        edges = [0, snippets]
        for peak in peaks[np.argsort(-novelty[peaks] * random.lognormal(0, 0.2, len(peaks)))]:
            if np.abs(np.subtract(edges, peak)).min() > 0.6 * typical_snippets * random.lognormal(0, 0.4):
                edges.append(peak)
        edges.sort()
        # Labellers differ in how finely they divide, so some runs of phases count as one more action.
        runs = [(edges[first], edges[last]) for first in range(len(edges)) for last in range(first + 2, len(edges))[:2]]
        runs = [each for each in runs if random.random() < _RUN_SHARE]
        return Footage(streams, np.array([*itertools.pairwise(edges), *runs], float))

    def reversed(self, streams: Streams) -> Streams:
        streams = {name: value.flip(0) for name, value in streams.items()}
        for name in _APPEARANCE_STREAMS:
            streams[name][..., self._cut :] = streams[name][..., self._cut :][..., REVERSED_CHANNELS]
        return streams

    def _new_look(self, look: Tensor, random: np.random.Generator) -> Callable[[Tensor], Tensor]:
        """A change of appearance that keeps the distances between moments. `look` is the footage's mean."""
        if random.random() < _SCRAMBLED_SHARE:
            order, signs = torch.randperm(self._cut), torch.randn(self._cut).sign()
            return lambda rows: rows[..., order] * signs
        likeness, other = min(1, random.uniform(0, 1.5)), any_of(self._clips, random)["environment"][0, : self._cut]
        return lambda rows: rows + (likeness - 1) * look + (1 - likeness**2) ** 0.5 * other

    def varied(self, streams: Streams, random: np.random.Generator) -> Streams:
        """As in another room, through another camera."""
        cut, streams = self._cut, dict(streams)
        new_look = self._new_look(streams["environment"][:, :cut].mean(dim=0), random)
        is_mirrored, gain = random.random() < 0.5, log_uniform(random, 0.7, 1.4)
        speed, noise = random.normal(0, 0.4), _MOTION_NOISE * random.random()
        for name in _APPEARANCE_STREAMS:
            appearance, motion = streams[name][..., :cut], streams[name][..., cut:]
            motion = (motion[..., MIRRORED_CHANNELS] if is_mirrored else motion) + speed
            motion += noise * (torch.randn_like(motion) + torch.randn(motion.shape[-1]))
            streams[name] = torch.cat([gain * new_look(appearance), motion], dim=-1)
        streams["agent_scores"] = streams["agent_scores"] * (random.random() > 0.15)
        return streams
