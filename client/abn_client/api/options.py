"""The options of `abn-client infer`, as fields of a form or of the query string."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import Field

from abn_client.jobs.inferring import InferOptions
from abn_client.outputs.rendering import FORMATS, format_name
from abn_client.pipeline.whole_video import Request
from abn_core.errors import AbnError, UsageError
from abn_core.formats.words import distinct_words
from abn_core.limits import MAX_TOP_K
from abn_core.proposals.events import Strictness
from abn_core.support.settings import Settings


class Options(Settings):
    format: str = Field("json", description=f"One of {', '.join(FORMATS)}")
    labels: str | None = Field(None, description="Words for what to find, with commas or line ends between them")
    query: str | None = Field(None, description="One phrase to find")
    events: bool = Field(False, description="List events alone")
    top_k: int | None = Field(None, ge=1, le=MAX_TOP_K, description="List this many, events or not")
    min_score: float | None = Field(None, ge=0, le=1, description="The score that an event must reach")
    recall: float | None = Field(None, description="Instead, the thresholds that found this share when held out")
    false_alarms: float | None = Field(None, description="Instead, the threshold that gave so many an hour")
    max_window: float | None = Field(None, ge=1, description="Seconds; no proposal is longer")
    frame_rate: float | None = Field(None, ge=0.01, le=1000, description="Of a bare stream")

    @classmethod
    def of(cls, fields: Sequence[tuple[str, str]]) -> Self:
        """A blank field is one that a form left unset. Names may have the command line's hyphens."""
        given = [(name.replace("-", "_"), value) for name, value in fields if value.strip()]
        if repeated := [name for name, count in Counter(name for name, _ in given).items() if count > 1]:
            raise UsageError(f"`{repeated[0]}` is given twice. Give it once.")
        try:
            return cls.parse(dict(given), "The request")
        except AbnError as error:
            raise UsageError(f"{error} The options are {', '.join(cls.model_fields)}.") from None

    def for_infer(self) -> InferOptions:
        # Not `given_labels`, which would read a file of this machine.
        labels = None if self.labels is None else distinct_words(re.split("[,\r\n]", self.labels), "--labels")
        strictness = Strictness(self.min_score, self.recall, self.false_alarms)
        request = Request(
            self.top_k, labels, self.query, self.max_window, strictness, frames_per_second=self.frame_rate
        )
        return InferOptions.for_format(format_name(self.format, None), request, self.events)
