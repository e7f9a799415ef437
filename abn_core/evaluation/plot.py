"""Draws recall curves."""

import re
from pathlib import Path

from abn_core.evaluation.metrics import RecallCurve
from abn_core.support.atomic import atomic_file

_PLOT_SIGNATURE = "abn-serve"
PLOT_KIND = re.compile(rb"\x89PNG.*tEXtSoftware\0abn-serve", re.DOTALL)


def plot_recall(curve: RecallCurve, path: Path, caveat: str | None) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for threshold, recall in zip(curve.thresholds[::2], curve.recall[::2], strict=True):
        axes.plot(curve.counts, recall, linestyle="--", linewidth=1, label=f"tIoU {threshold:.2f}")
    axes.plot(curve.counts, curve.recall.mean(axis=0), color="black", label=f"average (AUC {curve.area:.1f})")
    axes.set(
        xlabel="Average number of proposals a video", ylabel="Recall (%)", ylim=(0, 100), xlim=(0, curve.counts[-1])
    )
    axes.set_title(caveat or "")
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_file(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120, metadata={"Software": _PLOT_SIGNATURE})
