"""Stored results are reproduced before a comparison resumes, and each variant is described by its tested run."""

import json
import sys

import pytest
from stable_baselines3.common.buffers import ReplayBuffer
from support import insert_after_training, insert_top_level_code, make_lab_env, needs_numba

from polelab import LabError, load_run
from polelab.comparison import pool
from polelab.comparison.description import build_comparison_json, format_edits
from polelab.comparison.grid import expand_grid
from polelab.comparison.job import JobMode
from polelab.comparison.runner import _estimate_buffer_bytes
from polelab.runs import writer
from polelab.runs.reader import SavedRun, list_variant_runs

PID_SCRIPT = "examples/pid.py"
SHORT_EDITS = {"TOTAL_STEPS": 1_100, "TEST.steps": 30}
SECOND_MODEL_SOURCE = """
model = DQN("MlpPolicy", make_vec_env(create_env), learning_rate=RATE, seed={seed})
with run.training(model) as log:
    model.learn(total_timesteps=300, callback=log)
run.save(model)"""


@pytest.fixture
def job_modes(monkeypatch):
    """Return a list that receives the mode of each job that a worker runs."""
    modes = []
    original_run_job = pool._Worker.run_job

    def record_job(worker, job):
        modes.append(job.mode)
        return original_run_job(worker, job)

    monkeypatch.setattr(pool._Worker, "run_job", record_job)
    return modes


def test_changed_data_file_starts_new_directory(lab, capsys, job_modes):
    def run_comparison(gain):
        (lab.root / "gain.txt").write_text(str(gain))
        job_modes.clear()
        capsys.readouterr()
        return lab.compare({"KD": [15, 20]}, 3, PID_SCRIPT)

    lab.edit_script({"KP": "float((LAB / 'gain.txt').read_text())"}, script=PID_SCRIPT)
    first = run_comparison(120)
    stored_results = (first.folder / "results.jsonl").read_bytes()
    assert first.runs["solved"].all()

    second = run_comparison(0)
    stdout = capsys.readouterr().out
    assert second.folder != first.folder
    assert not second.runs["solved"].any()
    assert "Seed 0 of KD=15 does not give its stored result" in stdout
    assert "such as a data file" in stdout
    assert "already done" not in stdout
    assert (first.folder / "results.jsonl").read_bytes() == stored_results

    assert run_comparison(0).folder == second.folder
    assert job_modes.count(JobMode.TRIAL) == 2

    assert run_comparison(120).folder == first.folder
    assert JobMode.SAVE_RUN not in job_modes


def test_data_file_changed_only_for_later_seed_starts_new_directory(lab):
    lab.edit_script(
        ("\nCOMPARE = ", "\nSEED = 0\nCOMPARE = "),
        {"KP": "float((LAB / 'gains.txt').read_text().split()[SEED])"},
        script=PID_SCRIPT,
    )
    (lab.root / "gains.txt").write_text("120 120")
    first = lab.compare({"KD": [15]}, 2, PID_SCRIPT)
    (lab.root / "gains.txt").write_text("120 0")
    second = lab.compare({"KD": [15]}, 2, PID_SCRIPT)
    assert first.runs["solved"].tolist() == [True, True]
    assert second.runs["solved"].tolist() == [True, False]


@needs_numba
def test_fingerprint_covers_test_rewards(lab):
    lab.edit_script(SHORT_EDITS, ("return 1.0 / (", "return BONUS + 1.0 / ("), insert_top_level_code("BONUS = 0"))
    lab.edit_script(
        insert_top_level_code("TEST_BONUS = 0"), insert_after_training("globals().update(BONUS=TEST_BONUS)")
    )
    runs = lab.compare({"TEST_BONUS": [0, 1]}, 1, report=False).runs
    assert runs["rms_theta_deg"].nunique() == 1
    assert runs["fingerprint"].nunique() == 2


def test_unrepeatable_script_is_reported_and_not_resumed(lab, capsys):
    lab.edit_script(
        {"TEST": "TestPlan(starts=__import__('polelab').StartAt(x_m=__import__('random').random()))"}, script=PID_SCRIPT
    )
    directories = {lab.compare({"KP": [120]}, 1, PID_SCRIPT).folder for _ in range(2)}
    assert len(directories) == 2
    assert "The script is not repeatable" in capsys.readouterr().out


@needs_numba
def test_variants_are_described_by_their_tested_model(lab, capsys):
    second_model = insert_after_training(SECOND_MODEL_SOURCE.format(seed="SEED"))
    lab.edit_script(SHORT_EDITS, insert_top_level_code("RATE = 0.5"), second_model)
    settings = SavedRun(lab.compare({"RATE": [0.01, 0.02]}).folder).settings
    variants = settings["compare"]["variants"]
    assert [variant["metadata"]["agent"]["learning_rate"] for variant in variants] == [0.01, 0.02]
    assert settings["total_steps"] == 300
    assert "\n+RATE = 0.02\n" in variants[1]["diff"]
    assert variants[1]["edited_lines"][0].endswith("RATE = 0.02")
    stdout = capsys.readouterr().out
    assert all(line in stdout for variant in variants for line in variant["edited_lines"])


@needs_numba
@pytest.mark.parametrize("seed", [0, None])
def test_tested_model_without_script_seed_is_refused(lab, seed):
    second_model = insert_after_training(SECOND_MODEL_SOURCE.format(seed=seed))
    lab.edit_script(SHORT_EDITS, insert_top_level_code("RATE = 0.5"), second_model)
    with pytest.raises(LabError, match=rf"line \d+: model = DQN.*seed={seed}") as error:
        lab.compare({"RATE": [0.01]})
    assert error.value.code == "seed_not_used"
    assert lab.list_runs() == []


@needs_numba
def test_saved_run_keeps_the_seed_of_its_model(lab):
    directory = lab.edit_script(SHORT_EDITS, {"model.seed": "SEED + 100"}).compare({"gamma": [0.9]}, range(3, 4)).folder
    (run_directory,) = list_variant_runs(directory)
    settings = load_run(run_directory).settings
    assert (settings["seed"], settings["script_seed"]) == (103, 3)
    assert SavedRun(directory).settings["seed"] == 103


def test_saved_run_has_the_imported_modules(lab):
    (lab.root / "examples" / "gains.py").write_text("GAIN = 120.0\n")
    lab.edit_script(("KP * (", "__import__('gains').GAIN * ("), script=PID_SCRIPT)
    directory = lab.compare({"KD": [15]}, 1, PID_SCRIPT).folder
    for run_directory in (directory, *list_variant_runs(directory)):
        assert "+GAIN = 120.0" in (run_directory / "edits.diff").read_text()


def test_large_grid_has_readable_settings_and_short_edit_list(lab, default_run, tmp_path):
    long_comment = "".join(f"# line {number} of a long explanation\n" for number in range(400))
    lab.edit_script(insert_top_level_code(long_comment))
    grid = {"gamma": [0.8, 0.9], "batch_size": [24, 25]}
    variants = expand_grid(lab.root / "Pole_cart.py", lab.root, grid, 1, sys._getframe()) * 250
    assert len(format_edits(variants)) == 1 + 2 + 2
    metadata = json.loads((default_run.directory / "settings.json").read_text())
    records = [dict(metadata, agent=metadata["agent"] | variant.values) for variant in variants]
    writer.write_json(tmp_path / "settings.json", build_comparison_json(variants, records, range(1), []))
    entries = SavedRun(tmp_path).settings["compare"]["variants"]
    assert [entry["label"] for entry in entries] == [variant.label for variant in variants]
    assert entries[-1]["metadata"]["agent"]["batch_size"] == 25
    assert "[truncated" in entries[-1]["diff"]


@pytest.mark.parametrize("memory_steps", [0, 50])
def test_buffer_estimate_equals_size_of_sb3_buffer(memory_steps):
    env = make_lab_env(memory_steps=memory_steps)
    buffer = ReplayBuffer(100, env.observation_space, env.action_space)
    expected_bytes = sum(getattr(value, "nbytes", 0) for value in vars(buffer).values())
    metadata = {"agent": {"buffer_size": 100}, "total_steps": 1_000, "memory_steps": memory_steps}
    assert _estimate_buffer_bytes(metadata) == expected_bytes
