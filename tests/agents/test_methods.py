"""Tests of LQR against closed forms, and of QTable and the stress test against Gymnasium reference loops."""

import math

import gymnasium as gym
import numpy as np
import pytest
from support import compute_centered_reward, make_lab_env

from polelab import LabError, Plant, QTable, Settings, TestPlan, jit
from polelab.agents.lqr import design, linearise
from polelab.agents.policy import NetworkPolicy
from polelab.evaluation.evaluator import SimulatorEvaluator
from polelab.evaluation.rollout import HOLDOUT_STREAM, RolloutRunner
from polelab.evaluation.stress import Sweep, run_stress_test
from polelab.runs.history import TrainingHistory


@pytest.mark.parametrize("M, m, half_length", [(1, 0.1, 0.5), (3, 0.7, 1.2)])
def test_linearise_matches_closed_form(M, m, half_length):
    g = 9.8
    denominator = half_length * (4 * M + m) / 3
    A = np.zeros((4, 4))
    A[0, 1] = A[2, 3] = 1
    A[1, 2] = -m * half_length * g / denominator
    A[3, 2] = (M + m) * g / denominator
    B = np.array([[0], [4 / 3 * half_length / denominator], [0], [-1 / denominator]])
    plant = Plant(cart_mass_kg=M, pole_mass_kg=m, half_length_m=half_length)
    continuous, discrete = linearise(plant, continuous=True), linearise(plant)
    np.testing.assert_allclose(np.hstack([continuous.A, continuous.B]), np.hstack([A, B]), atol=1e-8)
    np.testing.assert_allclose(discrete.A, np.eye(4) + 0.02 * A, atol=1e-9)
    np.testing.assert_allclose(discrete.B, 0.02 * B, atol=1e-9)


def test_lqr_has_known_gains_and_balances_gymnasium():
    lqr = design(Plant())
    env = gym.make("CartPole-v1")
    np.testing.assert_allclose(-lqr.K, [0.910, 2.132, 30.59, 7.84], rtol=5e-4)
    np.testing.assert_allclose(1 + lqr.loop(lqr.poles), 0, atol=1e-6)
    state, _ = env.reset(seed=0)
    for _ in range(500):
        state, _, terminated, truncated, _ = env.step(lqr.policy().act(state))
    assert truncated
    assert not terminated


@pytest.mark.parametrize(
    "Q, R, parameter", [([1, 1], 1, "Q"), ([1, -1, 1, 1], 1, "Q"), ("1111", 1, "Q"), ([1] * 4, 0, "R")]
)
def test_design_rejects_invalid_weights(Q, R, parameter):
    with pytest.raises(LabError) as raised:
        design(Plant(), Q, R)
    assert raised.value.code == "invalid_value"
    assert raised.value.parameter == parameter


def train_reference_table(method, steps):
    """Return the Q-table that the textbook update rule learns on the env, with np.digitize for the buckets."""
    edges = [np.radians(np.linspace(-bound, bound, n + 1)[1:-1]) for bound, n in ((12, 6), (50, 3))]
    q = np.zeros((6, 3, 2))
    env = make_lab_env(30, reward=compute_centered_reward)
    episode = 0
    state, _ = env.reset(seed=5)
    rng = env.np_random
    action = None

    def get_cell(state):
        return np.digitize(state[2], edges[0]), np.digitize(state[3], edges[1])

    def select_action(state):
        return int(rng.random() * 2) if rng.random() < epsilon else int(q[get_cell(state)].argmax())

    for _ in range(steps):
        alpha, epsilon = (max(floor, 0.1 ** (episode / 100)) for floor in (0.1, 0.01))
        action = select_action(state) if action is None else action
        next_state, reward, terminated, truncated, _ = env.step(action)
        next_action = select_action(next_state) if method == "sarsa" else None
        value = q[get_cell(next_state)].max() if next_action is None else q[get_cell(next_state)][next_action]
        q[get_cell(state)][action] += alpha * (reward + 0.99 * value * (not terminated) - q[get_cell(state)][action])
        state, action = next_state, next_action
        if terminated or truncated:
            state, _ = env.reset()
            action = None
            episode += 1
    return q


@pytest.mark.parametrize("with_numba", [True, False])
@pytest.mark.parametrize("method", ["q_table", "sarsa"])
def test_q_table_matches_reference_loop(monkeypatch, method, with_numba):
    if not with_numba:
        monkeypatch.setattr(jit, "get_numba", lambda: None)
    model = QTable(Settings(method=method, seed=5, reward=compute_centered_reward, episode_steps=30))
    learned_q = model.learn(1_234).learn(1_766).get_policy().to_arrays()["q"][0, 0]
    np.testing.assert_allclose(learned_q, train_reference_table(method, 3_000), atol=1e-9)


def test_q_table_rejects_too_many_cells():
    with pytest.raises(LabError) as raised:
        QTable(Settings(method="q_table", agent=dict(buckets=(100, 100, 100, 100))))
    assert raised.value.parameter == "buckets"
    assert raised.value.value == (100, 100, 100, 100)


def test_episodes_to_solve_includes_averaging_window():
    history = TrainingHistory(TestPlan())
    for length in [10] * 50 + [200] * 97:
        history.add_episode(0, length, 0, 0, math.nan)
    assert history.episodes_to_solve() is None
    history.add_episode(0, 200, 0, 0, math.nan)
    assert history.episodes_to_solve() == 148  # 98 x 200 + 2 x 10 is over 19,500


def run_policy_stress(policy, plant=None):
    return run_stress_test(
        "policy", SimulatorEvaluator(policy, plant or Plant(), compute_centered_reward), plant or Plant()
    )


def test_tolerated_range_ends_at_first_failure():
    assert Sweep(np.arange(6), np.array([1, 0, 0.9, 1, 0.8, 1]), 3).find_tolerated_range() == (2, 3)
    assert Sweep(np.arange(2), np.array([0, 1]), 0).find_tolerated_range() is None


@pytest.mark.skipif(not jit.get_numba(), reason="takes minutes without Numba")
def test_stress_test_matches_gymnasium_and_switching_line():
    gains = np.array([0, 0, 1, 0.3])  # no feedback on x, so a large angle drives the cart past its limit
    policy = NetworkPolicy("lqr", [np.array([0 * gains, gains])], [np.zeros(2)], "ReLU")
    result = run_policy_stress(policy)

    def survives_angle(theta_deg):
        env = gym.make("CartPole-v1")
        env.reset()
        state = env.unwrapped.state = np.radians([0, 0, theta_deg, 0])
        terminated = truncated = False
        while not (terminated or truncated):
            state, _, terminated, truncated, _ = env.step(policy.act(state))
        return not terminated

    max_angle = result.sweeps["angle"].find_tolerated_range()[1]
    assert survives_angle(max_angle)
    assert not survives_angle(max_angle + 0.25)
    theta, theta_dot = np.meshgrid(np.linspace(-12, 12, 201), np.linspace(-200, 200, 201))
    assert (result.prefers_right == (theta + 0.3 * theta_dot > 0)).mean() > 0.999
    assert min(result.held) < 30_000


def survives_in_gymnasium(policy, trial_index, push=0.0, noise=0.0, delay=0, length=1.0, mass=1.0):
    """Return True if `policy` survives one 10 s stress trial on Gymnasium's CartPole."""
    cart = gym.make("CartPole-v1").unwrapped
    cart.length = 0.5 * length
    cart.masspole = 0.1 * mass
    cart.total_mass = 1 + cart.masspole
    cart.polemass_length = cart.masspole * cart.length
    cart.np_random = np.random.default_rng([0, trial_index, HOLDOUT_STREAM])
    cart.reset()
    force_queue = [0.0] * delay
    for step in range(500):
        error = cart.np_random.standard_normal(4)[2] * math.radians(noise) if noise else 0
        force_queue.append(20.0 * policy.act(cart.state + [0, 0, error, 0]) - 10)
        cart.force_mag = force_queue.pop(0) + (push * (-1) ** trial_index if 100 <= step < 105 else 0)
        if cart.step(1)[2]:
            return False
    return True


@pytest.mark.skipif(not jit.get_numba(), reason="takes minutes without Numba")
def test_stress_sweeps_match_gymnasium_around_limit():
    policy = design(Plant()).policy()
    sweeps = run_policy_stress(policy).sweeps
    for name in ("push", "noise", "delay", "length", "mass"):
        sweep = sweeps[name]
        last_index = sweep.levels.tolist().index(sweep.find_tolerated_range()[1])
        for index in (last_index, last_index + 1):
            disturbance = {name: sweep.levels[index].item()}
            fraction = np.mean([survives_in_gymnasium(policy, n, **disturbance) for n in range(10)])
            # Rounding errors grow on an unstable plant, so one close trial may have a different outcome.
            assert sweep.survived[index] == pytest.approx(fraction, abs=0.11), disturbance


def test_design_rejects_zero_position_weight():
    with pytest.raises(LabError, match="Give x a weight") as raised:
        design(Plant(), [0, 1, 1, 1])
    assert raised.value.code == "lqr_not_stabilizing"


@pytest.mark.skipif(not jit.get_numba(), reason="takes minutes without Numba")
def test_stress_trial_duration_is_independent_of_time_step(monkeypatch):
    seconds = set()
    start_episode = RolloutRunner.start_episode

    def record_duration(self, config, *rest):
        seconds.add(config.max_steps * config.time_step)
        return start_episode(self, config._replace(max_steps=1), *rest)

    monkeypatch.setattr(RolloutRunner, "start_episode", record_duration)
    monkeypatch.setattr("polelab.evaluation.stress.measure_frequency_response", lambda *_: None)  # tested separately
    run_policy_stress(design(Plant()).policy(), Plant(time_step_s=0.001))
    assert seconds == {10, 30}  # 30 s is the long balancing trial
