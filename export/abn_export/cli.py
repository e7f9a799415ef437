"""`abn-export` and `abn-serve`."""

import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from abn_core.errors import AbnError, UsageError
from abn_core.support.console import log, new_app, run_app

export_app, serve_app = new_app(), new_app()

Port = Annotated[int, typer.Option(min=1, max=65535)]


@export_app.command()
def export(
    checkpoint: Annotated[Path | None, typer.Option(help="Default: the starter model.")] = None,
    trt: Annotated[Literal["fp16", "fp32"] | None, typer.Option(help="Export for TensorRT in this precision.")] = None,
    output: Path = Path("model_repository"),
    profile: Literal["fast", "default", "accurate"] = "default",
    preset: Annotated[str | None, typer.Option(help="Export only this preset's extractor, for `extract`.")] = None,
    add_version: Annotated[bool, typer.Option(help="Keep the versions already there, for a rollout.")] = False,
) -> None:
    """Turn a checkpoint into a Triton model repository, checking every graph against PyTorch."""
    from abn_core.formats.checkpoint import STARTER, named_checkpoint, read_config
    from abn_core.presets import extractor_only

    if checkpoint and preset:
        raise UsageError("Give --checkpoint or --preset, not both.")
    source = extractor_only(preset) if preset else named_checkpoint(checkpoint or STARTER)
    if isinstance(source, Path):
        read_config(source)  # a wrong path fails before torch loads
    from abn_export.build.exporter import ExportOptions, export_repository

    repository = export_repository(source, output, ExportOptions(trt, profile, add_version))
    log.info("Exported model %s as version %d of %s.", repository.manifest.fingerprint, repository.version, output)


@serve_app.command()
def serve(
    directory: Annotated[
        Path | None, typer.Argument(help="Default: ./model_repository, else the starter model.")
    ] = None,
    host: str = "127.0.0.1",
    grpc_port: Port = 8001,
    http_port: Port = 8000,
    metrics_port: Port = 8002,
    model_version: Annotated[int | None, typer.Option(min=1, help="Default: the newest.")] = None,
    triton_option: Annotated[list[str] | None, typer.Option(help="Passed on, as --triton-option=--name=value.")] = None,
) -> None:
    """Serve a model repository with Triton until Ctrl-C."""
    from abn_core.formats.repository import Repository
    from abn_export.cache import cached_repository
    from abn_export.triton.server import Ports, serving

    default, ports = Path("model_repository"), Ports(grpc_port, http_port, metrics_port)
    is_exported = directory or Repository.versions(default)
    try:
        while True:
            repository = Repository.open(directory or default, model_version) if is_exported else cached_repository()
            with serving(repository, host, ports, triton_option or ()) as server:
                urls = server.url(), server.url("http")
                log.info("Ready: model %s at %s and %s", repository.manifest.fingerprint, *urls)
                status = server.process.wait()
            if status >= 0:
                raise AbnError(f"Triton stopped by itself, with status {status}. See its messages above.")
            log.warning("Triton died (%s), so it starts again.", signal.strsignal(-status))
    except KeyboardInterrupt:
        log.info("Stopped.")


def export_main() -> None:
    run_app(export_app)


def serve_main() -> None:
    run_app(serve_app)
