"""Parity of the compiled and hybrid engines with stock Stable-Baselines3."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack
from support import ROOT, compute_centered_reward, get_weights, make_lab_env, make_model, needs_numba
from torch import nn

from polelab import CartPoleLab, Disturbance, FastDQN, Plant, Starts
from polelab.agents.policy_file import load_policy
from polelab.sb3.policy_export import export_policy

pytestmark = needs_numba

COUNTER_ATTRIBUTES = (
    "num_timesteps _n_calls _n_updates _total_timesteps _current_progress_remaining "
    "exploration_rate _num_timesteps_at_start"
).split()
BUFFER_ARRAYS = "observations next_observations actions rewards dones timeouts".split()


def patch_sampling(model, rng, monkeypatch):
    """Patch a stock SB3 model to sample from `rng` in the same order as the compiled loop."""
    buffer = model.replay_buffer
    n_envs = model.n_envs

    def sample_action(learning_starts, *_):
        if model.num_timesteps < learning_starts or rng.random() < model.exploration_rate:
            actions = (rng.random(n_envs) * model.action_space.n).astype(int)
        else:
            actions, _ = model.predict(model._last_obs, deterministic=True)
        return actions, actions

    def sample_batch(batch_size, env=None):
        rows, envs = divmod((rng.random(batch_size) * (buffer.size() * n_envs)).astype(int), n_envs)
        with monkeypatch.context() as patch:
            patch.setattr(np.random, "randint", lambda *_, **__: envs)
            return buffer._get_samples(rows)

    model._sample_action = sample_action
    buffer.sample = sample_batch


class RecordingWriter(KVWriter):
    """Keep each logger dump, without its wall-clock values."""

    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(
            {key: value for key, value in key_values.items() if key not in ("time/fps", "time/time_elapsed")}
        )


def make_model_pair(monkeypatch, env=lambda: "CartPole-v1", **options):
    """Return a FastDQN and a DQN that sample the same random numbers."""
    fast = make_model(FastDQN, env(), **options)
    stock = make_model(DQN, env(), **options)
    patch_sampling(stock, copy.deepcopy(fast._rng), monkeypatch)
    for model in (fast, stock):
        model.set_logger(Logger(None, [RecordingWriter()]))
        model.env.reset()
        for other_env in model.env.envs[1:]:  # the compiled loop samples every start from the first env's generator
            other_env.unwrapped.np_random = model.env.envs[0].unwrapped.np_random
    return fast, stock


def get_episode_infos(model):
    return [(info["l"], info["r"]) for info in model.ep_info_buffer]


def get_log_rows(model):
    """Return the logger's dumps, followed by the values that it has not dumped yet."""
    return [*model.logger.output_formats[0].rows, dict(model.logger.name_to_value)]


def assert_same_buffer(actual, expected):
    assert actual.pos == expected.pos
    assert actual.full == expected.full
    for name in BUFFER_ARRAYS:
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6)


def assert_same_optimizer(actual, expected):
    assert actual.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
    torch.testing.assert_close(actual.state_dict()["state"], expected.state_dict()["state"], atol=1e-5, rtol=1e-3)


def assert_same_env(actual, expected):
    np.testing.assert_allclose(actual.unwrapped.state, expected.unwrapped.state, atol=1e-9)
    for name in ("_elapsed_steps", "total_steps", "episode_lengths", "needs_reset"):
        assert actual.get_wrapper_attr(name) == expected.get_wrapper_attr(name), name
    assert sum(actual.get_wrapper_attr("rewards")) == pytest.approx(sum(expected.get_wrapper_attr("rewards")))


def assert_same_state(fast, stock, engine="compiled"):
    assert fast.engine == engine
    np.testing.assert_allclose(get_weights(fast), get_weights(stock), rtol=0, atol=1e-5)
    for name in [*COUNTER_ATTRIBUTES, "_episode_num"]:
        assert getattr(fast, name) == getattr(stock, name), name
    for name in ("_last_obs", "_last_original_obs"):
        np.testing.assert_allclose(getattr(fast, name), getattr(stock, name), atol=1e-6)
    assert_same_buffer(fast.replay_buffer, stock.replay_buffer)
    assert_same_optimizer(fast.policy.optimizer, stock.policy.optimizer)
    np.testing.assert_allclose(get_episode_infos(fast), get_episode_infos(stock), atol=1e-5)
    assert get_log_rows(fast) == [pytest.approx(row, rel=1e-3) for row in get_log_rows(stock)]
    for fast_env, stock_env in zip(fast.env.envs, stock.env.envs, strict=True):
        assert_same_env(fast_env, stock_env)


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.LeakyReLU, nn.ELU])
def test_compiled_updates_match_sb3_weights(monkeypatch, activation, n_steps):
    options = dict(batch_size=64, n_steps=n_steps, policy_kwargs=dict(activation_fn=activation))
    fast, stock = make_model_pair(monkeypatch, learning_starts=200, **options)
    initial_weights = get_weights(fast)
    assert fast.learn(600)._n_updates == 100
    assert stock.learn(600)._n_updates == 100
    assert np.abs(get_weights(fast) - initial_weights).max() > 0.01
    assert_same_state(fast, stock)


def make_disturbed_env():
    disturbance = Disturbance(push_n=4, push_at_s=0.1, noise_theta_deg=1, delay_steps=1, friction_n_s_m=1)
    plant = Plant(half_length_m=0.8, pole_mass_kg=0.3)
    starts = Starts(x_m=1, theta_deg=3)
    return make_lab_env(25, plant=plant, reward=compute_centered_reward, starts=starts, disturbance=disturbance)


def make_env_with_inner_monitor():
    return make_vec_env("CartPole-v1", wrapper_class=CartPoleLab, wrapper_kwargs=dict(reward=compute_centered_reward))


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    "options",
    [
        dict(policy_kwargs=dict(net_arch=[])),
        dict(policy_kwargs=dict(net_arch=[16]), batch_size=1),
        dict(policy_kwargs=dict(net_arch=[50, 37]), batch_size=13),
        dict(policy_kwargs=dict(net_arch=[130, 3, 70]), batch_size=100),
        dict(policy_kwargs=dict(optimizer_kwargs=dict(eps=1e-4, betas=(0.8, 0.99)))),
        dict(buffer_size=37, n_steps=4, env=lambda: gym.make("CartPole-v1", max_episode_steps=12)),
        dict(tau=0.3, gamma=0.7, max_grad_norm=0.05, target_update_interval=7),
        dict(train_freq=7, gradient_steps=3, exploration_fraction=0.8, exploration_final_eps=0.3),
        dict(train_freq=(2, "episode"), gradient_steps=4, learning_rate=lambda progress: 2e-3 * progress),
        dict(train_freq=5, gradient_steps=-1, learning_starts=230),
        dict(learning_rate=lambda progress: 2e-3 * progress, learning_starts=0),
        dict(gradient_steps=0),
        dict(policy_kwargs=dict(net_arch=[300, 200]), batch_size=150, train_freq=100),  # uses BLAS
        dict(learning_rate=LinearSchedule(2e-3, 1e-4, 0.7)),
        dict(env=lambda: make_vec_env("CartPole-v1", 3), n_steps=2, buffer_size=100),
        dict(env=lambda: "CartPole-v0"),
        dict(env=make_disturbed_env),
        dict(env=make_env_with_inner_monitor),
    ],
    ids=lambda options: "-".join(options),
)
def test_compiled_engine_matches_sb3_state(monkeypatch, options):
    fast, stock = make_model_pair(monkeypatch, **options)
    for total_timesteps, reset in ((301, True), (45, False), (60, True)):
        for model in (fast, stock):
            model.learn(total_timesteps, reset_num_timesteps=reset)
        assert_same_state(fast, stock)


def test_step_buffer_capacity_does_not_affect_weights(monkeypatch):
    options = dict(gradient_steps=3, learning_rate=lambda progress: 1e-3 * progress)
    expected_weights = get_weights(make_model(env=make_disturbed_env(), **options).learn(400))
    monkeypatch.setattr("polelab.fastdqn.engine.STEP_BUFFER_CAPACITY", 3)
    np.testing.assert_array_equal(
        get_weights(make_model(env=make_disturbed_env(), **options).learn(400)), expected_weights
    )


def test_squared_loss_matches_torch(monkeypatch):
    fast = make_model(loss="squared", gamma=0.9)
    stock = make_model(DQN, gamma=0.9)
    patch_sampling(stock, copy.deepcopy(fast._rng), monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "smooth_l1_loss", nn.functional.mse_loss)
        stock.learn(450)
    np.testing.assert_allclose(get_weights(fast.learn(450)), get_weights(stock), atol=1e-5)
    assert fast.engine == "compiled"
    assert np.abs(get_weights(fast) - get_weights(make_model(gamma=0.9).learn(450))).max() > 1e-3


@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.Wrapper(make_disturbed_env()),
        lambda: gym.make("Acrobot-v1", max_episode_steps=30),
        lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 20),
        lambda: VecFrameStack(make_vec_env("CartPole-v1", 3), 2),
    ],
    ids=["wrapper", "acrobot", "stacked", "vec wrapper"],
)
def test_hybrid_engine_matches_sb3_state(monkeypatch, env):
    fast, stock = make_model_pair(monkeypatch, env, n_steps=2)
    for total_timesteps, reset in ((301, True), (45, False)):
        for model in (fast, stock):
            model.learn(total_timesteps, reset_num_timesteps=reset)
        assert_same_state(fast, stock, "hybrid")


class RecordingCallback(BaseCallback):
    """Record the model's state at every hook, and call `modify_model(model)` at step 100."""

    def __init__(self, modify_model):
        super().__init__()
        self.modify_model = modify_model
        self.records = []

    def record_state(self, *extra_values):
        model = self.model
        buffer = model.replay_buffer
        counters = [getattr(model, name) for name in (*COUNTER_ATTRIBUTES, "_episode_num")]
        self.records.append([*counters, buffer.pos, len(model.ep_info_buffer), *model._last_obs[0], *extra_values])

    _on_rollout_start = _on_rollout_end = _on_training_end = record_state

    def _on_step(self):
        self.locals["rewards"] *= 2
        self.record_state(*(self.locals[name][0] for name in ("actions", "dones")), self.locals["num_collected_steps"])
        if self.num_timesteps == 100:
            self.modify_model(self.model)
        return self.num_timesteps < 203


def halve_gradients(optimizer, *_):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad /= 2


MODIFICATIONS = {
    "numbers": lambda model: vars(model).update(gamma=0.5, tau=0.2, gradient_steps=2, learning_starts=120),
    "schedules": lambda model: vars(model).update(
        lr_schedule=lambda progress: progress / 99, exploration_schedule=lambda progress: progress / 2
    ),
    "batch_size": lambda model: vars(model).update(batch_size=5),
    "set_parameters": lambda model: model.set_parameters(copy.deepcopy(model.saved_parameters)),
    "weight_decay": lambda model: model.policy.optimizer.param_groups[0].update(weight_decay=0.5),
    "forward hook": lambda model: model.q_net.register_forward_hook(lambda module, inputs, output: 2 * output),
    "step hook": lambda model: model.policy.optimizer.register_step_pre_hook(halve_gradients),
    "empty buffer": lambda model: model.replay_buffer.reset(),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_callback_engine_matches_sb3_after_modification(monkeypatch, name):
    fast, stock = make_model_pair(monkeypatch)
    saved_parameters = make_model(DQN, seed=9).learn(80).get_parameters()
    records = []
    for model in (fast, stock):
        model.saved_parameters = saved_parameters
        callback = RecordingCallback(MODIFICATIONS[name])
        with monkeypatch.context() as patch:
            if model is fast:  # the steps that fall back to SB3 must sample the same numbers
                patch_fallback_sampling(model, patch, monkeypatch)
            model.learn(400, callback)
        records.append(callback.records)
    assert records[0] == [pytest.approx(row) for row in records[1]]
    uses_stock_engine = name in ("weight_decay", "forward hook", "step hook")
    assert_same_state(fast, stock, "stock" if uses_stock_engine else "hybrid")


def patch_fallback_sampling(model, patch, monkeypatch):
    def wrap_method(method):
        def call_method(self, *arguments, **keywords):
            patch_sampling(self, self._rng, monkeypatch)
            try:
                return method(self, *arguments, **keywords)
            finally:
                del self._sample_action, self.replay_buffer.sample

        # The wrapper must appear to be defined in FastDQN's file, or the stock engine would be selected.
        call_method.__code__ = call_method.__code__.replace(co_filename=FastDQN.learn.__code__.co_filename)
        return call_method

    for name in ("train", "collect_rollouts"):
        patch.setattr(FastDQN, name, wrap_method(getattr(FastDQN, name)))


def test_target_update_extends_horizon_by_one_step():
    """With a reward of +1 and no termination, Q after k target updates is 1 + gamma + ... + gamma^k."""
    env = make_lab_env(20, plant=Plant(theta_limit_deg=180, x_limit_m=1e3, force_n=0.1))
    model = make_model(env=env, gamma=0.9, target_update_interval=2_000, train_freq=2).learn(11_990)
    assert export_policy(model).compute_values(np.zeros((1, 4))).max() == pytest.approx((1 - 0.9**6) / 0.1, abs=0.15)


def test_saved_model_loads_and_trains_without_polelab(default_run, tmp_path):
    run_directories = [default_run[0], default_run[0] / "best"]
    observations = np.random.default_rng(0).uniform(-0.2, 0.2, (300, 4)).astype(np.float32)
    np.save(tmp_path / "observations.npy", observations)
    code = f"""
import sys; sys.path.insert(0, {str(ROOT)!r}); sys.modules["polelab"] = None
import gymnasium as gym, numpy as np
from stable_baselines3 import DQN
for index, directory in enumerate(sys.argv[1:]):
    model = DQN.load(directory + "/model.zip", gym.make("CartPole-v1"))
    np.save(str(index), model.predict(np.load("observations.npy"), deterministic=True)[0])
    update_count = model._n_updates
    initial_weight = next(model.q_net.parameters()).clone()
    model.learn(200, reset_num_timesteps=False)
    assert model._n_updates == update_count + 50
    assert not next(model.q_net.parameters()).equal(initial_weight)
import os; os._exit(0)  # skip interpreter shutdown, which takes a second
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", code, *run_directories]
    subprocess.run(command, cwd=tmp_path, check=True)
    for index, run_directory in enumerate(run_directories):
        with (run_directory / "policy.npz").open("rb") as file:
            expected_actions = load_policy(file).compute_values(observations).argmax(axis=1)
        np.testing.assert_array_equal(np.load(tmp_path / f"{index}.npy"), expected_actions)
