"""Plants with more than two force levels, through each method and each engine."""

import copy

import control
import numpy as np
import pytest
from fastdqn.test_parity import patch_sampling
from stable_baselines3 import DQN
from support import (
    REWARD_LINE,
    SHORT_RUN_EDITS,
    assert_log_matches_gymnasium,
    get_weights,
    make_lab_env,
    make_model,
    needs_numba,
    run_episode,
)

from polelab import FastDQN, Plant, QTable, Settings, StartAt, TestPlan, load_run
from polelab.agents.lqr import design, linearise
from polelab.evaluation.metrics import STATE_COLUMNS
from polelab.grading.grader import GradingConfig, grade_submissions
from polelab.viewer.session import PlaySession


@pytest.mark.parametrize("fast", [True, False])
def test_force_levels_apply_to_reward_log_and_grading(lab, fast):
    lab.edit_script(
        SHORT_RUN_EDITS,
        {"FAST": fast, "force_levels": 5},
        ("action, fallen):", "action, fallen, force):"),
        (REWARD_LINE, "return 1 - force**2 / 400"),
    )
    replay_buffer = lab.run_in_process()["model"].replay_buffer
    forces = 5.0 * replay_buffer.actions[:2_000, 0, 0] - 10
    assert set(forces) == {-10, -5, 0, 5, 10}
    np.testing.assert_allclose(replay_buffer.rewards[:2_000, 0], 1 - forces**2 / 400)

    run = load_run(lab.get_newest_run())
    rows = run.test.dropna()
    np.testing.assert_allclose(rows["force"], 5 * rows["action"] - 10)
    np.testing.assert_allclose(rows["reward"], 1 - rows["force"] ** 2 / 400)
    assert_log_matches_gymnasium(run.test)

    grades = grade_submissions([run.folder / "report.html"], GradingConfig(TestPlan()))
    assert "with its 5 force levels" in grades["note"][0]


@needs_numba
@pytest.mark.parametrize(
    "plant, theta_deg", [(Plant(force_levels=101), 5), (Plant(theta_limit_deg=None, force_levels=3), 178)]
)
def test_compiled_engine_matches_sb3_with_force_levels(monkeypatch, plant, theta_deg):
    starts = StartAt(theta_deg=theta_deg)
    fast_model = make_model(FastDQN, make_lab_env(plant=plant, starts=starts))
    sb3_model = make_model(DQN, make_lab_env(plant=plant, starts=starts))
    patch_sampling(sb3_model, copy.deepcopy(fast_model.get_rng()), monkeypatch)
    fast_model.learn(300)
    sb3_model.learn(300)

    assert fast_model.engine == "compiled"
    np.testing.assert_allclose(get_weights(fast_model), get_weights(sb3_model), atol=1e-5)
    observations = fast_model.replay_buffer.next_observations[:300]
    np.testing.assert_allclose(observations, sb3_model.replay_buffer.next_observations[:300], atol=1e-6)
    assert np.abs(observations[..., 2]).max() <= np.pi


def test_q_table_learns_one_column_per_force_level():
    model = QTable(Settings(method="q_table", plant=Plant(force_levels=3))).learn(2_000)
    q = model.get_policy().table.q
    assert q.shape[1] == 3
    assert q.any(axis=0).all()


def test_a2c_has_one_action_per_force_level(lab):
    lab.edit_script({"METHOD": "'a2c'", "TOTAL_STEPS": 400, "force_levels": 3}, script="examples/ppo.py")
    model = lab.run_in_process("examples/ppo.py")["model"]
    run = load_run(lab.get_newest_run())
    assert model.action_space.n == 3
    assert run.policy.force_levels == 3
    rows = run.test.dropna()
    actions, _ = model.predict(rows[STATE_COLUMNS].to_numpy("float32"), deterministic=True)
    np.testing.assert_array_equal(actions, rows["action"])


def test_play_session_applies_zero_force_without_key_press():
    session = PlaySession(None, TestPlan().build_config(Plant(force_levels=5)))
    session.step()
    session.handle_arrow_press(+1)
    session.step()
    session.set_held_direction(0)
    session.step()
    assert session.episode.forces.tolist() == [0, 10, 0]


def test_lqr_with_101_force_levels_matches_linear_closed_loop():
    plant = Plant(force_levels=101)
    lqr = design(plant)
    config = TestPlan(steps=100, starts=StartAt(theta_deg=5)).build_config(plant)
    episode = run_episode(lqr.policy(), config)

    open_loop = linearise(plant)
    closed_loop = control.ss(open_loop.A - open_loop.B * lqr.K, open_loop.B, np.eye(4), 0, open_loop.dt)
    expected_states = control.initial_response(closed_loop, np.arange(101) * 0.02, episode.states[0]).states
    assert np.degrees(np.abs(episode.states[:, 2] - expected_states[2])).max() < 0.2
    assert np.abs(episode.states[:, 0] - expected_states[0]).max() < 0.02
    assert np.abs(episode.forces + episode.states[:-1] @ lqr.K).max() <= 0.101
