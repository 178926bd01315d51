"""Double DQN: the compiled kernel against torch, and torch against the formula."""

import copy

import numpy as np
import pytest
import torch
from fastdqn.test_parity import patch_sampling
from stable_baselines3 import DQN
from support import get_weights, make_model, needs_numba


@needs_numba
@pytest.mark.filterwarnings("ignore:`n_steps")
@pytest.mark.parametrize("options", [{}, dict(n_steps=3, loss="squared")])
def test_double_dqn_kernel_matches_torch(monkeypatch, tmp_path, options):
    compiled_model = make_model(double=True, **options)
    torch_model = make_model(double=True, **options)
    standard_model = make_model(double=False, **options)
    patch_sampling(torch_model, copy.deepcopy(torch_model.get_rng()), monkeypatch)
    for model in (compiled_model, torch_model, standard_model):
        model.learn(600)

    assert compiled_model.engine == "compiled"
    assert torch_model.engine == "stock"
    weights = get_weights(compiled_model)
    np.testing.assert_allclose(weights, get_weights(torch_model), atol=1e-5)
    assert np.abs(weights - get_weights(standard_model)).max() > 1e-4

    compiled_model.save(tmp_path / "model")
    np.testing.assert_array_equal(get_weights(DQN.load(tmp_path / "model")), weights)


def test_double_dqn_loss_matches_formula():
    model = make_model(double=True, loss="squared", gamma=0.9, learning_starts=999).learn(100)
    model.q_net_target.load_state_dict(make_model(seed=8).q_net.state_dict())
    batch = model.replay_buffer.sample(64)
    model.replay_buffer.sample = lambda *_, **__: batch
    with torch.no_grad():
        q = model.q_net(batch.observations)
        next_online_q = model.q_net(batch.next_observations)
        next_target_q = model.q_net_target(batch.next_observations)
    assert (next_online_q.argmax(1) != next_target_q.argmax(1)).any()  # otherwise standard DQN would pass too

    td_errors = []
    for index in range(64):
        next_action = next_online_q[index].argmax()
        td_target = batch.rewards[index] + 0.9 * (1 - batch.dones[index]) * next_target_q[index, next_action]
        td_errors.append(float(td_target - q[index, batch.actions[index]]))
    assert model._update_network(64) == pytest.approx(np.mean(np.square(td_errors)), rel=1e-5)
