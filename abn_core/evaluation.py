"""Scores a predictions file against annotations."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from abn_core.annotations import report_out_of_range
from abn_core.annotations.records import Annotations, Predicted, VideoTruth, match_names
from abn_core.console import log
from abn_core.errors import AbnError, name_some
from abn_core.metrics import Protocol, RecallCurve, precision_scores, recall_curve, recall_scores
from abn_core.storage import atomic_file, read_json, refuse_foreign_file
from abn_core.words import tidy

_PLOT_SIGNATURE = "abn-serve"


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    curve: RecallCurve


def evaluate(
    annotations: Annotations, truths: dict[str, VideoTruth], predictions: dict[str, Predicted], protocol: Protocol
) -> Evaluation:
    """Scores `truths`, a part of `annotations`: recall always, and mAP when the predictions carry its class names."""
    total = sum(len(truth.labels) for truth in truths.values())
    if not total:
        raise AbnError("These videos have no annotated segment to score against. Choose another --subset.")
    outside = [row for truth in truths.values() for row in truth.rows_out_of_range(truth.duration_seconds)]
    report_out_of_range(outside, total, "are scored as they stand")
    annotated = match_names(annotations.videos, predictions)
    pairs = {name: other for name, other in annotated.items() if name in truths}
    if not pairs:
        raise AbnError(
            f"No prediction matches an annotated video: predictions name {name_some(list(predictions), 2) or 'none'}, "
            f"annotations {name_some(list(truths), 2)}. Check the files and --subset."
        )
    if missing := [name for name in truths if name not in pairs]:
        log.warning(
            "%d of %d videos have no predictions and count as missed: %s.",
            len(missing),
            len(truths),
            name_some(missing),
        )
    if len(annotated) > len(pairs):
        log.warning("%d predicted videos belong to another subset and are left out.", len(annotated) - len(pairs))
    if strangers := sorted(predictions.keys() - set(annotated.values())):
        log.warning(
            "%d predicted videos are not annotated and count as false alarms: %s.", len(strangers), name_some(strangers)
        )
    matched = {name: predictions[other] for name, other in pairs.items()} | {
        name: predictions[name] for name in strangers
    }
    curve = recall_curve(truths, matched, protocol)
    scores = recall_scores(curve, protocol)
    known = {label for truth in truths.values() for label in truth.labels} - {""}
    labels = [label for each in matched.values() for label in each.labels]
    if known.intersection(labels):
        if unknown := [label for label in labels if label not in known]:
            log.warning(
                "%d predictions name no annotated class and add nothing to mAP: %s.",
                len(unknown),
                name_some(sorted(set(unknown))),
            )
        scores |= precision_scores(truths, matched, protocol)
    elif any(labels):
        log.info("No predicted label is an annotated class, so there is no mAP.")
    return Evaluation(scores, curve)


def _ranked_classes(entry: object) -> list[tuple[str, float]]:
    pairs = entry.items() if isinstance(entry, dict) else [(each["label"], each["score"]) for each in entry]  # type: ignore[attr-defined]
    return sorted(((tidy(label), float(score)) for label, score in pairs), key=lambda pair: -pair[1])


def join_class_scores(predictions: dict[str, Predicted], path: Path, top_classes: int) -> dict[str, Predicted]:
    """The papers' detection: each proposal once for each of its video's best classes, with the scores multiplied."""
    document = read_json(path)
    try:
        results = document.get("results", document)
        if "class" in document:  # CUHK's form: one row of scores a video
            results = {name: dict(zip(document["class"], row, strict=True)) for name, row in results.items()}
        classes = {name: _ranked_classes(entry)[:top_classes] for name, entry in results.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise AbnError(f'{path}: expected {{"results": {{"video": [{{"label": ..., "score": ...}}]}}}}.') from None
    pairs = match_names(predictions, classes)
    if missing := [name for name in predictions if not classes.get(pairs.get(name, ""))]:
        raise AbnError(f"{path} has no class scores for {name_some(missing)}. Add them.")
    joined = {}
    for name, predicted in predictions.items():
        best = classes[pairs[name]]
        scores = np.concatenate([predicted.scores * score for _, score in best])
        labels, order = [label for label, _ in best for _ in predicted.scores], np.argsort(-scores, kind="stable")
        joined[name] = Predicted(
            np.tile(predicted.segments, (len(best), 1))[order], scores[order], [labels[i] for i in order]
        )
    return joined


def plot_recall(curve: RecallCurve, path: Path) -> None:
    from matplotlib.figure import Figure

    refuse_foreign_file(path, _PLOT_SIGNATURE.encode())
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for threshold, recall in zip(curve.thresholds[::2], curve.recall[::2], strict=True):
        axes.plot(curve.counts, recall, linestyle="--", linewidth=1, label=f"tIoU {threshold:.2f}")
    axes.plot(curve.counts, curve.recall.mean(axis=0), color="black", label=f"average (AUC {curve.area:.1f})")
    axes.set(
        xlabel="Average number of proposals a video", ylabel="Recall (%)", ylim=(0, 100), xlim=(0, curve.counts[-1])
    )
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_file(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120, metadata={"Software": _PLOT_SIGNATURE})
