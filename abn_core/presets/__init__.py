"""Recipes: a preset by name, or a user's TOML file that changes one."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from abn_core.config import ExtractorConfig, ModelConfig, Positive
from abn_core.errors import AbnError, UsageError
from abn_core.limits import MAX_SETTINGS_FILE_BYTES
from abn_core.support.settings import Settings, added, merged
from abn_core.support.text_files import read_text

_FOLDER = Path(__file__).parent
_MAX_BASES = 8


class TrainingConfig(Settings):
    goal: Literal["proposals", "events"] = added(
        "proposals", description="`events` picks the epoch by mAP and calibrates; `proposals` picks it by recall"
    )
    epochs: int = Field(10, ge=1, description="Passes over the training windows")
    batch_windows: int = Field(16, ge=1, le=4096, description="Windows in a batch, over all processes")
    learning_rate: Positive = Field(1e-3, description="Of AdamW")
    weight_decay: float = Field(0.0, ge=0, description="Of AdamW")
    schedule: Literal["constant", "cosine"] = Field("constant", description="`cosine` also warms up")
    average_weights: bool = Field(False, description="Validates and saves a moving average of the weights")
    stretch: float = Field(1.0, ge=1, le=4, description="Above 1, windows shift and stretch by up to this factor")
    channel_dropout: float = Field(0.0, ge=0, lt=1, description="Of standardised features, for a whole window")
    rebalance_videos: bool = Field(False, description="Drops videos that are all action, and repeats short actions")
    validation_share: float = Field(0.15, gt=0, lt=1, description="Of the videos, held out if none is for validation")
    try_pretrained: bool = added(False, description="With few labels, starts from the shipped head if folds favour it")
    seed: int = Field(0, ge=0, description="For the weights and the order of windows")


class Recipe(Settings):
    """The network's sections stay plain tables until the features have been seen."""

    auto: bool = Field(False, description="Sizes the time axis, the head and the epochs from the data")
    vocabulary: str | None = Field(None, description="A file of object words; the shipped list has about 290")
    extractor: ExtractorConfig | None = None
    fusion: dict[str, Any] | None = None
    boundary: dict[str, Any] = {}
    time_axis: dict[str, Any] = {}
    decoding: dict[str, Any] = {}
    training: dict[str, Any] = {}


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def _beside(location: Any, file: Path) -> Any:
    """A relative path in a recipe starts from the recipe's folder; a hub name or URL stays as it is."""
    is_local = isinstance(location, str) and (file.parent / Path(location).expanduser()).exists()
    return str((file.parent / Path(location).expanduser()).resolve()) if is_local else location


def _read_tables(name: str, folder: Path, depth: int) -> dict[str, Any]:
    is_preset = name in preset_names()
    path = _FOLDER / f"{name}.toml" if is_preset else folder / name
    if not path.is_file():
        raise UsageError(f"{name!r} is neither a file nor a preset. The presets are {', '.join(preset_names())}.")
    if depth > _MAX_BASES:
        raise AbnError(f"{path}: `base` goes round in a circle. End the chain with a preset.")
    try:
        tables = tomllib.loads(read_text(path, MAX_SETTINGS_FILE_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise AbnError(f"{path} is not valid TOML: {error}.") from None
    if "vocabulary" in tables:
        tables["vocabulary"] = _beside(tables["vocabulary"], path)
    extractor = tables.get("extractor")
    for key, part in extractor.items() if isinstance(extractor, dict) else ():
        if part is False:
            extractor[key] = None  # type: ignore[index]
        elif isinstance(part, dict) and "weights" in part:
            part["weights"] = _beside(part["weights"], path)
            part.setdefault("revision", None)  # the base's revision belongs to the base's weights
    if tables.get("fusion") is False:
        tables["fusion"] = None
    base = tables.pop("base", None if is_preset else "auto")
    return merged(_read_tables(str(base), path.parent, depth + 1), tables) if base is not None else tables


def load_recipe(name: str) -> Recipe:
    return Recipe.parse(_read_tables(name, Path(), 0), name)


def extractor_only(name: str) -> ModelConfig:
    extractor = load_recipe(name).extractor
    if extractor is None:
        raise UsageError(f"{name} has no extractor: it trains on features that you already have.")
    return ModelConfig(extractor=extractor)
