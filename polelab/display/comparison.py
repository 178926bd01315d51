"""Plot a comparison: a strip plot of the seeds for each metric, then a row of panels for each variant."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from polelab.comparison.metrics import FAILURE_COST, NEVER_COST, Metric, compute_median
from polelab.comparison.statistics import VariantResults
from polelab.display.style import FIGURE_WIDTH_INCHES, LIMIT_STYLE, add_cjk_font, apply_style, get_color, truncate_label
from polelab.display.tables import get_display_width
from polelab.display.trajectories import Trace, draw_panel

STRIP_PLOT_HEIGHT_INCHES = 1.62
STRIP_PLOT_COLUMNS = 3
LEGEND_HEIGHT_INCHES = 0.3
ROW_HEIGHT_INCHES = 1.55
ROW_TITLE_INCHES = 0.3  # of ROW_HEIGHT_INCHES
ROW_AXIS_INCHES = 0.42  # likewise. Every row has its own axis labels, because a page break can follow any row
_SENTINEL_MARKERS = ((NEVER_COST, "^"), (FAILURE_COST, "x"))  # (cost, marker), from the bottom up
_SENTINEL_SPACING = 0.22  # as a fraction of the height of the numeric axis


class VariantRow(NamedTuple):
    """The data for one variant's row of panels."""

    variant: VariantResults
    curves: list[np.ndarray]  # one array per seed, with a (step, score) row per evaluation
    episode: Trace | None  # the test episode that is closest to the variant's medians
    caption: str  # the seed and the number of `episode`


@apply_style
def plot_comparison(rows: Sequence[VariantRow]) -> Figure:
    """Return the figure for comparison.png."""
    metrics = list(rows[0].variant.medians)
    strip_row_count = math.ceil(len(metrics) / STRIP_PLOT_COLUMNS)
    strips_height_inches = STRIP_PLOT_HEIGHT_INCHES * strip_row_count + 0.06
    height_inches = strips_height_inches + LEGEND_HEIGHT_INCHES + ROW_HEIGHT_INCHES * len(rows)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height_inches))

    def compute_margins(top_inches: float, bottom_inches: float) -> dict[str, Any]:
        """Convert distances from the figure's top edge to GridSpec margins."""
        top = 1 - top_inches / height_inches
        bottom = 1 - bottom_inches / height_inches
        return {"left": 0.095, "right": 0.98, "top": top, "bottom": bottom}

    margins = compute_margins(0.3, strips_height_inches - 0.3)
    metric_grid = figure.add_gridspec(strip_row_count, STRIP_PLOT_COLUMNS, hspace=0.5, wspace=0.42, **margins)
    for index, metric in enumerate(metrics):
        _draw_strip_plot(figure.add_subplot(metric_grid[index]), [row.variant for row in rows], metric)

    rows_top_inches = strips_height_inches + LEGEND_HEIGHT_INCHES
    margins = compute_margins(rows_top_inches + ROW_TITLE_INCHES, height_inches - ROW_AXIS_INCHES)
    gap_inches = ROW_TITLE_INCHES + ROW_AXIS_INCHES
    hspace = gap_inches / (ROW_HEIGHT_INCHES - gap_inches)
    variant_grid = figure.add_gridspec(len(rows), 3, width_ratios=(1, 2.2, 1), hspace=hspace, wspace=0.36, **margins)
    panels = variant_grid.subplots(squeeze=False)
    for index, row in enumerate(rows):
        _draw_variant_row(panels[index], row, get_color(index))
    for column, label in zip(panels.T, ("training steps", "t (s)", "t (s)"), strict=True):
        _format_column(column, label)
    for row, learning_axes in zip(rows, panels[:, 0], strict=True):
        if not row.curves:
            learning_axes.set_axis_off()
    legend_anchor = (0.5, 1 - (rows_top_inches + 0.14) / height_inches)
    handles = _build_legend_handles(rows, list(panels.flat))
    figure.legend(handles=handles, loc="lower center", bbox_to_anchor=legend_anchor, ncols=3, fontsize=8)
    return figure


def _build_legend_handles(rows: Sequence[VariantRow], panels: Sequence[Axes]) -> list[Artist]:
    """Return the legend entries for what `panels` show."""
    handles: list[Artist] = []
    if any(row.curves for row in rows):
        handles.append(Line2D([], [], color="#444444", lw=1.4, label="median score in training"))
        handles.append(Patch(color="#444444", alpha=0.2, lw=0, label="middle half of the seeds"))
    if any(line.get_color() == LIMIT_STYLE["color"] for axes in panels for line in axes.lines):
        handles.append(Line2D([], [], label="limit of theta or of the track", **LIMIT_STYLE))
    return handles


def _draw_variant_row(panels: Sequence[Axes], row: VariantRow, color: str) -> None:
    learning_axes, theta_axes, x_axes = panels
    max_label_width = 82 - len(row.caption) * 3 // 4
    label = row.variant.label
    if get_display_width(label) > max_label_width:  # the values alone are more useful than truncated names
        label = ", ".join(map(str, row.variant.spec.values.values()))
    title = f"#{row.variant.number} {truncate_label(label, max_label_width)}"
    add_cjk_font(learning_axes.set_title(title, fontweight="bold", fontsize=9))
    x_axes.set_title(row.caption, loc="right", fontsize=8, color="#444444")
    if row.curves:
        _draw_median_curve(learning_axes, row.curves, color)
    elif row.variant.seed_count:
        learning_axes.annotate("no training", (0.5, 0.5), xycoords="axes fraction", ha="center")
    learning_axes.set_ylabel("median score")
    learning_axes.xaxis.set_major_formatter(_format_step_count)
    if row.episode:
        traces = [row.episode._replace(color=color)]
        draw_panel(theta_axes, traces, "theta")
        draw_panel(x_axes, traces, "x")


def _format_step_count(step_count: float, _position: float = 0) -> str:
    """Return a tick label such as "50k". A fraction of a step gets no label."""
    return EngFormatter(sep="")(step_count) if float(step_count).is_integer() else ""


def _draw_median_curve(axes: Axes, curves: Sequence[np.ndarray], color: str) -> None:
    """Draw the median evaluation score over the seeds, and a band for the interquartile range."""
    # Episode-based rollouts end at different steps, so use each seed's nearest evaluation.
    steps = curves[0][:, 0]
    scores = np.array([curve[np.abs(curve[:, :1] - steps).argmin(axis=0), 1] for curve in curves])
    axes.plot(steps, -compute_median(-scores), color=color, lw=1.4)
    quartile_index = len(scores) // 4
    low, high = np.sort(scores, axis=0)[[quartile_index, -1 - quartile_index]]
    axes.fill_between(steps, low, high, color=color, alpha=0.2, lw=0)
    axes.update_datalim([(0, 0)])


def _format_column(column: Sequence[Axes], x_label: str) -> None:
    """Give all panels in `column` the same axes, so that the variants are visually comparable."""
    extents = np.array([axes.dataLim.extents for axes in column])
    extents = extents[np.isfinite(extents).all(axis=1)]
    if not len(extents):
        extents = np.array([[0, 0, 1, 1]])
    y_min = extents[:, 1].min()
    x_max, y_max = extents[:, 2:].max(axis=0)
    margin = 0.08 * (y_max - y_min) or 1
    for axes in column:
        axes.set(xlim=(0, x_max or 1), ylim=(y_min - margin, y_max + margin))
        axes.tick_params(labelsize=8)
        axes.set_xlabel(x_label, fontsize=8, labelpad=0)
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        axes.yaxis.label.set_fontsize(8)


def _draw_strip_plot(axes: Axes, variants: Sequence[VariantResults], metric: Metric) -> None:
    """Draw a point per seed and a line at the median. Runs without a value go in labeled rows above the numbers."""
    all_costs = [metric.to_value(variant.costs.get(metric, np.zeros(0))) for variant in variants]
    pooled_costs = np.concatenate(all_costs)
    values = pooled_costs[pooled_costs < NEVER_COST]
    min_value = values.min(initial=0)  # a user metric may be negative
    value_range = 1.06 * (values.max(initial=0) - min_value) or 1
    value_limit = min_value + value_range
    sentinels = [(cost, marker) for cost, marker in _SENTINEL_MARKERS if cost in pooled_costs]
    row_height = _SENTINEL_SPACING * value_range
    sentinel_heights = {cost: value_limit + row_height * (index + 0.75) for index, (cost, _) in enumerate(sentinels)}

    for index, (variant, costs) in enumerate(zip(variants, all_costs, strict=True)):
        color = get_color(index)
        if variant.is_deterministic:
            costs = costs[:1]
        jitter = 0.28 if len(costs) > 1 else 0
        positions = np.linspace(index - jitter, index + jitter, len(costs))
        has_value = costs < NEVER_COST
        axes.plot(positions[has_value], costs[has_value], "o", color=color, markersize=3, alpha=0.8)
        if variant.medians[metric] < NEVER_COST:
            median = metric.to_value(variant.medians[metric])
            axes.plot([index - 0.38, index + 0.38], [median, median], color="black", lw=1)
        for cost, marker in sentinels:
            marker_positions = positions[costs == cost]
            heights = np.full(len(marker_positions), sentinel_heights[cost])
            axes.plot(marker_positions, heights, marker, color=color, markersize=3.5)

    labels_by_height = _build_value_ticks(metric, min_value, value_limit) if len(values) else {}
    labels_by_height |= {height: metric.format_cost(cost) for cost, height in sentinel_heights.items()}
    axes.set_yticks(list(labels_by_height), list(labels_by_height.values()))
    top = value_limit + row_height * (len(sentinels) + 0.2)
    if sentinels:
        axes.axhspan(value_limit, top, color="#eeeeee", lw=0, zorder=0)
    add_cjk_font(axes.set_title(truncate_label(metric.name, 24)))
    if not metric.is_user_defined:
        axes.set_ylabel(metric.unit.strip().replace("/", "per ") or "steps")
    axes.set(xlim=(-0.5, len(variants) - 0.5), ylim=(min_value - 0.04 * value_range, top))
    tick_labels = [f"#{variant.number}" if len(variants) < 8 else str(variant.number) for variant in variants]
    labels_overlap = len(tick_labels) > 7 and len(tick_labels[-1]) > 2
    axes.set_xticks(range(len(variants)), tick_labels, rotation=90 if labels_overlap else 0)
    axes.tick_params(labelsize=8)


def _build_value_ticks(metric: Metric, min_value: float, value_limit: float) -> dict[float, str]:
    """Return the label of each tick from `min_value` to `value_limit`, by its value."""
    locator = MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=not metric.unit and not metric.is_user_defined)
    ticks = [float(tick) for tick in locator.tick_values(min_value, value_limit) if min_value <= tick <= value_limit]
    return {tick: _format_step_count(tick) if metric.is_training_metric else f"{tick:g}" for tick in ticks}
