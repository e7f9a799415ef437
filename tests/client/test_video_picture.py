"""The model must see the picture that a player shows."""

from fractions import Fraction

import av
import numpy as np
import pytest

from abn_client.video.pixels import Resizer
from support.footage import write_video
from support.reading import read


def marked(height, width):
    image = np.full((height, width, 3), 30, np.uint8)
    image[: height // 4, : width // 8] = (230, 40, 40)
    return image


def marked_corner(image):
    corners = {"top left": (2, 1), "top right": (2, -2), "bottom left": (-3, 1), "bottom right": (-3, -2)}
    return [name for name, at in corners.items() if image[at][0] > 150]


@pytest.mark.parametrize(
    ("degrees", "is_mirrored", "corner"),
    [
        (0, False, "top left"),
        (90, False, "bottom left"),
        (180, False, "bottom right"),
        (-90, False, "top right"),
        (0, True, "top right"),
    ],
)
def test_phone_rotation(degrees, is_mirrored, corner, tmp_path):
    frames = [(index / 30, marked(64, 96)) for index in range(6)]
    path = write_video(
        tmp_path / "phone.mov", frames, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    assert marked_corner(read(path)[0][0]) == [corner]


@pytest.mark.parametrize(
    ("height", "width", "aspect"), [(40, 400, 1), (320, 90, 1), (75, 101, 1), (64, 64, Fraction(16, 9))]
)
def test_nothing_is_cropped_from_any_shape(height, width, aspect, tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)

    frames = [(index / 30, marked(height, width)) for index in range(6)]
    assert marked_corner(
        read(write_video(tmp_path / "shape.mp4", frames, pix_fmt="yuv444p", prepare=prepare))[0][0]
    ) == ["top left"]


def pq(nits):
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def coded_signal(colour, transfer):
    """A standard-range colour as BT.2408 maps it into HDR."""
    if transfer == 1:
        return colour
    light = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]) @ colour**2.4 * 203
    scene = light / 1000 * (light / 1000 @ [0.2627, 0.678, 0.0593]) ** (-1 / 6)
    hlg = np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )
    return pq(light) if transfer == 16 else hlg


@pytest.mark.parametrize(
    ("matrix", "is_full_range", "transfer", "bits"),
    [(6, False, 1, 8), (1, False, 1, 8), (1, True, 1, 8), (1, False, 1, 10), (9, False, 16, 10), (9, False, 18, 10)],
    ids=["601", "709", "full range", "ten-bit", "PQ", "HLG"],
)
def test_colour_coding(matrix, is_full_range, transfer, bits, tmp_path):
    colour = np.array([200, 120, 60])
    red, blue = {6: (0.299, 0.114), 1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}[matrix]
    signal = coded_signal(colour / 255, transfer)
    luma = signal @ [red, 1 - red - blue, blue]
    planes = np.array([luma, (signal[2] - luma) / (2 - 2 * blue), (signal[0] - luma) / (2 - 2 * red)])
    codes = (planes * 255 + [0, 128, 128] if is_full_range else planes * [219, 224, 224] + [16, 128, 128]) * 2 ** (
        bits - 8
    )
    pix_fmt, tags = (
        "yuv444p" + "10le" * (bits == 10),
        {"colorspace": matrix, "color_range": 1 + is_full_range, "color_trc": transfer},
    )

    def tagged(target):
        for name, value in tags.items():
            setattr(target, name, value)
        return target

    def frame():
        made = av.VideoFrame(64, 64, pix_fmt)
        for plane, code in zip(made.planes, codes, strict=True):
            plane.update(
                np.full(plane.buffer_size // (1 + (bits > 8)), round(code), np.uint16 if bits > 8 else np.uint8)
            )
        return tagged(made)

    path = write_video(
        tmp_path / "colour.mkv",
        [(i / 30, frame()) for i in range(4)],
        pix_fmt=pix_fmt,
        prepare=lambda s: tagged(s.codec_context),
    )
    np.testing.assert_allclose(read(path)[0][0, 20, 20], colour, atol=3)


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj420p", "yuv420p10le", "rgb24"])
def test_grey_frames_have_the_brightness_of_colour_ones(pix_fmt):
    frame = av.VideoFrame.from_ndarray(marked(64, 96), "rgb24").reformat(format=pix_fmt)
    grey, colour = Resizer(16, 16, is_grey=True)(frame), Resizer(16, 16)(frame)
    np.testing.assert_allclose(grey[[1, 9], [0, 9]], colour[[1, 9], [0, 9]] @ [0.299, 0.587, 0.114], atol=3)
