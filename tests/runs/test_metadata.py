"""A run's metadata has the effective settings, and a setting that cannot take effect is rejected."""

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import SubprocVecEnv
from support import (
    LEARN_CALL,
    REWARD_LINE,
    ROOT,
    SHORT_RUN_EDITS,
    insert_before_training,
    insert_in_create_env,
    insert_top_level_code,
    needs_numba,
)

from polelab import LabError, Run, Settings, load_run
from polelab.runs.lookup import find_newest_run

CALLBACK_TEMPLATE = """
class UserCallback(sb3.common.callbacks.BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 500:
            {}
        return True
"""
ADD_CALLBACK_EDIT = LEARN_CALL, LEARN_CALL.replace("=log", "=[log, UserCallback()]")


def insert_callback(statement):
    """Return the edit that defines UserCallback, which executes `statement` at step 500."""
    return insert_top_level_code(CALLBACK_TEMPLATE.format(statement))


@pytest.mark.parametrize(
    "target, value, keyword",
    [
        ("model.learning_rate", 1e-5, "learning_rate"),
        ("model.exploration_final_eps", 0.5, "exploration_final_eps"),
        ("model.exploration_rate", 0.5, "exploration_initial_eps"),
        ("model.buffer_size", 50, "buffer_size"),
        ("model.policy.optimizer.param_groups[0]['lr']", 0.1, "learning_rate"),
    ],
)
def test_late_assignment_is_rejected_before_training(lab, target, value, keyword):
    with pytest.raises(LabError) as error:
        lab.edit_script(insert_before_training(f"{target} = {value}")).run_in_process()
    assert error.value.code == "late_assignment"
    assert error.value.parameter == keyword
    assert error.value.value == value
    assert lab.list_runs() == []


def test_late_assignment_message_names_attribute_and_keyword(lab):
    pattern = r"model.exploration_rate = 0.5 has no effect .* Give exploration_initial_eps=\.\.\."
    with pytest.raises(LabError, match=pattern):
        lab.edit_script(insert_before_training("model.exploration_rate = 0.5")).run_in_process()


@pytest.mark.parametrize(
    "edit, pattern",
    [
        (insert_before_training("model.save(LAB / 'm'); model = DQN.load(LAB / 'm')"), "has no env"),
        (insert_in_create_env("env.max_episode_steps = 2_000"), r"max_episode_steps=... to gym.make"),
        (insert_in_create_env("env.force_mag = 20"), r"Plant\(force_n"),
    ],
)
def test_invalid_env_is_rejected_before_training(lab, edit, pattern):
    with pytest.raises(LabError, match=pattern):
        lab.edit_script(edit).run_in_process()
    assert lab.list_runs() == []


def test_subproc_vec_env_is_rejected(lab, monkeypatch):
    def init_without_processes(vec_env, env_factories):  # real processes take seconds, and change nothing here
        env = env_factories[0]()
        vars(vec_env).update(num_envs=1, observation_space=env.observation_space, action_space=env.action_space)

    monkeypatch.setattr(SubprocVecEnv, "__init__", init_without_processes)
    with pytest.raises(LabError, match="SubprocVecEnv .* vec_env_cls"):
        lab.edit_script(("n_envs=1", "n_envs=1, vec_env_cls=sb3.common.vec_env.SubprocVecEnv")).run_in_process()


def test_metadata_records_replaced_lr_schedule(lab):
    statement = "model.lr_schedule = sb3.common.utils.ConstantSchedule(1e-5)"
    model = lab.edit_script(SHORT_RUN_EDITS, insert_before_training(statement)).run_in_process()["model"]
    assert load_run(lab.get_newest_run()).settings["agent"]["learning_rate"] == 1e-5
    assert model.policy.optimizer.param_groups[0]["lr"] == 1e-5


@pytest.mark.parametrize(
    "edit, total_steps, steps_before",
    [
        ((LEARN_CALL, "model.learn(1_600, callback=log)"), 1_600, 0),
        ({"n_envs": 4}, 2_000, 0),
        ((LEARN_CALL, LEARN_CALL.replace("=log", "=log, reset_num_timesteps=False")), 2_000, 3_000),
    ],
)
def test_metadata_counts_only_current_run(lab, capsys, edit, total_steps, steps_before):
    if steps_before:
        resume = "model.learn(3_000).save(LAB / 'm'); model = DQN.load(LAB / 'm', model.env)"
        lab.edit_script(insert_before_training(f"{resume}; updates_before = model._n_updates"))
    namespace = lab.edit_script(SHORT_RUN_EDITS, edit).run_in_process()
    model = namespace["model"]
    run = load_run(lab.get_newest_run())
    stdout = capsys.readouterr().out
    update_count = model._n_updates - namespace.get("updates_before", 0)
    assert f"{total_steps:,} steps" in stdout
    assert f" {update_count:,} updates, {total_steps // 1_000} target" in stdout
    assert run.settings["total_steps"] == total_steps
    assert run.settings["steps_trained"] == total_steps
    assert run.settings["steps_before"] == steps_before
    assert run.settings["n_envs"] == model.n_envs
    assert run.progress["steps"].iloc[-1] == total_steps
    assert len(run.progress) == 24
    if steps_before:
        assert "epsilon stays at 0.05" in stdout
        assert set(run.train["epsilon"]) == {0.05}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("reset_num_timesteps", [True, False])
def test_step_count_accumulates_across_learn_calls(lab, fast, reset_num_timesteps):
    loop = f"for _ in range(4): model.learn(300, callback=log, reset_num_timesteps={reset_num_timesteps})"
    lab.edit_script((LEARN_CALL, loop), {"FAST": fast, "learning_starts": 200}).run_in_process()
    run = load_run(lab.get_newest_run())
    assert run.settings["steps_trained"] == 1_200
    assert run.settings["total_steps"] == 1_200
    for steps in (run.train["steps"], run.progress["steps"]):
        assert (np.diff(steps) > 0).all()
        assert 1_100 < steps.iloc[-1] <= 1_200
    if not reset_num_timesteps:
        assert run.train["length"].cumsum().tolist() == run.train["steps"].tolist()


@pytest.mark.parametrize(
    "edit",
    [("callback=log", "callback=UserCallback()"), ("run.save(model)", "run.save(model.learn(2_000))")],
)
def test_training_without_logger_raises_and_saves_model(lab, edit):
    lab.edit_script(SHORT_RUN_EDITS, insert_callback("pass"), edit)
    with pytest.raises(LabError, match=r"callback=\[log, "):
        lab.run_in_process()
    assert DQN.load(lab.get_newest_run() / "model.zip").num_timesteps == 2_000


def test_find_newest_run_skips_run_rejected_for_set_attr(lab):
    lab.edit_script(SHORT_RUN_EDITS, {"learning_starts": 100}).run_in_process()
    successful_run = lab.get_newest_run()
    lab.edit_script(insert_callback("self.training_env.set_attr('length', 2.0)"), ADD_CALLBACK_EDIT)
    with pytest.raises(LabError, match=r"env.length .* Plant\(half_length_m"):
        lab.run_in_process()
    assert lab.get_newest_run() != successful_run
    assert (lab.get_newest_run() / "model.zip").exists()
    assert find_newest_run(lab.root / "logs") == successful_run
    assert find_newest_run(lab.root / "logs", "test.csv") == successful_run


def test_metadata_records_changes_by_callback(lab):
    statement = "self.training_env.envs[0].unwrapped.length = 2.0; self.model.gamma = 0.5"
    lab.edit_script(SHORT_RUN_EDITS, insert_callback(statement), ADD_CALLBACK_EDIT).run_in_process()
    run = load_run(lab.get_newest_run())
    assert run.settings["changed_in_training"] == ["gamma from 0.99 to 0.5"]
    assert run.settings["varying"] == {"half_length_m": [0.5, 2]}
    assert "half_length" in run.env_description


def test_loaded_policy_reproduces_test_in_new_run(tmp_path):
    original_run = load_run(ROOT / "tests" / "data" / "format-1")
    _, test_plan = original_run.conditions
    run = Run(Settings(test=test_plan), tmp_path)
    run.save(original_run.policy)
    np.testing.assert_allclose(run.test()["theta"], original_run.test["theta"], atol=1e-9)
    assert load_run(run.folder).settings["total_steps"] == 0


@needs_numba
def test_max_abs_reward_includes_overwritten_transitions(lab):
    buffer_edits = {"buffer_size": 1}, {"batch_size": 1}
    reward_edit = REWARD_LINE, "return 9.0 if x > 1.4 else 0.1"
    run = lab.edit_script(SHORT_RUN_EDITS, *buffer_edits, reward_edit).run_in_process()["run"]
    assert run.history.max_abs_reward == 9.0
