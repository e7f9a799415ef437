"""Optical flow from plain tensor operations, so that it exports and compiles like the other graphs.

Pictures are [N, side, side], and every filter is a product with a small matrix. Convolutions would need a channel
axis, and CPU engines vectorise along that: with one or two channels they run several times slower.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_COARSEST_PIXELS = 14
_WINDOW_PIXELS = 5
_ITERATIONS = 2
_MEDIAN_ITERATIONS = 4
_MAX_STEP_PIXELS = 2
_DAMPING = 2e-4  # holds flow still where there is less texture than sensor noise

Flow = tuple[Tensor, Tensor]  # pixels right, and pixels down


def _window_mean(side: int) -> np.ndarray:
    distance = np.abs(np.arange(side)[:, None] - np.arange(side))
    return (distance <= _WINDOW_PIXELS // 2) / _WINDOW_PIXELS


def _central_difference(side: int) -> np.ndarray:
    at = np.arange(side)
    return (np.eye(side)[np.minimum(at + 1, side - 1)] - np.eye(side)[np.maximum(at - 1, 0)]) / 2


def _block_mean(side: int, blocks: int) -> np.ndarray:
    block_pixels = side // blocks
    return (np.arange(side) // block_pixels == np.arange(blocks)[:, None]) / block_pixels


def _bilinear_doubling(side: int) -> np.ndarray:
    positions = np.clip((np.arange(2 * side) + 0.5) / 2 - 0.5, 0, side - 1)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(side)), 0)


@cache
def _matrix(make: Callable[..., np.ndarray], device: torch.device, *sizes: int) -> Tensor:
    return torch.tensor(make(*sizes), dtype=torch.float32, device=device)


def _filtered(pictures: Tensor, make: Callable[..., np.ndarray], *sizes: int) -> Tensor:
    """Applies one filter down the columns and along the rows."""
    matrix = _matrix(make, pictures.device, int(pictures.shape[-1]), *sizes)
    return matrix @ (pictures @ matrix.T)


def _gradients(pictures: Tensor) -> tuple[Tensor, Tensor]:
    matrix = _matrix(_central_difference, pictures.device, int(pictures.shape[-1]))
    return pictures @ matrix.T, matrix @ pictures


def _warped(pictures: Tensor, flow: Flow) -> Tensor:
    side = int(pictures.shape[-1])
    centres = (torch.arange(side, device=pictures.device, dtype=torch.float32) + 0.5) * (2 / side) - 1
    across = centres + flow[0] * (2 / side)
    down = centres[:, None] + flow[1] * (2 / side)
    grid = torch.stack([across, down], dim=-1)  # [N, side, side, 2]
    return F.grid_sample(pictures[:, None], grid, padding_mode="border", align_corners=False).squeeze(1)


def optical_flow(first: Tensor, second: Tensor) -> Flow:
    """Pyramidal Lucas-Kanade between grey pictures in 0..1."""
    side = int(first.shape[-1])
    if side >= 2 * _COARSEST_PIXELS and side % 2 == 0:
        coarse = optical_flow(_filtered(first, _block_mean, side // 2), _filtered(second, _block_mean, side // 2))
        right, down = (2 * _filtered(each, _bilinear_doubling) for each in coarse)
    else:
        right = down = torch.zeros_like(first)
    dx, dy = _gradients(first)
    xx = _filtered(dx * dx, _window_mean) + _DAMPING
    xy = _filtered(dx * dy, _window_mean)
    yy = _filtered(dy * dy, _window_mean) + _DAMPING
    determinant = xx * yy - xy * xy
    for _ in range(_ITERATIONS):
        residual = first - _warped(second, (right, down))
        along_x = _filtered(dx * residual, _window_mean)
        along_y = _filtered(dy * residual, _window_mean)
        step_right = (yy * along_x - xy * along_y) / determinant
        step_down = (xx * along_y - xy * along_x) / determinant
        right = _filtered(right + step_right.clamp(-_MAX_STEP_PIXELS, _MAX_STEP_PIXELS), _window_mean)
        down = _filtered(down + step_down.clamp(-_MAX_STEP_PIXELS, _MAX_STEP_PIXELS), _window_mean)
    return right, down


def _length(right: Tensor, down: Tensor) -> Tensor:
    return (right * right + down * down + 1e-8).sqrt()


def _total(pictures: Tensor) -> Tensor:
    return pictures.sum(dim=(1, 2), keepdim=True)


def _camera_flow(flow: Flow, texture: Tensor) -> Flow:
    """The geometric median of the flow: what most of the textured scene does."""
    right, down = flow
    weight = texture
    for _ in range(_MEDIAN_ITERATIONS):
        total_weight = _total(weight) + 1e-6
        centre_right = _total(right * weight) / total_weight
        centre_down = _total(down * weight) / total_weight
        weight = texture / (_length(right - centre_right, down - centre_down) + 0.1)
    return centre_right, centre_down


def _directions(right: Tensor, down: Tensor) -> list[Tensor]:
    return [F.relu(right), F.relu(down), F.relu(-right), F.relu(-down)]


def motion_map(first: Tensor, second: Tensor, cells: int) -> Tensor:
    """What moved in each map cell: [N, MOTION_CHANNELS, cells, cells], never negative, in percent of the frame."""
    right, down = optical_flow(first, second)
    gradient = _length(*_gradients(first))
    texture = gradient / (gradient + 0.01)
    percent = texture * (100 / int(first.shape[-1]))  # flow means little where there is no texture
    camera_right, camera_down = _camera_flow((right, down), texture)
    own_right = (right - camera_right) * percent
    own_down = (down - camera_down) * percent
    change = (second - first).abs()
    unexplained = (_warped(second, (right, down)) - first).abs()
    pictures = [*_directions(own_right, own_down), _length(own_right, own_down)]
    pictures += _directions(right * percent, down * percent)
    pictures += [10 * change, (20 * change - 0.6).clamp(0, 1), 10 * unexplained]
    pooled = torch.stack([_filtered(each, _block_mean, cells) for each in pictures], dim=1)  # [N, 12, cells, cells]

    # Weighted by place, so that the mean over the map still tells which side moved.
    across = (torch.arange(cells, device=pooled.device, dtype=torch.float32) + 0.5) / cells
    downwards = across[:, None]
    directions, speed = pooled[:, :4], pooled[:, 4:5]
    sides = [directions * across**2, directions * (1 - across) ** 2]
    sides += [speed * ramp**2 for ramp in (across, 1 - across, downwards, 1 - downwards)]
    return torch.cat([pooled, *sides], dim=1)
