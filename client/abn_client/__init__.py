"""Finds when actions start and end in a video.

from abn_client import Model

with Model() as model:
    print(model.infer("video.mp4").events)
"""

import importlib
from typing import TYPE_CHECKING, Any

from abn_core.errors import AbnError, AnnotationError, FeatureError, ModelError, OutputError, UsageError, VideoError

if TYPE_CHECKING:
    from abn_client.model import Model
    from abn_client.result import DamagedVideoError, Proposal, Result
    from abn_client.runners.base import RunnerError
    from abn_client.runners.endpoint import ConnectionOptions
    from abn_client.video.live import LiveOptions

__all__ = [
    "AbnError",
    "AnnotationError",
    "ConnectionOptions",
    "DamagedVideoError",
    "FeatureError",
    "LiveOptions",
    "Model",
    "ModelError",
    "OutputError",
    "Proposal",
    "Result",
    "RunnerError",
    "UsageError",
    "VideoError",
]

_HOMES = {
    "Model": "model",
    "ConnectionOptions": "runners.endpoint",
    "LiveOptions": "video.live",
    "RunnerError": "runners.base",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, which keeps `abn-client --help` instant."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"abn_client.{_HOMES.get(name, 'result')}"), name)
