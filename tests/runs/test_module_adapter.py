"""Any torch module is an agent: DQNs as students write them, in their own training loop."""

import copy
import random

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from polelab import CartPoleLab, LabError, Plant, Run, Settings, StepReference, TestPlan, load_run

STATE = ["x", "x_dot", "theta", "theta_dot"]
TEST = TestPlan(episodes=3, steps=40)


class FunctionalNetwork(nn.Module):
    def __init__(self, input_size=4):
        super().__init__()
        self.fc3 = nn.Linear(16, 2)  # declared out of order
        self.fc1 = nn.Linear(input_size, 16)
        self.fc2 = nn.Linear(16, 16)

    def forward(self, x):
        x = F.relu(self.fc1(x))
        x = F.relu(self.fc2(x))
        return self.fc3(x)


class RegularizedNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 2))

    def forward(self, x):
        return self.layers(x)


class DuelingNetwork(nn.Module):
    def __init__(self, input_size=4):
        super().__init__()
        self.body = nn.Linear(input_size, 16)
        self.value = nn.Linear(16, 1)
        self.advantage = nn.Linear(16, 2)

    def forward(self, x):
        self.features = torch.relu(self.body(x))  # a stored non-leaf tensor, which deepcopy rejects
        advantage = self.advantage(self.features)
        return self.value(self.features) + advantage - advantage.mean(dim=1, keepdim=True)


class NoisyNetwork(FunctionalNetwork):
    def forward(self, x):
        return super().forward(x + 0.01 * (torch.randn_like(x) + random.random() + np.random.rand()))


class CustomNetwork(FunctionalNetwork):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class ScaledObservation(gym.ObservationWrapper):
    def observation(self, observation):
        return observation * np.float32(2)


def create_network(network_class, seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return network_class()


def create_env(**options):
    return CartPoleLab(gym.make("CartPole-v1"), **options)


def create_run(tmp_path, **settings):
    return Run(Settings(**{"test": TEST, **settings}), tmp_path / "logs")


def train_network(network, env, step_count, record_step=None):
    """Run a small DQN loop, which uses all three global generators. Return the episode lengths."""
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    transitions = []
    lengths = [0]
    state, _ = env.reset(seed=0)
    for step in range(step_count):
        network.eval()
        action = np.random.randint(2) if random.random() < 0.5 else network(torch.tensor(state)[None]).argmax().item()
        network.train()
        next_state, reward, terminated, truncated, _ = env.step(action)
        transitions.append((state, action, reward, next_state, terminated))
        loss = None
        if step > 8 and step % 2:
            columns = zip(*random.choices(transitions, k=16), strict=True)
            states, actions, rewards, next_states, ends = (torch.tensor(np.float32(column)) for column in columns)
            targets = rewards + 0.9 * (1 - ends) * network(next_states).amax(dim=1).detach()
            loss = F.mse_loss(network(states)[range(16), actions.long()], targets)
        if record_step:  # before backward(), which fails if an evaluation has written to the weights
            record_step(reward, terminated or truncated, epsilon=0.5, loss=loss)
        if loss is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        lengths[-1] += 1
        state = next_state
        if terminated or truncated:
            state, _ = env.reset()
            lengths.append(0)
    return lengths[:-1]


def train_in_run(run, network, env, step_count=200):
    with run.training(network, env=env, total_steps=step_count, seed=0, gamma=0.9) as log:
        lengths = train_network(network, env, step_count, log.record_step)
    run.save(network)
    return lengths


def assert_greedy_actions(network, test_log, scale=1):
    rows = test_log.dropna(subset="action")
    observations = rows[STATE].assign(x=rows["x"] - rows.get("x_ref", 0)).to_numpy(np.float32)
    expected = network.eval()(torch.tensor(observations) * scale).argmax(dim=1)
    assert rows["action"].tolist() == expected.tolist()


def assert_same_weights(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("network_class", [FunctionalNetwork, RegularizedNetwork, DuelingNetwork])
def test_tested_actions_equal_argmax(network_class, tmp_path, capsys):
    network = create_network(network_class)
    run = create_run(tmp_path)
    lengths = train_in_run(run, network, create_env(), 600)
    test_log = run.test()

    assert_greedy_actions(network, test_log)
    assert set(test_log["action"].dropna()) == {0, 1}
    saved = load_run(run.folder)
    assert saved.train["length"].tolist() == lengths
    assert saved.train["shaped_return"].tolist() == lengths
    assert saved.train["loss"].iloc[-1] > 0
    assert saved.progress["steps"].iloc[-1] == saved.settings["steps_trained"] == 600
    assert saved.settings["steps_unlogged"] == 0
    is_chain = network_class is FunctionalNetwork
    assert saved.has_policy == is_chain
    assert saved.needs_user_code != is_chain
    assert ("The module is tested through torch" in capsys.readouterr().out) != is_chain
    assert_same_weights(torch.load(run.folder / "model.pt"), network.state_dict())


@pytest.mark.parametrize(
    ("network_class", "wrapper"),
    [(FunctionalNetwork, None), (RegularizedNetwork, None), (NoisyNetwork, None), (NoisyNetwork, ScaledObservation)],
)
def test_evaluations_have_no_side_effects(network_class, wrapper, tmp_path):
    results = []
    for is_logged in (False, True):
        network = create_network(network_class)
        env = wrapper(create_env()) if wrapper else create_env()
        if is_logged:
            run = create_run(tmp_path)
            train_in_run(run, network, env)
        else:
            train_network(network, env, 200)
        env_state = env.unwrapped.state.tolist()
        if is_logged:
            run.test()
            assert len(run.history.evaluations) == 20
        if not wrapper:  # the test of a modified env runs in that env
            env_state += env.unwrapped.state.tolist()
        modes = [module.training for module in network.modules()]
        samples = [random.random(), np.random.rand(), torch.rand(1).item(), env.np_random.random()]
        results.append((network.state_dict(), [env_state, modes, samples]))
    assert_same_weights(results[1][0], results[0][0])
    assert results[1][1] == results[0][1]


@pytest.mark.parametrize("network_class", [FunctionalNetwork, DuelingNetwork])
@pytest.mark.parametrize("scale", [1, 2])
def test_best_checkpoint_follows_reference(network_class, scale, tmp_path, capsys):
    network = create_network(network_class)
    env = ScaledObservation(create_env()) if scale == 2 else create_env()
    reference = StepReference(x_m=1.0, at_s=0.06)
    run = create_run(tmp_path, test=TestPlan(episodes=3, steps=40, model="best", reference=reference))
    snapshots = []
    with run.training(network, env=env, total_steps=200, seed=0) as log:

        def record_step(*arguments, **keywords):
            snapshots.append(copy.deepcopy(network.state_dict()))
            log.record_step(*arguments, **keywords)

        train_network(network, env, 200, record_step)
    run.save(network)
    test_log = run.test()

    best_weights = snapshots[run.history.best_evaluation.steps - 1]
    assert_same_weights(torch.load(run.folder / "best/model.pt"), best_weights)
    network.load_state_dict(best_weights)
    assert test_log["x_ref"].tolist()[:5] == [0, 0, 0, 1, 1]
    assert_greedy_actions(network, test_log, scale)
    output = capsys.readouterr().out
    assert str(reference) in output
    assert "Step response of x:" in output


def test_interrupt_saves_weights_and_log(tmp_path):
    network = create_network(DuelingNetwork)
    env = create_env()
    run = create_run(tmp_path)
    with pytest.raises(KeyboardInterrupt), run.training(network, env=env, total_steps=1_000, seed=0) as log:
        lengths = train_network(network, env, 120, log.record_step)
        raise KeyboardInterrupt
    saved = load_run(run.folder)
    assert (saved.settings["stopped_by"], saved.settings["steps_trained"]) == ("signal", 120)
    assert saved.train["length"].tolist() == lengths
    assert (run.folder / "best/model.pt").exists()
    assert_same_weights(torch.load(run.folder / "model.pt"), network.state_dict())


@pytest.mark.parametrize("network_class", [FunctionalNetwork, RegularizedNetwork])
def test_start_from_loads_weights(network_class, tmp_path):
    parent_network = create_network(network_class)
    parent = create_run(tmp_path)
    train_in_run(parent, parent_network, create_env(), 60)
    network = create_network(network_class, seed=1)
    run = create_run(tmp_path, start_from=parent.folder)
    train_in_run(run, network, create_env(), 0)

    assert_same_weights(network.state_dict(), parent_network.state_dict())
    assert run.metadata.steps_before == 60
    pd.testing.assert_frame_equal(run.test(), parent.test())
    with pytest.raises(LabError, match=r"(?s)DuelingNetwork cannot load.*body\.weight"):
        train_in_run(create_run(tmp_path, start_from=parent.folder), DuelingNetwork(), create_env())


def test_memory_and_report(tmp_path):
    network = create_network(lambda: DuelingNetwork(input_size=9))
    run = create_run(tmp_path)
    train_in_run(run, network, create_env(memory_steps=1), 60)
    run.test_and_report()
    assert np.isfinite(load_run(run.folder).progress["mean_q"]).all()
    assert "DuelingNetwork, tested through torch" in (run.folder / "report.html").read_text()
    assert (run.folder / "training.png").exists()


def add_hook(network):
    network.fc1.register_forward_hook(lambda module, inputs, output: output.clamp(max=50))
    return network


@pytest.mark.parametrize(
    ("factory", "is_chain"),
    [
        (lambda: nn.Linear(4, 2), True),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 2)), True),
        (lambda: CustomNetwork(lambda self, x: self.fc3(self.fc1(x).tanh())), True),
        (lambda: CustomNetwork(lambda self, x: self.fc3(F.leaky_relu(self.fc1(x)))), True),
        (lambda: CustomNetwork(lambda self, x: self.fc3(F.leaky_relu(self.fc1(x), 0.010001))), False),
        (lambda: CustomNetwork(lambda self, x: self.fc3(self.fc2(self.fc1(x).tanh()).relu())), False),
        (lambda: CustomNetwork(lambda self, x: self.fc3(self.fc1(x.clamp(-50, 50)).relu())), False),
        (lambda: CustomNetwork(lambda self, x: self.fc3(self.fc1(x if x.max() < 50 else -x).relu())), False),
        (lambda: CustomNetwork(lambda self, x: self.fc3(self.fc1(-x if torch.is_tensor(x) else x).relu())), False),
        (lambda: add_hook(FunctionalNetwork()), False),
    ],
)
def test_only_a_proven_chain_is_exported(factory, is_chain, tmp_path):
    network = create_network(factory)
    run = create_run(tmp_path)
    run.save(network)
    assert_greedy_actions(network, run.test())
    assert load_run(run.folder).has_policy == is_chain
    if is_chain:
        observations = torch.randn(100, 4)
        actual = load_run(run.folder).policy.compute_values(observations.numpy())
        np.testing.assert_allclose(actual, network(observations).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Linear(4, 2), r"returned shape \(32, 2\).*shape \(32, 3\)"),
        (nn.LSTM(4, 3), "returned tuple"),
        (nn.Linear(5, 3), r"(?s)raised RuntimeError.*shape \(32, 4\)"),
    ],
)
def test_wrong_shape_is_rejected_and_weights_are_kept(network, message, tmp_path):
    plant = Plant(force_levels=3)
    run = create_run(tmp_path, plant=plant)
    with pytest.raises(LabError, match=message):
        train_in_run(run, network, create_env(plant=plant))
    with pytest.raises(LabError, match=message):
        run.save(network)
    assert_same_weights(torch.load(run.folder / "model.pt"), network.state_dict())


def test_missing_record_step_is_reported_and_weights_are_kept(tmp_path):
    network = create_network(FunctionalNetwork)
    env = create_env()
    run = create_run(tmp_path)
    with pytest.raises(LabError, match="never called log.record_step"), run.training(network, env=env, total_steps=40):
        train_network(network, env, 40)
    assert_same_weights(torch.load(run.folder / "model.pt"), network.state_dict())
    assert load_run(run.folder).has_policy


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        (dict(env=None), "env"),
        (dict(env=gym.make("CartPole-v1")), "env"),
        (dict(total_steps=-1), "total_steps"),
        (dict(seed="a"), "seed"),
        (dict(gamma=2), "gamma"),
    ],
)
def test_invalid_training_argument_is_named(arguments, parameter, tmp_path):
    arguments = dict(env=create_env(), total_steps=10) | arguments
    with pytest.raises(LabError) as error, create_run(tmp_path).training(nn.Linear(4, 2), **arguments):
        pytest.fail("the loop must not start")
    assert error.value.parameter == parameter
    assert not (tmp_path / "logs").exists()


def test_user_metrics_are_printed_and_a_failure_keeps_the_log(tmp_path, capsys):
    run = create_run(tmp_path)
    run.save(create_network(FunctionalNetwork))
    with pytest.raises(LabError, match="KeyError"):
        run.test(metrics={"energy_j": lambda rows: rows["power"].sum()})
    saved = load_run(run.folder)
    assert len(saved.episodes) == saved.test["episode"].nunique() == 3

    run.test(metrics={"row_count": len})
    expected = len(saved.test) / 3
    assert load_run(run.folder).summary["metrics"] == {"row_count": pytest.approx(expected)}
    assert f"Your metrics: row_count {expected:.4g}" in capsys.readouterr().out
