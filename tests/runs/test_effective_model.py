"""settings.json describes the layers, optimizer, schedule and steps that ran, not those that the script declared."""

import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from support import get_weights, make_lab_env, make_model
from torch import nn

from polelab import Controller, FastDQN, LabError, Plant, QTable, Run, Settings, TestPlan, dqn_class, load_run
from polelab.agents.lqr import design

SHORT_TEST = TestPlan(episodes=2, steps=20)


def train_and_test(model, logs_directory, steps=200):
    """Train, save and test `model` in a new Run, and return the SavedRun."""
    run = Run(Settings(test=SHORT_TEST), logs_directory)
    with run.training(model) as callback:
        model.learn(steps, callback=callback)
    run.save(model)
    run.test()
    return load_run(run.folder)


def make_replaced_model(build_network, optimizer_class=None, **optimizer_options):
    """Return a DQN whose networks come from `build_network`. Without `optimizer_class`, its optimizer is stale."""
    model = make_model(env=make_lab_env())
    model.q_net.q_net = build_network()
    model.q_net_target.q_net = build_network()
    if optimizer_class:
        model.policy.optimizer = optimizer_class(model.q_net.parameters(), 1e-3, **optimizer_options)
    return model


def build_tanh_network():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))


def join_diagnoses(run):
    return " ".join(run.summary["diagnoses"])


@pytest.mark.parametrize(
    "build_network, net_arch, activation, optimizer_class, options",
    [
        (build_tanh_network, [32], "Tanh", torch.optim.Adam, {}),
        (build_tanh_network, [32], "Tanh", torch.optim.SGD, {"momentum": 0.9}),
        (lambda: nn.Sequential(nn.Linear(4, 2)), [], None, torch.optim.Adam, {}),
    ],
)
def test_replaced_network_is_recorded_and_loads(
    tmp_path, build_network, net_arch, activation, optimizer_class, options
):
    model = make_replaced_model(build_network, optimizer_class, **options)
    run = train_and_test(model, tmp_path)
    assert run.settings["agent"]["policy_kwargs"] == {
        "net_arch": net_arch,
        "activation_fn": activation,
        "optimizer_class": optimizer_class.__name__,
        "optimizer_kwargs": options,
    }
    loaded_model = DQN.load(run.folder / "model.zip")
    np.testing.assert_array_equal(get_weights(loaded_model), get_weights(model))
    assert str(loaded_model.q_net) == str(model.q_net)
    assert type(loaded_model.policy.optimizer) is optimizer_class
    assert "model.zip" not in join_diagnoses(run)
    assert "did not change" not in join_diagnoses(run)


@pytest.mark.parametrize(
    "build_network",
    [
        lambda: nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2)),
        lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)),
    ],
)
def test_irregular_network_lists_layers_and_states_how_to_load(tmp_path, build_network):
    model = make_replaced_model(build_network, torch.optim.Adam)
    run = train_and_test(model, tmp_path)
    keywords = run.settings["agent"]["policy_kwargs"]
    assert keywords["net_arch"] is None
    assert keywords["layers"] == [repr(layer) for layer in (nn.Flatten(), *model.q_net.q_net)]
    assert "model.set_parameters" in join_diagnoses(run)
    with pytest.raises(RuntimeError):
        DQN.load(run.folder / "model.zip")
    rebuilt_model = make_replaced_model(build_network, torch.optim.Adam)
    rebuilt_model.set_parameters(run.folder / "model.zip")
    np.testing.assert_array_equal(get_weights(rebuilt_model), get_weights(model))


def test_stale_optimizer_is_diagnosed(tmp_path):
    run = train_and_test(make_replaced_model(build_tanh_network), tmp_path)
    assert "The weights did not change in training: the optimizer holds" in join_diagnoses(run)
    assert "model.policy.optimizer = torch.optim.Adam(model.q_net.parameters()" in join_diagnoses(run)
    assert "One seed" not in join_diagnoses(run)
    assert "extra options" not in run.settings["engine_note"]


def test_training_without_updates_is_diagnosed(tmp_path):
    run = train_and_test(make_model(env=make_lab_env(), gradient_steps=0), tmp_path)
    assert "The weights did not change in training: no update ran" in join_diagnoses(run)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: make_model(env=make_lab_env()),
        lambda: make_model(DQN, env=make_vec_env(make_lab_env, 2)),
        lambda: PPO("MlpPolicy", make_lab_env(), n_steps=40, batch_size=40, n_epochs=2),
        lambda: A2C("MlpPolicy", make_lab_env(), n_steps=40),
        lambda: QTable(Settings(method="q_table")),
    ],
    ids=["FastDQN", "DQN", "PPO", "A2C", "QTable"],
)
def test_steps_outside_logged_calls_are_counted(tmp_path, build_model):
    model = build_model()
    model.learn(80)
    model.learn(160)
    run = Run(Settings(test=SHORT_TEST), tmp_path)
    with run.training(model) as callback:
        model.learn(80, callback=callback)
        model.learn(120)
        model.learn(80, callback=callback)
    run.save(model)
    run.test()
    saved_run = load_run(run.folder)
    assert saved_run.settings["steps_before"] == 240
    assert saved_run.settings["steps_trained"] == 280
    assert saved_run.settings["total_steps"] == 280
    assert saved_run.progress["steps"].iloc[-1] == 280
    assert "120 of the 280 training steps" in join_diagnoses(saved_run)


def test_steps_of_loaded_model_use_its_original_env_count(tmp_path):
    model = make_model(env=make_lab_env())
    model.learn(80).learn(80).save(tmp_path / "model")
    loaded_model = FastDQN.load(tmp_path / "model", make_vec_env(make_lab_env, 4))
    run = train_and_test(loaded_model, tmp_path, steps=160)
    assert run.settings["steps_before"] == 160
    assert run.settings["steps_trained"] == 160


def test_custom_epsilon_schedule_replaces_linear_keywords(tmp_path):
    def compute_epsilon(progress_remaining):
        return 0.3 + 0.5 * progress_remaining**2

    model = make_model(env=make_lab_env())
    model.exploration_schedule = compute_epsilon
    settings = train_and_test(model, tmp_path).settings
    exploration_keywords = {name: value for name, value in settings["agent"].items() if "exploration" in name}
    assert exploration_keywords == {"exploration_schedule": "compute_epsilon"}
    assert (settings["schedule"]["first_epsilon"], settings["schedule"]["last_epsilon"]) == (0.8, 0.3)


@pytest.mark.parametrize("fast", [True, False])
def test_zero_exploration_fraction_uses_final_epsilon(tmp_path, fast):
    model = make_model(dqn_class(fast), make_lab_env(), exploration_fraction=0, exploration_final_eps=0.2)
    run = train_and_test(model, tmp_path)
    assert set(run.train["epsilon"]) == {0.2}
    assert run.settings["schedule"]["first_epsilon"] == 0.2


@pytest.mark.parametrize(
    "build_policy", [lambda: Controller(lambda *state: state[2]), lambda: design(Plant()).policy()]
)
def test_untrained_policy_records_no_training_settings(tmp_path, build_policy):
    run = Run(Settings(test=SHORT_TEST), tmp_path)
    run.save(build_policy())
    assert set(run.test()["reward"].dropna()) == {1.0}
    settings = load_run(run.folder).settings
    for key in ("reward", "reward_is_plus_one", "seed", "starts", "disturbance", "episode_steps", "fast"):
        assert settings[key] is None, key
    assert not settings["reward_source"]


def test_untrained_policy_records_given_reward(tmp_path):
    def compute_cost(x, x_dot, theta, theta_dot, action, fallen):
        return -abs(x)

    run = Run(Settings(reward=compute_cost), tmp_path)
    run.save(Controller(lambda *state: 0))
    assert load_run(run.folder).settings["reward"] == "compute_cost"


def test_env_without_lab_wrapper_names_line_to_write(tmp_path):
    with pytest.raises(LabError, match=r"train_env = make_vec_env\(create_env") as error:
        train_and_test(make_model(env=make_vec_env("CartPole-v1")), tmp_path)
    assert error.value.parameter == "env"


class CustomNetwork(nn.Module):
    pass


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("policy", [CustomNetwork, CustomNetwork()])
def test_torch_module_as_policy_names_line_to_write(policy, fast):
    with pytest.raises(LabError, match=r"policy = 'CustomNetwork'.*policy=\"MlpPolicy\".*net_arch") as error:
        dqn_class(fast)(policy=policy, env=make_lab_env())
    assert error.value.parameter == "policy"
