"""Failures that a user can cause and cure."""

import errno


class AbnError(Exception):
    """An expected failure. Its message is one line that gives the cause and the remedy."""


class UsageError(AbnError):
    """The call itself is wrong; commands exit with 2."""


DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def name_some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
