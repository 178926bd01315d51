"""The metrics of `run.test(metrics=...)`, and the text that shows them and the step metrics."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pandas as pd

from polelab.errors import LabError
from polelab.evaluation.metrics import EpisodeMetrics, Summary
from polelab.evaluation.step_response import StepMetrics, format_step_metric
from polelab.plant.reward import get_callable_name, is_one_element_array
from polelab.user_code import find_user_line
from polelab.validation import raise_invalid_value

type MetricFunction = Callable[[pd.DataFrame], float]  # the rows of one episode -> a number; less is better
type MetricFunctions = Mapping[str, MetricFunction]

MAX_NAME_LENGTH = 40
_USAGE_HINT = 'use a name and a function without (), as in metrics={"energy_j": compute_energy}.'
_BUILT_IN_NAMES = frozenset(field.name for cls in (Summary, EpisodeMetrics) for field in dataclasses.fields(cls))


def validate_metric_functions(functions: object) -> dict[str, MetricFunction]:
    """Return `functions` as a dict, or {} for None. Raise LabError for an invalid name or function."""
    if functions is None:
        return {}
    if not isinstance(functions, Mapping):
        raise_invalid_value("metrics", get_callable_name(functions) if callable(functions) else functions, _USAGE_HINT)
    for name, function in functions.items():
        if not isinstance(name, str) or not name.isidentifier() or len(name) > MAX_NAME_LENGTH:
            hint = f'use up to {MAX_NAME_LENGTH} letters, digits and _, starting with a letter, such as "energy_j".'
            raise_invalid_value("the name of a metric", name, hint)
        if name in _BUILT_IN_NAMES:
            raise_invalid_value("the name of a metric", name, f'the lab uses that name. Use "my_{name}".')
        if not callable(function):
            raise_invalid_value(f"metrics[{name!r}]", function, _USAGE_HINT)
    return dict(functions)


def compute_user_metrics(functions: MetricFunctions | None, test_log: pd.DataFrame) -> dict[str, list[float]]:
    """Return each function's value for each episode of `test_log`. Each call receives its own copy of the rows.

    Raises:
        LabError: `functions` is invalid, or a function raises or does not return one finite number.
    """
    return {
        name: [_call_metric(name, function, rows.reset_index(drop=True)) for _, rows in test_log.groupby("episode")]
        for name, function in validate_metric_functions(functions).items()
    }


def _call_metric(name: str, function: MetricFunction, rows: pd.DataFrame) -> float:
    subject = f"For episode {rows['episode'].iloc[0]}, the metric {name} ({get_callable_name(function)})"
    columns = ", ".join(rows)
    try:
        value: Any = function(rows)
    except Exception as error:
        location = find_user_line(error) or _find_definition(function)
        raise LabError(
            f"{subject} raised {error!r}\n  at {location}\n"
            f"It receives one argument: a table of the episode's rows, with the columns {columns}.",
            code="metric_exception",
            parameter=name,
        ) from None
    if is_one_element_array(value) or isinstance(value, np.bool_):
        value = value.item()
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    is_scalar = value is None or isinstance(value, numbers.Real)
    hint = "Make it return one finite number."
    if isinstance(value, numbers.Real):
        hint += (
            " In the last row, action, reward and force are empty (NaN): "
            'rows["force"].sum() skips that row, but sum(rows["force"]) does not.'
        )
    raise LabError(
        f"{subject} returned {value if is_scalar else f'a {type(value).__name__}'}\n  at {_find_definition(function)}\n"
        + hint,
        code="invalid_metric_value",
        parameter=name,
    )


def _find_definition(function: MetricFunction) -> str:
    """Return the file name and first line number of `function`, or its name if it has no code object."""
    code = getattr(function, "__code__", None)
    return f"{Path(code.co_filename).name}, line {code.co_firstlineno}" if code else get_callable_name(function)


def describe_summary_extras(summary_json: Mapping[str, Any]) -> list[str]:
    """Return one line for the mean step metrics and one for the mean user metrics, each only if the test has them."""
    lines = []
    if summary_json.get("reference_step_m"):
        parts = [_describe_step_metric(name, summary_json) for name in StepMetrics._fields]
        lines.append(f"Step response of x: {', '.join(parts)}")
    if user_metrics := summary_json.get("metrics"):
        lines.append(f"Your metrics: {', '.join(f'{name} {value:.4g}' for name, value in user_metrics.items())}")
    return lines


def _describe_step_metric(name: str, summary_json: Mapping[str, Any]) -> str:
    """Return the mean of the step metric `name` as text. If only some episodes have no value, count them."""
    episodes = summary_json["episodes"]
    missing_count = sum(episode[name] is None for episode in episodes)
    suffix = f" in {missing_count} of {len(episodes)} episodes" if 0 < missing_count < len(episodes) else ""
    return format_step_metric(name, summary_json[name]) + suffix
