"""`abn-client`. Heavy imports wait inside the commands, so that `--help` is instant."""

import json
import os
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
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
    query: Annotated[
        str | None, typer.Option(help="Find this phrase, in videos or in a folder from `extract`.")
    ] = None,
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
    _check_lone_input(inputs, may_be_features=bool(repository or url) or inputs[0].suffix == ".safetensors")
    from abn_client.jobs.inferring import InferOptions, infer_all
    from abn_client.outputs.rendering import format_name
    from abn_client.pipeline.whole_video import Request
    from abn_core.proposals.events import Strictness

    if duration and (len(inputs) > 1 or inputs[0].is_dir()):
        raise UsageError("--duration describes one feature file. For several, give --feature-rate.")
    if output and labels and output.exists() and os.path.exists(labels) and output.samefile(labels):  # noqa: PTH110
        raise AbnError(f"{output} is an input of this run. Choose another path for the output.")
    strictness = Strictness(min_score, recall, false_alarms)
    request = Request(top_k, _label_names(labels), query, max_window, strictness, frames_per_second=frame_rate)
    options = replace(
        InferOptions.for_format(format_name(output_format, output), request, events),
        output=output,
        clips=clips,
        feature_seconds=duration,
        feature_rate=feature_rate,
        feature_order=feature_order,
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
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="`-`, pipes, files, or RTSP or HTTP URLs.")],
    name: Annotated[list[str] | None, typer.Option(help="One for each source, in order. Default: 1, 2, ...")] = None,
    webhook: Annotated[str | None, typer.Option(envvar="ABN_WEBHOOK", help="A URL that gets each alert.")] = None,
    webhook_all: Annotated[bool, typer.Option(help="It gets every line, and not only alerts.")] = False,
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
    """Print alerts and events as JSON lines while videos are still arriving."""
    from abn_client.jobs.cameras import stream_lines
    from abn_client.jobs.streaming import StreamRequest
    from abn_client.jobs.webhook import Webhook
    from abn_client.session import Session
    from abn_client.video.live import LiveOptions
    from abn_core.proposals.events import Strictness

    request = StreamRequest(max_window, _label_names(labels), Strictness(min_score, recall, false_alarms))
    options = LiveOptions(follow, reconnect, max_lag, live, frame_rate, None if url else ca_cert)
    with (
        Webhook(webhook) if webhook else nullcontext() as receiver,
        Session(_source(context)) as model,
        closing(stream_lines(model, sources, request, options, name or ())) as lines,
    ):
        for line in lines:
            if receiver and (webhook_all or line["event"] == "alert"):
                receiver.post(line)
            print(json.dumps(line), flush=True)


@app.command()
def api(
    context: typer.Context,
    repository: RepositoryPath = None,
    url: Urls = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, callers need the token in ABN_API_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8080,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let anyone who reaches --host use it.")] = False,
    max_upload: Annotated[float, typer.Option(min=0.001, help="Megabytes in one request.")] = 4096,
    max_queue: Annotated[int, typer.Option(min=0, help="Videos that may wait, beside those in progress.")] = 32,
    profile: Profile = "default",
    runner: RunnerName = "auto",
    timeout: Timeout = 30,
    shared_memory: SharedMemory = True,
    ca_cert: Pem = None,
    client_cert: Pem = None,
    client_key: Pem = None,
) -> None:
    """Take videos over HTTP, and answer with their events."""
    from abn_client.api.access import Access
    from abn_client.api.server import serve

    serve(_source(context), Access.for_host(host, is_open=no_auth), host, port, int(max_upload * 1e6), max_queue)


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
