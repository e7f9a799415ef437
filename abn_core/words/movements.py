"""Words for a body's movement, which no still frame shows. They are judged on optical flow instead."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from abn_core.calibration import chance_of
from abn_core.motion_channels import DOWN, MOTION_FLOOR, SPEED, UP
from abn_core.words.products import dot_products

FALL_WEIGHTS = Path(__file__).parents[1] / "data" / "falls-1.safetensors"
MOVEMENTS = ("fall", "down", "up")

_PERSON = (
    r"(?:(?:an?|the) )?(?:(?:old|elderly|young) )?"
    r"(?:person|people|some(?:one|body)|(?:wo)?m[ae]n|lady|child|kid|boy|girl|patient|resident|worker|s?he) "
    r"(?:(?:who|is|are|has) )*"
)
_VERBS = {
    "fall": r"(?:f[ae]ll|fallen|collaps|trip|stumbl|faint)(?:e?s?|p?ed|p?ing)",
    "down": r"(?:sit|sits|sitting|sat|lie|lies|lying|lay|lays|laying|bends?|bending|kneels?|kneeling) down"
    r"|(?:bends?|bending) over|crouch(?:es|ing)?(?: down)?|(?:takes?|taking) a seat",
    "up": r"(?:stands?|standing|stood|gets?|getting|got|sits?|sitting) up|rises?|rising",
}
# Only what says where or which way may follow, so "falling leaves" and "falls asleep" are left to their looks.
_PLACE = r"(?: (?:down|over|off|out|on|onto|to|from|in|into|at|back|backwards?|forwards?|sideways|and)\b.*| ?\(.*)?"
_PHRASES = {name: re.compile(f"(?:{_PERSON}|an? )?(?:{verbs}){_PLACE}[.!]?") for name, verbs in _VERBS.items()}

_WINDOW_SECONDS = (0.7, 1.0, 1.4, 2.0, 2.8)
_PLACES_PER_LENGTH = 4
# In lengths of the segment: two bins before it, four inside and two after.
_BIN_EDGES = np.array([-1, -0.5, 0, 0.25, 0.5, 0.75, 1, 1.5, 2])
_ONE_WAY_SHARE, _ONE_WAY_SOFTNESS = 0.35, 0.06  # of all flow
_SLOWEST_FLOW = 0.04
_ONE_WAY_CHANCE = 0.7  # flow tells down from up, but not sitting down from bending down
_LOOK_BACK_SECONDS, _NOBODY_SHARE = 2.0, 0.25  # the detector often loses a person who is on the floor


def movement_of(phrase: str) -> str | None:
    """`phrase` is in lower case."""
    return next((name for name, pattern in _PHRASES.items() if pattern.fullmatch(phrase)), None)


def movement_windows(first_snippet: int, last_snippet: int, snippets_per_second: float) -> np.ndarray:
    """[n, 2] ranges of snippets. They lie on the video's own grid, whatever part of it is asked for."""
    windows = []
    for seconds in _WINDOW_SECONDS:
        length = max(2, round(seconds * snippets_per_second))
        stride = max(1, round(length / _PLACES_PER_LENGTH))
        starts = np.arange(first_snippet + -first_snippet % stride, last_snippet - length + 1, stride)
        windows.append(np.stack([starts, starts + length], axis=1))
    return np.concatenate(windows)


def _totals(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros((1, *rows.shape[1:])), rows.cumsum(axis=0, dtype=np.float64)])


def _binned(totals: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """[n, bins, channels] means. Past either end of the video, its edge stands in."""
    edges, snippets = np.floor(windows[:, :1] + np.diff(windows) * _BIN_EDGES + 0.5), len(totals) - 1
    firsts = edges[:, :-1].clip(0, snippets - 1).astype(int)
    lasts = edges[:, 1:].clip(firsts + 1, snippets).astype(int)
    return (totals[lasts] - totals[firsts]).astype(np.float32) / (lasts - firsts)[..., None].astype(np.float32)


@cache
def _fall_weights() -> dict[str, np.ndarray]:
    return safetensors.numpy.load_file(FALL_WEIGHTS)


class Movements:
    """Over one video's [snippets, channels] of motion. Windows are [n, 2] ranges of those snippets."""

    def __init__(self, motion: np.ndarray, has_person: np.ndarray | None, snippets_per_second: float) -> None:
        motion, self._rate = motion.astype(np.float32), snippets_per_second
        self._logarithms = _totals(np.log(np.maximum(motion, 0) + MOTION_FLOOR))
        self._flow = _totals(np.stack([motion[:, DOWN] - motion[:, UP], motion[:, SPEED]], axis=1))
        self._persons = _totals(np.ones(len(motion)) if has_person is None else has_person)

    def fall_inputs(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the recogniser reads: [n, bins, channels] of motion, and [n, 1] of length, both as logarithms."""
        return _binned(self._logarithms, windows), np.log(np.diff(windows) / self._rate).astype(np.float32)

    def _fall(self, windows: np.ndarray) -> np.ndarray:
        weights, (motion, lengths) = _fall_weights(), self.fall_inputs(windows)
        hidden = dot_products(motion.reshape(-1, len(weights["motion"])), weights["motion"].T)
        hidden = np.maximum(hidden + lengths * weights["length"] + weights["bias"], 0)
        chances = chance_of(np.vecdot(hidden, weights["output"]) + weights["output_bias"])
        return chances * (np.diff(windows)[:, 0] <= 2 * _WINDOW_SECONDS[-1] * self._rate)  # it saw none longer

    def _one_way(self, windows: np.ndarray, sign: int) -> np.ndarray:
        """Most of the flow goes one way, from the window's start to its end and no further."""
        bins = _binned(self._flow, windows)
        net, speed = sign * bins[..., 0], bins[:, 2:6, 1].mean(axis=1)
        inside = net[:, 2:6].mean(axis=1)
        is_one_way = chance_of((inside / (speed + MOTION_FLOOR) - _ONE_WAY_SHARE) / _ONE_WAY_SOFTNESS)
        step_at_edges = np.minimum(net[:, 2], net[:, 5]) - np.maximum(net[:, 1], net[:, 6]).clip(min=0)
        is_whole = chance_of(8 * step_at_edges / np.maximum(inside, 1e-6))
        return _ONE_WAY_CHANCE * is_one_way * is_whole * speed**2 / (speed**2 + _SLOWEST_FLOW**2)

    def chances(self, movement: str, windows: np.ndarray) -> np.ndarray:
        earlier = np.maximum(0, windows[:, 0] - round(_LOOK_BACK_SECONDS * self._rate))
        presence = np.where(self._persons[windows[:, 1]] > self._persons[earlier], 1, _NOBODY_SHARE)
        if movement == "up":
            return presence * self._one_way(windows, -1)
        fall = self._fall(windows)
        return presence * (fall if movement == "fall" else (1 - fall) * self._one_way(windows, 1))
