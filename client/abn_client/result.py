"""What `Model.infer` returns."""

import html
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abn_client.findings import Findings, Proposal, damage_message
from abn_client.jobs.inferring import InferOptions, save_findings
from abn_client.outputs.clips import cut_clips
from abn_client.outputs.listing import Listing, Selection
from abn_client.outputs.rendering import FORMATS, format_name
from abn_client.video.inputs import Input
from abn_client.video.spooling import Spool
from abn_client.wording import speaking_of_arguments
from abn_core.errors import UsageError, VideoError
from abn_core.formats.checkpoint import Split

__all__ = ["DamagedVideoError", "Proposal", "Result"]

_PAGE_HEIGHT_PIXELS = 720


@dataclass(frozen=True)
class Result(Findings):
    """The `Findings` in one video, which can save and show themselves.

    Attributes:
        name: The video's key in saved results. Default: its file's stem.
    """

    name: str = field(default="", compare=False)
    _split: Split | None = field(default=None, repr=False, compare=False)
    _spool: Spool | None = field(default=None, repr=False, compare=False)  # keeps `path` there

    @property
    def _key(self) -> str:
        return self.name or self.path.stem

    def rows(self, only_events: bool = True) -> list[dict[str, Any]]:
        """For a data frame, in order of time: `video`, `start`, `end`, `label`, `score` and `event`.

        Args:
            only_events: False adds the other proposals.
        """
        rows = [
            {"video": self._key, "start": each.start_seconds, "end": each.end_seconds, "label": each.label}
            | {"score": each.score, "event": is_event}
            for each, is_event in zip(self.proposals, self.event_marks(), strict=True)
            if is_event or not only_events
        ]
        return sorted(rows, key=lambda row: row["start"])

    @speaking_of_arguments()
    def save(self, output: str | os.PathLike[str], format: str | None = None) -> Path:
        """Writes it as `abn-client infer --output` does: other videos in the file stay, and edits are never replaced.

        Args:
            output: The file.
            format: `table`, `json`, `csv`, `vtt`, `html`, `eaf` or `label-studio`. Default: by the file's suffix.
        """
        path = Path(output)
        if format is None and path.suffix[1:].lower() not in (*FORMATS, "txt"):
            raise UsageError(f"Nothing says what {path} should hold. Give `format`: one of {', '.join(FORMATS)}.")
        save_findings(
            Input(self._key, self.path),
            self,
            self._split,
            InferOptions(output_format=format_name(format, path), output=path),
        )
        return path

    @speaking_of_arguments()
    def cut_clips(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes each event as an MP4 file with sound, and returns their paths.

        Args:
            folder: It is made if need be.
        """
        return cut_clips(self, self._key, self.events, Path(folder))

    def _repr_html_(self) -> str:
        """In a frame of its own, so that the page's script and style stay out of the notebook."""
        page = FORMATS["html"].render([Listing(self._key, self, Selection().chosen(self, lists_all=False))])
        size = f'width="100%" height="{_PAGE_HEIGHT_PIXELS}"'
        return f'<iframe sandbox="allow-scripts" {size} style="border: 0" srcdoc="{html.escape(page)}"></iframe>'


class DamagedVideoError(VideoError):
    """The video could be read only in part. `result` covers that part."""

    def __init__(self, result: Result) -> None:
        super().__init__(damage_message(result.damage))
        self.result = result
