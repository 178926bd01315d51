"""Plot a loop's frequency response, and the results of a stress test."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polelab.display.frequency_response import draw_bode_panels
from polelab.display.style import LIMIT_STYLE, LineStyle, apply_style, create_figure, get_color
from polelab.evaluation.plan import HOLD_STEPS
from polelab.evaluation.stress import THETA_DOT_DEG_S, TRIAL_SECONDS, StressResult

SWEEP_LABELS = frozendict(
    {  # (title, x label) of each sweep
        "angle": ("Start angle", "theta (deg), either way"),
        "push": ("A push of 0.1 s", "force (N), either way"),
        "noise": ("Noise on theta", "standard deviation (deg)"),
        "delay": ("Action delay", "steps"),
        "length": ("Wrong pole length", "true / trained"),
        "mass": ("Wrong pole mass", "true / trained"),
    }
)


@apply_style
def bode_nyquist(loop: Any) -> Figure:
    """Return the Bode and Nyquist plots of `loop`, a discrete python-control system, up to the Nyquist frequency."""
    omega = np.geomspace(0.02, np.pi / loop.dt, 1_500)
    response = loop(np.exp(1j * omega * loop.dt))
    figure, grid = create_figure(3.8, 2, 2, [], hspace=0.15, wspace=0.3)
    gain_axes = figure.add_subplot(grid[0, 0], title="Bode plot of the loop L", ylabel="gain (dB)")
    gain_axes.semilogx(omega, 20 * np.log10(np.abs(response)), color=get_color(0))
    gain_axes.axhline(0, **LIMIT_STYLE)
    gain_axes.tick_params(labelbottom=False)
    phase_axes = figure.add_subplot(grid[1, 0], xlabel="frequency (rad/s)", ylabel="phase (deg)")
    phase_deg = np.degrees(np.unwrap(np.angle(response)))
    phase_axes.semilogx(omega, phase_deg - 360 * np.round((phase_deg[-1] + 180) / 360), color=get_color(0))
    phase_axes.axhline(-180, **LIMIT_STYLE)
    phase_axes.xaxis.set_major_formatter("{x:g}")

    nyquist_axes = figure.add_subplot(grid[:, 1], xlabel="real part of L", ylabel="imaginary part of L")
    nyquist_axes.set(title="Nyquist plot, near -1", xlim=(-3.5, 1.5), ylim=(-2.5, 2.5), aspect="equal")
    nyquist_axes.plot(response.real, response.imag, color=get_color(0), label="positive frequencies")
    nyquist_axes.plot(response.real, -response.imag, "--", color=get_color(0), label="negative frequencies")
    unit_circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    nyquist_axes.plot(unit_circle.real, unit_circle.imag, ":", color="#777777", label="gain 1")
    nyquist_axes.plot(-1, 0, "+", color=LIMIT_STYLE["color"], markersize=12)
    nyquist_axes.annotate("-1", (-1, 0), (-16, 6), textcoords="offset points", color=LIMIT_STYLE["color"])
    arrow_index = min(int(np.argmin(np.abs(np.abs(response) - 0.7))), len(omega) - 2)
    tail, tip = ((z.real, z.imag) for z in response[arrow_index : arrow_index + 2])
    nyquist_axes.annotate("", tip, tail, arrowprops={"arrowstyle": "-|>", "color": get_color(0)})
    nyquist_axes.legend(loc="upper right")
    return figure


def _build_line_styles(results: Sequence[StressResult]) -> list[LineStyle]:
    """Return a line style per result. Each LQR reference is black, with a different dash pattern."""
    dash_patterns = itertools.cycle(["--", ":", "-."])
    styles: list[LineStyle] = [{"color": get_color(index)} for index in range(len(results))]
    for result, style in zip(results, styles, strict=True):
        if result.is_reference:
            style.update(color="black", linestyle=next(dash_patterns), zorder=1)
    return styles


def _draw_contour(axes: Axes, result: StressResult, mask: np.ndarray, style: LineStyle) -> None:
    """Draw the boundary of the True region of `mask`, a map over theta and theta_dot."""
    if mask.any() and not mask.all():
        contour_style = {"colors": style["color"], "linestyles": style.get("linestyle", "-")}
        axes.contour(mask, [0.5], extent=_get_map_extent(result), linewidths=1.3, **contour_style)


def _fill_region(axes: Axes, result: StressResult, mask: np.ndarray, color: str, alpha: float) -> None:
    axes.contourf(mask, [0.5, 1.5], extent=_get_map_extent(result), colors=color, alpha=alpha)


def _get_map_extent(result: StressResult) -> tuple[float, ...]:
    """Return matplotlib's `extent` (left, right, bottom, top), in deg and deg/s."""
    return -result.theta_limit_deg, result.theta_limit_deg, -THETA_DOT_DEG_S, THETA_DOT_DEG_S


@apply_style
def plot_stress(results: Sequence[StressResult]) -> Figure:
    """Return the figure for stress.png: six sweeps, a long hold, two maps of the state, and the Bode plot."""
    styles = _build_line_styles(results)
    legend = [(result.name, style) for result, style in zip(results, styles, strict=True)]
    figure, grid = create_figure(8.4, 4, 3, legend, hspace=0.6, wspace=0.45, height_ratios=[2, 2, 3, 3])
    for index, (key, (title, x_label)) in enumerate(SWEEP_LABELS.items()):
        axes = figure.add_subplot(grid[index], title=title, xlabel=x_label, ylim=(-5, 105))
        axes.set_ylabel(f"survived {TRIAL_SECONDS:g} s (%)")
        for result, style in zip(results, styles, strict=True):
            axes.plot(result.sweeps[key].levels, 100 * result.sweeps[key].survived, **style)
        if key in ("length", "mass"):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
    hold_axes = figure.add_subplot(grid[6], title=f"A {HOLD_STEPS:,}-step hold", xlabel="t (s)", ylabel="x (m)")
    map_labels = {"xlabel": "theta (deg)", "ylabel": "theta_dot (deg/s)"}
    region_axes = figure.add_subplot(grid[7], title="Region of attraction", **map_labels)
    boundary_axes = figure.add_subplot(grid[8], title="The first push", **map_labels)
    first_result = results[0]
    if first_result.prefers_right.any():
        boundary_axes.set_title("First push; shaded: right")
        _fill_region(boundary_axes, first_result, first_result.prefers_right, styles[0]["color"], alpha=0.2)
    for result, style in zip(results, styles, strict=True):
        hold_axes.plot(np.arange(len(result.hold_x)) * 10 * result.time_step_s, result.hold_x, **style)
        _draw_contour(region_axes, result, result.recovers, style)
        if result.recovers.any():
            _fill_region(region_axes, result, result.recovers, style["color"], alpha=0.1)
        _draw_contour(boundary_axes, result, result.prefers_right, style)
    bode_grid = grid[3, :].subgridspec(1, 2, wspace=0.3)
    gain_axes = figure.add_subplot(bode_grid[0])
    phase_axes = figure.add_subplot(bode_grid[1])
    draw_bode_panels(gain_axes, phase_axes, [result.frequency_response for result in results], styles)
    return figure
