"""Trains the small network that recognises a fall in optical flow, for words that name one."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abn_core.errors import AbnError
from abn_core.motion_channels import MIRRORED_CHANNELS, MOTION_CHANNELS, REVERSED_CHANNELS
from abn_core.proposals.segments import temporal_iou
from abn_core.support.atomic import write_bytes
from abn_core.training.corpus import Video
from abn_core.words.movements import Movements, movement_of, movement_windows

_VIEWS_OF_A_FALL_SET = 30  # for each of its videos; any other video gives one
_WINDOWS_PER_VIEW, _NEAR_FALL_WINDOWS, _NEAR_FALL_SECONDS = 20, 8, 0.25
_GAIN, _CHANNEL_GAIN, _SLOWEST = 0.5, 0.15, 2.0  # the first two are deviations of a logarithm
_REVERSED_SHARE, _CUT_SHARE = 0.15, 0.3
_WIDTH, _STEPS, _BATCH, _WHITENING_FLOOR = 64, 2000, 128, 0.01

Examples = tuple[np.ndarray, np.ndarray, np.ndarray]  # the two inputs, and the wanted chances


def _falls(video: Video) -> np.ndarray:
    """In snippets."""
    segments, labels = video.actions()
    is_fall = np.array([movement_of(label.lower()) == "fall" for label in labels], bool)
    return segments[is_fall] * video.timeline.snippets_per_second


def _view(motion: np.ndarray, falls: np.ndarray, rate: float, random: np.random.Generator) -> Examples:
    """From another distance and side, at another speed, and at times backwards or cut short as a live source is."""
    slowness = _SLOWEST ** random.uniform(-0.5, 1)
    motion = motion * random.lognormal(0, _GAIN) * random.lognormal(0, _CHANNEL_GAIN, MOTION_CHANNELS) / slowness
    if random.random() < 0.5:
        motion = motion[:, MIRRORED_CHANNELS]
    if len(falls) and random.random() < _CUT_SHARE:
        motion = motion[: int(falls[-1, 1] + rate * random.uniform(0, 0.6))]
    windows = random.permutation(movement_windows(0, len(motion), rate))[:_WINDOWS_PER_VIEW]
    near = falls.repeat(_NEAR_FALL_WINDOWS, axis=0)
    near = np.sort(near + random.normal(0, _NEAR_FALL_SECONDS * rate, near.shape)).clip(0, len(motion))
    windows = np.concatenate([windows, near[np.diff(near)[:, 0] > _NEAR_FALL_SECONDS * rate]])
    wanted = ((temporal_iou(windows, falls).max(axis=1, initial=0) - 0.2) / 0.5).clip(0, 1)
    if random.random() < _REVERSED_SHARE:  # getting up, however quickly, is no fall
        motion, windows, wanted = motion[::-1, REVERSED_CHANNELS], len(motion) - windows[:, ::-1], 0 * wanted
    return *Movements(motion, None, rate / slowness).fall_inputs(windows), wanted


def _examples(sets: Sequence[Sequence[Video]], random: np.random.Generator) -> Iterator[Examples]:
    for videos in sets:
        views = _VIEWS_OF_A_FALL_SET if any(len(_falls(video)) for video in videos) else 1
        for video in videos:
            motion = video.source.read()["environment"][:, -MOTION_CHANNELS:].astype(np.float32)
            for _ in range(views):
                yield _view(motion, _falls(video), video.timeline.snippets_per_second, random)


def _trained(inputs: Tensor, wanted: Tensor) -> tuple[nn.Linear, nn.Linear]:
    hidden, output = nn.Linear(inputs.shape[1], _WIDTH), nn.Linear(_WIDTH, 1)
    network = nn.Sequential(nn.Dropout(0.2), hidden, nn.ReLU(), output)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=_STEPS)
    for batch in torch.randint(len(inputs), (_STEPS, _BATCH)):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(network(inputs[batch])[:, 0], wanted[batch]).backward()
        optimizer.step()
        schedule.step()
    return hidden, output


def train_fall_recogniser(sets: Sequence[Sequence[Video]], output: Path, seed: int = 0) -> None:
    """Whatever is not labelled as a fall is taken to be none."""
    if not any(len(_falls(video)) for videos in sets for video in videos):
        raise AbnError("No training video has a segment that is labelled as a fall. Check the data.")
    torch.manual_seed(seed)
    columns = zip(*_examples(sets, np.random.default_rng(seed)), strict=True)
    motion, lengths, wanted = (torch.from_numpy(np.concatenate(each)).float() for each in columns)
    mean, (variances, axes) = motion.mean(dim=(0, 1)), torch.linalg.eigh(motion.flatten(0, 1).T.cov())
    whitening = axes * (variances + _WHITENING_FLOOR).rsqrt() @ axes.T
    hidden, last = _trained(torch.cat([((motion - mean) @ whitening).flatten(1), lengths], dim=1), wanted)
    # The whitening goes into the first layer, so that the client has only two products to make.
    by_bin = whitening @ hidden.weight[:, :-1].T.reshape(-1, MOTION_CHANNELS, _WIDTH)  # [bins, channels, width]
    weights = {
        "motion": by_bin.flatten(0, 1),
        "length": hidden.weight[:, -1],
        "bias": hidden.bias - (mean @ by_bin).sum(dim=0),
        "output": last.weight[0],
        "output_bias": last.bias,
    }
    write_bytes(output, safetensors.torch.save({name: each.detach().clone() for name, each in weights.items()}))
