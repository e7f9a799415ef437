"""What every command shares: messages on standard error, and exit codes."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import typer

from abn_core.errors import DISK_FULL, AbnError, UsageError

log = logging.getLogger("abn")


def printable(text: str) -> str:
    """Keeps control characters in file names and labels from driving the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Looked up on each call, because a progress bar replaces sys.stderr while it shows.
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def new_app(help_text: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def run_app(app: Callable[[], object]) -> None:
    log.handlers = [_StandardErrorHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the terminal's encoding
    signal.signal(signal.SIGTERM, _interrupt)  # so that a plain `kill` cleans up as Ctrl-C does
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except AbnError as error:
        log.error("%s", error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        if error.errno in DISK_FULL:  # every file that we write is named, so an unnamed one is standard output
            log.error(
                "Cannot write %s: %s. Make room, and run again.", error.filename or "standard output", error.strerror
            )
        else:
            log.error("%s", f"{error.filename}: {error.strerror}." if error.filename else error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try the same write again as it exits
        sys.exit(1)
