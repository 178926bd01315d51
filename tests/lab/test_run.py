"""`Run`, through the standard script: output files, diagnoses, metrics and interrupts."""

import io
import json
import math
import signal
import textwrap
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import DQN
from support import (
    INTERRUPTIBLE_OPTIONS,
    LEARN_CALL,
    REWARD_LINE,
    SHORT_RUN_EDITS,
    STANDARD_SCRIPTS,
    compute_centered_reward,
    insert_after_training,
    interrupt_process,
    make_model,
    needs_numba,
)
from torch import nn

from polelab import Disturbance, LabError, Plant, Settings, TestPlan, load_run, plus_one
from polelab.agents.policy import ACTIVATIONS
from polelab.agents.policy_file import load_policy, serialize_policy
from polelab.evaluation.metrics import compute_episode_metrics, summarize_episodes
from polelab.evaluation.rollout import Episode, EpisodeEnd, run_rollouts
from polelab.runs import writer
from polelab.runs.adapter_factory import create_adapter
from polelab.runs.diagnosis import diagnose_run
from polelab.runs.history import EvaluationResult, TrainingHistory
from polelab.runs.lookup import find_newest_run
from polelab.runs.metadata import RunMetadata
from polelab.sb3.policy_export import export_policy

STATE_COLUMNS = ["x", "x_dot", "theta", "theta_dot"]
EXPECTED_FILES = (
    "settings.json edits.diff Pole_cart.py model.zip policy.npz best/model.zip best/policy.npz train.csv "
    "progress.csv checkpoints.json test.csv summary.json theta_t.png states.png training.png policy.png report.html"
).split()


def test_default_run_solves_task_and_writes_all_files(default_run):
    run_directory, stdout = default_run
    assert {path.relative_to(run_directory).as_posix() for path in run_directory.rglob("*") if path.is_file()} == set(
        EXPECTED_FILES
    )
    assert (run_directory / "Pole_cart.py").read_bytes() == (STANDARD_SCRIPTS / "Pole_cart.py").read_bytes()
    run = load_run(run_directory)
    assert run.summary["score"] >= 475
    assert run.settings["steps_trained"] == 100_000
    assert run.settings["versions"]["stable_baselines3"] == "2.9.2"
    assert len(run.progress) == 24
    assert run.train["length"].sum() == run.train["steps"].max()
    assert stdout.isascii()
    assert 30 < stdout.count("\n") < 54
    assert run_directory.name in stdout
    saved_line, report_line, hand_in_line = stdout.split("\n\n")[-1].splitlines()
    assert saved_line == f"Saved in {Path('logs', run_directory.name)}"
    assert "report.html" in report_line
    assert hand_in_line.endswith(f"![](logs/{run_directory.name})")
    assert "24,750 updates, 100 target copies" in stdout
    assert "by step 10,000" in stdout


def replay_in_gymnasium(run_directory):
    """Assert that each logged action is greedy and produces the next row. Return each episode's last row."""
    log = pd.read_csv(run_directory / "test.csv")
    model = DQN.load(run_directory / "model.zip")
    assert ",".join(log) == "episode,step,t,x,x_dot,theta,theta_dot,action,reward,end,force"
    env = gym.make("CartPole-v1").unwrapped
    for _, rows in log.groupby("episode"):
        states = rows[STATE_COLUMNS].to_numpy()
        actions = rows["action"].to_numpy()[:-1]
        q_values = model.q_net(torch.tensor(states[:-1], dtype=torch.float32)).detach().numpy()
        is_untied = np.abs(q_values[:, 1] - q_values[:, 0]) > 1e-4
        np.testing.assert_array_equal(q_values.argmax(axis=1)[is_untied], actions[is_untied])
        env.reset()
        for step, action in enumerate(actions):
            env.state = states[step]
            env.step(int(action))
            np.testing.assert_allclose(env.state, states[step + 1], atol=1e-9)
        np.testing.assert_allclose(rows["reward"][:-1], 1 / (1 + 2 * np.abs(states[1:, 0])))
        assert rows.iloc[-1][["action", "reward"]].isna().all()
        assert rows["end"][:-1].isna().all()
    return log[log["end"].notna()]


def test_log_replays_in_gymnasium_with_greedy_actions(default_run):
    assert len(replay_in_gymnasium(default_run[0])) == 5


@pytest.mark.parametrize("fast", [True, False])
def test_log_ends_with_terminal_state(lab, fast):
    lab.edit_script({"TOTAL_STEPS": 1_010}, {"FAST": fast}).run_in_process()
    last_rows = replay_in_gymnasium(lab.get_newest_run())
    run = load_run(lab.get_newest_run())
    assert set(last_rows["end"]) == {"angle"}
    assert (np.degrees(last_rows["theta"].abs()) > 12).all()
    assert run.summary["score"] == last_rows["step"].mean()
    assert run.train["length"].cumsum().tolist() == run.train["steps"].tolist()


def test_score_counts_steps_regardless_of_reward(lab):
    lab.edit_script((REWARD_LINE, "return 0.1 - abs(x) / 24"), {"TEST.steps": 2_000})
    lab.edit_script({"TOTAL_STEPS": 20_000}, {"TEST.model": '"best"'})
    lab.run_in_process()
    run = load_run(lab.get_newest_run())
    assert run.summary["score"] == run.test.groupby("episode")["step"].max().mean() > 500
    assert run.summary["shaped_return"] <= run.summary["score"] / 10
    assert (run.train["shaped_return"] <= run.train["length"] / 10).all()
    best_model = DQN.load(lab.get_newest_run() / "best" / "model.zip")
    assert run.summary["tested"] == "best"
    assert best_model.num_timesteps == run.summary["best_checkpoint"]["steps"]
    np.testing.assert_array_equal(run.policy.weights[0], export_policy(best_model).weights[0])


def test_settings_json_records_actual_model_values(lab):
    lab.edit_script(SHORT_RUN_EDITS, {"n_steps": 3})
    lab.edit_script(
        (
            "    return CartPoleLab",
            "    env.unwrapped.length = 1.0\n    return CartPoleLab",
        )
    )
    lab.run_in_process()
    run = load_run(lab.get_newest_run())
    assert run.settings["agent"]["n_steps"] == 3
    assert run.plant == Plant(half_length_m=1.0)


def test_run_is_reproducible_and_never_overwrites(lab):
    lab.edit_script(SHORT_RUN_EDITS).run_in_process()
    lab.run_in_process()
    first, second = ((run_directory / "test.csv").read_bytes() for run_directory in lab.list_runs())
    assert first == second
    assert len({writer.create_run_directory(lab.root / "logs", "../x") for _ in range(5)}) == 5
    assert len(lab.list_runs()) == 7


@needs_numba
@pytest.mark.parametrize(
    "edits, expected_text",
    [
        ([(REWARD_LINE, "return -1.0 - abs(theta)")], "to fail early"),
        ([(REWARD_LINE, "return 1.0"), {"target_update_interval": 4}], "Training diverged"),
    ],
)
def test_run_prints_and_reports_diagnosis(lab, capsys, edits, expected_text):
    lab.edit_script({"TOTAL_STEPS": 30_000}, *edits).run_in_process()
    assert expected_text in capsys.readouterr().out
    assert expected_text in (lab.get_newest_run() / "report.html").read_text()


def test_diagnose_run_reports_collapse_and_tested_model():
    history = TrainingHistory(TestPlan())
    history.evaluations = [
        EvaluationResult(5_000, 500, 5, 90, 0.1, 1, True),
        EvaluationResult(10_000, 40, 9, 30, 0.1, 6, False),
    ]
    history.best_evaluation = history.evaluations[0]
    failed_episode = Episode(
        TestPlan().build_config(Plant()), np.zeros((41, 4)), *np.zeros((2, 40)), EpisodeEnd.ANGLE, 40
    )
    failure_note, note, _ = diagnose_run(RunMetadata(Settings()), history, summarize_episodes([failed_episode]))
    assert "500 at step 5,000, and 40 at the end. The final model was tested" in note
    assert failure_note == "The pole fell in 1 of 1 test episodes. The shortest lasted 0.80 s."


@pytest.mark.parametrize("steps", [482, 9])
def test_diagnose_run_reports_failure_without_training(steps):
    config = TestPlan().build_config(Plant())
    failed_episode = Episode(config, np.zeros((steps + 1, 4)), *np.zeros((2, steps)), EpisodeEnd.POSITION, steps)
    notes = diagnose_run(RunMetadata(Settings()), TrainingHistory(TestPlan()), summarize_episodes([failed_episode]))
    assert notes[0].startswith("The cart left the track in 1 of 1")
    assert "seed" not in str(notes)


@pytest.mark.parametrize("reward, is_blamed", [(plus_one, True), (compute_centered_reward, False)])
def test_diagnose_run_blames_drift_only_on_reward_that_ignores_x(reward, is_blamed):
    history = TrainingHistory(TestPlan())
    history.evaluations = [EvaluationResult(5_000, 500, 5, 90, 1, 1, True)]
    drifted_episode = Episode(
        TestPlan().build_config(Plant()), np.ones((501, 4)), *np.zeros((2, 500)), EpisodeEnd.TIME, 500
    )
    (note,) = diagnose_run(RunMetadata(Settings(reward=reward)), history, summarize_episodes([drifted_episode]))
    assert "1.00 m" in note
    assert ("reward" in note) == is_blamed


def test_summary_excludes_failed_and_late_episodes_from_settled():
    push_config = TestPlan(disturbance=Disturbance(push_n=60, push_at_s=5)).build_config(Plant())
    failed_episode = Episode(push_config, np.zeros((261, 4)), *np.zeros((2, 260)), EpisodeEnd.ANGLE, 260)
    states = np.zeros((501, 4))
    states[449, 2] = 0.1
    late_episode = Episode(TestPlan().build_config(Plant()), states, *np.zeros((2, 500)), EpisodeEnd.TIME, 500)
    assert summarize_episodes([failed_episode, late_episode]).settled_episodes == 0


def test_episode_metrics_match_closed_forms():
    t = np.arange(501) * 0.02
    states = np.column_stack([0.3 * np.sin(2 * np.pi * t), 0 * t, np.radians(8) * np.exp(-t), 0 * t])
    episode = Episode(TestPlan().build_config(Plant()), states, *[np.arange(500) // 5 % 2] * 2, EpisodeEnd.TIME, 500)
    metrics = compute_episode_metrics(episode)
    assert metrics.settling_time_s == pytest.approx(math.log(8), abs=0.02)
    assert metrics.rms_theta_deg == pytest.approx(8 / math.sqrt(20), rel=0.02)
    assert metrics.rms_x_m == pytest.approx(0.3 / math.sqrt(2), rel=0.01)
    assert (metrics.peak_theta_deg, metrics.switches_per_s) == pytest.approx((8, 9.9))
    episode.states[-5, 2] = 0.1
    assert compute_episode_metrics(episode).settling_time_s is None


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_saved_policy_matches_torch_for_each_activation(name):
    model = make_model(DQN, policy_kwargs=dict(net_arch=[70, 9], activation_fn=getattr(nn, name)))
    policy = load_policy(io.BytesIO(serialize_policy(export_policy(model), Plant())["policy.npz"]))
    states = np.random.default_rng(0).normal(0, 3, (200, 4)).astype(np.float32)
    expected = model.q_net(torch.tensor(states)).detach().numpy()
    np.testing.assert_allclose(policy.compute_values(states), expected, atol=1e-5)
    for episode in run_rollouts(policy, TestPlan().build_config(Plant()), 5):
        expected_actions, _ = model.predict(episode.states[:-1], deterministic=True)
        np.testing.assert_array_equal(episode.actions, expected_actions)


def test_write_files_preserves_existing_file_on_failure(tmp_path, monkeypatch):
    model = make_model(DQN)
    writer.write_files(tmp_path, create_adapter(model, Settings()).serialize_model())
    original_files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", raise_disk_full)
    with pytest.raises(OSError, match="model.zip"):
        model.gamma = 0.5
        writer.write_files(tmp_path, create_adapter(model, Settings()).serialize_model())
    assert (tmp_path / "model.zip").read_bytes() == original_files["model.zip"]
    assert {path.name for path in tmp_path.iterdir()} == set(original_files)


@pytest.mark.parametrize(
    "fast, stop_method",
    [(True, "ctrl-c"), (False, "terminate"), (True, "closed pipe")],
)
def test_training_saves_model_when_interrupted(lab, default_run, fast, stop_method):
    lab.edit_script({"FAST": fast}, {"learning_starts": 10})
    lab.edit_script((LEARN_CALL, "for _ in range(2_000): model.learn(400, log, reset_num_timesteps=False)"))
    with lab.start_python("Pole_cart.py", **INTERRUPTIBLE_OPTIONS) as process:
        next(line for line in process.stdout if line.split()[:1] == ["400"])
        if stop_method == "closed pipe":
            process.stdout = process.stdout.close()
        else:
            interrupt_process(process, signal.SIGINT if stop_method == "ctrl-c" else signal.SIGTERM)
        try:
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert stop_method == "closed pipe" or "Saved in" in stdout, stderr
    assert "Traceback" not in stderr
    assert process.returncode
    model = DQN.load(lab.get_newest_run() / "model.zip")
    run = load_run(lab.get_newest_run())
    assert model._n_updates > 0
    assert model.num_timesteps == run.settings["steps_trained"]
    np.testing.assert_array_equal(run.policy.weights[1], export_policy(model).weights[1])
    assert len(run.train) > 5
    assert load_run(find_newest_run(lab.root / "logs")).name == run.name


@pytest.mark.parametrize("errno_name", ["EPIPE", "EINVAL"])
def test_error_handler_shows_oserror_unrelated_to_stdout(lab, errno_name):
    code = "import errno; from polelab.bootstrap import signals; signals.install_handlers()\n"
    result = lab.run_python("-c", f"{code}raise OSError(errno.{errno_name}, 'not our output')")
    assert result.returncode == 1
    assert "not our output" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("phase", ["after training", "while saving"])
def test_run_saves_all_files_on_late_interrupt(lab, monkeypatch, request, phase):
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))
    if phase == "after training":
        lab.edit_script(("run.save(model)", "raise KeyboardInterrupt"))
    else:
        write_files = writer.write_files

        def interrupt_and_write(directory, files):
            if "model.zip" in files:
                signal.raise_signal(signal.SIGINT)
            write_files(directory, files)

        monkeypatch.setattr(writer, "write_files", interrupt_and_write)
    with pytest.raises(KeyboardInterrupt):
        lab.edit_script(SHORT_RUN_EDITS).run_in_process()
    run = load_run(lab.get_newest_run())
    assert DQN.load(lab.get_newest_run() / "model.zip").num_timesteps == 2_000 == run.progress["steps"].max()
    assert len(run.train) > 5
    assert (lab.get_newest_run() / "best" / "policy.npz").exists()


def test_load_run_rejects_newer_format(tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps({"format": writer.FORMAT_VERSION + 1}))
    with pytest.raises(LabError) as exc_info:
        print(load_run(tmp_path).settings)
    assert exc_info.value.code == "unsupported_format"
    assert exc_info.value.value == writer.FORMAT_VERSION + 1


def test_run_skips_slow_imports_and_preserves_torch_compile(lab, default_run):
    code = """
        import torch
        assert "torch._dynamo" not in sys.modules or torch.__version__ < "2.8"  # an Intel Mac's
        assert "scipy.linalg" not in sys.modules
        assert torch.compile(lambda x: 2 * x, backend="eager")(torch.ones(1)) == 2
        model.policy.optimizer.zero_grad()
        __import__("os")._exit(0)"""
    result = lab.edit_script(SHORT_RUN_EDITS, insert_after_training(textwrap.dedent(code))).run_python("Pole_cart.py")
    assert result.stderr == ""
    assert result.returncode == 0
