"""A checkpoint folder: `config.json`, and the trained weights in `model.safetensors`."""

from pathlib import Path

from abn_core.config import ModelConfig
from abn_core.errors import AbnError
from abn_core.limits import MAX_SETTINGS_FILE_BYTES
from abn_core.support.text_files import read_json

CONFIG_FILE, WEIGHTS_FILE = CHECKPOINT_FILES = ("config.json", "model.safetensors")
STARTER = Path(__file__).parents[1] / "data" / "starter"


def read_config(checkpoint: Path) -> ModelConfig:
    path = checkpoint / CONFIG_FILE
    if not path.is_file():
        raise AbnError(f"{checkpoint} is not a checkpoint: it has no {CONFIG_FILE}. Give the folder that `fit` wrote.")
    config = ModelConfig.parse(read_json(path, MAX_SETTINGS_FILE_BYTES), path)
    if config.network is None:
        raise AbnError(f"{path} describes no trained network. Give the folder that `fit` wrote.")
    return config


def refuse_existing_model(output: Path) -> None:
    """A model is replaced only by a better epoch of its own run. Hugging Face models use the same file names."""
    if any((output / name).exists() for name in CHECKPOINT_FILES):
        raise AbnError(f"{output} already holds a model. Choose another --output.")


def named_checkpoint(path: Path) -> Path:
    """`starter` means the shipped model, unless a folder has that name."""
    return STARTER if path == Path("starter") and not path.exists() else path
