"""Gathers what the shipped weights learn from. It needs both the decoder and the trainer, so it lives here."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from abn_client.jobs.extracting import extract_all
from abn_client.model_source import ModelSource
from abn_client.video.inputs import find_inputs
from abn_client.video.pixels import Resizer
from abn_client.video.reader import open_video
from abn_core.errors import AbnError, UsageError
from abn_core.formats.video_names import match_names
from abn_core.presets import extractor_only, load_recipe
from abn_core.support.console import log
from abn_core.training.starter.falls import train_fall_recogniser
from abn_core.training.starter.head import train_head
from abn_core.training.starter.persons import save_person_head, teach, train_person_head, varied_views
from abn_core.training.starter.recipe import CLIPS_FOLDER, annotated_sets, train_starter, training_sets, training_truths

_PICTURES_PER_VIDEO, _PICTURE_PIXELS = 6, 320


def _pictures(path: Path) -> list[Tensor]:
    """Evenly spaced over the video."""
    resize = Resizer(_PICTURE_PIXELS, _PICTURE_PIXELS)
    with open_video(path) as video:
        waiting = deque((np.arange(_PICTURES_PER_VIDEO) + 0.5) / _PICTURES_PER_VIDEO * (video.stated_seconds or 0))
        pictures = []
        for shown in video.frames():
            while waiting and waiting[0] < shown.end_seconds:
                pictures.append(torch.from_numpy(resize(shown.frame).copy()))
                waiting.popleft()
    return pictures


def _training_paths(data: Path, left_out: Sequence[str]) -> list[Path]:
    paths = [item.path for item in find_inputs([data / CLIPS_FOLDER])]
    for name in annotated_sets(data, left_out):
        found = {item.key: item.path for item in find_inputs([data / name / "videos"])}
        paths += [found[key] for key in match_names(training_truths(data, name), found).values()]
    return paths


def rebuild_person_head(data: Path, output: Path, preset: str, left_out: Sequence[str], view_count: int) -> None:
    if output.exists():
        raise AbnError(f"{output} exists. Choose another --output.")
    teacher = extractor_only(preset).extractor
    if not teacher or not teacher.detector or teacher.detector.reads_map:
        raise UsageError(f"{preset} has no DETR to learn from. Start the recipe from the preset detr.")
    torch.manual_seed(0)
    pictures = [picture for path in _training_paths(data, left_out) for picture in _pictures(path)]
    log.info("DETR looks at %d views of %d pictures.", view_count, len(pictures))
    save_person_head(train_person_head(teach(teacher, varied_views(pictures, view_count))), output)


def _extract_sets(data: Path, features: Path, preset: str, left_out: Sequence[str]) -> None:
    folders = {name: data / name / "videos" for name in annotated_sets(data, left_out)}
    for name, folder in (folders | {CLIPS_FOLDER: data / CLIPS_FOLDER}).items():
        if not extract_all([folder], ModelSource(preset=preset), features / name, None):
            raise AbnError(f"Not every video in {folder} could be read. Mend or remove those named above.")


def rebuild_starter(data: Path, features: Path, output: Path, preset: str, left_out: Sequence[str]) -> None:
    _extract_sets(data, features, preset, left_out)
    train_starter(data, features, output, load_recipe(preset), left_out)


def rebuild_head(data: Path, features: Path, output: Path, left_out: Sequence[str]) -> None:
    _extract_sets(data, features, "pretrained-head", left_out)
    train_head(data, features, output, load_recipe("pretrained-head"), left_out)


def rebuild_fall_recogniser(data: Path, features: Path, output: Path, left_out: Sequence[str]) -> None:
    if output.exists():
        raise AbnError(f"{output} exists. Choose another --output.")
    _extract_sets(data, features, "starter", left_out)
    sets, clips = training_sets(data, features, left_out)
    train_fall_recogniser([*sets.values(), clips], output)
