"""`abn-client`. Heavy imports wait inside the commands, so that `--help` is instant."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from abn_core.cli import FalseAlarms, MinScore, OnlyEvents, Recall
from abn_core.errors import AbnError, UsageError
from abn_core.limits import MAX_TOP_K
from abn_core.parts import ENGINES
from abn_core.support.console import new_app, run_app

if TYPE_CHECKING:
    from abn_client.model_source import ModelSource
    from abn_client.runners.endpoint import ConnectionOptions

app = new_app("Find when actions start and end in video, in this process or through Triton.")

Inputs = Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Video files, or folders of them.")]
RepositoryPath = Annotated[
    Path | None,
    typer.Option("--repository", "--checkpoint", help="From `abn-export` or `abn-train`. Default: the starter."),
]
Urls = Annotated[list[str] | None, typer.Option(help="A Triton server; repeat it to share the load and fail over.")]
Profile = Annotated[Literal["fast", "default", "accurate"], typer.Option(help="How much work a second of video gets.")]
RunnerName = Annotated[str, typer.Option(help=f"What runs it without --url: auto, {', '.join(ENGINES)}.")]
Labels = Annotated[str | None, typer.Option(help="Comma-separated names, or a file with one a line.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run as a Ray Data job; `local` starts a Ray.")]
Timeout = Annotated[float, typer.Option(min=0.1, help="Seconds allowed for one request to a server.")]
SharedMemory = Annotated[bool, typer.Option(help="Pass frames to a local server through shared memory.")]
FrameRate = Annotated[float | None, typer.Option(min=0.01, max=1000, help="Of folders of frames, and of bare streams.")]
Pem = Annotated[Path | None, typer.Option(help="A PEM file, for addresses with TLS.")]


def _connection(context: typer.Context) -> "ConnectionOptions":
    from abn_client.runners.endpoint import ConnectionOptions

    given = context.params
    certificates = (
        Path(given[name]).absolute() if given[name] else None for name in ("ca_cert", "client_cert", "client_key")
    )
    return ConnectionOptions(given.get("timeout", 30), 20, given.get("shared_memory", False), *certificates)  # type: ignore[arg-type]


def _source(context: typer.Context) -> "ModelSource":
    """From the options that the commands share."""
    from abn_client.model_source import ModelSource

    given = context.params
    repository = Path(given["repository"]) if given["repository"] else None
    return ModelSource(
        repository,
        tuple(given["url"] or ()),
        given["profile"],
        given["runner"],
        _connection(context),
        given.get("preset"),
    )


def _label_names(labels: str | None) -> list[str] | None:
    from abn_core.formats.words import given_labels

    return None if labels is None else given_labels(labels)


def _check_lone_input(inputs: list[Path], may_be_features: bool) -> None:
    """A wrong file should not wait for a model to download or load."""
    if len(inputs) == 1 and not inputs[0].is_dir() and not (may_be_features and inputs[0].exists()):
        from abn_client.video.reader import open_video

        with open_video(inputs[0]):
            pass


@app.command()
def infer(
    context: typer.Context,
    inputs: Inputs,
    repository: RepositoryPath = None,
    url: Urls = None,
    top_k: Annotated[int | None, typer.Option(min=1, max=MAX_TOP_K, help="List this many, events or not.")] = None,
    events: OnlyEvents = False,
    min_score: MinScore = None,
    recall: Recall = None,
    false_alarms: FalseAlarms = None,
    labels: Labels = None,
    query: Annotated[str | None, typer.Option(help="Rank the segments for this phrase.")] = None,
    output_format: Annotated[
        Literal["table", "json", "csv", "vtt", "html", "label-studio", "eaf"] | None,
        typer.Option("--format", help="Default: by --output's suffix."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Saved as each video ends. Running again resumes.")] = None,
    clips: Annotated[Path | None, typer.Option(metavar="DIR", help="Also cut the listed segments out.")] = None,
    max_window: Annotated[float | None, typer.Option(min=1, help="Seconds; no proposal is longer.")] = None,
    duration: Annotated[float | None, typer.Option(min=1e-3, help="For a feature file: its video's seconds.")] = None,
    feature_rate: Annotated[float | None, typer.Option(min=1e-3, help="For feature files: snippets a second.")] = None,
    feature_order: Annotated[
        Literal["time-first", "width-first"] | None, typer.Option(help="For feature files: their axes.")
    ] = None,
    frame_rate: FrameRate = None,
    timings: Annotated[bool, typer.Option(help="Print where the time went.")] = False,
    profile: Profile = "default",
    runner: RunnerName = "auto",
    ray: Ray = None,
    timeout: Timeout = 30,
    shared_memory: SharedMemory = True,
    ca_cert: Pem = None,
    client_cert: Pem = None,
    client_key: Pem = None,
) -> None:
    """Propose, label and list the actions in videos."""
    _check_lone_input(inputs, may_be_features=bool(repository or url))
    from abn_client.jobs.inferring import InferOptions, infer_all
    from abn_client.outputs.listing import Selection
    from abn_client.outputs.rendering import FORMATS, format_name
    from abn_client.pipeline.whole_video import Request
    from abn_core.proposals.events import Strictness

    if duration and (len(inputs) > 1 or inputs[0].is_dir()):
        raise UsageError("--duration describes one feature file. For several, give --feature-rate.")
    chosen = format_name(output_format, output)
    at_least = 100 if FORMATS[chosen].lists_all or FORMATS[chosen].shows_near_misses else 1
    if output and labels and output.exists() and os.path.exists(labels) and output.samefile(labels):  # noqa: PTH110
        raise AbnError(f"{output} is an input of this run. Choose another path for the output.")
    options = InferOptions(
        Request(
            top_k,
            _label_names(labels),
            query,
            max_window,
            Strictness(min_score, recall, false_alarms),
            at_least,
            frame_rate,
        ),
        Selection(min_score, is_count_given=top_k is not None, is_ranking=query is not None, only_events=events),
        chosen,
        output,
        clips,
        duration,
        feature_rate,
        feature_order,
    )
    raise typer.Exit(0 if infer_all(inputs, _source(context), options, ray, timings) else 1)


@app.command()
def extract(
    context: typer.Context,
    inputs: Inputs,
    output: Annotated[Path, typer.Option(metavar="DIR", help="One file a video. Running again resumes.")],
    repository: RepositoryPath = None,
    url: Urls = None,
    preset: Annotated[str | None, typer.Option(help="Use the extractor of this preset or TOML file.")] = None,
    frame_rate: FrameRate = None,
    profile: Profile = "default",
    runner: RunnerName = "auto",
    ray: Ray = None,
    timeout: Timeout = 30,
    shared_memory: SharedMemory = True,
    ca_cert: Pem = None,
    client_cert: Pem = None,
    client_key: Pem = None,
) -> None:
    """Store the features that `abn-train` learns from."""
    _check_lone_input(inputs, may_be_features=False)
    from abn_client.jobs.extracting import extract_all

    raise typer.Exit(0 if extract_all(inputs, _source(context), output, ray, frame_rate) else 1)


@app.command()
def stream(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="`-`, a pipe, a file, or an RTSP or HTTP URL.")],
    repository: RepositoryPath = None,
    url: Urls = None,
    min_score: MinScore = None,
    recall: Recall = None,
    false_alarms: FalseAlarms = None,
    labels: Labels = None,
    max_window: Annotated[
        float, typer.Option(min=1, max=3600, help="Seconds. Longer finds longer actions, later.")
    ] = 20,
    follow: Annotated[
        float | None, typer.Option(min=0, help="Wait up to this many seconds for a file to grow.")
    ] = None,
    reconnect: Annotated[float, typer.Option(min=0, help="Seconds to keep trying a URL that broke off.")] = 30,
    max_lag: Annotated[
        float, typer.Option(min=1, max=600, help="Seconds behind at which live footage is skipped.")
    ] = 30,
    live: Annotated[bool, typer.Option(help="Skip footage of a pipe or file too, instead of making it wait.")] = False,
    frame_rate: FrameRate = None,
    profile: Profile = "default",
    runner: RunnerName = "auto",
    timeout: Timeout = 30,
    shared_memory: SharedMemory = True,
    ca_cert: Pem = None,
    client_cert: Pem = None,
    client_key: Pem = None,
) -> None:
    """Print events as JSON lines while a video is still arriving."""
    from abn_client.pipeline.streaming import stream_lines
    from abn_client.session import Session
    from abn_client.video.live import LiveOptions, LiveSource
    from abn_core.proposals.events import Strictness

    strictness = Strictness(min_score, recall, false_alarms)
    options = LiveOptions(follow, reconnect, max_lag, live, frame_rate, None if url else ca_cert)
    with Session(_source(context)) as model:
        footage = LiveSource(source, model.pipeline.extractor, options)
        for line in stream_lines(model.pipeline, footage, max_window, _label_names(labels), strictness):
            print(json.dumps(line), flush=True)


@app.command()
def status(
    context: typer.Context,
    url: Annotated[list[str] | None, typer.Option(help="Default: localhost:8001. May be repeated.")] = None,
    output_format: Annotated[Literal["table", "json"], typer.Option("--format", help="Of the answer.")] = "table",
    ca_cert: Pem = None,
    client_cert: Pem = None,
    client_key: Pem = None,
) -> None:
    """Show what servers have loaded, and how long requests wait there."""
    from abn_client.runners.status import server_status, status_table
    from abn_core.support.console import log

    found, urls = [], url or ["localhost:8001"]
    for each in urls:
        try:
            found.append(server_status(each, _connection(context)))
        except UsageError:
            raise
        except AbnError as error:
            log.error("%s", error)
    if found:
        print(
            json.dumps(list(map(asdict, found))) if output_format == "json" else "\n\n".join(map(status_table, found))
        )
    raise typer.Exit(0 if len(found) == len(urls) else 1)


def main() -> None:
    run_app(app)
