"""Writes docs/recipes.md from the settings: `python -m abn_core.presets.reference > docs/recipes.md`."""

import json
from collections import defaultdict
from functools import reduce
from typing import Any

from abn_core.config import (
    BackboneConfig,
    Decoding,
    DetectorConfig,
    FusionConfig,
    Pretrained,
    Sampling,
    TimeAxis,
    head_class,
)
from abn_core.parts import HEADS
from abn_core.presets import Recipe, TrainingConfig, load_recipe
from abn_core.support.settings import Settings

_INTRODUCTION = """# Recipe keys

A [recipe](training.md#your-own-recipe) is a TOML file that changes a preset. `base` names that preset or another
file, and is `auto` unless given. `false` in place of `fusion`, `extractor.detector` or `extractor.clip` leaves that
part out. "Default" holds where no preset sets the key, and "`auto`" is that preset's own value; it also sizes some
keys from the data.

This page is generated: `python -m abn_core.presets.reference > docs/recipes.md`.
"""
_BOUNDS = {
    "minimum": "≥",
    "exclusiveMinimum": ">",
    "maximum": "≤",
    "exclusiveMaximum": "<",
    "multipleOf": "divisible by",
}


def _sections() -> list[tuple[str, str, type[Settings]]]:
    """Each one's name, a note for its heading, and its settings."""
    heads = defaultdict(list)
    for kind in HEADS:
        heads[head_class(kind).settings_class].append(f"`{kind}`")
    return [
        ("", "", Recipe),
        ("extractor.sampling", "", Sampling),
        ("extractor.backbone", "", BackboneConfig),
        ("extractor.detector", "", DetectorConfig),
        ("extractor.clip", ", for objects and labels", Pretrained),
        ("fusion", "", FusionConfig),
        *(("boundary", f", for {', '.join(kinds)}", settings) for settings, kinds in heads.items()),
        ("time_axis", "", TimeAxis),
        ("decoding", "", Decoding),
        ("training", "", TrainingConfig),
    ]


def _values(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    if "enum" in schema:
        return ", ".join(f"`{each}`" for each in schema["enum"])
    bounds = [f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema]
    return ", ".join([schema["type"], *bounds])


def _shown(value: Any) -> str:
    return "" if value is None else f"`{json.dumps(value)}`"


def reference_page() -> str:
    lines, auto = [_INTRODUCTION], load_recipe("auto").model_dump(exclude_unset=True)
    for name, note, settings in _sections():
        chosen = reduce(lambda table, key: table.get(key) or {}, filter(None, name.split(".")), auto)
        lines += [f"## `[{name}]`{note}\n" if name else "## At the top\n"]
        lines += ["| Key | Values | Default | `auto` | Meaning |", "|---|---|---|---|---|"]
        for key, schema in settings.model_json_schema()["properties"].items():
            if settings is not Recipe or "description" in schema:  # its other keys are the sections
                cells = [_values(schema), _shown(schema.get("default")), _shown(chosen.get(key)), schema["description"]]
                lines.append(f"| `{key}` | {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
