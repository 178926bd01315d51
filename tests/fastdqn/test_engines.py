"""Engine selection: FastDQN compiles only supported configurations, and never ignores a modification."""

import base64
import gc
import json
import random
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from support import ROOT, compute_centered_reward, get_weights, make_lab_env, make_model, needs_numba
from torch import nn

from polelab import FastDQN, LabError, Plant, TestPlan, jit
from polelab.bootstrap.error_hints import get_install_command
from polelab.evaluation.rollout import RolloutRunner
from polelab.sb3.policy_export import export_policy

pytestmark = needs_numba


class DoubleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class OverridingDQN(FastDQN):
    def _on_step(self):
        super()._on_step()


class FunctionCallback(BaseCallback):
    """Call `function(model)` on each step, and stop training if it returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model) is not False


def get_stored_rewards(model):
    return model.replay_buffer.rewards[: model.replay_buffer.pos, 0]


def make_modified_env(**attributes):
    env = gym.make("CartPole-v1")
    vars(env.unwrapped).update(attributes)
    return env


@pytest.mark.parametrize(
    "model_class, options, reason",
    [
        (OverridingDQN, {}, "_on_step"),
        (FastDQN, dict(policy_kwargs=dict(activation_fn=nn.Sigmoid)), "Sigmoid"),
        (
            FastDQN,
            dict(policy_kwargs=dict(activation_fn=lambda: nn.LeakyReLU(0.3))),
            "LeakyReLU(negative_slope=0.3)",
        ),
        (FastDQN, dict(policy_kwargs=dict(optimizer_class=torch.optim.SGD)), "not Adam"),
        (FastDQN, dict(policy_kwargs=dict(optimizer_kwargs=dict(weight_decay=0.1))), "extra"),
        (FastDQN, dict(env=lambda: VecNormalize(make_vec_env("CartPole-v1"))), "VecNormalize"),
        (FastDQN, dict(env=lambda: "FrozenLake-v1"), "not an array"),
    ],
)
def test_stock_engine_matches_sb3_exactly(capsys, model_class, options, reason):
    options = dict(options)
    env = options.pop("env", lambda: "CartPole-v1")
    model = make_model(model_class, env(), **options).learn(120)
    stdout = capsys.readouterr().out
    assert model.engine == "stock"
    assert reason in stdout
    assert stdout.count("\n") == 1
    np.testing.assert_array_equal(get_weights(model), get_weights(make_model(DQN, env(), **options).learn(120)))


def test_learn_without_numba_prints_install_command(monkeypatch, capsys):
    monkeypatch.setattr(jit, "get_numba", lambda: None)
    model = make_model(loss="squared").learn(120)
    assert model.engine == "stock"
    assert get_install_command() in capsys.readouterr().out
    huber_weights = get_weights(make_model(DQN).learn(120))
    monkeypatch.setattr(nn.functional, "smooth_l1_loss", nn.functional.mse_loss)
    np.testing.assert_array_equal(get_weights(model), get_weights(make_model(DQN).learn(120)))
    assert not np.array_equal(get_weights(model), huber_weights)


@pytest.mark.parametrize(
    "env, reason, expected_rewards",
    [
        (lambda: DoubleReward(gym.make("CartPole-v1")), "DoubleReward", {2}),
        (lambda: gym.make("CartPole-v1", sutton_barto_reward=True), "sutton", {0, -1}),
        (lambda: make_modified_env(masspole=1.0), "stale", {1}),
        (lambda: make_modified_env(step=lambda action: (np.zeros(4, "f"), 7.0, False, False, {})), "step", {7}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_unsupported_env_uses_hybrid_engine(capsys, env, reason, expected_rewards):
    model = make_model(env=env()).learn(120)
    assert model.engine == "hybrid"
    assert reason in capsys.readouterr().out
    assert set(get_stored_rewards(model)) == expected_rewards


def test_learn_uses_patched_env_class(monkeypatch):
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda self, action: (step(self, action)[0], 5.0, True, False, {}))
    assert set(get_stored_rewards(make_model().learn(60))) == {5}


def test_compiled_engine_applies_modified_force():
    model = make_model(env=make_modified_env(force_mag=20.0)).learn(4)
    observation_deltas = model.replay_buffer.next_observations - model.replay_buffer.observations
    assert model.engine == "compiled"
    assert abs(observation_deltas[0, 0, 1]) == pytest.approx(0.39, abs=0.01)


def test_train_dqn_compiles_one_signature():
    from polelab.fastdqn.kernels.loop import train_dqn

    options = dict(n_steps=2, batch_size=7, policy_kwargs=dict(net_arch=[5], activation_fn=nn.ELU))
    make_model(env=make_vec_env(lambda: make_lab_env(reward=compute_centered_reward), 2), **options).learn(60)
    make_model(env="Acrobot-v1").learn(60, FunctionCallback(bool))
    assert len(jit.get_dispatcher(train_dqn).signatures) == 1


@pytest.mark.parametrize(
    "model_class, make_env",
    [
        (FastDQN, lambda: "CartPole-v1"),
        (FastDQN, lambda: DoubleReward(gym.make("CartPole-v1"))),
        (OverridingDQN, lambda: "CartPole-v1"),
    ],
    ids=["compiled", "hybrid", "stock"],
)
def test_learn_gives_equal_weights_for_equal_seeds(model_class, make_env):
    first = make_model(model_class, make_env())
    second = make_model(model_class, make_env())
    other_seed = make_model(model_class, make_env(), seed=4)
    first.learn(200)
    random.random()  # advance the global generators between the two runs
    np.random.rand()
    other_seed.learn(200)
    second.learn(200)
    np.testing.assert_array_equal(get_weights(first), get_weights(second))
    assert not np.array_equal(get_weights(first), get_weights(other_seed))


def test_callback_reads_current_weights_and_stops_training(tmp_path):
    weights_by_step = []

    def record_weights(model):
        weights_by_step.append(get_weights(model))
        return model.num_timesteps < 150

    eval_callback = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=100, best_model_save_path=tmp_path, verbose=0)
    model = make_model().learn(1_000, [eval_callback, FunctionCallback(record_weights)])
    assert model.engine == "hybrid"
    assert model.num_timesteps == 150
    np.testing.assert_array_equal(get_weights(DQN.load(tmp_path / "best_model.zip")), weights_by_step[99])
    assert not np.array_equal(weights_by_step[60], weights_by_step[99])


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_predict_in_callback_matches_torch_without_side_effects(activation):
    observations = np.asfortranarray(np.random.default_rng(0).normal(0, 1, (40, 4)))  # column-major float64

    def assert_greedy_actions(model):
        q = model.q_net(torch.tensor(observations)).detach().numpy()
        is_unambiguous = np.abs(q[:, 0] - q[:, 1]) > 1e-5
        actions, _ = model.predict(observations, deterministic=True)
        np.testing.assert_array_equal(actions[is_unambiguous], q.argmax(axis=1)[is_unambiguous])
        return True

    policy_kwargs = dict(activation_fn=activation)
    with_predict = make_model(policy_kwargs=policy_kwargs).learn(120, FunctionCallback(assert_greedy_actions))
    without_predict = make_model(policy_kwargs=policy_kwargs).learn(120, FunctionCallback(lambda model: True))
    np.testing.assert_array_equal(get_weights(with_predict), get_weights(without_predict))


def test_export_policy_rejects_image_observations():
    image_space = gym.spaces.Box(0, 255, (1, 2, 2), np.uint8)  # SB3 scales these before the network
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda observation: observation, image_space)
    assert export_policy(make_model(DQN, env)) is None


def test_callback_modifies_model_during_training():
    def modify_model(model):
        if model.num_timesteps == 80:
            model.batch_size = 9
            model.set_parameters(model.get_parameters())
        if model.num_timesteps == 120:
            frozen_weights.append(next(model.q_net.parameters()).requires_grad_(False).clone())

    frozen_weights = []
    model = make_model().learn(200, FunctionCallback(modify_model))
    assert model.engine == "stock"
    assert next(model.q_net.parameters()).equal(frozen_weights[0])
    last_parameter = list(model.q_net.parameters())[-1]
    assert model.policy.optimizer.state[last_parameter]["step"] == 38
    assert model._n_updates == 38


def test_compiled_code_releases_references():
    model = make_model()
    runner = RolloutRunner(export_policy(model))
    config = TestPlan().build_config(Plant())
    bit_generators = runner.rng.bit_generator, model._rng.bit_generator

    def count_references():
        model.learn(100)
        runner.start_episode(config, 0).run_to_end()
        gc.collect()
        return list(map(sys.getrefcount, (*bit_generators, model._rng, model.replay_buffer.rewards)))

    assert count_references() == count_references()


def test_load_resumes_training(tmp_path):
    make_model(loss="squared").learn(200).save(tmp_path / "model")
    model = FastDQN.load(tmp_path / "model", gym.make("CartPole-v1"))
    model.learn(100, reset_num_timesteps=False)
    assert model.engine == "compiled"
    assert model.loss == "squared"
    assert model._n_updates == 63


def test_lr_schedule_receives_same_arguments_as_in_sb3():
    def collect_schedule_arguments(model_class):
        arguments = set()

        def compute_learning_rate(progress_remaining):
            arguments.add(progress_remaining)
            return 1e-3 * progress_remaining**0.5

        make_model(model_class, learning_rate=compute_learning_rate).learn(200)
        return arguments

    assert collect_schedule_arguments(FastDQN) == collect_schedule_arguments(DQN)


def test_constructor_accepts_values_that_sb3_accepts():
    model = make_model(tau=0.0, learning_rate=0, learning_starts=0.5, exploration_final_eps=2)
    initial_weights = get_weights(model)
    assert model.learn(int(1e10), FunctionCallback(lambda model: model.num_timesteps < 90)).num_timesteps == 90
    np.testing.assert_array_equal(get_weights(model), initial_weights)
    assert make_model(buffer_size=1e3).buffer_size == 1_000


def test_constructor_rejects_unknown_keyword():
    with pytest.raises(LabError, match="'gamma'") as error:
        make_model(gama=0.9)
    assert error.value.code == "unknown_name"
    assert error.value.parameter == "gama"


@pytest.mark.parametrize("model_class", [FastDQN, OverridingDQN])
def test_learn_preserves_global_rng_state(model_class):
    model = make_model(model_class, DoubleReward(gym.make("CartPole-v1")))
    np.random.seed(77)
    model.learn(100)
    assert np.random.rand() == np.random.RandomState(77).rand()


def test_learn_uses_patched_loss(monkeypatch):
    monkeypatch.setattr(nn.functional, "smooth_l1_loss", nn.functional.l1_loss)
    np.testing.assert_array_equal(get_weights(make_model().learn(120)), get_weights(make_model(DQN).learn(120)))


def test_save_serializes_linear_schedule_without_code(tmp_path):
    make_model(learning_rate=LinearSchedule(1e-3, 0, 1)).learn(100).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        serialized_schedule = json.loads(archive.read("data"))["lr_schedule"][":serialized:"]
    assert b"_make_function" not in base64.b64decode(serialized_schedule)
    assert "LinearSchedule" in (ROOT / "docs" / "settings.md").read_text()


def test_announce_compilation_prints_only_on_compilation(capsys):
    make_model().learn(60)
    with jit.announce_compilation("compiling"):
        make_model().learn(60)
        assert capsys.readouterr().out == ""
        assert jit.get_numba().njit(lambda number: 2 * number)(2) == 4
    assert capsys.readouterr().out == "compiling\n"
