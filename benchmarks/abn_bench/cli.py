"""`abn-bench`."""

import importlib
import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from abn_core.errors import AbnError, UsageError
from abn_core.support.console import log, new_app, printable, run_app

app = new_app("Measure latency, throughput, memory and recall beside the baselines.")

_SUITE_MODULES = {"stages": "networks", "boundary": "networks", "triton": "servers", "cameras": "cameras"}
_SUITE_MODULES |= {"api": "uploads", "soak": "uploads"}
_SUITE_MODULES |= dict.fromkeys(("video", "folder", "resolution", "startup", "length"), "videos")
_SUITE_MODULES |= {"recall": "accuracy", "persons": "accuracy", "gpu": "engines"}
_REPORT_KINDS = {"json": rb'(?s)\{.*"generator": "abn-bench"', "html": rb'(?s)<!doctype html>.*content="abn-bench"'}
_USUAL_SUITES = ("video", "folder", "boundary", "stages", "triton", "resolution", "startup")


@app.command()
def run(
    video: Annotated[Path, typer.Argument(help="Ten seconds to a minute of moving footage.")],
    output: Annotated[Path, typer.Option(help="Gets report.json and report.html. Other suites there are kept.")] = Path(
        "abn-report"
    ),
    suite: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(_SUITE_MODULES)}; may be repeated.")
    ] = None,
    repository: Annotated[Path | None, typer.Option(help="Default: the starter model.")] = None,
    url: Annotated[list[str] | None, typer.Option(help="Time these servers instead of a local one.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="For recall: a folder of sets with videos/ and annotations.json.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each piece of work.")] = 5,
    long_minutes: Annotated[float, typer.Option(min=0.1, max=1440, help="Of the long video.")] = 30,
    soak_minutes: Annotated[float, typer.Option(min=0.01, max=1440, help="Of the run under load.")] = 10,
) -> None:
    """Run suites, and save the report after each."""
    names = suite or (["triton"] if url else [*_USUAL_SUITES, "recall"] if data else list(_USUAL_SUITES))
    if unknown := [name for name in names if name not in _SUITE_MODULES]:
        raise UsageError(f"There is no suite {unknown[0]!r}. The suites are {', '.join(_SUITE_MODULES)}.")
    from abn_bench.report.measurements import Report, describe_machine
    from abn_bench.report.report_page import render_report
    from abn_bench.timing import Subject
    from abn_core.support.atomic import write_text
    from abn_core.support.overwriting import refuse_foreign_file

    report, saved, page = Report(machine=describe_machine()), output / "report.json", output / "report.html"
    for path in (saved, page):
        refuse_foreign_file(path, re.compile(_REPORT_KINDS[path.suffix[1:]]))
    if saved.exists() and (report := Report.read(saved)).machine != describe_machine():
        raise AbnError(f"{saved} is from another machine or other versions. Choose another --output.")
    with tempfile.TemporaryDirectory() as scratch:
        subject = Subject(video, repository, tuple(url or ()), data, repeats, long_minutes, soak_minutes, Path(scratch))
        log.info("%s lasts %.1f s.", video.name, subject.video_seconds)
        for name in names:
            log.info("Running %s.", name)
            result = getattr(importlib.import_module(f"abn_bench.suites.{_SUITE_MODULES[name]}"), name)(subject)
            report = report.model_copy(update={"suites": report.suites | {name: result}})
            write_text(saved, report.model_dump_json(indent=1) + "\n")
            write_text(page, render_report(report))
            for each in result.measurements:
                print(printable(f"{each.name:<62}{each.p50_ms:10.1f} ms {each.throughput:9.2f} {each.unit}"))
            for figure in result.figures:
                print(printable(f"{figure.name:<62}{figure.value:10.2f}  {figure.verdict}".rstrip()), flush=True)


@app.command()
def compare(before: Path, after: Path) -> None:
    """Show how two reports differ."""
    from abn_bench.report.measurements import Report, comparison

    print("\n".join(map(printable, comparison(Report.read(before), Report.read(after)).splitlines())))


def main() -> None:
    run_app(app)
