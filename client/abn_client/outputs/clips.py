"""Cuts segments out as files of their own, accurate to the frame."""

import re
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from abn_client.findings import Findings, Proposal
from abn_client.video.container import open_container, open_file
from abn_client.video.encoding import ENCODED_SIGNATURE, Mp4Writer
from abn_client.video.reader import open_video
from abn_core.errors import AbnError
from abn_core.support.atomic import atomic_file
from abn_core.support.folders import fitted_path

_ROUNDING_SECONDS = 0.002
_MAX_NAME_BYTES = 60
_CLIP_NAME = re.compile(r"_\d+\.\d\d-\d+\.\d\d(_.*)?\.mp4$")


def _clip_path(folder: Path, key: str, proposal: Proposal) -> Path:
    label = re.sub(r"\W+", "-", proposal.label or "").strip("-").encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    span = f"_{proposal.start_seconds:08.2f}-{proposal.end_seconds:08.2f}"
    return fitted_path(folder, key, f"{span}_{label}.mp4" if label else f"{span}.mp4")


def is_own_clip(path: Path) -> bool:
    if not _CLIP_NAME.search(path.name):
        return False
    try:
        with open_file(path) as file, open_container(file, str(path)) as container:
            return container.metadata.get("comment") == ENCODED_SIGNATURE
    except AbnError:
        return False


def cut_clips(
    result: Findings, key: str, proposals: Sequence[Proposal], folder: Path, only_missing: bool = False
) -> list[Path]:
    """One pass over the video serves every clip. They are encoded anew, as a copy can start only at a key frame."""
    spans = {_clip_path(folder, key, each): (each.start_seconds, each.end_seconds) for each in proposals}
    paths = list(spans)
    for path in [path for path in spans if path.exists()]:
        if not is_own_clip(path):
            raise AbnError(f"{path} exists and ABN Serve did not write it. Remove it or choose another --clips folder.")
        if only_missing:
            del spans[path]
    waiting = deque(sorted(spans, key=spans.__getitem__))
    if not waiting:
        return paths
    writing: dict[Mp4Writer, ExitStack] = {}
    silenced = 0
    with open_video(result.path, result.frames_per_second) as video, ExitStack() as unfinished:
        for shown in video.frames(
            lambda start, end: any(start < last and first < end for first, last in spans.values())
        ):
            while waiting and (shown.is_last or spans[waiting[0]][0] + _ROUNDING_SECONDS < shown.end_seconds):
                path, saving = waiting.popleft(), unfinished.enter_context(ExitStack())
                scratch = saving.enter_context(saving.enter_context(atomic_file(path)).open("wb"))
                writing[Mp4Writer(scratch, video, spans[path], {"crf": "18"}, audio_from=result.path)] = saving
            for writer in list(writing):
                writer.add(shown)
                if shown.is_last or shown.end_seconds + _ROUNDING_SECONDS >= writer.end_seconds:
                    writer.close()
                    writing.pop(writer).close()
                    silenced += writer.has_damaged_sound
            if not waiting and not writing:
                break
    if silenced:
        raise AbnError(f"The sound of {result.path} is damaged, so {silenced} of its clips lack some of it.")
    return paths
