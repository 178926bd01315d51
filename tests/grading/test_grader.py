"""The `evaluate` command on valid, corrupt and malicious submissions."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from support import ROOT

from polelab import LabError, TestPlan, load_run
from polelab.commands.evaluate import evaluate_runs
from polelab.evaluation.rollout import HOLDOUT_STREAM
from polelab.grading import grader
from polelab.grading.grader import GradingConfig


class PicklePayload:
    """Creates the file at `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_evaluate_writes_one_row_per_submission(tmp_path, default_run, capsys):
    class_directory = tmp_path / "class"
    marker_path = tmp_path / "sprung"

    def create_submission(name, **arrays):
        run_directory = shutil.copytree(default_run[0], class_directory / name)
        (run_directory / "report.html").unlink()
        (run_directory / "model.zip").write_bytes(pickle.dumps(PicklePayload(marker_path)))
        (run_directory / "Pole_cart.py").write_text(f"open({str(marker_path)!r}, 'w')")
        with np.load(run_directory / "policy.npz") as saved_arrays:
            arrays = {**saved_arrays, **arrays}
        np.savez_compressed(run_directory / "policy.npz", **arrays)
        return run_directory

    valid_run = create_submission("=honest")
    shutil.make_archive(class_directory / "zipped", "zip", class_directory, "=honest")
    shutil.make_archive(class_directory / "flat", "zip", valid_run)
    create_submission("nested/class5/logs/run")
    inflated_run = create_submission("inflated", weight_2=np.zeros((2, 64)))
    settings = json.loads((inflated_run / "settings.json").read_text())
    settings["plant"]["theta_limit_deg"] = 180
    (inflated_run / "settings.json").write_text(json.dumps(settings))
    (create_submission("no summary") / "summary.json").write_text("[")
    create_submission("pickled", weight_0=np.array([PicklePayload(marker_path)]))
    create_submission("bomb", bias_0=np.zeros(9_000_000))
    create_submission("wrong shape", weight_1=np.zeros((3, 3)))
    (create_submission("no policy") / "policy.npz").unlink()
    (create_submission("bad json") / "settings.json").write_text("[" * 100_000)
    (class_directory / "empty").mkdir()
    (class_directory / "cut.zip").write_bytes((class_directory / "flat.zip").read_bytes()[:5_000])
    (class_directory / "essay.rar").write_text("Rar!")
    with zipfile.ZipFile(class_directory / "huge.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("settings.json", b" " * 11_000_000)

    assert evaluate_runs([class_directory], GradingConfig(TestPlan(episodes=3)), tmp_path / "grades.csv") == 0
    table = pd.read_csv(tmp_path / "grades.csv")
    table.index = [name[len(str(class_directory)) + 1 :].replace("\\", "/") for name in table["run"]]
    valid_rows = table.loc[["=honest", "zipped.zip", "flat.zip", "nested/class5/logs/run", "no summary"]]
    assert (valid_rows["score"] >= 475).all()
    assert valid_rows["rms_theta_deg"].nunique() == 1
    assert table["claimed"]["inflated"] >= 475
    assert table["score"]["inflated"] < 12
    expected_notes = {
        "inflated": "another plant",
        "pickled": "allow_pickle",
        "bomb": "unpacks to over",
        "wrong shape": "from the state",
        "no policy": "has no policy.npz",
        "bad json": "damaged",
        "bad json/Pole_cart.py": "not a report",
        "empty": "it is empty",
        "cut.zip": "complete .zip",
        "essay.rar": "not a report",
        "huge.zip": "over the limit",
    }
    for name, expected_note in expected_notes.items():
        assert expected_note in table["note"][name], name
    assert len(table) == len(valid_rows) + len(expected_notes)
    printed_table, _, _ = capsys.readouterr().out.partition("\n\n")
    assert len(printed_table.splitlines()) == len(table) + 3  # the test's description, and two header rows
    assert not marker_path.exists()


def test_evaluate_returns_1_when_nothing_is_testable(tmp_path, capsys):
    assert evaluate_runs([tmp_path / "\x1b[2Jgone"], GradingConfig(TestPlan()), None) == 1
    assert "\x1b" not in capsys.readouterr().out


def grade_run(tmp_path, run, seed, own_plant):
    evaluate_runs([run], GradingConfig(TestPlan(episodes=3, steps=60), seed, own_plant), tmp_path / "grades.csv")
    return pd.read_csv(tmp_path / "grades.csv").iloc[0]


@pytest.mark.parametrize("seed, own_plant", [(0, False), (4711, False), (4711, True)])
def test_evaluate_matches_gymnasium_for_seed_and_plant(tmp_path, seed, own_plant):
    run = shutil.copytree(ROOT / "tests" / "data" / "format-1", tmp_path / "run")
    settings = json.loads((run / "settings.json").read_text())
    settings["plant"]["force_n"] = 25.0
    (run / "settings.json").write_text(json.dumps(settings))
    policy = load_run(run).policy
    env = gym.make("CartPole-v1").unwrapped
    rms_thetas_deg = []
    env.force_mag = 25.0 if own_plant else 10.0
    for episode_index in range(3):
        env.np_random = np.random.default_rng([seed, episode_index, HOLDOUT_STREAM])
        states = [env.reset()[0]]
        for _ in range(60):
            states.append(env.step(policy.act(states[-1]))[0])
        rms_thetas_deg.append(np.sqrt(np.mean(np.degrees(np.array(states)[:, 2]) ** 2)))
    row = grade_run(tmp_path, run, seed, own_plant)
    assert row["rms_theta_deg"] == pytest.approx(np.mean(rms_thetas_deg), rel=1e-4)
    assert ("on another plant" in row["note"]) != own_plant


def write_zip(path, members, windows=False):
    """Write a zip file and return its bytes. With `windows`, names are in GBK and lack the UTF-8 flag."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo("x")
            info.filename = name.replace("\u738b", "##")
            info.create_system = 0 if windows else 3
            archive.writestr(info, content)
    if windows:
        path.write_bytes(path.read_bytes().replace(b"##\\", "\u738b\\".encode("gbk")))
    return path.read_bytes()


def test_grade_submissions_reports_every_entry(tmp_path, default_run):
    class_directory = tmp_path / "class"
    run = default_run[0]
    run_files = {name: (run / name).read_bytes() for name in ("settings.json", "policy.npz")}
    report_html = (run / "report.html").read_bytes()
    inner_zip = write_zip(class_directory / "section1" / "a.zip", {"report.html": report_html})
    docx = write_zip(tmp_path / "d.docx", {"[Content_Types].xml": ""})
    write_zip(class_directory / "nested.zip", {"b.zip": inner_zip, "c/report.html": report_html, "d.docx": docx})
    windows_members = {
        f"{author}\\run\\{name}": data for author in ("\u738b", "li") for name, data in run_files.items()
    }
    write_zip(class_directory / "powershell.zip", windows_members, windows=True)
    for name in ("best", "polelab", "section1/folder"):
        shutil.copytree(run, class_directory / name)
    for name in (
        "report.html",
        "theta_t.png",
        "train.csv",
        "test.csv",
    ):  # one submission's files, outside any run directory
        shutil.copy(run / name, class_directory)
    shutil.copy(run / "model.zip", class_directory / "mine.zip")
    (class_directory / "section1" / "e.rar").write_text("Rar!")
    (class_directory / "cut.html").write_bytes(report_html[: report_html.index(b"polelab-run") + 5_000])
    (class_directory / "essay.html").write_text("<p>It balanced.</p>")
    settings = json.loads(run_files["settings.json"])
    settings["test"]["model"] = "best"
    write_zip(class_directory / "no best.zip", {**run_files, "settings.json": json.dumps(settings)})
    write_zip(
        class_directory / "lab.zip",
        {"Pole_cart.py": "", "polelab/cli.py": "", "docs/a.md": "", "logs/1/report.html": report_html},
    )

    table = grader.grade_submissions([class_directory], GradingConfig(TestPlan(episodes=1)))
    table.index = [Path(name).relative_to(class_directory).as_posix() for name in table["run"]]
    graded_names = "report.html best polelab section1/a.zip section1/folder nested.zip/b.zip"
    graded_names += " nested.zip/c/report.html"
    graded_names += " powershell.zip/\u738b/run powershell.zip/li/run lab.zip/logs/1/report.html"
    assert set(table.dropna(subset="score").index) == set(graded_names.split())
    assert table["rms_theta_deg"].nunique() == 1
    expected_notes = {
        "mine.zip": "SB3's own model file",
        **dict.fromkeys(["section1/e.rar", "theta_t.png", "train.csv", "test.csv"], "not a report"),
        "nested.zip/d.docx": "an Office document",
        "lab.zip/Pole_cart.py": "it is empty",
        **dict.fromkeys(["lab.zip/polelab", "lab.zip/docs"], "part of the lab itself"),
        "cut.html": "cut short",
        "essay.html": "not a report of this lab",
        "no best.zip": "has no best/policy.npz",
    }
    for name, expected_note in expected_notes.items():
        assert expected_note in table["note"][name], name
    assert len(table) == len(expected_notes) + len(graded_names.split())


def test_evaluate_rejects_missing_csv_directory(tmp_path):
    with pytest.raises(LabError) as exc_info:
        evaluate_runs([tmp_path], GradingConfig(TestPlan()), tmp_path / "missing" / "grades.csv")
    assert exc_info.value.code == "invalid_value"
    assert exc_info.value.parameter == "--csv"
