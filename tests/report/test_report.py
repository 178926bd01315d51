"""Tests of report.html: its text, its embedded files, and the user's notes and images."""

import base64
import hashlib
import json
import re
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from support import ROOT, ReportPage, needs_numba

from polelab import LabError, QTable, Run, Settings, StepReference, TestPlan, load_run
from polelab.commands.stress import stress_runs
from polelab.display import style
from polelab.evaluation.rollout import EVALUATION_STREAM, run_rollouts
from polelab.lab.reporting import rebuild
from polelab.report import result

SCRIPT_PATTERN = r"(?s)<script.*?>(.*?)</script>"


@pytest.fixture
def run_directory(default_run, tmp_path):
    return shutil.copytree(default_run[0], tmp_path / "run")


def test_report_lists_facts_without_annotations(run_directory):
    text = ReportPage(run_directory / "report.html").text
    assert not re.search(r"\((slide|default): ", text)
    assert "starts.x_m1.5" in text
    assert "tensorboard_log" not in text  # its value is null
    assert "Solved means that no episode fails" in text
    assert "total_steps100000" in text
    assert "python Pole_cart.py" in text
    assert result.CAPTIONS["theta_t.png"] in text


def test_report_embeds_run_and_logs(run_directory):
    html = (run_directory / "report.html").read_text()
    embedded_run = load_run(run_directory / "report.html")
    original_run = load_run(run_directory)
    assert embedded_run.settings == original_run.settings
    assert embedded_run.summary == original_run.summary
    np.testing.assert_array_equal(embedded_run.policy.weights[1], original_run.policy.weights[1])
    assert (embedded_run.folder / "Pole_cart.py").open().read() == (run_directory / "Pole_cart.py").read_bytes()
    downloads = re.findall(r'download="(\w+\.csv)" href="data:text/csv;base64,(.*?)"', html)
    expected_downloads = {path.name: path.read_bytes() for path in run_directory.glob("*.csv")}
    assert {name: base64.b64decode(data) for name, data in downloads} == expected_downloads
    assert len(html) < 1_500_000


def test_content_security_policy_allows_only_replay_script(run_directory):
    html = (run_directory / "report.html").read_text()
    _, replay_script = re.findall(SCRIPT_PATTERN, html)
    digest = base64.b64encode(hashlib.sha256(replay_script.encode()).digest()).decode()
    assert re.findall(r"script-src (.*?)\"", html) == [f"'sha256-{digest}'"]


def test_replay_data_matches_test_log(run_directory):
    last_episode = read_replay_data(run_directory)["episodes"][-1]
    log = load_run(run_directory).test.query("episode == 5")
    np.testing.assert_allclose(last_episode["theta"], np.degrees(log["theta"]), atol=1e-3)
    np.testing.assert_allclose(last_episode["x"], log["x"], atol=1e-3)


def read_replay_data(run_directory):
    replay_json, _ = re.findall(SCRIPT_PATTERN, (run_directory / "report.html").read_text())
    return json.loads(replay_json)


def test_replay_has_checkpoints_from_first_failure_to_final_policy(run_directory):
    checkpoints = read_replay_data(run_directory)["checkpoints"]
    assert (checkpoints[0]["steps"], checkpoints[0]["end"]) == (0, "the pole fell")
    assert abs(checkpoints[0]["theta"][-1]) > 12
    assert (checkpoints[-1]["steps"], checkpoints[-1]["failed"]) == (100_000, False)
    assert len({checkpoint["theta"][0] for checkpoint in checkpoints}) == 1
    assert len(json.dumps(checkpoints)) < 150_000
    run = load_run(run_directory)
    best_steps = [checkpoint["steps"] for checkpoint in checkpoints if checkpoint["best"]]
    assert best_steps == [run.summary["best_checkpoint"]["steps"]]
    (expected_episode,) = run_rollouts(run.policy, TestPlan().build_config(run.plant), 1, EVALUATION_STREAM)
    np.testing.assert_allclose(checkpoints[-1]["x"], expected_episode.states[:, 0], atol=1e-3)


@pytest.mark.parametrize("content", ["", "[]", '{"checkpoints": [{"steps": 0}]}'])
def test_report_rejects_damaged_checkpoints_file(run_directory, content):
    (run_directory / "checkpoints.json").write_text(content)
    with pytest.raises(LabError, match="checkpoints.json of run is damaged"):
        rebuild(run_directory)
    (run_directory / "checkpoints.json").unlink()
    rebuild(run_directory)
    assert read_replay_data(run_directory)["checkpoints"] == []


def test_report_shows_step_metrics_and_reference(tmp_path):
    settings = Settings(method="q_table", test=TestPlan(reference=StepReference(x_m=1.0, at_s=0.1)))
    run = Run(settings, tmp_path)
    model = QTable(settings)
    with run.training(model) as log:
        model.learn(2_000, callback=log)
    run.save(model)
    run.test_and_report()
    assert "Step response of x: rise time" in ReportPage(run.folder / "report.html").text
    replay_data = read_replay_data(run.folder)
    for episode in (*replay_data["episodes"], *replay_data["checkpoints"]):
        assert episode["reference"] == [float(time >= 0.1) for time in episode["t"]]


def test_report_command_prints_damaged_image(run_directory, capsys):
    (run_directory / "photo.jpg").write_text("not an image")
    rebuild(run_directory)
    assert "Left out, photo.jpg: " in capsys.readouterr().out


def test_report_escapes_user_text_and_embeds_user_images(run_directory, monkeypatch):
    payload = '</script><script>alert(1)</script> <a href="data:application/zip;base64,">'
    (run_directory / "notes.txt").write_bytes(f"\ufeff\u89d2\u5ea6 is small.\r\n\r\n{payload}".encode())
    (run_directory / "Pole_cart.py").write_text(f"# {payload}")
    Image.new("RGB", (9, 9)).save(run_directory / "my_phase_plane.PNG")
    monkeypatch.setattr(result, "MAX_CSV_BYTES", 100_000)
    rebuild(run_directory)
    page = ReportPage(run_directory / "report.html")
    assert "\u89d2\u5ea6 is small." in page.text
    assert page.text.count(payload) == 2
    assert page.scripts == ["application/json", None]
    assert "my phase plane" in page.text
    assert all(link.startswith("data:") for link in page.links)
    assert "Left out: test.csv (over" in page.text
    assert load_run(run_directory / "report.html").summary["solved"]


def test_report_rejects_non_utf8_notes(run_directory):
    notes_path = run_directory / "notes.txt"
    notes_path.write_bytes("\u89d2\u5ea6".encode("gbk"))
    with pytest.raises(LabError, match="notes.txt is not UTF-8") as error_info:
        rebuild(run_directory)
    assert error_info.value.code == "invalid_encoding"
    assert error_info.value.value == notes_path


def test_report_preserves_user_files_or_lists_them_as_omitted(run_directory, capsys):
    for name in ("comparison.png", "photo.jpg", "start at -5 deg.png"):
        Image.new("RGB", (9, 9)).save(run_directory / name)
    (run_directory / "notes.md").write_text("Steps:\n    1. indented")
    (run_directory / "essay.docx").touch()
    rebuild(run_directory / "report.html")
    html = (run_directory / "report.html").read_text()
    assert re.findall("<figcaption>([^<]{1,20})</", html) == ["comparison", "photo", "start at -5 deg"]
    assert "Steps:\n    1. indented" in html
    assert "essay.docx" in html
    assert result.ReportSection(run_directory).omitted_files == ["essay.docx"]
    assert "essay.docx" in capsys.readouterr().out


@needs_numba
def test_stress_command_adds_results_to_report(run_directory):
    stress_runs([run_directory], None)
    text = ReportPage(run_directory / "report.html").text
    assert "largest push of 0.1 s" in text
    assert result.CAPTIONS["stress.png"] in text
    assert "under 0.062 to" in text
    assert "0.062-" not in text


def test_report_command_builds_gradable_report_from_format_1(tmp_path):
    run_directory = shutil.copytree(ROOT / "tests" / "data" / "format-1", tmp_path / "old")
    rebuild(run_directory)
    assert {path.stem for path in run_directory.glob("*.png")} == {"theta_t", "states", "policy", "training"}
    assert load_run(run_directory / "report.html").policy.kind == "dqn"
    text = ReportPage(run_directory / "report.html").text
    assert "Solved means a score of 95%" in text
    assert "net_arch[16, 16]" in text
    assert "return 1.0 - abs(x) / 2.4" in text
    assert "No edits" not in text


def test_report_claims_no_reward_for_controller_without_one(lab):
    lab.run_in_process("examples/pid.py")
    assert load_run(lab.get_newest_run()).settings["reward"] is None
    assert "plus_one" not in ReportPage(lab.get_newest_run() / "report.html").text


@pytest.mark.skipif(not style._find_cjk_font(), reason="needs a Chinese font")
def test_save_figure_renders_chinese_in_user_figure(tmp_path):
    run = Run(Settings(), tmp_path)
    for character in ("\u89d2", "\u5ea6"):  # without glyphs, both would render as the same box
        figure = Figure(figsize=(1, 1))
        figure.text(0.3, 0.3, character, size=30)
        run.save_figure(figure, f"{ord(character)}.png")
    assert len({path.read_bytes() for path in run.folder.iterdir()}) == 2
