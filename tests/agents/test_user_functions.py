"""The results and the parameters that a control law or a reward function may have."""

import numpy as np
import pytest
from support import get_weights, make_lab_env, make_model, run_episode

from polelab import Controller, LabError, Plant, TestPlan
from polelab.plant.reward import compute_reward, compute_rewards

GAINS = np.array([[-1.0, -2.0, -30.0, -8.0]])


def test_controller_accepts_one_element_array():
    config = TestPlan(steps=50).build_config(Plant())
    array_episode = run_episode(Controller(lambda *state: -GAINS @ state), config)
    scalar_episode = run_episode(Controller(lambda *state: (-GAINS @ state)[0]), config)
    np.testing.assert_array_equal(array_episode.states, scalar_episode.states)


@pytest.mark.parametrize("result", [np.zeros(2), np.array([np.nan]), np.array(["text"])])
def test_invalid_array_result_is_rejected(result):
    with pytest.raises(LabError, match="returned"):
        Controller(lambda *state: result).act([0.0] * 4)
    with pytest.raises(LabError, match="returned"):
        compute_reward(lambda *arguments: result, 0.0, 0.0, 0.0, 0.0, 0, False)


def test_reward_accepts_one_element_array():
    def compute_array_reward(x, x_dot, theta, theta_dot, action, fallen):
        return np.array([1 - abs(x)])

    def compute_scalar_reward(x, x_dot, theta, theta_dot, action, fallen):
        return 1 - abs(x)

    assert compute_rewards(compute_array_reward, [[0.25, 0.5]] * 6) == [0.75, 0.5]
    array_model = make_model(env=make_lab_env(reward=compute_array_reward)).learn(100)
    scalar_model = make_model(env=make_lab_env(reward=compute_scalar_reward)).learn(100)
    np.testing.assert_allclose(get_weights(array_model), get_weights(scalar_model), atol=1e-6)


@pytest.mark.parametrize(
    "reward",
    [
        lambda x, x_dot, theta, theta_dot, action, fallen, t: 1,
        lambda t, x, x_dot, theta, theta_dot, action, fallen, force, weight=2: 1,
    ],
)
def test_reward_with_unbound_parameter_names_it(reward):
    with pytest.raises(LabError, match=r"parameter t gets no value.*def reward\(x, .*fallen\):"):
        make_lab_env(reward=reward)


def test_controller_with_unbound_parameter_names_it():
    with pytest.raises(LabError, match=r"parameter t gets no value.*def control\(x, "):
        Controller(lambda x, x_dot, theta, theta_dot, t: 0)
