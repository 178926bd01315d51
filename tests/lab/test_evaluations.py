"""The evaluations during training: the early ones, and the discounted return."""

import math

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO
from support import compute_centered_reward

from polelab import CartPoleLab, FastDQN, Plant, QTable, Run, Settings, TestPlan, load_run, plus_one
from polelab.display.learning import plot_training
from polelab.evaluation.evaluator import SimulatorEvaluator, compute_discounted_return
from polelab.evaluation.rollout import EVALUATION_STREAM

GAMMA = 0.9
TOTAL_STEPS = 1_280
DQN_KEYWORDS = dict(learning_starts=8, train_freq=8, policy_kwargs=dict(net_arch=[16]))
METHODS = ["fast", "hybrid", "stock", "ppo", "a2c", "q_table"]


def create_model(method, reward):
    if method == "q_table":
        return QTable(Settings(method=method, reward=reward, agent=dict(gamma=GAMMA)))
    env = CartPoleLab(gym.make("CartPole-v1"), Plant(), reward)
    if method == "hybrid":
        env = gym.wrappers.TransformObservation(env, lambda observation: 2 * observation, env.observation_space)
    model_class, keywords = {
        "fast": (FastDQN, DQN_KEYWORDS),
        "hybrid": (FastDQN, DQN_KEYWORDS),
        "stock": (DQN, DQN_KEYWORDS),
        "ppo": (PPO, dict(n_steps=16, batch_size=16, n_epochs=1)),
        "a2c": (A2C, dict(n_steps=16)),
    }[method]
    return model_class("MlpPolicy", env, gamma=GAMMA, seed=0, **keywords)


def train_and_test(logs_directory, method, reward=compute_centered_reward):
    model = create_model(method, reward)
    run = Run(Settings(test=TestPlan(episodes=1, steps=40)), logs_directory)
    with run.training(model) as log:
        model.learn(TOTAL_STEPS, callback=log)
    run.save(model)
    run.save_log(run.test())
    return load_run(run.folder)


@pytest.mark.parametrize("method", METHODS)
def test_early_evaluations_change_no_other_result(tmp_path, monkeypatch, method):
    run = train_and_test(tmp_path, method)
    monkeypatch.setattr("polelab.lab.logger.EARLY_EVALUATION_COUNT", 1)
    monkeypatch.setattr("polelab.runs.history.TrainingHistory.evaluate_early_checkpoint", lambda *arguments: None)
    expected_run = train_and_test(tmp_path, method)

    assert run.settings["engine"] == expected_run.settings["engine"]
    assert run.progress["steps"].tolist() == [0, 16, 32, 48, *range(64, TOTAL_STEPS + 1, 64)]
    assert run.progress["discounted_return"].notna().all()
    pd.testing.assert_frame_equal(run.progress[4:].reset_index(drop=True), expected_run.progress, check_exact=True)
    for name in ("train.csv", "test.csv", "summary.json", "policy.npz", "best/policy.npz"):
        assert (run.folder / name).read_bytes() == (expected_run.folder / name).read_bytes(), name


@pytest.mark.parametrize("method", ["fast", "hybrid", "q_table"])
def test_discounted_return_of_constant_reward_is_geometric_series(tmp_path, monkeypatch, method):
    monkeypatch.setattr("polelab.runs.history.EVALUATION_EPISODE_COUNT", 1)
    progress = train_and_test(tmp_path, method, plus_one).progress
    np.testing.assert_allclose(progress["discounted_return"], (1 - GAMMA ** progress["score"]) / (1 - GAMMA))


def test_torch_module_gets_early_evaluations_and_discounted_return(tmp_path, monkeypatch):
    monkeypatch.setattr("polelab.runs.history.EVALUATION_EPISODE_COUNT", 1)
    env = CartPoleLab(gym.make("CartPole-v1"))
    network = torch.nn.Sequential(torch.nn.Linear(4, 2))
    run = Run(Settings(), tmp_path)
    env.reset(seed=0)
    with run.training(network, env=env, total_steps=160, seed=0, gamma=GAMMA) as log:
        for _ in range(160):
            _, reward, done, _, _ = env.step(0)
            log.record_step(reward, done)
            if done:
                env.reset()
    progress = load_run(run.folder).progress
    assert progress["steps"].tolist() == [0, 2, 4, 6, *range(8, 161, 8)]
    np.testing.assert_allclose(progress["discounted_return"], (1 - GAMMA ** progress["score"]) / (1 - GAMMA))


def test_discounted_return_is_nan_for_impure_or_failing_reward():
    calls = []

    def count_calls(x, x_dot, theta, theta_dot, action, fallen):
        calls.append(x)
        return 1.0

    def divide_by_zero(x, x_dot, theta, theta_dot, action, fallen):
        return 1.0 / (x - x)

    for reward in (count_calls, divide_by_zero):
        evaluator = SimulatorEvaluator(create_model("q_table", plus_one).get_policy(), Plant(), reward)
        episodes = evaluator.run_episodes(TestPlan(), EVALUATION_STREAM)
        assert math.isnan(compute_discounted_return(evaluator, episodes, GAMMA))
    assert calls == []


def test_training_figure_draws_discounted_return_beside_mean_q(default_run):
    run = load_run(default_run.directory)
    return_line, q_line = plot_training(run.train, run.progress).axes[1].lines
    np.testing.assert_array_equal(return_line.get_ydata(), run.progress["discounted_return"])
    np.testing.assert_array_equal(q_line.get_ydata(), run.progress["mean_q"])
