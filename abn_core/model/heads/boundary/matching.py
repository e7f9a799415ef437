"""BMN's matching layer and the Conv3d after it, as one factored operation.

The dense form samples every cell's bins and then applies the Conv3d. Both are linear, so the weights can go first,
once a snippet instead of once a cell. What is left is, for each duration, a correlation along time, which a
discrete Fourier transform turns into small matrix products.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from abn_core.model.heads.boundary.targets import valid_cells

POINTS_PER_BIN = 3


def _sample_points(steps: int, durations: int, bins: int) -> np.ndarray:
    """[start, duration, bin, point]. The order of operations is BMN's, as rounding decides points at exactly -1."""
    start = np.arange(steps, dtype=np.float64)[:, None, None]
    duration = np.arange(durations, dtype=np.float64)[:, None]
    low, high = start - (duration + 1) / 2, start + duration + (duration + 1) / 2
    points = low + (high - low) / (bins * POINTS_PER_BIN - 1) * np.arange(bins * POINTS_PER_BIN)
    return points.reshape(steps, durations, bins, POINTS_PER_BIN)


@lru_cache(maxsize=4)
def _operators(steps: int, durations: int, bins: int) -> dict[str, np.ndarray]:
    period = steps + durations // 2 + 2  # long enough that no tap of a valid cell wraps onto a snippet
    points = _sample_points(steps, durations, bins)
    offsets = points[0]
    below = np.floor(offsets).astype(int)
    kernels = np.zeros((durations, bins, period))
    duration_index, bin_index, _ = np.indices(offsets.shape)
    for tap, weight in ((below, 1 - (offsets - below)), (below + 1, offsets - below)):
        np.add.at(kernels, (duration_index, bin_index, tap % period), weight / POINTS_PER_BIN)
    spectrum = np.conj(np.fft.rfft(kernels)).transpose(2, 0, 1)
    frequencies = np.arange(len(spectrum))
    angles = 2 * np.pi * frequencies[:, None] * np.arange(steps) / period
    forward = np.stack([np.cos(angles), -np.sin(angles)], axis=1)  # [frequency, real or imaginary, step]
    counts = np.where((frequencies == 0) | (2 * frequencies == period), 1, 2)[:, None, None]
    operators = {
        "to_spectrum": forward.reshape(-1, steps),
        "mixing": np.block([[spectrum.real, -spectrum.imag], [spectrum.imag, spectrum.real]]),
        "from_spectrum": (forward * counts / period).reshape(-1, steps).T,
        # BMN gives a point in (-1, 0) wholly to snippet 0, where interpolation would give it only 1 + point.
        "first_snippet_extra": np.where((points > -1) & (points < 0), -points, 0).mean(axis=-1).reshape(-1, bins),
        "valid": valid_cells(steps, durations)[..., None],
    }
    return {name: np.ascontiguousarray(array, np.float32) for name, array in operators.items()}


class FactoredMatching(nn.Module):
    to_spectrum: Tensor
    mixing: Tensor
    from_spectrum: Tensor
    first_snippet_extra: Tensor
    valid: Tensor

    def __init__(self, input_width: int, output_width: int, steps: int, durations: int, bins: int) -> None:
        super().__init__()
        self.steps, self.durations, self.bins, self.output_width = steps, durations, bins, output_width
        bound = 1 / math.sqrt(input_width * bins)
        self.weight = nn.Parameter(torch.empty(input_width, bins * output_width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(output_width).uniform_(-bound, bound))
        for name, array in _operators(steps, durations, bins).items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def forward(self, sequence: Tensor) -> Tensor:
        """[batch, step, input] to [batch, start, duration, output]. Invalid cells hold the bias, as in BMN."""
        frequencies, width = int(self.mixing.shape[0]), self.output_width
        # Sums of sines cancel, which reduced precision would not survive.
        with torch.autocast(sequence.device.type, enabled=False):
            sequence = sequence.float()
            spectrum = self.to_spectrum @ sequence  # [batch, 2 * frequency, input]
            projected = (spectrum @ self.weight).reshape(-1, frequencies, 2 * self.bins, width)
            mixed = (self.mixing @ projected).reshape(-1, 2 * frequencies, self.durations * width)
            cells = (self.from_spectrum @ mixed).reshape(-1, self.steps, self.durations, width)
            first_snippet = (sequence[:, 0] @ self.weight).reshape(-1, self.bins, width)
            extra = (self.first_snippet_extra @ first_snippet).reshape(-1, self.steps, self.durations, width)
            return torch.addcmul(self.bias, cells + extra, self.valid)
