"""Validated, frozen settings, whose errors name the file and the key."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from abn_core.errors import AbnError

FORMAT_VERSION = 1


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, data: Any, origin: str | Path) -> Self:
        """Validates `data`, and names `origin` and the key at fault when it is wrong."""
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise AbnError(
                f"{origin} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade abn-serve."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = []
            for problem in error.errors()[:3]:
                key = ".".join(map(str, problem["loc"]))
                cause = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
                problems.append(f"{key}: {cause.removeprefix('Value error, ')}".removeprefix(": "))
            raise AbnError(f"{origin}: {'; '.join(problems)}.") from None

    def changed(self, **changes: Any) -> Self:
        """A validated copy; a dict changes only the keys that it names in a nested section."""
        return self.parse(merged(self.model_dump(), changes), "settings")


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if nested else value
    return result


def added(default: Any, **options: Any) -> Any:
    """A field that format version 1 lacks. It is written only when set, so stored settings keep their digests."""
    return Field(default, exclude_if=lambda value: value == default, **options)
