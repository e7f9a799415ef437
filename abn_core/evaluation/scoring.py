"""Scores a predictions file against annotations."""

from dataclasses import dataclass

from abn_core.errors import AbnError, name_some
from abn_core.evaluation.metrics import Protocol, RecallCurve, precision_scores, recall_curve, recall_scores
from abn_core.formats.annotations import report_out_of_range
from abn_core.formats.annotations.records import Annotations, Predicted, VideoTruth, match_names
from abn_core.support.console import log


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
