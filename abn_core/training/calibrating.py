"""Fits a model's chances and thresholds to what it predicted for videos that it had not trained on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from abn_core.calibration import LOG_ODDS_LIMIT, Calibration, ClassCalibration, OperatingPoint, chance_of, log_odds
from abn_core.evaluation.matching import Matches, match
from abn_core.evaluation.metrics import ByVideo, Truths, class_counts
from abn_core.formats.checkpoint import CONFIG_FILE, read_config
from abn_core.proposals.events import EventRule
from abn_core.support.atomic import write_text
from abn_core.support.console import log
from abn_core.training.corpus import Video

_ROWS_PER_SEGMENT = 4  # the curve is fitted to the best rows: those far below any threshold would outnumber them
_MIN_SLOPE = 0.25
_BEND_SCALE = 0.1  # under the same penalty, a smaller term needs more evidence
# A model with more data is more often right at a high score. Between two and four folds of THUMOS-14's training
# videos, half as much data again steepened the curve above its bend by 7%.
_SLOPE_POWER_OF_DATA = 0.17
_TRUSTED_SEGMENTS = 30  # a class with so many gets a threshold halfway between its own and that of all classes
_PLACE_IN_GAP, _LOWEST_FOR_GAP = 0.25, 0.15
_POINTS = 40


def _curve(matches: Matches, segments: int, trained_share: float) -> tuple[tuple[float, float], ...]:
    """Platt's scaling, with one bend. Its softened labels keep a few flawless videos from promising certainty."""
    from sklearn.linear_model import LogisticRegression

    best = matches.take(np.arange(min(len(matches.scores), _ROWS_PER_SEGMENT * segments)))
    if not len(best.scores):
        return (-LOG_ODDS_LIMIT, -LOG_ODDS_LIMIT), (LOG_ODDS_LIMIT, LOG_ODDS_LIMIT)
    odds, rights, wrongs = log_odds(best.scores), best.is_right.sum(), (~best.is_right).sum()
    softened = np.where(best.is_right, (rights + 1) / (rights + 2), 1 / (wrongs + 2))
    bend = float(odds[min(segments, len(odds) - 1)])  # about where the events end
    terms = np.stack([odds - bend, _BEND_SCALE * np.maximum(odds - bend, 0)], axis=1)
    labels, weights = np.repeat([1, 0], len(odds)), np.concatenate([softened, 1 - softened])
    model = LogisticRegression(C=100).fit(np.tile(terms, (2, 1)), labels, weights)
    below, added = model.coef_[0].tolist()
    above, at_bend = (below + _BEND_SCALE * added) / trained_share**_SLOPE_POWER_OF_DATA, float(model.intercept_[0])
    if max(below, above) < _MIN_SLOPE:  # the scores tell next to nothing, so all get about the share that were right
        at_bend = float(log_odds(softened.mean()) - _MIN_SLOPE * (odds.mean() - bend))
    return (
        (-LOG_ODDS_LIMIT, at_bend - max(below, _MIN_SLOPE) * (bend + LOG_ODDS_LIMIT)),
        (bend, at_bend),
        (LOG_ODDS_LIMIT, at_bend + max(above, _MIN_SLOPE) * (LOG_ODDS_LIMIT - bend)),
    )


def _lowered_within_gap(threshold: float, chances: np.ndarray) -> float:
    """Every place between the same two held-out events has the same F1, and in other footage actions score less."""
    above, below = chances[chances >= threshold].min(initial=1), chances[chances < threshold].max(initial=0)
    odds = log_odds(np.array([below, above])) @ (1 - _PLACE_IN_GAP, _PLACE_IN_GAP)
    return min(threshold, max(float(chance_of(odds)), _LOWEST_FOR_GAP))


def _measured(events: Matches, segments: int, hours: float) -> ClassCalibration:
    if not events.is_right.any():
        return ClassCalibration(threshold=0.5, points=())
    hits, false_alarms = events.is_right.cumsum(), (~events.is_right).cumsum()
    cuts = (events.scores + np.append(events.scores[1:], 0)) / 2  # each keeps one more event
    f1_scores = 2 * hits / (hits + false_alarms + segments)
    # Any event whose chance passes half the best F1 adds to it, so a higher best cut is the luck of a small sample.
    threshold = _lowered_within_gap(min(cuts[f1_scores.argmax()], f1_scores.max() / 2), events.scores)
    # Only a cut just below a right event can be the best for some recall or rate.
    worthwhile = np.flatnonzero(events.is_right)
    by_recall = worthwhile[np.linspace(0, len(worthwhile) - 1, _POINTS).round().astype(int)]
    is_last_before_false = np.append(~events.is_right[1:], True)
    fewest_false = np.flatnonzero(events.is_right & is_last_before_false)[: _POINTS // 4]
    points = [
        OperatingPoint(
            threshold=float(f"{cuts[at]:.6g}"),
            recall=round(hits[at] / segments, 4),
            false_alarms_per_hour=round(false_alarms[at] / hours, 3),
        )
        for at in np.union1d(by_recall, fewest_false)
    ]
    return ClassCalibration(threshold=float(f"{threshold:.6g}"), points=tuple(points))


def calibrate(
    truths: Truths, predictions: ByVideo, hours: float, classes_may_overlap: bool, trained_share: float = 1
) -> Calibration:
    """The models that predicted had `trained_share` of the data of the one that is calibrated."""
    counts = class_counts(truths)
    curve = _curve(match(truths, predictions), counts.total(), trained_share)
    nothing = ClassCalibration(threshold=0.5, points=())
    calibration = Calibration(curve=curve, segments=counts.total(), hours=hours, overall=nothing, classes={})
    candidates = {}
    for name, predicted in predictions.items():
        distinct = predicted.marked(EventRule(0.0, {}, classes_may_overlap)).events()
        candidates[name] = replace(distinct, scores=calibration.chances(distinct.scores))
    events = match(truths, candidates)
    overall, classes = _measured(events, counts.total(), hours), {}
    for label, count in sorted(counts.items()):
        own, trust = _measured(events.take(events.labels == label), count, hours), count / (count + _TRUSTED_SEGMENTS)
        threshold = trust * own.threshold + (1 - trust) * overall.threshold
        classes[label] = own.model_copy(update={"threshold": float(f"{threshold:.6g}")})
    return calibration.model_copy(update={"overall": overall, "classes": classes})


def store_calibration(
    checkpoint: Path, held_out: Sequence[Video], predictions: ByVideo, trained_share: float = 1
) -> None:
    config, truths = read_config(checkpoint), {video.name: video.truth for video in held_out}
    assert config.network
    hours = sum(video.timeline.duration_seconds for video in held_out) / 3600
    calibration = calibrate(truths, predictions, hours, config.network.head.scores_each_class, trained_share)
    config = config.changed(network={"calibration": calibration.model_dump()})
    write_text(checkpoint / CONFIG_FILE, config.model_dump_json(indent=1) + "\n")
    log.info("Calibrated on %d segments in %d held-out videos.", calibration.segments, len(held_out))
