"""Optical flow from plain tensor operations, so that it exports and compiles with the backbone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from abn_core.model.tensors import constant

MOTION_CHANNELS = 24
SPEED_CHANNELS = [4, 9]  # flow against the background, and change of brightness
VERTICAL_CHANNELS = [1, 3]  # that flow, down and up
# Where each channel goes when the picture is flipped left to right, and when it is played backwards.
MIRRORED_CHANNELS = [2, 1, 0, 3, 4, 7, 6, 5, 8, 9, 10, 11, 18, 17, 16, 19, 14, 13, 12, 15, 21, 20, 22, 23]
REVERSED_CHANNELS = [2, 3, 0, 1, 4, 7, 8, 5, 6, 9, 10, 11, 14, 15, 12, 13, 18, 19, 16, 17, 20, 21, 22, 23]
_COARSEST_PIXELS = 14
_ITERATIONS = 2
_DAMPING = 2e-4  # holds flow still where there is less texture than sensor noise


def grey(frames: Tensor) -> Tensor:
    """[N, H, W, 3] grey levels to [N, 1, H, W] in 0..1."""
    luma = constant((0.299 / 255, 0.587 / 255, 0.114 / 255), frames.device)
    return F.conv2d(frames.float().permute(0, 3, 1, 2), luma.view(1, 3, 1, 1))


def _window_mean(maps: Tensor) -> Tensor:
    channels = int(maps.shape[1])
    box = constant((1 / 25,) * 25 * channels, maps.device).view(channels, 1, 5, 5)
    return F.conv2d(maps, box, padding=2, groups=channels)


def _gradients(image: Tensor) -> Tensor:
    kernels = constant((0, 0, 0, -0.5, 0, 0.5, 0, 0, 0, 0, -0.5, 0, 0, 0, 0, 0, 0.5, 0), image.device).view(2, 1, 3, 3)
    return F.conv2d(F.pad(image, (1, 1, 1, 1), mode="replicate"), kernels)


def _warped(image: Tensor, flow: Tensor) -> Tensor:
    side = int(image.shape[-1])
    axis = (torch.arange(side, device=image.device, dtype=torch.float32) + 0.5) * (2 / side) - 1
    grid = torch.stack([axis.expand(side, side), axis[:, None].expand(side, side)], dim=-1)
    return F.grid_sample(
        image, grid + flow.permute(0, 2, 3, 1) * (2 / side), padding_mode="border", align_corners=False
    )


def optical_flow(first: Tensor, second: Tensor) -> Tensor:
    """Pyramidal Lucas-Kanade between square [N, 1, S, S] images: [N, 2, S, S], pixels right and down."""
    side = int(first.shape[-1])
    if side >= 2 * _COARSEST_PIXELS and side % 2 == 0:
        coarse = optical_flow(F.avg_pool2d(first, 2), F.avg_pool2d(second, 2))
        flow = 2 * F.interpolate(coarse, scale_factor=2.0, mode="bilinear")
    else:
        flow = torch.cat([first, first], dim=1) * 0
    gradient = _gradients(first)
    dx, dy = gradient[:, :1], gradient[:, 1:]
    xx, xy, yy = _window_mean(torch.cat([dx * dx, dx * dy, dy * dy], dim=1)).split(1, dim=1)
    xx, yy = xx + _DAMPING, yy + _DAMPING
    determinant = xx * yy - xy * xy
    for _ in range(_ITERATIONS):
        along_x, along_y = _window_mean(gradient * (first - _warped(second, flow))).split(1, dim=1)
        step = torch.cat([yy * along_x - xy * along_y, xx * along_y - xy * along_x], dim=1) / determinant
        flow = _window_mean(flow + step.clamp(-2, 2))
    return flow


def _length(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(dim=1, keepdim=True) + 1e-8).sqrt()


def _camera_flow(flow: Tensor, texture: Tensor) -> Tensor:
    """The geometric median of the flow: what most of the textured scene does."""
    weight = texture
    for _ in range(4):
        centre = (flow * weight).sum(dim=(2, 3), keepdim=True) / (weight.sum(dim=(2, 3), keepdim=True) + 1e-6)
        weight = texture / (_length(flow - centre) + 0.1)
    return centre


def motion_map(first_frames: Tensor, last_frames: Tensor, cells: int) -> Tensor:
    """What moved in each map cell: [N, MOTION_CHANNELS, cells, cells], never negative, in percent of the frame."""
    first, second = F.avg_pool2d(grey(first_frames), 2), F.avg_pool2d(grey(last_frames), 2)
    side = int(first.shape[-1])
    flow = optical_flow(first, second)
    gradient = _length(_gradients(first))
    texture = gradient / (gradient + 0.01)
    own_flow = (flow - _camera_flow(flow, texture)) * texture * (100 / side)
    change = (second - first).abs()
    unexplained = (_warped(second, flow) - first).abs()
    flow = flow * texture * (100 / side)
    channels = [F.relu(own_flow), F.relu(-own_flow), _length(own_flow), F.relu(flow), F.relu(-flow)]
    channels += [10 * change, (20 * change - 0.6).clamp(0, 1), 10 * unexplained]
    pooled = F.avg_pool2d(torch.cat(channels, dim=1), side // cells)[:, :, :cells, :cells]
    # Weighted by place, so that the mean over the map still tells which side moved.
    across = (torch.arange(cells, device=pooled.device, dtype=torch.float32) + 0.5) / cells
    directions, speed, down = pooled[:, :4], pooled[:, 4:5], across[:, None]
    sides = [directions * across**2, directions * (1 - across) ** 2]
    sides += [speed * ramp**2 for ramp in (across, 1 - across, down, 1 - down)]
    return torch.cat([pooled, *sides], dim=1)
