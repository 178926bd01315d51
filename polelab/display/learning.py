"""Plot learning curves, Q-table sizes and the map of a trained policy."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from polelab.agents.policy import Policy, get_method
from polelab.display.style import Legend, LineStyle, apply_style, create_figure, get_color
from polelab.display.trajectories import select_highlighted_episode
from polelab.plant.parameters import Plant
from polelab.runs.history import DEFAULT_GAMMA

MAX_SCATTER_POINTS = 5_000
MAP_RESOLUTION = 121  # grid points along each axis of the policy map
MAP_TRAJECTORY_S = 10.0  # the duration of the trajectory drawn on the policy map
_EPISODE_STYLE: LineStyle = {"color": "#999999", "marker": ".", "linestyle": ""}
_FORCE_COLORMAP = LinearSegmentedColormap.from_list("forces", ["#9ecae9", "#ffffff", "#fdc98a"])
_VALUE_COLORMAP = LinearSegmentedColormap.from_list("values", ["#8073ac", "#f7f7f7", "#7fd18a"])
_DIAGNOSTIC_LABELS = frozendict(  # (title, y label) of each column
    loss=("Loss", "loss"),
    epsilon=("Exploration", "epsilon"),
)
_VALUE_LINES: frozendict[str, tuple[str, LineStyle]] = frozendict(  # (legend label, style) of each column
    discounted_return=("discounted return (measured)", {"color": get_color(2), "lw": 1.6}),
    mean_q=("mean Q (predicted)", {"color": get_color(6), "lw": 1.6, "linestyle": "--"}),
)


def _select_finite_columns(table: pd.DataFrame, columns: Iterable[str]) -> list[str]:
    """Return those of `columns` that are in `table` and have a finite value."""
    return [column for column in columns if column in table and np.isfinite(table[column].to_numpy(float)).any()]


def _mask_overflow(values: pd.Series) -> pd.Series:
    """Replace the values that would overflow an axis with NaN."""
    return values.where(values.abs() < 1e100)


@apply_style
def plot_training(
    train: pd.DataFrame, progress: pd.DataFrame, swings_freely: bool = False, gamma: float = DEFAULT_GAMMA
) -> Figure:
    """Return the figure for training.png, from train.csv and progress.csv. `gamma` labels the discounted return."""
    legend: Legend = [
        ("evaluation: steps upright" if swings_freely else "evaluation (no exploration)", get_color(0)),
        ("training, mean of 20 (exploring)", get_color(1)),
        ("one training episode", _EPISODE_STYLE),
    ]
    value_columns = _select_finite_columns(progress, _VALUE_LINES)
    legend += [_VALUE_LINES[column] for column in value_columns]
    figure, grid = create_figure(3.7, 2, 3, legend, hspace=0.62, wspace=0.45, height_ratios=[3, 2])
    train = train.assign(mean=train["length"].rolling(20, min_periods=1).mean())
    train = train.iloc[:: max(1, len(train) // MAX_SCATTER_POINTS)]
    axes = figure.add_subplot(grid[0, :], title="Learning", ylabel="steps" if swings_freely else "steps survived")
    axes.plot(train["steps"], train["length"], **_EPISODE_STYLE, markersize=3)
    axes.plot(train["steps"], train["mean"], color=get_color(1), lw=1.6)
    axes.plot(progress["steps"], progress["score"], "o-", color=get_color(0), lw=1.8, markersize=4)
    axes.set_ylim(bottom=0)
    if value_columns:
        axes = figure.add_subplot(grid[1, 0], title="Value of the start states", ylabel=f"value (\u03b3 = {gamma:g})")
        for column in value_columns:
            axes.plot(progress["steps"], _mask_overflow(progress[column]), **_VALUE_LINES[column][1])
    for index, column in enumerate(_select_finite_columns(train, _DIAGNOSTIC_LABELS), 1 if value_columns else 0):
        title, y_label = _DIAGNOSTIC_LABELS[column]
        axes = figure.add_subplot(grid[1, index], title=title, ylabel=y_label)
        values = _mask_overflow(train[column])
        axes.plot(train["steps"], values, color="#333333")
        if column == "loss" and (values > 0).sum() > 1 and not (values < 0).any():
            axes.set_yscale("log")  # with ticks labeled 0.1, 0.2, 0.5, 1 instead of powers of ten
            low, high = axes.get_ylim()
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
    for axes in figure.axes:
        axes.set_xlabel("training steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


@apply_style
def plot_learning_curves(curves: Sequence[tuple[str, pd.DataFrame]], title: str = "") -> Figure:
    """Plot (label, curve) pairs, with curves from `read_curve`. Per-episode curves get a rolling mean."""
    legend = [(f"{name}: {curve.attrs['meaning']}", get_color(index)) for index, (name, curve) in enumerate(curves)]
    figure, grid = create_figure(3.6, 1, 1, legend, title)
    axes = figure.add_subplot(grid[0], title="Learning")
    axes.set(xlabel="training steps", ylabel="steps survived")
    for index, (_, curve) in enumerate(curves):
        stride = max(1, len(curve) // MAX_SCATTER_POINTS)
        steps = curve["steps"][::stride]
        rolling_mean = curve["length"].rolling(curve.attrs["window"], min_periods=1).mean()
        axes.plot(steps, curve["length"][::stride], ".", color=get_color(index), markersize=3, alpha=0.35)
        axes.plot(steps, rolling_mean[::stride], color=get_color(index), lw=1.6)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


@apply_style
def table_growth(buckets: Sequence[Sequence[int]], runs: pd.DataFrame) -> Figure:
    """Plot a Q-table's cell count, and the episodes that it needs to solve, for each shape in `buckets`.

    `runs` is `Comparison.runs` of a comparison over `buckets`.
    """
    figure, grid = create_figure(3.4, 1, 2, [], wspace=0.36, bottom=0.27, left=0.11)
    cell_counts = [int(np.prod(shape)) for shape in buckets]
    positions = range(len(buckets))
    size_axes = figure.add_subplot(grid[0], title="Size of the table", ylabel="cells", yscale="log")
    bars = size_axes.bar(positions, cell_counts, color=get_color(0))
    size_axes.bar_label(bars, [f"{count:,}" for count in cell_counts])
    episode_axes = figure.add_subplot(grid[1], ylabel="episodes to solve", yscale="log")
    episode_axes.set_title("Episodes needed, and seeds that solved")
    for index, (_, variant_runs) in enumerate(runs.groupby("setting", sort=False)):
        episode_counts = variant_runs["episodes_to_solve"].dropna().to_numpy(float)
        jitter = np.linspace(-0.2, 0.2, len(episode_counts))
        episode_axes.plot(index + jitter, episode_counts, "o", color=get_color(1), ms=4)
        solved_label = f"{len(episode_counts)}/{len(variant_runs)}"
        episode_axes.text(index, 0.95, solved_label, ha="center", transform=episode_axes.get_xaxis_transform())
    episode_axes.set(xlim=(-0.5, len(buckets) - 0.5), ylim=(100, 3 * max(episode_axes.get_ylim()[1], 1_000)))
    for axes in (size_axes, episode_axes):
        axes.set_xticks(positions, [str(tuple(shape)) for shape in buckets], rotation=25, ha="right")
        axes.set_xlabel("buckets for x, x_dot, theta, theta_dot")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
    return figure


def _compute_grid_values(policy: Policy, x: float, max_theta_deg: float, max_theta_dot_deg_s: float) -> np.ndarray:
    """Return a row of action values per grid point, with theta varying fastest and the cart at rest at `x`."""
    theta_deg, theta_dot_deg_s = np.meshgrid(
        np.linspace(-max_theta_deg, max_theta_deg, MAP_RESOLUTION),
        np.linspace(-max_theta_dot_deg_s, max_theta_dot_deg_s, MAP_RESOLUTION),
    )
    states = np.zeros((MAP_RESOLUTION**2, 4))
    states[:, 0] = x
    states[:, 2:] = np.radians([theta_deg.ravel(), theta_dot_deg_s.ravel()]).T
    return np.concatenate([policy.compute_values(batch) for batch in np.array_split(states, 8)])


@apply_style
def plot_policy_map(policy: Policy, log: pd.DataFrame, plant: Plant, x: float) -> Figure:
    """Plot the greedy force and max Q over theta and theta_dot, with the cart at rest at `x` (m).

    The highlighted episode of the test log `log` is drawn on top. A policy without Q values has only the force map.
    """
    episode_log = log[log["episode"] == select_highlighted_episode(log)].query(f"t <= {MAP_TRAJECTORY_S}")
    trajectory = np.degrees(episode_log[["theta", "theta_dot"]].to_numpy())
    peak_theta, peak_theta_dot = np.abs(trajectory).max(axis=0)
    max_theta = min(max(2 * peak_theta, 4), 1.1 * plant.theta_range_deg, 180)
    max_theta_dot = max(1.25 * peak_theta_dot, 60)
    values = _compute_grid_values(policy, x, max_theta, max_theta_dot)
    level_count = values.shape[1]

    forces = plant.forces
    color_margin = plant.force_n / (level_count - 1)
    force_style = {
        "cmap": _FORCE_COLORMAP.resampled(level_count),
        "vmin": forces[0] - color_margin,
        "vmax": forces[-1] + color_margin,
    }
    has_q = get_method(policy.kind).has_q
    title = "The first push" if policy.memory_steps else "The chosen push"
    if has_q:
        title += ": argmax Q(s, a)"
    panels: list[tuple[str, np.ndarray, LineStyle]] = [(title, forces[values.argmax(axis=1)], force_style)]
    if has_q:
        panels.append(("The value: max Q(s, a)", values.max(axis=1), {"cmap": _VALUE_COLORMAP}))

    legend: Legend = [
        (f"test episode {episode_log['episode'].iloc[0]}", {"color": "black", "lw": 1}),
        ("its start", {"color": "black", "marker": "o", "linestyle": ""}),
    ]
    figure, grid = create_figure(2.9, 1, len(panels), legend, wspace=0.32, right=0.96)
    wrap_indices = np.flatnonzero(np.abs(np.diff(trajectory[:, 0])) > 180) + 1
    trajectory = np.insert(trajectory, wrap_indices, np.nan, axis=0)  # a NaN breaks the line
    for index, (title, cell_values, style) in enumerate(panels):
        axes = figure.add_subplot(grid[index], title=title, xlabel="theta (deg)")
        style.update(extent=(-max_theta, max_theta, -max_theta_dot, max_theta_dot), origin="lower", aspect="auto")
        image = axes.imshow(cell_values.reshape(MAP_RESOLUTION, MAP_RESOLUTION), interpolation="nearest", **style)
        axes.plot(*trajectory.T, color="black", lw=0.6, scalex=False, scaley=False)
        axes.plot(*trajectory[0], "o", color="black", markersize=5, scalex=False, scaley=False)
        axes.grid(False)
        colorbar = figure.colorbar(image, ax=axes, pad=0.03)
        if index == 0:
            axes.set_ylabel("theta_dot (deg/s)")
            max_force = plant.force_n
            ticks = {-max_force: f"{max_force:g} N\nleft", max_force: f"{max_force:g} N\nright"}
            if level_count % 2:
                ticks[0] = "0"
            colorbar.set_ticks(list(ticks), labels=list(ticks.values()))
    return figure
