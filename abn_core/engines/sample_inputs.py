"""Inputs for tracing and parity checks. Noise would leave a detector blind and fp16 untested, so these are a photo."""

import math

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image

from abn_core.stages import Arrays, StageSpec, TensorSpec


def _views(tensor: TensorSpec, batch: int, random: np.random.Generator) -> np.ndarray:
    """Each item is another crop of a portrait that ships with matplotlib, panning from frame to frame."""
    is_grey = tensor.shape[-1] != 3
    *leading, height, width = tensor.shape if is_grey else tensor.shape[:-1]
    with Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False))) as file:
        photo = file.convert("L" if is_grey else "RGB")
    views = []
    for _ in range(batch):
        start, end = random.uniform(0, 0.2, (2, 2))
        for left, top in np.linspace(start, end, math.prod(leading)):
            box = np.array([left, top, left + 0.8, top + 0.8]) * (photo.size * 2)
            views.append(np.asarray(photo.resize((width, height), box=tuple(box))))
    return np.stack(views).reshape(batch, *tensor.shape)


def sample_inputs(spec: StageSpec, batch: int, upstream: Arrays, seed: int = 0) -> Arrays:
    """Takes from `upstream` what earlier stages produced, and makes up the rest."""
    random, inputs = np.random.default_rng(seed), {}
    for tensor in spec.inputs:
        shape = (batch, *tensor.shape)
        if tensor.name in upstream:
            values = upstream[tensor.name][np.arange(batch) % len(upstream[tensor.name])]
        elif tensor.name == "features" and "feature" in upstream:
            rows = upstream["feature"].reshape(-1, tensor.shape[-1])
            values = rows[np.sort(random.integers(len(rows), size=shape[:2]))]
        elif tensor.dtype == "uint8":
            values = _views(tensor, batch, random)
        elif tensor.name.endswith("_scores"):
            values = random.random(shape) > 0.5
        elif tensor.name == "token_ids":
            values = random.integers(1, 20, shape)
        elif tensor.name == "time_scale":
            values = random.uniform(0.1, 1, shape) * [1, 60]
        else:
            values = random.standard_normal(shape)
        inputs[tensor.name] = np.ascontiguousarray(values, tensor.dtype)
    return inputs
