"""Recipes: a preset by name, or a user's TOML file that changes one."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from abn_core.config import ExtractorConfig, ModelConfig, Positive, Settings, merged
from abn_core.errors import AbnError, UsageError
from abn_core.limits import MAX_SETTINGS_FILE_BYTES
from abn_core.support.text_files import read_text

_FOLDER = Path(__file__).parent
_MAX_BASES = 8


class TrainingConfig(Settings):
    epochs: Annotated[int, Field(ge=1)] = 10
    batch_windows: Annotated[int, Field(ge=1, le=4096)] = 16
    learning_rate: Positive = 1e-3
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    schedule: Literal["constant", "cosine"] = "constant"
    average_weights: bool = False
    stretch: Annotated[float, Field(ge=1, le=4)] = 1.0  # above 1, windows shift and stretch by up to this factor
    channel_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0  # of standardised features, for a whole window
    rebalance_videos: bool = False  # the ABN paper's augmentation
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    seed: Annotated[int, Field(ge=0)] = 0


class Recipe(Settings):
    """The network's sections stay plain tables until the features have been seen."""

    auto: bool = False
    vocabulary: str | None = None  # a file of object words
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
