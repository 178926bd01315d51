"""Marks are measured by the grader; a run's claim and its easier conditions are reported separately."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import ROOT, STANDARD_SCRIPTS, needs_numba, wrap_env

from polelab import Disturbance, Plant, Starts, StepReference, TestPlan, load_run
from polelab.bootstrap.distribution import find_missing_exercise_lines
from polelab.display.tables import format_grade_table
from polelab.grading.changes import list_easier_conditions
from polelab.grading.grader import GradingConfig, compute_score_interval, grade_submissions


def copy_run(source, destination, script_suffix="", **test_fields):
    """Copy a run without its report, and set `test_fields` in its settings.json."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("report.html"))
    settings = json.loads((destination / "settings.json").read_text())
    settings["test"] |= test_fields
    (destination / "settings.json").write_text(json.dumps(settings))
    with (destination / "Pole_cart.py").open("a") as file:
        file.write(script_suffix)
    return destination


@needs_numba
def test_easier_test_does_not_raise_score(lab, default_run):
    edits = {"TOTAL_STEPS": 0, "START_FROM": repr(str(default_run[0]))}
    lab.edit_script(edits, wrap_env("gym.Wrapper({})")).run_in_process()
    lab.run_in_process("examples/pid.py")
    grades = grade_submissions(lab.list_runs(), GradingConfig(TestPlan(disturbance=Disturbance(delay_steps=8))))
    wrapper_row, pid_row = grades.to_dict("records")
    assert grades["claimed"].tolist() == [500, 500]
    assert all("test.disturbance.delay_steps=0 (not 8)" in cell for cell in grades["easier_test"])
    assert wrapper_row["score"] < 100
    assert pid_row["note"].startswith("NOT CHECKED")
    assert grades.loc[1, "score":"switches_per_s"].isna().all()


def test_list_easier_conditions_omits_harder_ones(default_run):
    run = load_run(default_run[0])
    assert list_easier_conditions(run, Plant(x_limit_m=3), TestPlan(episodes=2, steps=100)) == []
    harder_plan = TestPlan(steps=900, starts=Starts(theta_deg=8), reference=StepReference())
    conditions = list_easier_conditions(run, Plant(x_limit_m=2, cart_mass_kg=2), harder_plan)
    expected_names = ["plant.cart_mass_kg", "plant.x_limit_m", "test.steps", "test.starts.theta_deg", "test.reference"]
    assert [condition.partition("=")[0] for condition in conditions] == expected_names


@pytest.mark.parametrize("has_log", [True, False])
def test_contradicted_claim_gets_note(tmp_path, default_run, has_log):
    run = copy_run(default_run[0], tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    if has_log:
        pd.read_csv(run / "test.csv").query("step <= 40").to_csv(run / "test.csv")
    else:
        (run / "test.csv").unlink()
        summary["episodes"] = [episode | {"steps": 40} for episode in summary["episodes"]]
    (run / "summary.json").write_text(json.dumps(summary))
    valid_runs = [default_run[0], ROOT / "tests/data/format-1", ROOT / "tests/data/format-3/hand_in.html"]
    note, *valid_notes = grade_submissions([run, *valid_runs], GradingConfig(TestPlan(episodes=1)))["note"]
    assert "CONTRADICTED: it claims 500.0" in note
    assert "gives 40.0" in note
    assert not any("CONTRADICTED" in note or "unreadable" in note for note in valid_notes)


def test_score_interval_covers_true_mean_in_95_percent_of_samples():
    samples = np.random.default_rng(0).integers(0, 1_001, (1_000, 100)).tolist()
    intervals = [compute_score_interval(scores, 1_000) for scores in samples]
    assert np.mean([low <= 500 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.02)


def test_control_columns_depend_on_test_plan(default_run):
    plans = TestPlan(episodes=2), TestPlan(episodes=2, reference=StepReference(), disturbance=Disturbance(push_n=1))
    plain, stepped = (grade_submissions([default_run[0]], GradingConfig(plan)).iloc[0] for plan in plans)
    assert {"rise_time_s", "overshoot_percent", "recovery_time_s"} <= set(stepped.index) - set(plain.index)
    assert 0.2 < stepped["rise_time_s"] < 8


def test_same_as_ignores_policy_of_unedited_script(tmp_path, default_run):
    renamed_runs = [copy_run(default_run[0], tmp_path / name) for name in "ab"]
    for run in renamed_runs:
        (run / "edits.diff").write_text("--- a/s.py\n+++ b/s.py\n@@ -1 +1 @@\n-NAME = ''\n+NAME = 'a'\n")
    config = GradingConfig(TestPlan(episodes=1))
    assert grade_submissions(renamed_runs, config)["same_as"][1] == str(renamed_runs[0])
    assert grade_submissions([*renamed_runs, default_run[0]], config)["same_as"].isna().all()
    assert grade_submissions(renamed_runs, config._replace(reference=load_run(default_run[0])))["same_as"].isna().all()


def test_many_edits_hide_no_condition_in_terminal_and_no_edit_in_csv(tmp_path, default_run):
    new_lines = [f"a_long_variable_name_{index} = {index}" for index in range(30)]
    run = copy_run(default_run[0], tmp_path / "run", "\n".join(new_lines), episodes=9, steps=900, target_x_m=0.5)
    grades = grade_submissions([run], GradingConfig(TestPlan(episodes=1), reference=load_run(default_run[0])))
    conditions = "test.episodes=9 (not 5); test.steps=900 (not 500); test.target_x_m=0.5 (not 0.0)"
    assert grades["changed"][0] == "; ".join([conditions, *new_lines])
    _, notes = format_grade_table(grades).split("\n\n")
    assert " ".join(notes.split()).endswith(f"changed: {conditions}; {new_lines[0]}; and 29 more")
    assert max(map(len, notes.splitlines()[1:])) <= 100


def test_find_missing_exercise_lines_names_edited_line(tmp_path):
    shutil.copytree(STANDARD_SCRIPTS, tmp_path, dirs_exist_ok=True)
    assert find_missing_exercise_lines(tmp_path) == []
    script = tmp_path / "Pole_cart.py"
    script.write_text(script.read_text().replace("episodes=5,", "episodes=50,"))
    assert "Exercise 7, Pole_cart.py: episodes=5," in find_missing_exercise_lines(tmp_path)
