"""examples/dqn_from_scratch.py, checked against Stable-Baselines3's DQN and against Pole_cart.py."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from support import STANDARD_SCRIPTS, apply_edits
from torch.nn.utils import parameters_to_vector

from polelab import load_run

SCRIPT = "examples/dqn_from_scratch.py"


def load_definitions(script, *edits):
    """Execute `script` up to its `Run(...)`, with `edits` applied, and return its global variables."""
    path = STANDARD_SCRIPTS / script
    source = apply_edits(path.read_text(), edits).partition("\nrun = Run(")[0]
    variables = {"__file__": str(path), "__name__": "script"}
    with mock.patch("polelab.bootstrap.prepare"), mock.patch("sys.path", sys.path[:]):
        exec(source, variables)
    return variables


def get_gradient(network):
    return parameters_to_vector(parameter.grad for parameter in network.parameters())


@pytest.mark.parametrize(("state_scale", "is_clipped"), [(1, False), (200, True)])
def test_update_equals_sb3_update(state_scale, is_clipped):
    example = load_definitions(SCRIPT)
    q_network = example["q_network"]
    model = DQN("MlpPolicy", "CartPole-v1", learning_rate=1e-3, buffer_size=1, seed=1, device="cpu")
    model.set_logger(Logger(None, []))
    with torch.no_grad():  # with equal networks, a target from the wrong one would go unnoticed
        for parameter in model.q_net_target.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    q_network.load_state_dict(model.q_net.q_net.state_dict())
    example["target_network"].load_state_dict(model.q_net_target.q_net.state_dict())

    for _ in range(3):  # later updates also depend on Adam's state, and on the reset of the gradient
        states, next_states = state_scale * torch.randn(2, 64, 4)
        actions = torch.randint(2, (64, 1))
        rewards = 2 * torch.rand(64, 1)  # errors on both sides of the Huber loss's threshold
        terminated = (torch.rand(64, 1) < 0.3).float()
        batch = ReplayBufferSamples(states, actions, next_states, terminated, rewards)
        with mock.patch.object(model.replay_buffer, "sample", return_value=batch):
            model.train(gradient_steps=1, batch_size=64)
        loss = example["update_network"](states, actions[:, 0].float(), rewards[:, 0], next_states, terminated[:, 0])

        assert loss == pytest.approx(model.logger.name_to_value["train/loss"], rel=1e-6)
        assert (get_gradient(q_network).norm().item() == pytest.approx(10)) == is_clipped
        torch.testing.assert_close(get_gradient(q_network), get_gradient(model.q_net))
        weights = parameters_to_vector(q_network.parameters())
        torch.testing.assert_close(weights, parameters_to_vector(model.q_net.parameters()), rtol=0, atol=1e-6)


def test_settings_equal_those_of_main_script():
    example = load_definitions(SCRIPT)
    main_script = load_definitions("Pole_cart.py", {"FAST": False})
    model = main_script["model"]
    names = """learning_rate buffer_size learning_starts batch_size gamma target_update_interval
    exploration_final_eps exploration_fraction""".split()
    assert {name: example[name.upper()] for name in names} == {name: getattr(model, name) for name in names}
    assert example["TRAIN_FREQ"] == model.train_freq.frequency
    assert repr(example["q_network"]) == repr(model.q_net.q_net)
    for name in ("TOTAL_STEPS", "PLANT", "STARTS", "TEST"):
        assert example[name] == main_script[name]
    reward_arguments = (0.7, 0.1, 0.05, -0.2, 1, False)
    assert example["reward"](*reward_arguments) == main_script["reward"](*reward_arguments)


def test_script_stores_falls_as_terminal_but_not_time_limits(lab):
    time_limit_edit = ('"CartPole-v1"', '"CartPole-v1", max_episode_steps=15')
    variables = lab.edit_script({"TOTAL_STEPS": 2_000}, time_limit_edit, script=SCRIPT).run_in_process(SCRIPT)
    _, _, rewards, next_states, terminated = map(np.array, zip(*variables["replay_buffer"], strict=True))
    has_fallen = (abs(next_states[:, 0]) > 2.4) | (abs(next_states[:, 2]) > np.radians(12))
    np.testing.assert_array_equal(terminated, has_fallen)
    np.testing.assert_allclose(rewards, 1 / (1 + 2 * abs(next_states[:, 0])), rtol=1e-5)

    run = load_run(lab.get_newest_run())
    assert 0 < terminated.sum() < len(run.train)
    assert (run.folder / "report.html").exists()
    # Step 2,000 ends with a copy to the target network.
    torch.testing.assert_close(variables["target_network"].state_dict(), variables["q_network"].state_dict())
