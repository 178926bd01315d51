"""A script's own loop: the evaluation schedule, the messages for common mistakes, and the checkpoints."""

import types

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from polelab import CartPoleLab, LabError, Run, Settings, TestPlan, load_run
from polelab.commands.export import export_header
from polelab.runs.diagnosis import _describe_score_drop, diagnose_divergence
from polelab.runs.history import EvaluationResult, TrainingHistory, compute_growing_interval


@pytest.fixture
def run(tmp_path):
    return Run(Settings(test=TestPlan(episodes=1, steps=30)), tmp_path)


def create_env():
    return CartPoleLab(gym.make("CartPole-v1"))


def run_loop(env, log, step_count, done=None):
    """Step `env` with a constant action. If `done` is given, record it in place of the env's flag."""
    env.reset(seed=0)
    for _ in range(step_count):
        _, reward, terminated, _, _ = env.step(0)
        log.record_step(reward, terminated if done is None else done)
        if terminated:
            env.reset()


def train_module(run, step_count, total_steps=None, done=None, network=None):
    env = create_env()
    network = network or nn.Linear(4, 2)
    with run.training(network, env=env, total_steps=total_steps, seed=0) as log:
        run_loop(env, log, step_count, done)
    run.save(network)
    return network


def create_history(scores):
    history = TrainingHistory(TestPlan())
    history.evaluations = [EvaluationResult(index, score, 0, 0, 0, 0, False) for index, score in enumerate(scores)]
    history.best_evaluation = max(history.evaluations, key=lambda evaluation: evaluation.score)
    history._first_episodes = dict.fromkeys(range(len(scores)))
    return history


@pytest.mark.parametrize(
    ("total_steps", "expected_steps"),
    [
        (None, [100, 200, 300, 400]),
        (42_500, [100, 200, 300, 400]),
        (4_000, [100, 200, 300, 400]),
        (3, [1, 2, 3, 100, 200, 300, 400]),
        (400, list(range(20, 401, 20))),
    ],
)
def test_evaluation_steps(total_steps, expected_steps, run, capsys):
    train_module(run, 400, total_steps)
    assert [evaluation.steps for evaluation in run.history.evaluations] == expected_steps
    saved = load_run(run.folder)
    assert saved.progress["steps"].iloc[0] == 0
    assert saved.settings["total_steps"] == (total_steps or 400)
    output = capsys.readouterr().out
    assert ("before total_steps" in output) == ((total_steps or 0) > 400)
    assert "done=True" not in output


@pytest.mark.parametrize(("step_count", "expected_count"), [(5_000, 29), (100_000, 64)])
def test_growing_interval_gives_documented_evaluation_count(step_count, expected_count):
    periodic_count = sum(steps % compute_growing_interval(steps) == 0 for steps in range(1, step_count))
    assert periodic_count + 1 == expected_count


def test_loops_with_and_without_total_accumulate(run):
    env = create_env()
    network = nn.Linear(4, 2)
    for total_steps in (None, 50, None):
        with run.training(network, env=env, total_steps=total_steps) as log:
            run_loop(env, log, 50)
    assert run.settings.total_steps == run.metadata.steps_trained == 150


def test_empty_loop_without_total_is_tested(run):
    train_module(run, 0)
    run.test_and_report()
    assert run.settings.total_steps == 0


def test_missing_record_step_without_total_is_rejected(run):
    env = create_env()
    with pytest.raises(LabError, match="never called log.record_step"), run.training(nn.Linear(4, 2), env=env):
        env.reset()
        env.step(0)


def test_unstepped_env_is_rejected_and_weights_are_kept(run):
    network = nn.Linear(4, 2)
    with pytest.raises(LabError, match="never stepped"), run.training(network, env=create_env()) as log:
        nn.init.zeros_(network.weight)
        run_loop(create_env(), log, 10)
    assert not torch.load(run.folder / "model.pt")["weight"].any()


@pytest.mark.parametrize(("done", "message"), [(False, "did not get done=True"), (True, "had done=True")])
def test_constant_done_is_reported(done, message, run, capsys):
    train_module(run, 40, done=done)
    assert message in capsys.readouterr().out


def test_wrong_model_object_is_explained(run, capsys):
    with pytest.raises(LabError, match="pass the nn.Module"), run.training(types.SimpleNamespace(), env=create_env()):
        pytest.fail("the loop must not start")
    network = train_module(run, 20)
    with pytest.raises(LabError, match="not its state_dict"):
        run.save(network.state_dict())
    assert "is not the model" not in capsys.readouterr().out
    run.save(nn.Linear(4, 2))
    assert "is not the model that run.training() trained" in capsys.readouterr().out


def test_messages_for_module_tested_through_torch(run, capsys):
    train_module(run, 20, network=nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)))
    run.test()
    assert "a custom network (Linear, LayerNorm)" in capsys.readouterr().out
    with pytest.raises(LabError, match=r"run\.watch\(\)"):
        _ = load_run(run.folder).policy
    with pytest.raises(LabError, match="Linear layers"):
        export_header(load_run(run.folder), None)
    with pytest.raises(LabError, match='model="best"'):
        load_run(run.folder / "best")


def test_messages_name_no_sb3_keywords(run, tmp_path):
    train_module(run, 20)
    child_run = Run(Settings(start_from=run.folder), tmp_path)
    with pytest.raises(LabError, match="same layer sizes"):
        train_module(child_run, 20, network=nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    run.history.evaluations.append(EvaluationResult(21, 9, float("nan"), 0, 0, 0, False))
    assert "Check the TD target" in diagnose_divergence(run.settings, run.history)


def test_heading_names_features_extractor(run, capsys):
    class ScaledLayer(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, features_dim=4)

        def forward(self, states):
            return 2 * states

    model = DQN("MlpPolicy", create_env(), policy_kwargs=dict(features_extractor_class=ScaledLayer, net_arch=[8]))
    with run.training(model) as log:
        model.learn(0, callback=log)
    assert "ScaledLayer, then [8] ReLU" in capsys.readouterr().out


@pytest.mark.parametrize(("scores", "has_note"), [([484, 104], True), ([100, 92.2], False), ([14, 9], False)])
def test_best_checkpoint_note_depends_on_score_drop(scores, has_note):
    assert bool(_describe_score_drop(Settings(), create_history(scores))) == has_note


def test_replay_checkpoints_follow_score_changes():
    scores = [9] * 12 + [70, 75, 150, 155, 210, 300, 305, 370, 425, 484, 480, 250, 104]
    selected_scores = [scores[checkpoint.steps] for checkpoint in create_history(scores).select_checkpoint_episodes()]
    assert selected_scores == [9, 9, 70, 150, 210, 300, 370, 425, 484, 104]
