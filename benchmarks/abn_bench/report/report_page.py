"""The report as one HTML page."""

import base64
import io

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from abn_bench.report.measurements import Measurement, Report


def _plot(measurements: list[Measurement]) -> str:
    """Throughput where all share a unit, else latency; beside it, where the time went."""
    has_split = any(each.split_seconds for each in measurements)
    figure = Figure(figsize=(11, 0.9 + 0.24 * len(measurements)), layout="constrained")
    axes = figure.subplots(1, 1 + has_split, sharey=True, squeeze=False)[0]
    rows, is_rate = range(len(measurements)), len({each.unit for each in measurements}) == 1
    values = [each.throughput if is_rate else each.p50_ms for each in measurements]
    axes[0].bar_label(axes[0].barh(rows, values, color="#2563eb"), fmt="%.3g", padding=2, fontsize=8)
    axes[0].set_yticks(rows, [each.name for each in measurements], fontsize=8, parse_math=False)
    axes[0].set(
        xlabel=measurements[0].unit if is_rate else "median ms",
        xscale="log" if max(values) > 50 * min(values) else "linear",
    )
    axes[0].invert_yaxis()
    if has_split:
        lefts = [0.0] * len(measurements)
        for part in dict.fromkeys(name for each in measurements for name in each.split_seconds):
            widths = [each.split_seconds.get(part, 0) for each in measurements]
            axes[1].barh(rows, widths, left=lefts, label=part)
            lefts = [left + width for left, width in zip(lefts, widths, strict=True)]
        axes[1].set_xlabel("seconds, summed over threads")
        figure.legend(loc="outside right upper", fontsize=7)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def render_report(report: Report) -> str:
    environment = Environment(loader=PackageLoader("abn_bench.report", "."), autoescape=True, trim_blocks=True)
    return environment.get_template("report_page.html").render(report=report, plot=_plot)
