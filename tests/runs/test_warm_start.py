"""START_FROM: initializing a run with the weights of a saved run."""

import math
import shutil

import numpy as np
import pytest
from support import ROOT, SHORT_RUN_EDITS, ReportPage, make_lab_env, make_model

from polelab import LabError, QTable, Run, Settings, load_run

PARENT_NAME = "20200101-000000"


@pytest.fixture
def child_lab(lab, default_run):
    """Return a LabCopy whose script starts from a copy of the default run."""
    parent_directory = shutil.copytree(default_run.directory, lab.root / "logs" / PARENT_NAME)
    (parent_directory / "model.zip").unlink()  # START_FROM reads only the npz file
    return lab.edit_script(('START_FROM = ""', f'START_FROM = "logs/{PARENT_NAME}"'))


def train_model(model, settings, logs_directory):
    """Train `model` in a new Run, and return the SavedRun."""
    run = Run(settings, logs_directory)
    with run.training(model) as callback:
        model.learn(settings.total_steps, callback=callback)
    return load_run(run.folder)


@pytest.mark.parametrize("fast", [True, False])
def test_start_from_with_zero_steps_retests_parent_policy(child_lab, default_run, fast):
    child_lab.edit_script({"TOTAL_STEPS": 0, "FAST": fast}, ("starts=Starts(),", "starts=StartAt(theta_deg=5),"))
    child_lab.run_in_process()
    run = load_run(child_lab.get_newest_run())
    np.testing.assert_array_equal(run.policy.weights[1], load_run(default_run.directory).policy.weights[1])
    assert run.test["theta"][0] == pytest.approx(math.radians(5))
    assert run.summary["solved"]
    assert run.settings["start_from"] == PARENT_NAME
    assert run.settings["steps_before"] == 100_000
    assert run.settings["steps_trained"] == 0
    assert run.train.empty
    assert f"{PARENT_NAME}, after 100,000 steps" in ReportPage(run.folder / "report.html").text


def test_start_from_skips_exploration_and_accumulates_steps(child_lab):
    child_lab.edit_script(SHORT_RUN_EDITS).run_in_process()
    run = load_run(child_lab.get_newest_run())
    assert set(run.train["epsilon"]) == {0.05}
    assert run.train["length"].mean() > 100
    child_lab.edit_script((PARENT_NAME, run.name)).run_in_process()
    assert load_run(child_lab.get_newest_run()).settings["steps_before"] == 102_000


@pytest.mark.parametrize(
    "edit, code, pattern",
    [
        ({"net_arch": "[32]"}, "architecture_mismatch", r"has a DQN network \[64, 64\] .* builds a DQN network \[32\]"),
        ({"activation_fn": "nn.Tanh"}, "architecture_mismatch", "ReLU .* Tanh"),
        ({"force_levels": 3}, "architecture_mismatch", "2 force levels, .* 3 force levels"),
        (("logs/2020", "logs/1999"), "invalid_value", "there is no such run"),
        (("logs/2020", "logs\\2020"), "invalid_value", "with / and not"),
    ],
)
def test_start_from_rejects_incompatible_or_missing_parent(child_lab, edit, code, pattern):
    with pytest.raises(LabError, match=pattern) as exc_info:
        child_lab.edit_script(edit).run_in_process()
    assert exc_info.value.code == code
    assert len(child_lab.list_runs()) == 1


def test_start_from_loads_q_table(tmp_path):
    parent_settings = Settings(method="q_table", total_steps=3_000)
    parent = train_model(QTable(parent_settings), parent_settings, tmp_path)
    child_settings = Settings(method="q_table", total_steps=500, start_from=parent.name)
    child = train_model(QTable(child_settings), child_settings, tmp_path)
    assert set(child.train["epsilon"]) == {0.01}
    assert child.policy.table.q.sum() > parent.policy.table.q.sum() / 2


def test_start_from_loads_format_1_run(tmp_path):
    parent = load_run(ROOT / "tests" / "data" / "format-1")
    net_arch = parent.settings["agent"]["policy_kwargs"]["net_arch"]
    model = make_model(env=make_lab_env(), policy_kwargs=dict(net_arch=net_arch))
    child = train_model(model, Settings(total_steps=0, start_from=str(parent.folder)), tmp_path)
    np.testing.assert_array_equal(child.policy.weights[0], parent.policy.weights[0])
