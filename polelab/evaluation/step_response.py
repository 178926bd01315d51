"""The metrics of the cart's response to a StepReference, computed by python-control."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from polelab.bootstrap.cures import need

RISE_LIMITS = (0.1, 0.9)  # fractions of the step
SETTLING_BAND = 0.05  # a fraction of the step
STEADY_STATE_FRACTION = 0.1  # the final part of a response that is treated as its steady state
_METRIC_FORMATS = frozendict(  # field of StepMetrics: (label, format of the value, text for None)
    rise_time_s=("rise time", "{:.2f} s", "never"),
    overshoot_percent=("overshoot", "{:.1f}%", "undefined"),
    undershoot_percent=("undershoot", "{:.1f}%", "undefined"),
    x_settling_time_s=("settling time", "{:.2f} s", "never"),
    steady_state_error_m=("steady-state error", "{:.3f} m", "undefined"),
)


class StepMetrics(NamedTuple):
    """The metrics of one step response. A metric is None if the response does not reach the level that defines it."""

    rise_time_s: float | None = None
    overshoot_percent: float | None = None
    undershoot_percent: float | None = None
    x_settling_time_s: float | None = None
    steady_state_error_m: float | None = None


def format_step_metric(name: str, value: float | None) -> str:
    """Return the label and the value of the field `name` of StepMetrics, such as "rise time 0.84 s"."""
    label, value_format, missing_text = _METRIC_FORMATS[name]
    return f"{label} {missing_text if value is None else value_format.format(value)}"


def import_control() -> ModuleType:
    """Import and return python-control. Raise LabError if it is not installed."""
    return need("control", "StepReference")


def find_steady_state_index(sample_count: int) -> int:
    """Return the index of the first steady-state sample in a response of `sample_count` samples."""
    return sample_count - math.ceil(STEADY_STATE_FRACTION * sample_count)


def compute_step_metrics(x: np.ndarray, step_m: float, time_step_s: float) -> StepMetrics:
    """Return the metrics of the response `x` (m), whose first sample is at a step of the reference to `step_m`.

    They are relative to `step_m`, not to the final value of `x`. A response that never reaches the upper rise limit
    has only a steady-state error. A response has settled only if its whole steady state is within SETTLING_BAND.
    """
    steady_state_index = find_steady_state_index(len(x))
    steady_state_error_m = abs(step_m - float(x[steady_state_index:].mean()))
    response = x / step_m
    if response.max() < RISE_LIMITS[1]:  # `step_info` would raise IndexError
        return StepMetrics(steady_state_error_m=steady_state_error_m)
    times = np.arange(len(x)) * time_step_s
    info = import_control().step_info(
        response, timepts=times, final_output=1.0, SettlingTimeThreshold=SETTLING_BAND, RiseTimeLimits=RISE_LIMITS
    )
    has_settled = info["SettlingTime"] <= times[steady_state_index]  # False for NaN
    return StepMetrics(
        rise_time_s=round(info["RiseTime"], 9),
        overshoot_percent=info["Overshoot"],
        undershoot_percent=info["Undershoot"],
        x_settling_time_s=round(info["SettlingTime"], 9) if has_settled else None,
        steady_state_error_m=steady_state_error_m,
    )
