"""Benchmarks of `learn()` and testing, called from Python, against stock SB3 and two JAX libraries."""

import importlib.util
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from harness import (
    SLIDE_HYPERPARAMETERS,
    create_temporary_lab,
    load_script_variables,
    measure_compile_time,
    print_row,
    print_speedup,
    time_call,
)
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from support import compute_centered_reward, make_lab_env
from torch import nn

from polelab import FastDQN, Plant, Starts, TestPlan
from polelab.evaluation.metrics import summarize_episodes
from polelab.evaluation.rollout import run_rollouts
from polelab.sb3.policy_export import export_policy

DEFAULT_THREADS = torch.get_num_threads()
RL_ZOO = dict(
    learning_rate=2.3e-3,
    gamma=0.99,
    target_update_interval=10,
    train_freq=256,
    gradient_steps=128,
    exploration_fraction=0.16,
    exploration_final_eps=0.04,
)


def time_learn(
    model_class: type,
    steps: int,
    env: Callable[[], Any] = lambda: "CartPole-v1",
    callback: Callable[[], Any] = lambda: None,
    net_arch: tuple[int, ...] = (64, 64),
    activation_fn: type = nn.ReLU,
    **overrides: Any,
) -> float:
    """Return the seconds of `learn(steps)`: one run of stock SB3, or the median of three warm FastDQN runs."""
    policy_kwargs = dict(net_arch=list(net_arch), activation_fn=activation_fn)

    def time_one_run(seed: int, steps: int) -> float:
        model = model_class(
            "MlpPolicy", env(), seed=seed, policy_kwargs=policy_kwargs, **{**SLIDE_HYPERPARAMETERS, **overrides}
        )
        return time_call(model.learn, steps, callback())

    if model_class is not FastDQN:
        return time_one_run(500, steps)
    time_one_run(0, 1_100)
    return statistics.median(time_one_run(seed, steps) for seed in (500, 501, 502))


def compare_learn_times(label: str, steps: int, threads: int = 1, **options: Any) -> tuple[float, float]:
    """Print and return the seconds that FastDQN and stock SB3 take to learn for `steps`."""
    torch.set_num_threads(threads)
    times = time_learn(FastDQN, steps, **options), time_learn(DQN, steps, **options)
    print_speedup(f"{label}, {steps:,} steps", *times)
    return times


def benchmark_slide() -> None:
    """Time the hyperparameters of the lecture slide."""
    compare_learn_times("The slide's settings, one core", 100_000)


def benchmark_small_networks() -> None:
    """Time small networks, with one hyperparameter changed at a time."""
    for layers in ((16,), (50, 37), (128, 128), (64, 64, 64)):
        compare_learn_times(str(list(layers)), 10_000, net_arch=layers)
    for size in (8, 128):
        compare_learn_times(f"batch_size={size}", 10_000, batch_size=size)
    compare_learn_times("[128, 128], batch_size=128", 10_000, net_arch=(128, 128), batch_size=128)
    for activation in (nn.Tanh, nn.LeakyReLU, nn.ELU):
        compare_learn_times(activation.__name__, 10_000, activation_fn=activation)
    compare_learn_times("[128, 128], Tanh", 10_000, net_arch=(128, 128), activation_fn=nn.Tanh)
    compare_learn_times("n_steps=5", 10_000, n_steps=5)
    compare_learn_times("train_freq=1", 5_000, train_freq=1)
    compare_learn_times(
        "A learning-rate schedule", 10_000, learning_rate=lambda progress_remaining: 1e-3 * progress_remaining
    )
    compare_learn_times("8 envs", 40_000, env=lambda: make_vec_env("CartPole-v1", 8))


def benchmark_large_networks() -> None:
    """Time large networks. SB3 uses all cores."""
    compare_learn_times("[256, 256], RL Zoo's settings", 5_120, DEFAULT_THREADS, net_arch=(256, 256), **RL_ZOO)
    for activation in (nn.ReLU, nn.Tanh):
        options = dict(net_arch=(512, 512), batch_size=512, activation_fn=activation)
        compare_learn_times(f"[512, 512], batch_size=512, {activation.__name__}", 2_000, DEFAULT_THREADS, **options)


def _benchmark_example(label: str, name: str, steps: int) -> None:
    """Time the first `steps` of an example: all of its steps would take SB3 several minutes."""
    options = dict(load_script_variables(name)["model"].constructor_keywords)
    del options["policy"], options["env"], options["seed"]
    compare_learn_times(
        label, steps, env=lambda: load_script_variables(name)["model"].constructor_keywords["env"], **options
    )


def benchmark_swing_up() -> None:
    """Time the model of examples/swing_up.py."""
    _benchmark_example("Swing-up", "examples/swing_up.py", 60_000)


def benchmark_robust() -> None:
    """Time the model of examples/robust.py."""
    _benchmark_example("A memory, on a randomized rig", "examples/robust.py", 100_000)


class CenteredRewardWrapper(gym.Wrapper):
    """A user-defined wrapper, which requires the hybrid engine."""

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, 1 - abs(observation[0]) / 2.4, terminated, truncated, info


LAST_X = [0.0]


def compute_stateful_reward(x: float, *_: object) -> float:
    """Return a reward that depends on the previous call."""
    distance = abs(x - LAST_X[0])
    LAST_X[0] = x
    return 1.0 / (1.0 + 2.0 * abs(x) + distance)


def benchmark_hybrid() -> None:
    """Time the configurations that require the hybrid engine."""

    def make_eval_callback() -> EvalCallback:
        return EvalCallback(make_vec_env("CartPole-v1"), eval_freq=10_000, verbose=0)

    compare_learn_times("A user's gym.Wrapper", 100_000, env=lambda: CenteredRewardWrapper(gym.make("CartPole-v1")))
    compare_learn_times("A reward with a memory", 100_000, env=lambda: make_lab_env(reward=compute_stateful_reward))
    compare_learn_times("EvalCallback", 100_000, callback=make_eval_callback)
    with tempfile.TemporaryDirectory() as directory:
        compare_learn_times("CheckpointCallback", 100_000, callback=lambda: CheckpointCallback(10_000, directory))
    compare_learn_times("Acrobot", 100_000, env=lambda: "Acrobot-v1")


def benchmark_reward() -> None:
    """Measure the overhead of calling the script's reward in Python. The two envs are timed alternately."""

    def compute_default_reward(x: float, *_: object) -> float:
        return 1.0 / (1.0 + 2.0 * abs(x))

    envs = (lambda: make_lab_env(reward=compute_default_reward, starts=Starts(x_m=1.5, theta_deg=6.9)), make_lab_env)
    times = [[time_learn(FastDQN, 100_000, env=env) for env in envs] for _ in range(5)]
    polelab_s, baseline_s = np.median(times, axis=0)
    print_row(
        "The default reward, against +1",
        f"{polelab_s:.3f} s",
        f"{baseline_s:.3f} s",
        f"{polelab_s / baseline_s - 1:+.1%}",
    )


def benchmark_testing() -> None:
    """Time test episodes against SB3's `evaluate_policy`."""
    torch.set_num_threads(1)
    model = FastDQN(
        "MlpPolicy",
        make_lab_env(reward=compute_centered_reward, starts=Starts(x_m=1.5, theta_deg=6.9)),
        seed=500,
        **SLIDE_HYPERPARAMETERS,
    ).learn(100_000)
    config = TestPlan().build_config(Plant())

    def run_test(episodes: int) -> None:
        assert summarize_episodes(run_rollouts(export_policy(model), config, episodes)).solved

    run_test(1)
    for episodes in (5, 100):
        stock_s = time_call(evaluate_policy, model, make_vec_env("CartPole-v1"), episodes)
        fast_s = statistics.median(time_call(run_test, episodes) for _ in range(5))
        print_speedup(f"Testing {episodes} episodes, metrics included, against evaluate_policy", fast_s, stock_s)


def benchmark_peers() -> None:
    """Time Rejax and SBX with the same network, batch size and number of updates. JAX may use both cores."""
    if not all(map(importlib.util.find_spec, ("rejax", "sbx"))):
        print_row("Skipped: install benchmarks/requirements-peers.txt")
        return
    import jax
    import rejax
    import sbx

    polelab_s = time_learn(FastDQN, 100_000)
    with create_temporary_lab() as lab:
        compile_s = measure_compile_time(lab)
    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs=dict(activation="relu"),  # its layers are fixed at [64, 64]
        total_timesteps=100_000,
        eval_freq=100_000,
        num_envs=4,  # gives one update for every four steps
        learning_rate=1e-3,
        buffer_size=100_000,
        fill_buffer=1_000,
        batch_size=64,
        target_update_freq=1_000,
        ddqn=False,
    ).replace(eval_callback=lambda *_: 0)
    train = jax.jit(algorithm.train)

    def run_rejax(seed: int) -> None:
        jax.block_until_ready(train(jax.random.PRNGKey(seed)))

    cold_s = time_call(run_rejax, 0)
    warm_s = time_call(run_rejax, 1)
    print_speedup("Rejax, warm", polelab_s, warm_s)
    print_speedup("Rejax, compiling on both sides", polelab_s + compile_s, cold_s)

    grouped = dict(train_freq=1_000, gradient_steps=250)  # the same updates, in fewer calls
    options = {**SLIDE_HYPERPARAMETERS, **grouped, "policy_kwargs": dict(net_arch=[64, 64])}
    model = sbx.DQN("MlpPolicy", "CartPole-v1", seed=500, **options)
    cold_s, warm_s = (time_call(model.learn, 100_000) for _ in range(2))
    print_speedup("SBX, warm", polelab_s, warm_s)
    print_speedup("SBX, compiling on both sides", polelab_s + compile_s, cold_s)
