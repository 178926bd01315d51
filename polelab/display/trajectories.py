"""Plot theta, or other columns of test logs, against time, with one episode highlighted."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polelab.display.step_marks import mark_step_response
from polelab.display.style import (
    COLORS,
    LIMIT_STYLE,
    Legend,
    LineStyle,
    add_cjk_font,
    apply_style,
    create_figure,
    get_color,
)
from polelab.evaluation.metrics import compute_recovery_time
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import UPRIGHT_DEG, EpisodeEnd
from polelab.plant.parameters import Plant
from polelab.plant.physics import SimulationConfig
from polelab.validation import validate_names

TRANSIENT_S = 2.0  # the duration of the start close-up and of the push close-up
STEADY_STATE_S = 1.0  # the duration of the final close-up
STEADY_STATE_ROW_COUNT = 50  # the pole must be upright in this many final rows to count as a steady state
LIMIT_VISIBILITY_FRACTION = 0.7  # a limit is drawn if a trace exceeds this fraction of it
MAX_LINE_POINTS = 6_000  # a longer trace is drawn as a min-max envelope
ENVELOPE_BIN_COUNT = 1_000
STEP_PANEL_HEIGHT_INCHES = 2.6  # of an x panel with the marks of a step response
AXIS_UNITS = frozendict(  # (axis label, factor from the log's unit to the figure's) of each column
    x=("x (m)", 1.0),
    x_ref=("x_ref (m)", 1.0),
    x_dot=("x_dot (m/s)", 1.0),
    theta=("theta (deg)", 180 / math.pi),
    theta_dot=("theta_dot (deg/s)", 180 / math.pi),
    force=("force (N)", 1.0),
)
_LIMIT_ATTRIBUTES = frozendict(theta="theta_limit_deg", x="x_limit_m")  # of Plant
_GRAY = "#8a8a8a"
_PUSH_STYLE: LineStyle = {"color": "#e69f00", "alpha": 0.45}
_TARGET_STYLE: LineStyle = {"color": "#009e73", "linestyle": ":", "linewidth": 1.4}

type TimeSpan = tuple[float, float]  # (start, stop), in s


class Trace(NamedTuple):
    """Log rows that are drawn in one style, sorted by episode and time."""

    log: pd.DataFrame
    plant: Plant | None = None  # None for a CSV file without run settings
    test_plan: TestPlan | None = None  # likewise
    label: str = ""  # empty for no legend entry
    color: str = COLORS[0]
    is_background: bool = False  # drawn thin and translucent, behind the highlighted episode


def select_highlighted_episode(*logs: pd.DataFrame) -> int | None:
    """Return the number of the shortest episode that all `logs` contain, or None if they have none in common.

    Ties go to the episode with the largest peak |theta|.
    """
    groups = [log.get("theta", log["t"] * 0).abs().groupby(log["episode"]) for log in logs]
    lengths = pd.concat([group.size() for group in groups], axis=1, join="inner").min(axis=1)
    peaks = pd.concat([group.max() for group in groups], axis=1, join="inner").max(axis=1)
    return min(lengths.index, key=lambda number: (lengths[number], -peaks[number]), default=None)


def _drop_duplicate_episodes(log: pd.DataFrame) -> pd.DataFrame:
    row_hashes = pd.util.hash_pandas_object(log.drop(columns="episode"), index=False)
    episode_hashes = row_hashes.groupby(log["episode"].to_numpy()).sum()
    return log[log["episode"].isin(episode_hashes.drop_duplicates().index)]


def split_episodes(trace: Trace, color_each_episode: bool = False) -> list[Trace]:
    """Split `trace` into its highlighted episode and a gray background trace. Duplicate episodes are dropped.

    With `color_each_episode`, return one trace per episode instead, if the palette has enough colors.
    """
    episode_count = trace.log["episode"].nunique()
    log = _drop_duplicate_episodes(trace.log)
    other_count = log["episode"].nunique() - 1
    if not other_count and episode_count > 1:
        return [trace._replace(label=f"all {episode_count:,} episodes, which are identical", log=log)]
    if color_each_episode and other_count < len(COLORS):
        return [
            trace._replace(label=f"episode {number}", log=episode_log, color=get_color(index))
            for index, (number, episode_log) in enumerate(log.groupby("episode"))
        ]
    highlighted, *backgrounds = _highlight_episode(trace._replace(log=log), select_highlighted_episode(log))
    label = f"the other {other_count:,}" if other_count > 1 else "the other one"
    backgrounds = [background._replace(label=label, color=_GRAY) for background in backgrounds]
    return [highlighted._replace(label=f"episode {highlighted.log['episode'].iloc[0]}"), *backgrounds]


def overlay_traces(traces: Sequence[Trace], include_backgrounds: bool = False) -> list[Trace]:
    """Select the same episode of all `traces`, so that they have the same start state. Each keeps its color.

    With `include_backgrounds`, the other episodes follow as background traces.
    """
    common_number = select_highlighted_episode(*(trace.log for trace in traces))
    overlaid_traces = []
    for trace in traces:
        number = select_highlighted_episode(trace.log) if common_number is None else common_number
        label = f"{trace.label}, episode {number}" if trace.log["episode"].nunique() > 1 else trace.label
        overlaid_traces += _highlight_episode(trace._replace(label=label), number)
    return [trace for trace in overlaid_traces if include_backgrounds or not trace.is_background]


def _highlight_episode(trace: Trace, episode_number: int | None) -> list[Trace]:
    """Return a trace of episode `episode_number`, followed by a background trace if there are other episodes."""
    is_highlighted = trace.log["episode"] == episode_number
    traces = [trace._replace(log=trace.log[is_highlighted])]
    background_log = _drop_duplicate_episodes(trace.log[~is_highlighted])
    if len(background_log):
        traces.append(trace._replace(label="", log=background_log, is_background=True))
    return traces


def draw_panel(axes: Axes, traces: Sequence[Trace], column: str, span: TimeSpan | None = None) -> None:
    """Draw `column` against time, with the limits that it approaches, the setpoint and the pushes.

    `span` defaults to the full duration of `traces`.
    """
    label, unit_factor = AXIS_UNITS.get(column, (column, 1.0))
    start, stop = span or _compute_time_span(traces)
    is_stepwise = column in ("action", "force")
    for trace in traces:
        if column not in trace.log or (trace.is_background and is_stepwise):
            continue
        t = trace.log["t"].to_numpy(float)
        is_visible = (start - 1e-9 <= t) & (t <= stop + 1e-9)
        t = t[is_visible]
        y = trace.log[column].to_numpy(float, na_value=np.nan)[is_visible] * unit_factor
        style: LineStyle = {"color": trace.color, "zorder": 2 if trace.is_background else 3}
        if len(t) > MAX_LINE_POINTS:
            if is_stepwise and not label.startswith("mean"):
                label = f"mean {label}"
            _draw_envelope(axes, t, y, is_stepwise, alpha=0.25 if trace.is_background else 0.8, **style)
            continue
        episode_numbers = trace.log["episode"].to_numpy()[is_visible]
        is_wrap = (np.abs(np.diff(y)) > 180) & (column == "theta")  # between +180 and -180 degrees
        break_indices = np.flatnonzero((np.diff(episode_numbers) != 0) | is_wrap) + 1
        style.update(
            lw=0.6 if trace.is_background or is_stepwise else 1.2,
            alpha=0.35 if trace.is_background else 0.95,
            drawstyle="steps-post" if is_stepwise else "default",
            marker="." if len(t) < 3 else "",
        )
        axes.plot(np.insert(t, break_indices, np.nan), np.insert(y, break_indices, np.nan), **style)
    for limit in _find_approached_limits(traces, column, (start, stop)):
        axes.axhline(limit, **LIMIT_STYLE)
    if column == "x":
        for target in _get_targets(traces):
            axes.axhline(target, **_TARGET_STYLE)
        for reference in _get_references(traces):
            axes.plot(reference.index, reference, drawstyle="steps-post", **_TARGET_STYLE)
    for push_span in _find_push_spans(traces):
        axes.axvspan(*push_span, lw=0.8, **_PUSH_STYLE)
    axes.set_ylabel(label)
    if stop > start:
        axes.set_xlim(start, stop)


def _draw_envelope(axes: Axes, t: np.ndarray, y: np.ndarray, use_mean: bool, **style: Any) -> None:
    """Fill between the minimum and the maximum of `y` in each time bin, which preserves the peaks.

    With `use_mean`, draw each bin's mean instead. The envelope of the action would fill the entire panel.
    """
    bin_width = np.ptp(t) / ENVELOPE_BIN_COUNT or 1.0
    bins = pd.Series(y).groupby(np.round((t - t.min()) / bin_width)).agg(["min", "max", "mean"])
    bin_times = t.min() + bins.index.to_numpy() * bin_width
    low, high = ("mean", "mean") if use_mean else ("min", "max")
    axes.fill_between(bin_times, bins[low], bins[high], lw=1, **style)


def _find_approached_limits(traces: Sequence[Trace], column: str, span: TimeSpan = (-math.inf, math.inf)) -> set[float]:
    """Return the signed limits of `column`, in the figure's unit, that a trace approaches within `span`."""
    limits = set()
    for trace in traces:
        limit = getattr(trace.plant, _LIMIT_ATTRIBUTES.get(column, ""), None)
        if limit and column in trace.log:
            _, unit_factor = AXIS_UNITS[column]
            values = trace.log[column][trace.log["t"].between(*span)] * unit_factor
            limits |= {sign * limit for sign in (1, -1) if (sign * values > LIMIT_VISIBILITY_FRACTION * limit).any()}
    return limits


def _get_targets(traces: Sequence[Trace]) -> set[float]:
    """Return the non-zero target positions, in m."""
    return {trace.test_plan.target_x_m for trace in traces if trace.test_plan and trace.test_plan.target_x_m}


def _get_references(traces: Sequence[Trace]) -> list[pd.Series]:
    """Return the column x_ref, indexed by time, of each trace that has one. Episodes share their reference."""
    references = [trace.log.groupby("t")["x_ref"].first() for trace in traces if "x_ref" in trace.log]
    distinct_references: list[pd.Series] = []
    for reference in sorted(references, key=len, reverse=True):
        if not any(other.reindex(reference.index).equals(reference) for other in distinct_references):
            distinct_references.append(reference)
    return distinct_references


def _find_step_response(traces: Sequence[Trace]) -> tuple[pd.DataFrame, SimulationConfig] | None:
    """Return the rows and the config of the highlighted episode, if there is only one and it has a step reference."""
    trace, *others = [trace for trace in traces if not trace.is_background]
    if others or not (trace.plant and trace.test_plan and {"x", "x_ref"} <= set(trace.log)):
        return None
    config = trace.test_plan.build_config(trace.plant)
    return None if config.reference_step is None else (trace.log, config)


def _find_push_spans(traces: Sequence[Trace]) -> list[TimeSpan]:
    """Return the spans of the fixed-time pushes that start within a trace."""
    spans = set()
    for trace in traces:
        if trace.test_plan and trace.plant and trace.test_plan.disturbance.has_fixed_push_time:
            config = trace.test_plan.build_config(trace.plant)
            push_start = config.push_from * config.time_step
            if trace.log["t"].min() <= push_start < trace.log["t"].max():
                spans.add((push_start, config.push_until * config.time_step))
    return sorted(spans)


def _build_legend(traces: Sequence[Trace], columns: Sequence[str]) -> Legend:
    legend: Legend = [(trace.label, trace.color) for trace in traces if trace.label]
    if any(_find_approached_limits(traces, column) for column in columns):
        legend.append(("limit", LIMIT_STYLE))
    if "x" in columns and _get_targets(traces):
        legend.append(("target", _TARGET_STYLE))
    if "x" in columns and any("x_ref" in trace.log for trace in traces):
        legend.append(("reference", _TARGET_STYLE))
    if _find_push_spans(traces):
        legend.append(("push", {**_PUSH_STYLE, "lw": 7}))
    return legend


def _compute_time_span(traces: Sequence[Trace]) -> TimeSpan:
    return min(trace.log["t"].min() for trace in traces), max(trace.log["t"].max() for trace in traces)


def _format_push_title(traces: Sequence[Trace]) -> str:
    """Return the push close-up's title. It has the recovery time if there is one trace, starting at t = 0."""
    trace = traces[0]
    if not (len(traces) == 1 and trace.plant and trace.test_plan and trace.log["t"].iloc[0] == 0):
        return "The push"
    truncated = "end" in trace.log and trace.log["end"].iloc[-1] == EpisodeEnd.TIME
    config = trace.test_plan.build_config(trace.plant)
    recovery_time_s = compute_recovery_time(config, trace.log["theta"].to_numpy()) if truncated else None
    return "Push: no recovery" if recovery_time_s is None else f"Push: recovery in {recovery_time_s:.2f} s"


def _select_final_title_prefix(highlighted_traces: Sequence[Trace]) -> str:
    """Return the start of the final close-up's title, which depends on how the episodes ended."""
    ends = {trace.log["end"].iloc[-1] if "end" in trace.log else "" for trace in highlighted_traces}
    final_theta = max(trace.log["theta"].iloc[-STEADY_STATE_ROW_COUNT:].abs().max() for trace in highlighted_traces)
    if final_theta > math.radians(UPRIGHT_DEG):
        ends -= {EpisodeEnd.TIME}  # a pole that swings freely reaches the time limit even if it hangs down
    if ends == {EpisodeEnd.ANGLE} and len(highlighted_traces) == 1:
        return "The fall: "
    return "Steady state: " if ends == {EpisodeEnd.TIME} else "The "


def _select_close_ups(traces: Sequence[Trace]) -> dict[str, TimeSpan]:
    """Return the span of each close-up by title: the start, the first push if there is one, and the end."""
    start, stop = _compute_time_span(traces)
    initial_s = min(TRANSIENT_S, (stop - start) / 2)
    close_ups = {f"The first {initial_s:.3g} s": (start, start + initial_s)}
    push_spans = _find_push_spans(traces)
    if push_spans:
        push_start, _ = push_spans[0]
        close_ups[_format_push_title(traces)] = max(start, push_start - 0.25), min(stop, push_start + TRANSIENT_S)
    highlighted_traces = [trace for trace in traces if not trace.is_background]
    if len(highlighted_traces) == 1:
        stop = highlighted_traces[0].log["t"].iloc[-1]
    final_s = min(STEADY_STATE_S, (stop - start) / 2)
    close_ups[f"{_select_final_title_prefix(highlighted_traces)}last {final_s:.3g} s"] = stop - final_s, stop
    return close_ups


@apply_style
def plot_time_series(traces: Sequence[Trace], columns: Sequence[str] = (), title: str = "") -> Figure:
    """Return a figure with one panel per name in `columns`, or the theta-t figure if `columns` is empty.

    Raises:
        LabError: No trace has a numeric column with one of the names.
    """
    return _plot_columns(traces, columns, title) if columns else _plot_theta(traces, title)


def _plot_theta(traces: Sequence[Trace], title: str) -> Figure:
    """Plot theta over the entire test, above a row of close-ups."""
    close_ups = _select_close_ups(traces)
    legend = _build_legend(traces, ["theta"])
    figure, grid = create_figure(4.0, 2, len(close_ups), legend, title, hspace=0.62, wspace=0.3)
    draw_panel(figure.add_subplot(grid[0, :], title="Pole angle", xlabel="t (s)"), traces, "theta")
    for index, (panel_title, span) in enumerate(close_ups.items()):
        axes = figure.add_subplot(grid[1, index], title=panel_title, xlabel="t (s)")
        draw_panel(axes, traces, "theta", span)
        axes.set_ylabel("theta (deg)" if index == 0 else "")
    return figure


def _plot_columns(traces: Sequence[Trace], columns: Sequence[str], title: str) -> Figure:
    numeric_columns = [name for trace in traces for name in trace.log.select_dtypes(["number", "bool"])]
    validate_names(columns, dict.fromkeys(numeric_columns), "The log")
    height_inches = min(0.9 + 1.3 * len(columns), 0.5 + 0.72 * max(6, len(columns)))
    legend = _build_legend(traces, columns)
    step_response = _find_step_response(traces) if "x" in columns else None
    panel_heights = [height_inches / len(columns)] * len(columns)
    if step_response:
        panel_heights[columns.index("x")] = STEP_PANEL_HEIGHT_INCHES
    figure, grid = create_figure(
        sum(panel_heights), len(columns), 1, legend, title, hspace=0.16, left=0.125, height_ratios=panel_heights
    )
    for index, column in enumerate(columns):
        axes = figure.add_subplot(grid[index])
        draw_panel(axes, traces, column)
        if step_response and column == "x":
            mark_step_response(axes, *step_response)
        axes.tick_params(labelbottom=index == len(columns) - 1)
        axes.set_ylabel(axes.get_ylabel().replace(" (", "\n("))
        add_cjk_font(axes.yaxis.label)
        axes.yaxis.set_label_coords(-0.085, 0.5)
        if column == "action" and all(map(_has_binary_actions, traces)):
            axes.set_yticks([0, 1], ["left", "right"])
        elif column == "action":
            axes.locator_params("y", integer=True)
    figure.axes[-1].set_xlabel("t (s)")
    return figure


def _has_binary_actions(trace: Trace) -> bool:
    if trace.plant and trace.plant.force_levels > 2:
        return False
    return "action" not in trace.log or set(trace.log["action"].dropna().unique()) <= {0, 1}
