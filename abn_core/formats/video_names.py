"""What videos are called, in folders and in annotations."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PureWindowsPath

from abn_core.errors import AbnError, name_some
from abn_core.formats.words import tidy

_VIDEO_EXTENSIONS = (
    "264 265 3g2 3gp asf avc avi dav dv f4v flv gif h264 h265 hevc ivf m2t m2ts m2v m4v mjpeg mjpg mkv mov mp4 mpeg "
    "mpg mts mxf nut ogv qt rm rmvb ts vob webm wmv y4m"
)

VIDEO_SUFFIXES = tuple(f".{name}" for name in _VIDEO_EXTENSIONS.split())


@dataclass(frozen=True)
class VideoFacts:
    seconds: float
    frames_per_second: float | None = None


def without_video_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if (dot + suffix).lower() in VIDEO_SUFFIXES else name


def _spellings(name: str) -> list[str]:
    """From the most exact to the loosest."""
    exact = tidy(name).replace("\\", "/")
    bare = without_video_suffix(exact)
    base = PureWindowsPath(bare).name
    return [exact, bare, base, re.sub("^v_", "", base), re.sub("^v_", "", base).casefold()]


def match_names(wanted: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Pairs video names one to one, across `v_` prefixes, extensions, folders and case. Exact pairs go first."""
    left, right = ({name: _spellings(name) for name in names} for names in (wanted, available))
    pairs = {}
    for looseness in range(len(_spellings(""))):
        groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, names in enumerate((left, right)):
            for name, spellings in names.items():
                groups[spellings[looseness]][side].append(name)
        for ours, theirs in groups.values():
            if ours and theirs:
                if len(ours) + len(theirs) > 2:
                    raise AbnError(
                        f"Cannot tell which of {name_some(ours)} is {name_some(theirs)}. Use the same names."
                    )
                pairs[ours[0]] = theirs[0]
                del left[ours[0]], right[theirs[0]]
    return pairs
