"""Carries a user's edits of a `config.pbtxt` over to the next export."""

import copy
from pathlib import Path
from typing import Any

from google.protobuf.field_mask_pb2 import FieldMask

from abn_core.support.console import log
from abn_core.support.text_files import read_text
from abn_export.triton.configs import config_text, read_model_config

# These follow from the model. Every other field is the user's to tune.
_DERIVED = {"name", "platform", "backend", "input", "output", "ensemble_scheduling"}
_DERIVED_FROM_TENSORS = {"model_warmup", "max_batch_size"}


def _only(config: Any, field_name: str) -> Any:
    part = type(config)()
    FieldMask(paths=[field_name]).MergeMessage(config, part)
    return part


def tuned_text(config: Any, existing_path: Path, untuned: Any | None) -> str:
    """`config`, with each field in which the existing file differs from `untuned`, which is what we wrote there."""
    if not existing_path.exists():
        return config_text(config)
    existing, tuned = read_model_config(existing_path), copy.deepcopy(config)
    has_same_tensors = (existing.input, existing.output) == (config.input, config.output)
    derived = _DERIVED if has_same_tensors else _DERIVED | _DERIVED_FROM_TENSORS
    for name in set(config.DESCRIPTOR.fields_by_name) - derived:
        if _only(existing, name) != _only(untuned or config, name):
            tuned.ClearField(name)
            tuned.MergeFrom(_only(existing, name))
    for key, value in config.parameters.items():
        tuned.parameters[key].CopyFrom(value)
    if too_large := [size for size in tuned.dynamic_batching.preferred_batch_size if size > tuned.max_batch_size]:
        log.warning("%s now takes batches of %d, so it cannot prefer %s.", config.name, tuned.max_batch_size, too_large)
        for size in too_large:
            tuned.dynamic_batching.preferred_batch_size.remove(size)
    return read_text(existing_path) if tuned == existing else config_text(tuned)  # the first keeps its comments
