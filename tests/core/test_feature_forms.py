"""Features as other programs store them."""

import pickle

import numpy as np
import pytest
import torch

from abn_core.errors import FeatureError
from abn_core.formats.features import find_features

VALUES = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
CROPS = VALUES[:, None] + np.linspace(-1, 1, 10, dtype=np.float32)[:, None]


def as_video_features(path):
    flow = np.concatenate([VALUES[:, 2:], VALUES[:1, 2:]])
    for ending, array in (("rgb", VALUES[:, :2]), ("flow", flow), ("fps", 25.0), ("timestamps_ms", np.arange(7))):
        np.save(f"{path}_{ending}.npy", array)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez_compressed(path, VALUES),
        lambda path: np.savez(path, feats=VALUES, fps=25),
        lambda path: torch.save(torch.from_numpy(VALUES), f"{path}.pt"),
        lambda path: torch.save({"features": torch.from_numpy(VALUES).double(), "fps": 25}, f"{path}.pth"),
        lambda path: np.save(path, CROPS),
        lambda path: np.save(path, CROPS.transpose(1, 0, 2)),
        as_video_features,
    ],
)
def test_every_form_gives_the_same_table(save, tmp_path):
    save(tmp_path / "my_video")
    ((name, source),) = find_features(tmp_path).items()
    assert name == "my_video"
    np.testing.assert_allclose(source.read()["environment"], VALUES, atol=1e-6)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path, trap: path.with_suffix(".pkl").write_bytes(pickle.dumps(trap)), "is a pickle.*numpy.save"),
        (lambda path, trap: torch.save(trap, f"{path}.pt"), "is a pickle"),
        (lambda path, trap: np.savez(path, np.array([trap], object)), "not a plain numeric array"),
        (lambda path, _: np.savez(path, a=VALUES, b=VALUES), "holds a, b"),
        (lambda path, _: path.with_suffix(".npz").write_bytes(b"PK"), "cut short"),
        (lambda path, _: np.save(path, np.zeros((7, 3, 4))), r"shape \[7, 3, 4\]"),
    ],
)
def test_what_is_unsafe_or_unclear_is_refused(save, message, tmp_path):
    save(tmp_path / "a", Trap(tmp_path / "ran"))
    with pytest.raises(FeatureError, match=message):
        find_features(tmp_path)["a"].read()
    assert not (tmp_path / "ran").exists()
