"""Tensor helpers in forms that export to ONNX and record into CUDA graphs."""

from functools import cache

import torch
from torch import Tensor


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, because a copy from the host cannot happen while a CUDA graph is being recorded."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """rows[n, indices[n]] for [N, K, C] rows."""
    return rows.gather(1, indices[..., None].expand(-1, -1, int(rows.shape[-1])))


def in_groups(rows: Tensor, size: int) -> Tensor:
    """[N * size, ...] to [N, size, ...]."""
    return rows.reshape(-1, size, *map(int, rows.shape[1:]))


def repeated(rows: Tensor, times: int) -> Tensor:
    """[N, ...] to [N * times, ...], with each row's copies side by side."""
    return rows if times == 1 else torch.stack([rows] * times, dim=1).flatten(0, 1)
