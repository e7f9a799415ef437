"""One piece of work on one input."""

from collections.abc import Callable
from typing import TypeVar

from abn_client.pipeline.whole_video import Pipeline, Progress
from abn_client.session import Session
from abn_client.video.inputs import Input
from abn_core.errors import AbnError

T = TypeVar("T")
Task = Callable[[Pipeline, Input, Progress | None], T]


def attempt(model: Session, task: Task[T], item: Input, progress: Progress | None = None) -> T | AbnError:
    try:
        return model.on_one_model(lambda pipeline: task(pipeline, item, progress))
    except AbnError as error:
        return error
