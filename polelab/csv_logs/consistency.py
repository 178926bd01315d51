"""Detect a column of the lab's test.csv that was converted to another unit but kept its name.

The columns constrain each other: t follows from step, each rate is the derivative of its position, and the
accelerations obey the pole's equation of motion. A change of unit breaks one of these relations.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

_MIN_TRANSITION_COUNT = 3
_MAX_RATE_RATIO = 20  # the smallest change of unit is a factor of 57; rounding and the integrator give a few at most
_MAX_TIME_RATIO = 300  # the smallest change of a time unit is a factor of 1,000
_MAX_GRAVITY_M_S2 = 200
_MAX_HALF_LENGTH_M = 5


class UnitMismatch(NamedTuple):
    """Evidence that a column, or its rate, is not in the lab's unit."""

    column: str  # "t", "x" or "theta"
    evidence: str


class _MotionFit(NamedTuple):
    """The parameters with which the pole's equation of motion best fits a log."""

    gravity_m_s2: float
    half_length_m: float
    relative_residual: float


def find_unit_mismatches(table: pd.DataFrame, time_step_s: float, max_theta_rad: float) -> Iterator[UnitMismatch]:
    """Yield each relation that `table` breaks. The time comes first, because the other relations depend on it."""
    transitions = _build_transitions(table)
    rate_ratios = {name: _compute_rate_ratio(transitions, name) for name in ("theta", "x")}
    if "step" in table:
        step_duration = (table["t"] / table["step"])[table["step"] > 0].median()
        if step_duration > _MAX_TIME_RATIO * time_step_s:
            yield UnitMismatch("t", f"t grows by {step_duration:g} in a step, not by {time_step_s:g} s.")
    if all(ratio < 1 / _MAX_TIME_RATIO for ratio in rate_ratios.values()):
        yield UnitMismatch("t", "t advances much faster than theta_dot and x_dot imply.")

    # Exclude each episode's last row, since a terminal state exceeds the limit.
    magnitude = table["theta"].abs().where(table["end"] == "", 0) if "end" in table else table["theta"].abs()
    if magnitude.max() > max_theta_rad:
        evidence = f"in row {magnitude.idxmax()}, theta is {magnitude.max():g} in size: degrees or radians?"
        yield UnitMismatch("theta", evidence)
    for name, ratio in rate_ratios.items():
        if ratio > _MAX_RATE_RATIO:
            yield UnitMismatch(name, f"{name} changes about {ratio:.0f} times faster than {name}_dot says.")
        if ratio < 1 / _MAX_RATE_RATIO:
            yield UnitMismatch(name, f"{name} changes about {1 / ratio:.0f} times slower than {name}_dot says.")
    yield from _find_motion_mismatches(transitions)


def _build_transitions(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that are followed by their next step, with each variable's change per second as `d_NAME`."""
    if not {"episode", "step"} <= set(table):
        return pd.DataFrame()
    rows = table.filter(["episode", "step", "t", "x", "x_dot", "theta", "theta_dot"]).sort_values(["episode", "step"])
    changes = rows.shift(-1) - rows
    has_next_step = (changes["episode"] == 0) & (changes["step"] == 1) & (changes["t"] > 0)
    return rows.join(changes.div(changes["t"], axis=0).add_prefix("d_"))[has_next_step]


def _compute_rate_ratio(transitions: pd.DataFrame, name: str) -> float:
    """Return the size of the derivative of column `name` over that of its rate column, or NaN if it is unknown."""
    if len(transitions) < _MIN_TRANSITION_COUNT or not {name, f"{name}_dot"} <= set(transitions):
        return math.nan
    # A quantile ignores the few jumps where theta wraps around.
    derived_rate = transitions[f"d_{name}"].abs().quantile(0.75)
    logged_rate = transitions[f"{name}_dot"].abs().quantile(0.75)
    return derived_rate / logged_rate if derived_rate and logged_rate else math.nan


def _find_motion_mismatches(transitions: pd.DataFrame) -> Iterator[UnitMismatch]:
    """Detect a position and its rate that were converted together, and so still agree with each other."""
    if transitions.empty or not {"x_dot", "theta_dot"} <= set(transitions):
        return
    longest_episode = transitions["episode"].mode()[0]  # the pole's length can differ between episodes
    rows = transitions[transitions["episode"] == longest_episode]
    if len(rows) < _MIN_TRANSITION_COUNT:
        return
    radian_fit = _fit_motion(rows, 1.0)
    degree_fit = _fit_motion(rows, math.pi / 180)
    is_plausible = degree_fit.gravity_m_s2 < _MAX_GRAVITY_M_S2 and 0 < degree_fit.half_length_m < _MAX_HALF_LENGTH_M
    if is_plausible and degree_fit.relative_residual < min(radian_fit.relative_residual, 0.1):
        yield UnitMismatch("theta", "theta and theta_dot fit the cart's motion as degrees, not as radians.")
    is_too_large = radian_fit.gravity_m_s2 > _MAX_GRAVITY_M_S2 and radian_fit.half_length_m > _MAX_HALF_LENGTH_M
    if is_too_large and radian_fit.relative_residual < 0.1:
        yield UnitMismatch("x", "x and x_dot are too large for the pole's motion, if they are in m and m/s.")


def _fit_motion(rows: pd.DataFrame, radians_per_unit: float) -> _MotionFit:
    """Fit g and l in: x_acc cos(theta) = g sin(theta) - 4/3 l theta_acc. It holds for any force and any masses."""
    theta = rows["theta"].to_numpy() * radians_per_unit
    theta_acc = rows["d_theta_dot"].to_numpy() * radians_per_unit
    terms = np.column_stack([np.sin(theta), -4 / 3 * theta_acc])
    target = rows["d_x_dot"].to_numpy() * np.cos(theta)
    if not (np.isfinite(terms).all() and target.any()):
        return _MotionFit(math.nan, math.nan, math.nan)
    parameters = np.linalg.lstsq(terms, target)[0]
    relative_residual = np.linalg.norm(terms @ parameters - target) / np.linalg.norm(target)
    return _MotionFit(parameters[0], parameters[1], float(relative_residual))
