"""The step metrics, against formulas and python-control's linear closed loop."""

import math

import control
import numpy as np
import pytest
from support import SHORT_RUN_EDITS, run_episode

from polelab import Controller, Plant, StartAt, StepReference, TestPlan
from polelab.agents.lqr import design, linearise
from polelab.evaluation.metrics import summarize_episodes
from polelab.evaluation.step_response import StepMetrics, compute_step_metrics
from polelab.evaluation.user_metrics import describe_summary_extras
from polelab.runs.settings import to_jsonable

TIME_STEP_S = 0.001
TIMES = np.arange(10_001) * TIME_STEP_S


@pytest.mark.parametrize("step_m", [0.5, -0.5])
def test_first_order_response_matches_formulas(step_m):
    metrics = compute_step_metrics(step_m * (1 - np.exp(-TIMES)), step_m, TIME_STEP_S)
    assert metrics == pytest.approx((math.log(9), 0, 0, math.log(20), 0), abs=2 * TIME_STEP_S)


def test_metrics_are_relative_to_reference_and_not_to_final_value():
    metrics = compute_step_metrics(1.2 * (1 - np.exp(-5 * TIMES)), 1.0, TIME_STEP_S)
    assert metrics.overshoot_percent == pytest.approx(20)
    assert metrics.steady_state_error_m == pytest.approx(0.2)
    assert metrics.x_settling_time_s is None


def test_response_below_90_percent_has_only_steady_state_error():
    metrics = compute_step_metrics(0.8 * (1 - np.exp(-5 * TIMES)), 1.0, TIME_STEP_S)
    assert metrics == StepMetrics(steady_state_error_m=pytest.approx(0.2))


def test_oscillation_that_ends_inside_band_has_not_settled():
    x = 1 + 0.5 * np.sin(math.pi * TIMES)
    assert x[-1] == pytest.approx(1)
    assert compute_step_metrics(x, 1.0, TIME_STEP_S).x_settling_time_s is None


@pytest.mark.parametrize("step_m", [0.2, -0.2])
def test_lqr_step_metrics_match_linear_closed_loop(step_m):
    plant = Plant(force_levels=101, force_n=2.0)  # the levels are 0.04 N apart
    lqr = design(plant, Q=[100, 1, 1, 1])
    model = linearise(plant)
    closed_loop = control.ss(model.A - model.B @ lqr.K[None], model.B * lqr.K[0], [[1, 0, 0, 0]], 0, model.dt)
    expected = control.step_info(closed_loop, np.arange(401) * model.dt, SettlingTimeThreshold=0.05)
    assert abs(lqr.K[0] * step_m) < plant.force_n  # the motor does not saturate

    config = TestPlan(starts=StartAt(), reference=StepReference(x_m=step_m)).build_config(plant)
    summary = summarize_episodes([run_episode(lqr.policy(), config)])
    # Rounding changes the force by at most 0.02 N, which is as much as this error of x does.
    rounding_error_m = 0.02 / abs(lqr.K[0])
    tolerance_percent = 100 * rounding_error_m / abs(step_m)
    assert summary.overshoot_percent == pytest.approx(expected["Overshoot"], abs=tolerance_percent)
    assert summary.undershoot_percent == pytest.approx(expected["Undershoot"], abs=tolerance_percent)
    assert summary.steady_state_error_m < rounding_error_m
    assert summary.rise_time_s == pytest.approx(expected["RiseTime"], abs=2.5 * model.dt)
    assert summary.x_settling_time_s == pytest.approx(expected["SettlingTime"], abs=2.5 * model.dt)


def test_mean_is_undefined_if_one_episode_fails():
    plant = Plant(force_levels=101)
    config = TestPlan(reference=StepReference(at_s=0)).build_config(plant)
    solved_episode = run_episode(design(plant).policy(), config)
    failed_episode = run_episode(Controller(lambda *state: 10).bind_plant(plant), config)
    summary = summarize_episodes([solved_episode, failed_episode])
    assert summary.episodes[0].rise_time_s > 0
    assert [getattr(summary, name) for name in StepMetrics._fields] == [None] * 5
    (line,) = describe_summary_extras(to_jsonable(summary))
    assert "rise time never in 1 of 2 episodes" in line


def test_script_without_reference_does_not_import_python_control(lab):
    lab.edit_script(SHORT_RUN_EDITS, ("if WATCH:", 'print("control" in sys.modules)\nif WATCH:'))
    process = lab.run_python("Pole_cart.py")
    assert process.stdout.splitlines()[-1] == "False", process.stderr
