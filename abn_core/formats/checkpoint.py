"""A checkpoint folder: `config.json`, the trained weights in `model.safetensors`, and what they were trained on."""

import math
from pathlib import Path
from typing import Self

from abn_core.config import ModelConfig
from abn_core.errors import ModelError, OutputError, errors_as
from abn_core.limits import MAX_SETTINGS_FILE_BYTES
from abn_core.support.digests import digest, file_digest
from abn_core.support.settings import FORMAT_VERSION, Settings
from abn_core.support.text_files import read_json

CONFIG_FILE, WEIGHTS_FILE = CHECKPOINT_FILES = ("config.json", "model.safetensors")
SPLIT_FILE = "split.json"
STARTER = Path(__file__).parents[1] / "data" / "starter"


class Split(Settings):
    """The videos behind a model: each one's name, as `extract` and `infer` key it, and its seconds."""

    format_version: int = FORMAT_VERSION
    training: dict[str, float]
    validation: dict[str, float] = {}  # these chose the epoch
    median_action_seconds: float

    def trained_on(self, name: str, seconds: float) -> bool:
        """A namesake of another length is another video."""
        known = self.training.get(name, self.training.get(digest(name)))
        return known is not None and math.isclose(known, seconds, rel_tol=0.05, abs_tol=0.2)

    def without_names(self) -> Self:
        """For a server to hand out: it still recognises a training video, but names none."""
        training = {digest(name): seconds for name, seconds in self.training.items()}
        return self.model_copy(update={"training": training, "validation": {}})


def read_split(checkpoint: Path) -> Split | None:
    """None for an imported model, and for one from a release that recorded none."""
    path = checkpoint / SPLIT_FILE
    return Split.parse(read_json(path), path) if path.exists() else None


def is_checkpoint(folder: Path) -> bool:
    return all((folder / name).is_file() for name in CHECKPOINT_FILES)


def checkpoint_digest(checkpoint: Path) -> str:
    return digest(*(file_digest(checkpoint / name) for name in CHECKPOINT_FILES))


@errors_as(ModelError)
def read_config(checkpoint: Path) -> ModelConfig:
    path = checkpoint / CONFIG_FILE
    if not path.is_file():
        raise ModelError(
            f"{checkpoint} is not a checkpoint: it has no {CONFIG_FILE}. Give the folder that `fit` wrote."
        )
    config = ModelConfig.parse(read_json(path, MAX_SETTINGS_FILE_BYTES), path)
    if config.network is None:
        raise ModelError(f"{path} describes no trained network. Give the folder that `fit` wrote.")
    return config


def refuse_existing_model(output: Path) -> None:
    """A model is replaced only by a better epoch of its own run. Hugging Face models use the same file names."""
    if any((output / name).exists() for name in CHECKPOINT_FILES):
        raise OutputError(f"{output} already holds a model. Choose another --output.")


def named_checkpoint(path: Path) -> Path:
    """`starter` means the shipped model, unless a folder has that name."""
    return STARTER if path == Path("starter") and not path.exists() else path
