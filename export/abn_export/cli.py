"""`abn-export` and `abn-serve`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from abn_core.errors import UsageError
from abn_core.support.console import log, new_app, run_app

export_app, serve_app = new_app(), new_app()

Port = Annotated[int, typer.Option(min=1, max=65535, help="A port to listen on.")]


@export_app.command()
def export(
    checkpoint: Annotated[Path | None, typer.Option(help="Default: the starter model.")] = None,
    trt: Annotated[Literal["fp16", "fp32"] | None, typer.Option(help="Export for TensorRT in this precision.")] = None,
    output: Annotated[Path, typer.Option(help="Earlier models and tuning there are kept.")] = Path("model_repository"),
    profile: Annotated[
        Literal["fast", "default", "accurate"], typer.Option(help="Work for each second of video.")
    ] = "default",
    precision: Annotated[
        Literal["fp16", "fp32"] | None, typer.Option(help="Without --trt. Default: fp16 with a GPU.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="Export only this preset's extractor, for `extract`.")] = None,
    add_version: Annotated[bool, typer.Option(help="Fail unless it can go beside the versions there.")] = False,
    activate: Annotated[
        int | None, typer.Option(min=1, metavar="VERSION", help="Export nothing, and make servers use this version.")
    ] = None,
) -> None:
    """Turn a checkpoint into a Triton model repository, checking every graph against PyTorch."""
    from abn_core.formats.checkpoint import STARTER, named_checkpoint, read_config
    from abn_core.formats.repository import Repository
    from abn_core.presets import extractor_only

    if activate:
        if checkpoint or preset or trt or precision or add_version or profile != "default":
            raise UsageError("--activate exports nothing, so it goes only with --output.")
        (repository := Repository.open(output, activate)).activate()
        log.info(
            "Version %d of %s, model %s, is now the active one.", activate, output, repository.manifest.fingerprint
        )
        return
    if checkpoint and preset:
        raise UsageError("Give --checkpoint or --preset, not both.")
    if trt and precision:
        raise UsageError("--trt names the precision. Leave out --precision.")
    source = extractor_only(preset) if preset else named_checkpoint(checkpoint or STARTER)
    if isinstance(source, Path):
        read_config(source)  # a wrong path fails before torch loads
    from abn_export.build.exporter import ExportOptions, export_repository

    repository = export_repository(source, output, ExportOptions(trt, profile, add_version, precision))
    log.info("Exported model %s as version %d of %s.", repository.manifest.fingerprint, repository.version, output)


@serve_app.command()
def serve(
    directory: Annotated[
        Path | None, typer.Argument(help="A repository or a checkpoint. Default: ./model_repository, else the starter.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    grpc_port: Port = 8001,
    http_port: Port = 8000,
    metrics_port: Port = 8002,
    model_version: Annotated[
        int | None, typer.Option(min=1, help="Keep to this one. Default: follow the active one.")
    ] = None,
    triton_option: Annotated[list[str] | None, typer.Option(help="Passed on, as --triton-option=--name=value.")] = None,
) -> None:
    """Serve a model repository with Triton until Ctrl-C."""
    from abn_core.formats.checkpoint import STARTER, is_checkpoint
    from abn_core.formats.repository import Repository
    from abn_export.cache import cached_repository
    from abn_export.triton.server import Ports
    from abn_export.triton.supervising import supervise

    default, ports = Path("model_repository"), Ports(grpc_port, http_port, metrics_port)
    directory = directory or (default if Repository.versions(default) else STARTER)
    try:
        is_fixed = is_checkpoint(directory)
        repository = cached_repository(directory) if is_fixed else Repository.open(directory, model_version)
        supervise(repository, not (is_fixed or model_version), host, ports, triton_option or ())
    except KeyboardInterrupt:
        log.info("Stopped.")


def export_main() -> None:
    run_app(export_app)


def serve_main() -> None:
    run_app(serve_app)
