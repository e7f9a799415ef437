"""Turns a decoded frame into upright standard-range RGB, whatever its size, depth or colour coding."""

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, ColorTrc, VideoReformatter

_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT601_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_KNEE = 0.8
_UNSPECIFIED_MATRIX = 2
_HD_LINES = 720


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """From the display matrix: whether to swap the axes, and the direction of rows and columns after that."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = a x + c y, y' = b x + d y
    if abs(b) > abs(a):
        return True, -1 if b < 0 else 1, -1 if c < 0 else 1
    return False, -1 if d < 0 else 1, -1 if a < 0 else 1


def display_size(frame: av.VideoFrame, pixel_aspect: float) -> tuple[float, float]:
    """Height and width as a player shows them."""
    height, width = float(frame.height), frame.width * pixel_aspect
    return (width, height) if _orientation(frame)[0] else (height, width)


def _tone_mapped(signal: np.ndarray, transfer: int) -> np.ndarray:
    """PQ or HLG code values in 0..1 to the grey levels that a standard screen would show."""
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / 78.84375)
        nits = 10000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene * (scene @ _BT2020_LUMA)[..., None] ** 0.2
    light = np.maximum(nits / _REFERENCE_WHITE_NITS @ _BT2020_TO_BT709.T, 0)
    light = np.where(light > _KNEE, _KNEE + (1 - _KNEE) * np.tanh((light - _KNEE) / (1 - _KNEE)), light)
    return (255 * light ** (1 / 2.4) + 0.5).astype(np.uint8)


class Resizer:
    """Squeezes the whole picture into one size, so that nobody at its edge is cropped away."""

    def __init__(self, height_pixels: int, width_pixels: int, is_grey: bool = False) -> None:
        self._size, self._is_grey = (height_pixels, width_pixels), is_grey
        self._reformatter = VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        swaps, row_step, column_step = _orientation(frame)
        height, width = self._size[::-1] if swaps else self._size
        is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
        is_untagged_hd = frame.colorspace == _UNSPECIFIED_MATRIX and min(frame.height, frame.width) >= _HD_LINES
        image = self._reformatter.reformat(
            frame,
            width,
            height,
            "rgb48le" if is_hdr else "gray" if self._is_grey else "rgb24",
            src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,  # as players assume
            dst_color_range=ColorRange.JPEG if self._is_grey else None,
            interpolation="AREA",
            threads=1,
        ).to_ndarray()
        if is_hdr:
            image = _tone_mapped(image.astype(np.float32) / 65535, frame.color_trc)
            image = np.rint(image @ _BT601_LUMA).astype(np.uint8) if self._is_grey else image
        return (image.swapaxes(0, 1) if swaps else image)[::row_step, ::column_step]
