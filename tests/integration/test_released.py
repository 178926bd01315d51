"""The scripts of release 3.0 still run, and the run directories and reports of every format still open."""

import re
import shutil

import numpy as np
import pytest
from support import ROOT, LabCopy, ReportPage, needs_numba

from polelab import TestPlan, load_run
from polelab.commands.plot import plot_logs
from polelab.evaluation.metrics import STATE_COLUMNS
from polelab.evaluation.rollout import run_rollouts
from polelab.grading.grader import GradingConfig, grade_submissions
from polelab.lab.reporting import rebuild
from polelab.runs.reader import SavedRun

DATA_DIRECTORY = ROOT / "tests" / "data"
SHORTENING_EDITS = {
    r"^(\w+_STEPS) = [\d_]{4,}": r"\1 = 1_024",
    r"^(\w+_SEEDS) = \d+": r"\1 = 1",
    r"^STRESS = True": "STRESS = False",
    r"^FINER = .*": "FINER = [(1, 1, 6, 3)]",
}


@pytest.fixture
def released_lab(tmp_path):
    return LabCopy(tmp_path / "lab", DATA_DIRECTORY / "release-3")


@needs_numba
def test_released_script_gives_same_logs_as_current_script(released_lab, default_run):
    released_lab.run_in_process()
    for name in ("test.csv", "train.csv", "progress.csv"):
        assert (released_lab.get_newest_run() / name).read_bytes() == (default_run.directory / name).read_bytes()
    assert (released_lab.get_newest_run() / "report.html").exists()


@pytest.mark.parametrize(
    "example, method",
    [
        ("kalman", "controller"),
        ("lqr", "lqr"),
        ("mpc", "controller"),
        ("pid", "controller"),
        ("ppo", "ppo"),
        ("q_network", "dqn"),
        ("q_table", "q_table"),
        ("robust", "dqn"),
        ("swing_up", "dqn"),
    ],
)
def test_released_example_runs_with_fewer_steps(released_lab, example, method):
    script = released_lab.root / "examples" / f"{example}.py"
    for pattern, replacement in SHORTENING_EDITS.items():
        script.write_text(re.sub(pattern, replacement, script.read_text(), flags=re.MULTILINE))
    released_lab.run_in_process(script)
    assert {SavedRun(directory).settings["method"] for directory in released_lab.list_runs()} == {method}
    assert all((directory / "report.html").exists() for directory in released_lab.list_runs())


@pytest.mark.parametrize(
    "format_version, name",
    [
        (1, "format-1"),
        (2, "format-2/run"),
        (2, "format-2/comparison/2-gamma-0-99"),
        (3, "format-3/run"),
        (3, "format-3/comparison/2-gamma-0-99"),
    ],
)
def test_old_run_directory_opens_and_repeats_its_test(format_version, name):
    run = load_run(DATA_DIRECTORY / name)
    assert run.settings["format"] == format_version
    assert len(run.train) > 0
    assert len(run.progress) == 20
    assert not run.needs_user_code
    plant, test_plan = run.conditions
    (episode,) = run_rollouts(run.policy, test_plan.build_config(plant), 1)
    np.testing.assert_allclose(episode.states, run.test[STATE_COLUMNS], atol=1e-9)
    assert episode.length == run.summary["score"]


def test_format_2_report_opens():
    run = load_run(DATA_DIRECTORY / "format-2" / "run" / "report.html")
    assert run.policy.kind == "dqn"
    assert run.summary["score"] == 19


@pytest.mark.parametrize(
    "format_version, verdict", [(2, "0 of 2 settings held the pole"), (3, "Runs fell with #1 (2 of 2 seeds)")]
)
def test_old_comparison_is_reported_and_plotted(tmp_path, format_version, verdict):
    directory = shutil.copytree(DATA_DIRECTORY / f"format-{format_version}" / "comparison", tmp_path / "old-compare")
    rebuild(directory)
    plot_logs([directory], out=tmp_path / "both.png")
    text = ReportPage(directory / "report.html").text
    assert verdict in text
    assert "gammavaried" in text
    assert "batch_size64" in text


def test_format_3_hand_in_is_graded():
    grades = grade_submissions([DATA_DIRECTORY / "format-3" / "hand_in.html"], GradingConfig(TestPlan()))
    assert grades["checked"].tolist() == [True, True, True]
