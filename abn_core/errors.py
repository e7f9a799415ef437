"""Failures that a user can cause and cure."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class AbnError(Exception):
    """An expected failure. Its message is one line that gives the cause and the remedy."""


class UsageError(AbnError):
    """The call itself is wrong; commands exit with 2."""


class VideoError(AbnError):
    """A video or a stream cannot be read."""


class AnnotationError(AbnError):
    """An annotation file cannot be read, or is ambiguous."""


class FeatureError(AbnError):
    """A feature file cannot be read, or does not suit the model."""


class ModelError(AbnError):
    """A checkpoint or a repository cannot be opened."""


class OutputError(AbnError):
    """An output would replace something that must be kept."""


DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def errors_as(kind: type[AbnError]) -> Iterator[None]:
    """Gives a type to the failures of code that does not know what it is reading."""
    try:
        yield
    except AbnError as error:
        if type(error) is not AbnError:
            raise
        raise kind(str(error)) from None


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def name_some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
