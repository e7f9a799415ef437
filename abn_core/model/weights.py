"""Loads published and stored weights, without running code from them."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from abn_core.config import Pretrained
from abn_core.errors import ModelError, first_line, name_some
from abn_core.support.cache_folder import cache_directory
from abn_core.support.digests import digest


def from_hub(model_class: Any, source: Pretrained, unused: str | None = None) -> Any:
    """A transformers model by hub name or folder. Weights whose names hold `unused` may be missing."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    options = {"revision": source.revision, "trust_remote_code": False, "dtype": torch.float32}
    try:
        model, report = model_class.from_pretrained(source.weights, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"Cannot load {source.weights}: {first_line(error)} Check the name, or give a folder that holds the model."
        ) from None
    if missing := sorted(key for key in report["missing_keys"] if not (unused and unused in key)):
        raise ModelError(f"{source.weights} has no weights for {name_some(missing, 3)}. Name a complete model.")
    return model.eval()


def read_weights_file(location: str | Path) -> Any:
    """A safetensors or PyTorch file, by path or URL. A pickle may hold tensors and NumPy numbers, never code."""
    path = Path(location)
    if str(location).startswith(("https://", "http://")):
        path = cache_directory() / f"{digest(str(location))}{path.suffix}"
        try:
            if not path.exists():
                torch.hub.download_url_to_file(str(location), str(path))
        except OSError as error:
            raise ModelError(
                f"Cannot download {location}: {first_line(error)}. Set `weights` to a local copy."
            ) from None
    if not path.is_file():
        raise ModelError(f"{path} is not a file. Check the path.")
    scalar = np.float64(0).__reduce__()[0]
    numbers: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    numbers += [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(numbers):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} is not a checkpoint, or holds Python objects that could run code. Save its state_dict alone."
        ) from None
    except (RuntimeError, EOFError, OSError, LookupError, ValueError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path} is cut short or is not a checkpoint ({first_line(error)}). Copy it again.") from None


def load_every_key(module: nn.Module, weights: Mapping[str, Tensor], origin: str | Path) -> None:
    """Loads `weights` only if they match `module` key for key and shape for shape, and are finite."""
    expected = module.state_dict()
    shared = [key for key in expected if key in weights]
    problems = {
        "lacks": [key for key in expected if key not in weights and not key.endswith("num_batches_tracked")],
        "has the unknown keys": [key for key in weights if key not in expected],
        "has the wrong shape for": [
            f"{key} ({list(weights[key].shape)}, expected {list(expected[key].shape)})"
            for key in shared
            if weights[key].shape != expected[key].shape
        ],
        "has NaN or infinite values in": [key for key in shared if not weights[key].isfinite().all()],
    }
    for problem, keys in problems.items():
        if keys:
            raise ModelError(f"{origin} {problem} {name_some(keys, 3)}. It does not fit this model's configuration.")
    module.load_state_dict(weights, strict=False)
