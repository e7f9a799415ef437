"""`abn-train`. Heavy imports wait inside the commands, so that `--help` is instant."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from abn_core.errors import AbnError, UsageError
from abn_core.limits import MAX_TOP_K
from abn_core.support.console import log, new_app, run_app

app = new_app("Train ABN and AOE-Net on stored features, and score them as the papers do.")

Features = Annotated[Path, typer.Option(help="A folder from `abn-client extract`, or of your own feature files.")]
AnnotationsPath = Annotated[Path, typer.Option(help="A spreadsheet, JSON, a labelling tool's export, or a folder.")]
UnderClass = Annotated[str | None, typer.Option(help="Only videos under this node of the annotations' class tree.")]
FeatureRate = Annotated[float | None, typer.Option(min=1e-3, help="Snippets a second, if durations do not give it.")]


Columns = Annotated[str | None, typer.Option(help="What a CSV's headings mean, as in label=verb,subset=partition.")]
AnnotatedRate = Annotated[float | None, typer.Option(min=0.01, help="At which the annotations count frames.")]
Order = Annotated[Literal["time-first", "width-first"] | None, typer.Option(help="The axes of .npy and .csv features.")]
Subset = Annotated[
    str | None, typer.Option(help="training, validation, testing or all. Default: videos that were not trained on.")
]
MinScore = Annotated[float | None, typer.Option(min=0, max=1, help="For an event. Default: the model's thresholds.")]
Recall = Annotated[float | None, typer.Option(min=0.01, max=1, help="Use the thresholds that found this share.")]
FalseAlarms = Annotated[float | None, typer.Option(min=0, help="Use the threshold that gave this many an hour.")]
OnlyEvents = Annotated[bool, typer.Option("--events", help="List the events alone.")]


@app.command()
def fit(
    features: Features,
    annotations: AnnotationsPath,
    output: Annotated[Path, typer.Option(help="The checkpoint folder. Running again resumes.")],
    preset: Annotated[str, typer.Option(help="A preset's name or a TOML file.")] = "auto",
    start_from: Annotated[Path | None, typer.Option("--from", help="Fine-tune this checkpoint, or `starter`.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Default: the preset's.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="For the weights and the order of windows.")] = None,
    training_subset: Annotated[str, typer.Option(help="The subset to learn from.")] = "training",
    validation_subset: Annotated[str | None, typer.Option(help="Default: validation, or held-out videos.")] = None,
    under_class: UnderClass = None,
    feature_rate: FeatureRate = None,
    feature_order: Order = None,
    columns: Columns = None,
    frame_rate: AnnotatedRate = None,
) -> None:
    """Train a model, keep its best epoch, and calibrate its scores on held-out videos."""
    from abn_core.formats.checkpoint import named_checkpoint
    from abn_core.training import fit as fitting
    from abn_core.training.splitting import FitOptions

    changes = {name: value for name, value in (("epochs", epochs), ("seed", seed)) if value is not None}
    start_from = start_from and named_checkpoint(start_from)
    options = FitOptions(
        preset,
        training_subset,
        validation_subset,
        under_class,
        start_from,
        feature_rate,
        changes,
        columns,
        feature_order,
        frame_rate,
    )
    fitting.fit(features, annotations, output, options)


@app.command()
def predict(
    checkpoint: Annotated[Path, typer.Option(help="A checkpoint folder, or `starter`.")],
    features: Features,
    annotations: AnnotationsPath,
    subset: Subset = None,
    top_k: Annotated[int | None, typer.Option(min=1, max=MAX_TOP_K, help="Default: 100, or every event.")] = None,
    events: OnlyEvents = False,
    min_score: MinScore = None,
    recall: Recall = None,
    false_alarms: FalseAlarms = None,
    output: Annotated[Path | None, typer.Option(help="Default: standard output.")] = None,
    nms: Annotated[Literal["soft", "hard"] | None, typer.Option(help="Default: the checkpoint's.")] = None,
    class_scores: Annotated[Path | None, typer.Option(help="Video-level class scores to join, as JSON.")] = None,
    top_classes: Annotated[int, typer.Option(min=1, max=100, help="How many of those classes.")] = 1,
    under_class: UnderClass = None,
    feature_rate: FeatureRate = None,
    feature_order: Order = None,
    columns: Columns = None,
    frame_rate: AnnotatedRate = None,
) -> None:
    """Write events and proposals for annotated videos, in the ActivityNet results format."""
    from abn_core.evaluation.class_scores import join_class_scores
    from abn_core.formats import results
    from abn_core.formats.annotations import read_annotations
    from abn_core.formats.annotations.source import hints_from
    from abn_core.formats.checkpoint import checkpoint_digest, named_checkpoint
    from abn_core.proposals.events import Strictness
    from abn_core.support.atomic import write_text
    from abn_core.support.overwriting import refuse_foreign_file

    if output:
        refuse_foreign_file(output, results.RESULTS_KIND, inputs=(annotations, class_scores))
        if output.exists() and results.journal_folder(output).exists():
            raise AbnError(f"{output} holds results of `abn-client infer`. Choose another --output.")
    known = read_annotations(annotations, hints_from(features, columns, frame_rate)).under_class(under_class)
    from abn_core.training.predict import PredictOptions, predict_from_checkpoint

    options = PredictOptions(
        subset, top_k, nms, feature_rate, feature_order, Strictness(min_score, recall, false_alarms)
    )
    checkpoint = named_checkpoint(checkpoint)
    found = predict_from_checkpoint(checkpoint, features, known, options)
    videos = {name: each.events() for name, each in found.videos.items()} if events else found.videos
    videos = join_class_scores(videos, class_scores, top_classes) if class_scores else videos
    rows = {name: each.entries() for name, each in videos.items()}
    described = results.describe_run([checkpoint_digest(checkpoint)], found.facts, found.training_videos)
    text = results.results_json(rows, described)
    if output:
        write_text(output, text)
        log.info("Wrote proposals for %d videos to %s.", len(videos), output)
    else:
        sys.stdout.write(text)


@app.command()
def evaluate(
    annotations: AnnotationsPath,
    predictions: Annotated[Path, typer.Option(help="ActivityNet results JSON.")],
    subset: Subset = None,
    protocol: Annotated[Literal["activitynet", "thumos"], typer.Option(help="Whose thresholds.")] = "activitynet",
    output_format: Annotated[Literal["table", "json"], typer.Option("--format", help="Of the figures.")] = "table",
    under_class: UnderClass = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the recall curves into this PNG.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write curves and the worst mistakes as HTML.")] = None,
    features: Annotated[Path | None, typer.Option(help="Gives the videos' lengths and frame rates.")] = None,
    columns: Columns = None,
    frame_rate: AnnotatedRate = None,
) -> None:
    """Print AR@AN, AUC and mAP, and for events their precision, recall, false alarms and errors in time."""
    from abn_core.evaluation import printing, scoring
    from abn_core.evaluation.metrics import PROTOCOLS
    from abn_core.evaluation.plot import PLOT_KIND, plot_recall
    from abn_core.evaluation.report import REPORT_KIND, write_report
    from abn_core.formats.annotations import read_annotations
    from abn_core.formats.annotations.source import Hints, hints_from
    from abn_core.formats.results import read_predictions
    from abn_core.support.overwriting import refuse_foreign_file

    if plot and report and plot.resolve() == report.resolve():
        raise UsageError("--plot and --report name the same file. Give each its own.")
    for path, kind in ((plot, PLOT_KIND), (report, REPORT_KIND)):
        if path:
            refuse_foreign_file(path, kind, inputs=(annotations, predictions))
    found = read_predictions(predictions)
    hints = hints_from(features, columns, frame_rate) if features else Hints(columns, frame_rate, lambda: found.facts)
    result = scoring.evaluate(read_annotations(annotations, hints), subset, under_class, found, PROTOCOLS[protocol])
    if plot:
        plot_recall(result.curve, plot, result.caveat)
    if report:
        write_report(result, report)
    print(json.dumps(printing.as_dict(result)) if output_format == "json" else printing.as_table(result))


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="An mmaction2 BMN checkpoint, or one of the authors' ABN or AOE-Net.")],
    output: Annotated[Path, typer.Option(help="The checkpoint folder to write.")],
    preset: Annotated[str | None, typer.Option(help="Gives the time axis and decoding. Default: by its keys.")] = None,
    attention: Annotated[Literal["soft", "adaptive"] | None, typer.Option(help="The file cannot tell.")] = None,
    with_extractor: Annotated[bool, typer.Option(help="Attach the preset's extractor, to run on video.")] = False,
) -> None:
    """Convert another program's checkpoint. Every key is checked, and no code in the file is run."""
    from abn_core.model.importing import import_checkpoint

    import_checkpoint(file, output, preset, attention, with_extractor)


def main() -> None:
    run_app(app)
