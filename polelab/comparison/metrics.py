"""The metrics on which a comparison ranks its runs. Each is declared only here."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from polelab.evaluation.metrics import Summary
from polelab.runs.history import TrainingHistory

NEVER_COST = 1e300  # the event, such as settling, never occurred
FAILURE_COST = math.inf  # a run that failed ranks below every run that solved the test
MIN_RELATIVE_DIFFERENCE = 0.1  # medians that differ by a smaller fraction do not justify more seeds


class Metric(NamedTuple):
    """A quantity that is computed for each run. Runs are ranked by its cost, for which lower is better."""

    column: str  # of runs.csv and summary.csv
    name: str
    description: str
    get_value: Callable[[Summary, TrainingHistory], float | None]  # None means never
    unit: str = ""
    format_spec: str = ".2f"
    higher_is_better: bool = False  # if True, a failure lowers the value, so FAILURE_COST is not used
    is_training_metric: bool = False
    min_difference: float = 0.0  # in `unit`; medians that differ by less do not justify more seeds
    is_user_defined: bool = False
    never_text: str = "never"  # shown for NEVER_COST

    def to_value[Costs: (float, np.ndarray)](self, costs: Costs) -> Costs:
        """Return the metric's values for `costs`. NEVER_COST and FAILURE_COST are unchanged."""
        return -costs if self.higher_is_better else costs

    def compute_costs(self, values: np.ndarray, survived: np.ndarray) -> np.ndarray:
        """Return each run's cost. NaN in `values` means never, and False in `survived` means that the run failed."""
        if self.higher_is_better:
            return -values
        return np.where(survived, np.nan_to_num(values, nan=NEVER_COST), FAILURE_COST)

    def find_relevant_differences(self, costs: np.ndarray) -> np.ndarray:
        """Return the boolean matrix whose element [a, b] says that costs[a] is lower than costs[b] enough to matter."""
        costs = np.minimum(costs, NEVER_COST)
        magnitudes = np.maximum.outer(np.abs(costs), np.abs(costs))
        return -np.subtract.outer(costs, costs) > np.maximum(MIN_RELATIVE_DIFFERENCE * magnitudes, self.min_difference)

    def format_cost(self, cost: float) -> str:
        """Return `cost` as the metric's value with its unit, or as "never", "failed" or "-" (no data)."""
        if math.isnan(cost):
            return "-"
        if cost == NEVER_COST:
            return self.never_text
        if cost == FAILURE_COST:
            return "failed"
        return f"{self.to_value(cost):{self.format_spec}}{self.unit}"


def compute_median(costs: np.ndarray) -> np.ndarray:
    """Return the upper median along axis 0, or NaN if `costs` is empty. All tables and figures use this median."""
    return np.sort(costs, axis=0)[len(costs) // 2] if len(costs) else np.array(math.nan)


def _compute_settling_time(summary: Summary, _: TrainingHistory) -> float | None:
    """Return the mean of settling plus recovery time in seconds, or None if any episode did not settle."""
    times = [episode.settling_time_s for episode in summary.episodes]
    times += [episode.recovery_time_s for episode in summary.episodes if episode.was_pushed]
    return None if None in times else sum(filter(None, times)) / len(summary.episodes)


def _create_step_metric(column: str, name: str, description: str, unit: str) -> Metric:
    """Return the Metric of the field `column` of Summary, which is None unless every episode has a value."""
    format_spec, min_difference = {" s": (".2f", 0.1), "%": (".1f", 1.0), " m": (".3f", 0.02)}[unit]
    return Metric(
        column=column,
        name=name,
        description=description,
        get_value=lambda summary, _: getattr(summary, column),
        unit=unit,
        format_spec=format_spec,
        min_difference=min_difference,
        never_text="undefined" if unit == "%" else "never",  # an overshoot of "never" would read as 0%
    )


SCORE = Metric(
    column="score",
    name="score",
    description="the steps survived; in a swing-up, the steps spent upright",
    get_value=lambda summary, _: summary.score,
    format_spec=",.0f",
    higher_is_better=True,
)
RMS_THETA = Metric(
    column="rms_theta_deg",
    name="RMS theta",
    description="how far the pole leans: its root-mean-square angle",
    get_value=lambda summary, _: summary.rms_theta_deg,
    unit=" deg",
    min_difference=0.05,
)
DRIFT = Metric(
    column="final_abs_x_m",
    name="drift",
    description="the cart's distance from its target at the end",
    get_value=lambda summary, _: summary.final_abs_x_m,
    unit=" m",
    min_difference=0.02,
)
SETTLING = Metric(
    column="settling_time_s",
    name="settling time",
    description=(
        'until theta stays within 1 degree, plus the recovery from a push; "never" unless every episode settled'
    ),
    get_value=_compute_settling_time,
    unit=" s",
    min_difference=0.1,
)
SWITCHING = Metric(
    column="switches_per_s",
    name="switching rate",
    description="changes of the force in a second",
    get_value=lambda summary, _: summary.switches_per_s,
    unit="/s",
    format_spec=".1f",
)
SOLVED_FROM = Metric(
    column="solved_from_step",
    name="solved from",
    description="the training step from which every evaluation was solved",
    get_value=lambda _, history: history.find_solved_from_step(),
    format_spec=",.0f",
    is_training_metric=True,
)
METRICS = SCORE, RMS_THETA, DRIFT, SETTLING, SWITCHING, SOLVED_FROM  # every comparison ranks these
RMS_FORCE = Metric(  # ranked only if it varies: with two force levels, it always equals force_n
    column="rms_force_n",
    name="RMS force",
    description="how hard the motor works: its root-mean-square force",
    get_value=lambda summary, _: round(summary.rms_force_n or 0.0, 9),  # rounding errors must not break ties
    unit=" N",
)
STEP_METRICS = (  # ranked if the test has a StepReference
    _create_step_metric(
        "rise_time_s",
        "rise time",
        "from 10% to 90% of the step. This and the next two have no value unless x reached 90% in every episode",
        " s",
    ),
    _create_step_metric("overshoot_percent", "overshoot", "how far x goes past the reference", "%"),
    _create_step_metric("undershoot_percent", "undershoot", "how far x moves the wrong way", "%"),
    _create_step_metric(
        "x_settling_time_s",
        "x settling time",
        'until the error of x stays within 5% of the step; "never" unless every episode settled',
        " s",
    ),
    _create_step_metric("steady_state_error_m", "steady-state error", "the error of x that remains at the end", " m"),
)
_BUILT_IN_METRICS = *METRICS, RMS_FORCE, *STEP_METRICS
# The names in runs.csv, summary.csv and the tables that a user metric must not replace.
RESERVED_NAMES = frozenset(
    [
        *(metric.column for metric in _BUILT_IN_METRICS),
        *(metric.name for metric in _BUILT_IN_METRICS),
        *"setting seed solved held collapsed drifted first_solved_step episodes_to_solve swing_up_time_s".split(),
        *"seconds status note engine fingerprint ends".split(),
        *"seeds errors diverged solved_with_drift solved_share solved_low solved_high".split(),
    ]
)


@functools.cache
def get_user_metric(name: str) -> Metric:
    """Return the Metric for the key `name` of `run.test(metrics=...)`. A reserved name gets the suffix "_user"."""
    column = f"{name}_user" if name in RESERVED_NAMES else name
    return Metric(
        column=column,
        name=column,
        description="your own metric: its mean over the test episodes",
        get_value=lambda summary, _: summary.metrics[name],
        format_spec=".4g",
        is_user_defined=True,
    )


def select_optional_metrics(has_step: bool, user_metric_names: Iterable[str]) -> tuple[Metric, ...]:
    """Return the metrics that only some runs have: STEP_METRICS if `has_step`, and then the user's."""
    return *(STEP_METRICS if has_step else ()), *map(get_user_metric, user_metric_names)
