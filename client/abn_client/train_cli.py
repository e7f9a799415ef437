"""`abn-train`: the core's commands, and those that also need to decode video."""

from pathlib import Path
from typing import Annotated

import typer

from abn_core.cli import app
from abn_core.support.console import run_app

Data = Annotated[Path, typer.Argument(help="A folder of annotated sets, and clips/.")]
LeftOut = Annotated[list[str] | None, typer.Option(help="A set not to train on; may be repeated.")]
Features = Annotated[Path, typer.Option(help="Where features are kept; missing ones are extracted.")]
Checkpoint = Annotated[Path, typer.Option(help="The checkpoint folder to write.")]
WeightsFile = Annotated[Path, typer.Option(help="The .safetensors file to write.")]


@app.command()
def starter(
    data: Data,
    features: Features,
    output: Checkpoint,
    leave_out: LeftOut = None,
    preset: Annotated[str, typer.Option(help="A preset's name or a TOML file.")] = "starter",
) -> None:
    """Rebuild the shipped starter model."""
    from abn_client.jobs.shipped_models import rebuild_starter

    rebuild_starter(data, features, output, preset, leave_out or ())


@app.command()
def persons(
    data: Data,
    output: WeightsFile,
    leave_out: LeftOut = None,
    preset: Annotated[str, typer.Option(help="Names the backbone, and the DETR that teaches.")] = "detr",
    views: Annotated[int, typer.Option(min=1, help="How many crops and mosaics DETR looks at.")] = 7000,
) -> None:
    """Rebuild the head of the `map` detector, or make one for another X-CLIP."""
    from abn_client.jobs.shipped_models import rebuild_person_head

    rebuild_person_head(data, output, preset, leave_out or (), views)


@app.command()
def head(data: Data, features: Features, output: Checkpoint, leave_out: LeftOut = None) -> None:
    """Rebuild the pretrained head that `fit` may start from."""
    from abn_client.jobs.shipped_models import rebuild_head

    rebuild_head(data, features, output, leave_out or ())


@app.command()
def falls(data: Data, features: Features, output: WeightsFile, leave_out: LeftOut = None) -> None:
    """Rebuild the small network that finds falls for words."""
    from abn_client.jobs.shipped_models import rebuild_fall_recogniser

    rebuild_fall_recogniser(data, features, output, leave_out or ())


def main() -> None:
    run_app(app)
