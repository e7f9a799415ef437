"""Scores a predictions file against annotations."""

from dataclasses import dataclass, replace
from typing import TypeVar

from abn_core.errors import AbnError, name_some
from abn_core.evaluation.event_scores import EventScores, score_events
from abn_core.evaluation.metrics import Protocol, RecallCurve, precision_scores, recall_curve, recall_scores
from abn_core.formats.annotations import report_out_of_range
from abn_core.formats.annotations.records import Annotations, VideoTruth
from abn_core.formats.results import Predicted, Predictions
from abn_core.formats.video_names import match_names
from abn_core.support.console import log

Labelled = TypeVar("Labelled", VideoTruth, Predicted)


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    curve: RecallCurve
    caveat: str | None  # belongs beside every figure
    events: EventScores | None  # if the predictions mark them
    truths: dict[str, VideoTruth]  # what `events` was counted from
    predictions: dict[str, Predicted]


def _caveat(annotations: Annotations, truths: dict[str, VideoTruth], predictions: Predictions) -> str | None:
    if predictions.training_videos is None:
        trained = {name for name, truth in truths.items() if truth.subset == "training"}
        if predictions.is_ours and not annotations.names_subsets:
            return "may include training videos"
    else:
        trained = truths.keys() & match_names(annotations.videos, predictions.training_videos)
    return f"includes training videos: {len(trained)} of {len(truths)}" if trained else None


def _in_annotated_spelling(truths: dict[str, VideoTruth], matched: dict[str, Predicted]) -> dict[str, Predicted] | None:
    """None, unless the predictions carry the annotations' class names."""
    known = {label.casefold(): label for truth in truths.values() for label in truth.labels if label}
    labels = [label for each in matched.values() for label in each.labels]
    unknown = [label for label in labels if label.casefold() not in known]
    if not known or (labels and len(unknown) == len(labels)):
        if any(labels):
            log.info("No predicted label is an annotated class, so there is no mAP, and events need no class.")
        return None
    if unknown:
        names = name_some(sorted(set(unknown)))
        log.warning("%d predictions name no annotated class and add nothing to mAP: %s.", len(unknown), names)
    if unnamed := sum(truth.labels.count("") for truth in truths.values()):
        log.warning("%d segments have no label, so they count for recall but not for mAP.", unnamed)
    return {
        name: replace(each, labels=[known.get(label.casefold(), label) for label in each.labels])
        for name, each in matched.items()
    }


def _without_labels(videos: dict[str, Labelled]) -> dict[str, Labelled]:
    return {name: replace(each, labels=[""] * len(each.labels)) for name, each in videos.items()}


def evaluate(
    annotations: Annotations, subset: str | None, under_class: str | None, file: Predictions, protocol: Protocol
) -> Evaluation:
    """Recall, and mAP if it applies. Without `subset`, on the videos that the model did not train on."""
    predictions = file.videos
    if subset:
        truths = annotations.under_class(under_class).subset(subset)
    else:
        truths = annotations.under_class(under_class).unseen(
            match_names(annotations.videos, file.training_videos or [])
        )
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
        log.warning(
            "%d predicted videos belong to another subset, or were trained on, and are left out.",
            len(annotated) - len(pairs),
        )
    if strangers := sorted(predictions.keys() - set(annotated.values())):
        log.warning(
            "%d predicted videos are not annotated and count as false alarms: %s.", len(strangers), name_some(strangers)
        )
    matched = {name: predictions[other] for name, other in pairs.items()} | {
        name: predictions[name] for name in strangers
    }
    curve = recall_curve(truths, matched, protocol)
    scores, caveat = recall_scores(curve, protocol), _caveat(annotations, truths, file)
    if respelled := _in_annotated_spelling(truths, matched):
        scores, matched = scores | precision_scores(truths, respelled, protocol), respelled
    else:
        truths, matched = _without_labels(truths), _without_labels(matched)
    truths = truths | {name: VideoTruth(name) for name in strangers}
    events = None
    if all(each.is_event is not None for each in matched.values()):
        seconds = {name: facts.seconds for name in truths if (facts := file.facts.get(pairs.get(name, name)))}
        stated = {name: truth.duration_seconds for name, truth in truths.items() if truth.duration_seconds}
        events = score_events(truths, matched, stated | seconds)
    return Evaluation(scores, curve, caveat, events, truths, matched)
