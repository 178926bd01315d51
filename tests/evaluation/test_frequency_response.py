"""Test the measured frequency response against python-control's for the linear closed loop."""

import contextlib
import json

import control
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN

from polelab import CartPoleLab, Controller, Plant, StartAt, TestPlan, plus_one
from polelab.agents.lqr import design, linearise
from polelab.display.frequency_response import build_frequency_response_rows, draw_bode_panels, format_bandwidth
from polelab.display.style import create_figure
from polelab.evaluation.env_evaluator import EnvEvaluator
from polelab.evaluation.evaluator import SimulatorEvaluator
from polelab.evaluation.frequency_response import FREQUENCIES_HZ, FrequencyResponse, measure_frequency_response
from polelab.evaluation.stress import StressResult, run_stress_test
from polelab.runs.settings import to_jsonable

PLANT = Plant(force_levels=101)
LQR = design(PLANT, Q=(100, 1, 1, 1))


def measure_response(evaluator, plant=PLANT, frequencies_hz=FREQUENCIES_HZ):
    with evaluator.open_episode_runner(12.0) as run_episode:
        return measure_frequency_response(run_episode, plant, TestPlan(starts=StartAt()), frequencies_hz)


def measure_policy_response(policy, plant=PLANT, frequencies_hz=FREQUENCIES_HZ):
    return measure_response(SimulatorEvaluator(policy, plant, plus_one), plant, frequencies_hz)


def build_closed_loop(input_gain):
    """Return the linear closed loop from w to x, for u = -K s + input_gain * w."""
    model = linearise(PLANT)
    return control.ss(model.A - model.B * LQR.K, model.B * input_gain, [[1, 0, 0, 0]], 0, model.dt)


def make_response(gain_db):
    return FrequencyResponse(0.3, np.array([0.1, 1.0, 10.0]), np.array(gain_db, float), np.array(gain_db, float))


def test_lqr_matches_linear_closed_loop_within_rounding_error():
    response = measure_policy_response(LQR.policy())
    omega = 2 * np.pi * response.frequencies_hz
    closed_loop = build_closed_loop(LQR.K[0])
    expected = control.frequency_response(closed_loop, omega).complex
    measured = 10 ** (response.gain_db / 20) * np.exp(1j * np.radians(response.phase_deg))
    # Rounding adds a force of at most half a level. The fundamental of such a signal is at most 4 / pi times that.
    max_error_n = 4 / np.pi * (PLANT.forces[1] - PLANT.forces[0]) / 2
    tolerance = max_error_n * control.frequency_response(build_closed_loop(1), omega).magnitude / response.amplitude_m
    assert (tolerance < 0.05 * np.abs(expected)).all()
    assert (np.abs(measured - expected) < tolerance).all()
    assert response.phase_deg == pytest.approx(np.degrees(np.unwrap(np.angle(expected))), abs=2)
    fine_grid_hz = np.geomspace(0.05, 2, 1_000)
    fine_gain_db = control.mag2db(control.frequency_response(closed_loop, 2 * np.pi * fine_grid_hz).magnitude)
    assert response.find_bandwidth_hz() == pytest.approx(fine_grid_hz[np.argmax(fine_gain_db < -3)], rel=0.03)


def test_controller_with_offset_setpoint_has_same_response():
    controller = Controller(lambda x, x_dot, theta, theta_dot: -LQR.K @ [x - 0.3, x_dot, theta, theta_dot])
    controller = controller.bind_plant(PLANT)
    actual, expected = (measure_policy_response(policy, PLANT, [0.1, 0.5]) for policy in (controller, LQR.policy()))
    assert actual.gain_db == pytest.approx(expected.gain_db, abs=0.2)
    assert actual.phase_deg == pytest.approx(expected.phase_deg, abs=1)


def test_user_env_gives_same_response_as_simulator():
    model = DQN("MlpPolicy", gym.Wrapper(CartPoleLab(gym.make("CartPole-v1"), PLANT)), buffer_size=1)
    actual = measure_response(EnvEvaluator(model, LQR.policy()), PLANT, [0.2])
    expected = measure_policy_response(LQR.policy(), PLANT, [0.2])
    assert actual.gain_db == pytest.approx(expected.gain_db, abs=0.01)
    assert actual.phase_deg == pytest.approx(expected.phase_deg, abs=0.1)


def test_failed_frequencies_have_no_value_and_are_marked():
    response = measure_policy_response(design(Plant(), Q=(3_000, 1, 1, 1)).policy(), Plant())
    assert not response.failed[0]
    assert response.failed.any()
    assert np.array_equal(np.isnan(response.phase_deg), response.failed)
    figure, grid = create_figure(3, 1, 2, [])
    draw_bode_panels(*grid.subplots(), [response, None], [{"color": "blue"}, {"color": "red"}])
    assert "0.3 m" in figure.axes[0].get_title()
    for axes in figure.axes:
        (crosses,) = (line for line in axes.lines if line.get_marker() == "x")
        assert np.array_equal(crosses.get_xdata(), response.frequencies_hz[response.failed])
        assert axes.get_ylim()[0] < crosses.get_ydata()[0] < np.nanmin(axes.lines[0].get_ydata())


def test_amplitude_and_frequencies_fit_plant():
    plant = Plant(x_limit_m=0.2, time_step_s=0.25)
    response = measure_policy_response(design(plant).policy(), plant)
    assert response.amplitude_m == 0.025
    assert 0.75 < response.frequencies_hz.max() <= 1


@pytest.mark.parametrize(
    "gain_db, expected",
    [
        ([0, -6, 0], "0.32"),
        ([0, -6, np.nan], "0.32"),
        ([0, np.nan, -6], "fails at 1.00"),
        ([np.nan] * 3, "fails at 0.10"),
        ([-4, 0, 0], "under 0.10"),
        ([0, 0, 0], "over 10.00"),
    ],
)
def test_format_bandwidth(gain_db, expected):
    assert format_bandwidth(make_response(gain_db)) == expected


def test_json_round_trip_preserves_failures():
    content = json.loads(json.dumps(make_response([0, np.nan, -6]).to_json(), allow_nan=False))
    rows = build_frequency_response_rows([FrequencyResponse.from_json(content), None])
    assert [row[1:] for row in rows] == [["fails at 1.00", "-"], ["0.3", "-"], ["2 of 3", "-"]]
    with pytest.raises(ValueError):
        FrequencyResponse.from_json(content | {"gain_db": [0]})


def test_frequency_response_is_small_fraction_of_stress_test(monkeypatch):
    step_counts = {True: 0, False: 0}  # by whether the episode has a reference
    evaluator = SimulatorEvaluator(LQR.policy(), PLANT, plus_one)
    run_episode = evaluator.open_episode_runner(12.0).enter_result

    def count_steps(test_plan, episode_index):
        episode = run_episode(test_plan, episode_index)
        step_counts[test_plan.reference is not None] += episode.length
        return episode

    monkeypatch.setattr(evaluator, "open_episode_runner", lambda _: contextlib.nullcontext(count_steps))
    result = run_stress_test("", evaluator, PLANT)
    assert 0 < step_counts[True] < 0.05 * step_counts[False]

    content = json.loads(json.dumps(to_jsonable(result.to_json())))
    assert np.array_equal(StressResult.from_json(content).frequency_response.gain_db, result.frequency_response.gain_db)
    del content["frequency_response"]  # as in format 3
    assert StressResult.from_json(content).frequency_response is None
