"""The `log` parameter of a Controller's law: its own columns in test.csv."""

import numpy as np
import pytest
from support import run_episode

from polelab import Controller, LabError, Plant, TestPlan, load_run
from polelab.evaluation.metrics import build_test_log
from polelab.evaluation.rollout import run_rollouts

CONFIG = TestPlan(steps=20).build_config(Plant())


def test_logged_values_align_with_rows_of_each_episode():
    def compute_force(x, x_dot, theta, theta_dot, log):
        log["measured_theta"] = theta
        if theta_dot > 0:
            log["positive_rate"] = np.array([theta_dot])
        return theta + theta_dot

    test_log = build_test_log(list(run_rollouts(Controller(compute_force), CONFIG, 3)))
    has_action = test_log["action"].notna()
    np.testing.assert_array_equal(test_log["measured_theta"], test_log["theta"].where(has_action))
    expected_rates = test_log["theta_dot"].where(has_action & (test_log["theta_dot"] > 0))
    np.testing.assert_array_equal(test_log["positive_rate"], expected_rates)


def test_log_parameter_with_default_keeps_its_default():
    def compute_force(x, x_dot, theta, theta_dot, log=False):
        return 10 if log is False else -10

    assert set(run_episode(Controller(compute_force), CONFIG).forces) == {10}


@pytest.mark.parametrize(
    ("name", "value", "expected_code"),
    [
        *((name, 1.0, "invalid_log_name") for name in ("theta", "force_n", "x_ref", "=1+1", "Gain", 3)),
        *(("estimate", value, "invalid_log_value") for value in ("1", None, np.zeros(4))),
    ],
)
def test_invalid_log_entry_is_rejected(name, value, expected_code):
    def compute_force(x, x_dot, theta, theta_dot, log):
        log[name] = value
        return 0

    with pytest.raises(LabError) as error_info:
        run_episode(Controller(compute_force), CONFIG)
    assert error_info.value.code == expected_code


def test_kalman_example_logs_and_plots_its_estimates(lab):
    lab.edit_script({"STRESS": False}, script="examples/kalman.py").run_in_process("examples/kalman.py")
    rows = load_run(lab.get_newest_run()).test.query("t > 1").dropna()
    for name in ("x_dot", "theta_dot"):
        assert (rows[f"{name}_estimate"] - rows[name]).std() < 0.1 * rows[name].std()
    assert (lab.get_newest_run() / "estimate.png").exists()
