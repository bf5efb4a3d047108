"""Choose and build the plots for the results of one corpus."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lmppl.metrics.statistics import NATS_PER_UNIT
from lmppl.metrics.tables import Row
from lmppl.reporting import charts
from lmppl.reporting.charts import Series
from lmppl.reporting.choice_tables import METRIC_NAMES
from lmppl.reporting.labels import find_swept_settings
from lmppl.reporting.result_view import ResultView, choose_common_metric, group_comparable_results, is_finite
from lmppl.reporting.summary import UNITS
from lmppl.reporting.text_table import format_group_name

MIN_HISTOGRAM_DOCUMENTS = 5
MAX_GROUP_CURVES = 32
_DOT_PLOT_CAPTION = (
    "Lines are 95% confidence intervals. They can overlap even if the paired difference is significant."
)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")

Curves = dict[str, dict[float, ResultView]]  # the points of each curve, by its label


@dataclass
class Plot:
    title: str
    caption: str
    svg: str
    series: Sequence[Series] = ()  # for the legend


def build_plots(results: list[ResultView]) -> list[Plot]:
    return [
        *_build_choice_plots(results),
        *_build_comparison_plots(results),
        *_build_sweep_plots(results),
        *_build_context_plots(results),
        *_build_histogram_plots(results),
    ]


def _build_choice_plots(results: list[ResultView]) -> Iterator[Plot]:
    results = [result for result in results if result.choice_accuracy is not None]
    for metric, name in METRIC_NAMES.items() if len(results) > 1 else ():
        yield Plot(
            f"Comparison by {name}",
            _DOT_PLOT_CAPTION,
            charts.draw_dot_plot(_create_dot_series(results, metric), f"{name}, higher is better"),
        )


def _create_dot_series(results: list[ResultView], metric: str) -> list[Series]:
    return [
        Series(r.label, r.index, [getattr(r, metric)], [], [getattr(r, f"{metric}_interval")])
        for r in results
    ]


def _build_comparison_plots(results: list[ResultView]) -> Iterator[Plot]:
    for comparable, metric in group_comparable_results(results):
        if len(comparable) > 1:
            series = _create_dot_series(comparable, metric)
            yield Plot(
                f"Comparison by {comparable[0].measure}",
                _DOT_PLOT_CAPTION,
                charts.draw_dot_plot(series, f"{metric.replace('_', ' ')}, lower is better"),
            )


def _build_context_plots(results: list[ResultView]) -> Iterator[Plot]:
    series = []
    for result in results:
        buckets = [
            bucket
            for bucket in result.by_context or []
            if bucket["tokens"] >= 10 and math.isfinite(bucket["cross_entropy"])
        ]
        scale = NATS_PER_UNIT[result.base] / NATS_PER_UNIT[results[0].base]
        losses = [bucket["cross_entropy"] * scale for bucket in buckets]
        intervals = (bucket.get("cross_entropy_interval") for bucket in buckets)
        band = [interval and [bound * scale for bound in interval] for interval in intervals]
        if len(buckets) > 1:
            series.append(
                Series(
                    result.label, result.index, [bucket["min_context"] for bucket in buckets], losses, band
                )
            )
    if series:
        svg = charts.draw_line_plot(
            series, "minimum context length in tokens", f"{UNITS[results[0].base]} per token"
        )
        yield Plot(
            "Loss by context",
            "If the loss is still decreasing, a longer window would lower it. Bands are 95% confidence intervals.",
            svg,
            series,
        )


def _build_histogram_plots(results: list[ResultView]) -> Iterator[Plot]:
    for comparable, metric in group_comparable_results(results):
        unit, series = "bytes" if metric == "bits_per_byte" else "tokens", []
        base = "2" if unit == "bytes" else comparable[0].base
        for result in comparable:
            values = result.document_losses[unit][np.isfinite(result.document_losses[unit])]
            if len(values) >= MIN_HISTOGRAM_DOCUMENTS and not result.model.endswith("uniform"):
                series.append(
                    Series(
                        result.label,
                        result.index,
                        (values * NATS_PER_UNIT["2"] / NATS_PER_UNIT[base]).tolist(),
                        [],
                    )
                )
        if series:
            svg = charts.draw_histograms(series, f"{UNITS[base]} per {unit[:-1]}")
            yield Plot(
                "Loss distribution over documents", "Documents further left have a lower loss.", svg, series
            )


def _build_sweep_plots(results: list[ResultView]) -> Iterator[Plot]:
    """Yield the sweep plot of the corpus, then that of each group."""
    for axis, curves in _find_sweep_curves(results):
        results_on_curves = [result for points in curves.values() for result in points.values()]
        has_choices = all(result.choice_accuracy is not None for result in results_on_curves)
        metrics = list(METRIC_NAMES) if has_choices else [choose_common_metric(results_on_curves)]
        for metric in metrics:
            yield from _build_curve_plot(f"Sweep: {axis}", axis, curves, metric, None)
        groups = (group for points in curves.values() for r in points.values() for group in r.groups or ())
        for name in list(dict.fromkeys(map(format_group_name, groups)))[:MAX_GROUP_CURVES]:
            yield from _build_curve_plot(f"Group {name}", axis, curves, metrics[0], name)


def _build_curve_plot(
    title: str, axis: str, curves: Curves, metric: str, group: str | None
) -> Iterator[Plot]:
    def get_metrics(result: ResultView) -> Row:
        return (
            vars(result)
            if group is None
            else next((row for row in result.groups or () if format_group_name(row) == group), {})
        )

    series = []
    for label, points in curves.items():
        metrics_by_x = {
            x: metrics
            for x, result in points.items()
            if (metrics := get_metrics(result)).get(metric) not in (None, math.inf)
        }
        if metrics_by_x:
            values, bands = (
                [metrics.get(name) for metrics in metrics_by_x.values()]
                for name in (metric, f"{metric}_interval")
            )
            series.append(Series(label, next(iter(points.values())).index, list(metrics_by_x), values, bands))  # type: ignore[arg-type]
    if series:
        svg = charts.draw_line_plot(series, axis, metric.replace("_", " "))
        yield Plot(
            title,
            f"{'Higher' if metric in METRIC_NAMES else 'Lower'} is better. Bands are 95% confidence intervals."
            if group is None
            else "",
            svg,
            series,
        )


def _find_sweep_curves(results: list[ResultView]) -> Iterator[tuple[str, Curves]]:
    """Yield curves of results that differ in one number: a setting, or the last number in the model's name."""
    curves_by_axis: dict[tuple[str, str], Curves] = {}
    for result in filter(is_finite, results):
        coordinates = {
            name: (re.sub(rf" {name}=\S+", "", result.label), result.resolved[name])
            for name in find_swept_settings([r for r in results if r.model == result.model])
            if type(result.resolved.get(name)) in (int, float)
        }
        if number := _LAST_NUMBER.search(result.model):
            family = _LAST_NUMBER.sub("N", result.model)
            axis = {"ngram:N": "n-gram order", "lda:N": "topics"}.get(family, f"N in {family[-40:]}")
            coordinates[axis] = (family + result.label[len(result.model) :], int(number[0]))
        for axis, (label, x) in coordinates.items():
            curves_by_axis.setdefault((axis, result.measure), {}).setdefault(label, {})[x] = result
    for (axis, _), curves in curves_by_axis.items():
        if multi_point_curves := {
            label: dict(sorted(points.items())) for label, points in curves.items() if len(points) > 1
        }:
            yield axis, multi_point_curves
