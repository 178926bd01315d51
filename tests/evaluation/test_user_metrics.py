"""The metric functions of `run.test(metrics=...)`."""

import numpy as np
import pandas as pd
import pytest

from polelab import LabError
from polelab.evaluation.user_metrics import compute_user_metrics, describe_summary_extras

TEST_LOG = pd.DataFrame({"episode": [1, 1, 1, 2, 2], "force": [3.0, -4.0, np.nan, 2.0, np.nan]})


def compute_effort(rows):
    return (rows["force"] ** 2).sum()


def read_missing_column(rows):
    return rows["torque"].sum()


def test_each_function_receives_its_own_copy_of_one_episode():
    def overwrite_force(rows):
        first_force = rows["force"][0]
        rows.loc[:, "force"] = 0.0
        return first_force

    values = compute_user_metrics({"first_force": overwrite_force, "effort": compute_effort}, TEST_LOG)
    assert values == {"first_force": [3, 2], "effort": [25, 4]}


@pytest.mark.parametrize(
    ("functions", "expected_message"),
    [
        ({"torque": read_missing_column}, r"(?s)KeyError.*test_user_metrics.py, line \d+: return rows\["),
        ({"total": lambda rows: sum(rows["force"])}, r"returned nan\n  at test_user_metrics.py, line \d+"),
        ({"forces": lambda rows: rows["force"]}, "returned a Series"),
        ({"nothing": lambda rows: None}, "returned None"),
        ({"no_parameter": lambda: 1}, "(?s)TypeError.*It receives one argument"),
        ({"score": compute_effort}, "the lab uses that name"),
        ({"=1+1": compute_effort}, "letters, digits"),
        ({"effort": 3.0}, "a function without"),
        (compute_effort, "a name and a function"),
    ],
)
def test_invalid_metric_raises_error_with_cause(functions, expected_message):
    with pytest.raises(LabError, match=expected_message):
        compute_user_metrics(functions, TEST_LOG)


def test_summary_extras_list_only_existing_metrics():
    assert describe_summary_extras({"score": 500}) == []
    assert describe_summary_extras({"metrics": {"energy_j": 12.3456}}) == ["Your metrics: energy_j 12.35"]
