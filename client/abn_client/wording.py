"""Errors are worded for the command line. For other callers, options become the names that stand for them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from abn_core.errors import AbnError

_ARGUMENTS = {
    "--ca-cert": "ca_certificate",
    "--clips": "folder",
    "--feature-rate": "snippets_per_second",
    "--frame-rate": "frames_per_second",
    "--from": "start_from",
    "--max-window": "max_window_seconds",
    "--name": "names",
    "--timeout": "timeout_seconds",
}
# A whole command in backticks stays as it is, as do dashes inside a name.
_COMMAND_OR_OPTION = re.compile(r"`[^`]*`|(?<![^\s(])--[a-z]+(?:-[a-z]+)*(?![\w/]|\.\w)")


def without_options(message: str, names: Mapping[str, str]) -> str:
    """Each option becomes its entry in `names`, or else its own name with underscores."""

    def renamed(found: re.Match[str]) -> str:
        text = found[0]
        return text if text.startswith("`") else f"`{names.get(text, text[2:].replace('-', '_'))}`"

    return _COMMAND_OR_OPTION.sub(renamed, message)


@contextmanager
def speaking_of_arguments() -> Iterator[None]:
    try:
        yield
    except AbnError as error:
        error.args = (without_options(str(error), _ARGUMENTS),)
        raise
