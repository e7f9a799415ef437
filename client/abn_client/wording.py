"""Errors are worded for the command line. For a caller in Python, options become the arguments that stand for them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from abn_core.errors import AbnError

_ARGUMENTS = {
    "--ca-cert": "ca_certificate",
    "--clips": "folder",
    "--feature-rate": "snippets_per_second",
    "--frame-rate": "frames_per_second",
    "--from": "start_from",
    "--max-window": "max_window_seconds",
    "--timeout": "timeout_seconds",
}
# A whole command in backticks stays as it is, as do dashes inside a name.
_COMMAND_OR_OPTION = re.compile(r"`[^`]*`|(?<![^\s(])--[a-z]+(?:-[a-z]+)*(?![\w/]|\.\w)")


def _as_argument(found: re.Match[str]) -> str:
    text = found[0]
    return text if text.startswith("`") else f"`{_ARGUMENTS.get(text, text[2:].replace('-', '_'))}`"


@contextmanager
def speaking_of_arguments() -> Iterator[None]:
    try:
        yield
    except AbnError as error:
        error.args = (_COMMAND_OR_OPTION.sub(_as_argument, str(error)),)
        raise
