"""The Python API: one object that trains, scores, infers, extracts, streams, searches and exports."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import numpy as np

from abn_client.jobs.cameras import stream_lines
from abn_client.jobs.extracting import extract_all
from abn_client.jobs.scoring import score_videos
from abn_client.jobs.streaming import StreamRequest
from abn_client.model_source import ModelSource
from abn_client.pipeline.side_by_side import side_by_side
from abn_client.pipeline.whole_video import Progress, Request
from abn_client.result import DamagedVideoError, Result
from abn_client.runners.endpoint import ConnectionOptions
from abn_client.session import Session
from abn_client.video.inputs import Input, find_inputs
from abn_client.video.live import LiveOptions
from abn_client.video.spooling import Spool
from abn_client.wording import speaking_of_arguments
from abn_core.errors import UsageError, VideoError
from abn_core.evaluation import printing
from abn_core.evaluation.metrics import PROTOCOLS
from abn_core.evaluation.report import REPORT_KIND, write_report
from abn_core.formats.annotations.source import Hints
from abn_core.formats.checkpoint import STARTER, named_checkpoint, read_config
from abn_core.formats.words import given_labels
from abn_core.presets import extractor_only
from abn_core.proposals.events import Strictness
from abn_core.support.overwriting import refuse_foreign_file

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Video = PathLike | BinaryIO | np.ndarray | Iterable[np.ndarray]


def _paths(videos: Paths) -> list[Path]:
    return [Path(videos)] if isinstance(videos, str | os.PathLike) else list(map(Path, videos))


def _extract(videos: Paths, source: ModelSource, output: Path, frames_per_second: float | None) -> Path:
    if not extract_all(_paths(videos), source, output, None, frames_per_second):
        raise VideoError(f"Not every video could be read whole; the log names them. The others are in {output}.")
    return output


class Model(Session):
    """Loads once and serves any number of videos, from any number of threads.

    Args:
        repository: A folder from `abn-export`, or a checkpoint from `abn-train`. Default: the starter model.
        url: A Triton server, or several, to use instead.
        profile: `fast`, `default` or `accurate`. A repository's was fixed when it was exported.
        runner: The engine in this process: `auto`, `tensorrt`, `openvino`, `onnx` or `torch`.
        connection: Timeouts, certificates and credentials, for `url`.
    """

    @speaking_of_arguments()
    def __init__(
        self,
        repository: PathLike | ModelSource | None = None,
        *,
        url: str | Sequence[str] = (),
        profile: str = "default",
        runner: str = "auto",
        connection: ConnectionOptions | None = None,
    ) -> None:
        if not isinstance(repository, ModelSource):
            urls = (url,) if isinstance(url, str) else tuple(url)
            repository = ModelSource(
                Path(repository) if repository else None, urls, profile, runner, connection or ConnectionOptions()
            )
        super().__init__(repository)

    @classmethod
    @speaking_of_arguments()
    def train(
        cls,
        videos: Paths,
        annotations: PathLike,
        output: PathLike,
        *,
        features: PathLike | None = None,
        preset: str = "auto",
        start_from: PathLike | None = None,
        epochs: int | None = None,
        seed: int | None = None,
        columns: str | None = None,
        frames_per_second: float | None = None,
    ) -> Self:
        """Extracts what is not extracted yet, trains as `abn-train fit` does, and loads the result.

        Args:
            videos: Files, or folders of them. Those without annotations are extracted, and not trained on.
            annotations: A spreadsheet, JSON, a labelling tool's export, or a folder of these.
            output: The checkpoint folder. The same call again resumes.
            features: Where features are kept between trainings. Default: `features` beside `output`.
            preset: A preset's name or a TOML file.
            start_from: A checkpoint to fine-tune, or `starter`.
            epochs: Default: the preset's.
            seed: For the weights and the order of windows.
            columns: What a spreadsheet's headings mean, as in `label=verb,subset=partition`.
            frames_per_second: Of folders of frames and bare streams, and at which annotations count frames.
        """
        from abn_core.training.fit import fit
        from abn_core.training.splitting import FitOptions

        if not Path(annotations).exists():  # before the slow part
            raise UsageError(f"{annotations} does not exist. Check the path.")
        checkpoint = named_checkpoint(Path(start_from)) if start_from else None
        extractor = (read_config(checkpoint) if checkpoint else extractor_only(preset)).extractor
        source = ModelSource() if extractor == read_config(STARTER).extractor else ModelSource(extractor=extractor)
        folder = _extract(videos, source, Path(features or Path(output).parent / "features"), frames_per_second)
        changes = {name: value for name, value in (("epochs", epochs), ("seed", seed)) if value is not None}
        options = FitOptions(preset, start_from=checkpoint, training=changes, columns=columns)
        fit(folder, Path(annotations), Path(output), replace(options, frames_per_second=frames_per_second))
        return cls(output)

    @speaking_of_arguments()
    def infer(
        self,
        video: Video,
        *,
        top_k: int | None = None,
        min_score: float | None = None,
        recall: float | None = None,
        false_alarms_per_hour: float | None = None,
        labels: Sequence[str] | PathLike | None = None,
        query: str | None = None,
        max_window_seconds: float | None = None,
        frames_per_second: float | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Finds the actions in one video.

        Args:
            video: A path, a folder of numbered frames, a binary file object, or uint8 RGB frames from NumPy.
            top_k: How many proposals to return. Default: every event, and the best others up to 100.
            min_score: The score that an event must reach. Default: the model's threshold for its class.
            recall: Instead, the thresholds that found this share of each class in the held-out videos.
            false_alarms_per_hour: Instead, the threshold that gave no more than this there.
            labels: Words for what to find: a list, a comma-separated string or a file.
            query: One phrase to find, instead of labels.
            max_window_seconds: No proposal is longer.
            frames_per_second: Of frames, and of a bare stream such as MJPEG, which have no timestamps.
            progress: Called with the seconds done, and the length that the file states or None.

        Raises:
            DamagedVideoError: The video could be read only in part. The error carries the result for that part.
            AbnError: Any other expected failure.
        """
        names = None if labels is None else given_labels(labels)
        strictness = Strictness(min_score, recall, false_alarms_per_hour)
        request = Request(top_k, names, query, max_window_seconds, strictness, frames_per_second=frames_per_second)
        spool = None if isinstance(video, str | os.PathLike) else Spool(video, frames_per_second)
        path = spool.path if spool else Path(video)  # type: ignore[arg-type]
        found = self.on_one_model(lambda pipeline: pipeline.infer(path, request, progress))
        result = Result(**vars(found), _split=self.pipeline.manifest.split, _spool=spool)
        if result.damage:
            raise DamagedVideoError(result)
        return result

    def _infer_each(self, items: list[Input], options: dict[str, Any]) -> Iterator[Result]:
        for item, result in side_by_side(lambda item: self.infer(item.path, **options), items):
            yield replace(result, name=item.key)

    @speaking_of_arguments()
    def infer_many(self, videos: Paths, **options: Any) -> Iterator[Result]:
        """Yields each video's result in turn, and works on several at once, which is quicker than a loop.

        Args:
            videos: Files, or folders of them.
            **options: Those of `infer`. Its errors end the iteration.
        """
        if options.get("labels") is not None:
            options["labels"] = given_labels(options["labels"])
        return self._infer_each(find_inputs(_paths(videos), options.get("frames_per_second")), options)

    def search(self, videos: Paths, query: str, **options: Any) -> list[Result]:
        """Finds a phrase in each video, and returns their results with the best match first.

        Args:
            videos: Files, or folders of them. Features from `extract` are searched without decoding anything.
            query: Such as "a person falls".
            **options: Those of `infer`.
        """
        results = self.infer_many(videos, query=query, **options)
        return sorted(results, key=lambda result: -max((each.score for each in result.proposals), default=0))

    @speaking_of_arguments()
    def score(
        self,
        videos: Paths,
        annotations: PathLike,
        *,
        subset: str | None = None,
        protocol: Literal["activitynet", "thumos"] = "activitynet",
        report: PathLike | None = None,
        columns: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The figures of `abn-train evaluate --format json`.

        Args:
            videos: Files, or folders of them.
            annotations: As for `train`, as is `columns`.
            subset: `training`, `validation`, `testing` or `all`. Default: videos that the model did not train on.
            protocol: Whose tIoU thresholds to use.
            report: An HTML file for the curves and the worst mistakes.
            **options: Those of `infer`.
        """
        if protocol not in PROTOCOLS:
            raise UsageError(f"Unknown protocol {protocol!r}. The protocols are {', '.join(PROTOCOLS)}.")
        if report:
            refuse_foreign_file(Path(report), REPORT_KIND, inputs=[Path(annotations)])
        hints = Hints(columns, options.get("frames_per_second"))
        items, split = find_inputs(_paths(videos), hints.frames_per_second), self.pipeline.manifest.split
        evaluation = score_videos(
            items,
            lambda some: self._infer_each(some, options),
            split,
            Path(annotations),
            hints,
            subset,
            PROTOCOLS[protocol],
        )
        if report:
            write_report(evaluation, Path(report))
        return printing.as_dict(evaluation)

    @speaking_of_arguments()
    def extract(self, videos: Paths, output: PathLike, *, frames_per_second: float | None = None) -> Path:
        """Stores the features that training learns from, one file a video, and returns their folder.

        Args:
            videos: Files, or folders of them. Those that are extracted already are passed over.
            output: The folder.
            frames_per_second: Of folders of frames, and of bare streams.
        """
        return _extract(videos, self.source, Path(output), frames_per_second)

    def stream(
        self,
        source: Paths,
        *,
        names: Sequence[str] = (),
        labels: Sequence[str] | PathLike | None = None,
        min_score: float | None = None,
        recall: float | None = None,
        false_alarms_per_hour: float | None = None,
        max_window_seconds: float = 20,
        live: LiveOptions | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yields the lines of `abn-client stream` while a video is still arriving.

        Args:
            source: A file, a pipe, or an RTSP or HTTP URL; or several of them.
            names: What the lines call each source. Default: 1, 2 and so on.
            labels: As for `infer`, as are `min_score`, `recall` and `false_alarms_per_hour`.
            max_window_seconds: Longer finds longer actions, later.
            live: How to follow a growing file, reconnect and skip.
        """
        with speaking_of_arguments():
            locations = [os.fspath(each) for each in ([source] if isinstance(source, str | os.PathLike) else source)]
            strictness = Strictness(min_score, recall, false_alarms_per_hour)
            request = StreamRequest(max_window_seconds, None if labels is None else given_labels(labels), strictness)
            yield from stream_lines(self, locations, request, live or LiveOptions(), names)

    @speaking_of_arguments()
    def export(self, output: PathLike = "model_repository", *, trt: Literal["fp16", "fp32"] | None = None) -> Path:
        """Writes a Triton model repository, as `abn-export` does, and returns its folder.

        Args:
            output: Earlier models and tuning there are kept.
            trt: Export for TensorRT, in this precision.
        """
        from abn_export.build.exporter import ExportOptions, export_repository

        if self.source.urls or not (checkpoint := self.source.open_repository().checkpoint).is_dir():
            raise UsageError("This model has no checkpoint at hand to export. Open one with `Model(checkpoint)`.")
        if trt not in (None, "fp16", "fp32"):
            raise UsageError(f"`trt` is 'fp16' or 'fp32', not {trt!r}.")
        return export_repository(checkpoint, Path(output), ExportOptions(trt, self.source.profile)).root
