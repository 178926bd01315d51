"""Tests of rendering hand_in.md as one page, and of grading hand-ins on the instructor's test plan."""

import base64
import io
import json
import re
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image
from support import REWARD_LINE, ROOT, ReportPage, needs_numba, wrap_env

from polelab import LabError, load_run
from polelab.bootstrap.paths import get_original_path
from polelab.commands.report import write_hand_in
from polelab.evaluation.metrics import summarize_episodes
from polelab.evaluation.rollout import HOLDOUT_STREAM, run_rollouts
from polelab.grading.discovery import SubmissionFinder
from polelab.grading.grader import GradingConfig, grade_submissions

HAND_IN_SOURCE = r"""# Li's <blink>report</blink>

| a | b |
| - | - |
| $\theta^2$ | `x < 1` |

$$ r = \frac{1}{1 + |x|} \text{<script>alert(1)</script>} $$ $\href{https://example.org}{a}$

- <iframe src="https://example.org/a.png"> and [this](javascript:alert(1))

![The "default" <i>run</i>](logs\first)
![](logs/first/report.html)
![](my pictures/start at -5 deg (2).jpg "a title")
![](https://example.org/b.png) [](logs/first) $\frac{1$ $\thetta$

```
![](logs/not-a-run)
```
"""


@pytest.fixture
def lab_root(tmp_path, default_run):
    """Return a directory with the run logs/first and one image."""
    shutil.copytree(default_run[0], tmp_path / "logs" / "first")
    (tmp_path / "my pictures").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "my pictures" / "start at -5 deg (2).jpg")
    return tmp_path


def build_hand_in(directory, source, encoding="utf-8"):
    """Write `source` to hand_in.md, render it, and return the page's path."""
    (directory / "hand_in.md").write_bytes(source.encode(encoding))
    write_hand_in(directory / "hand_in.md")
    return directory / "hand_in.html"


def open_attachments(page_path):
    zip_bytes = base64.b64decode(re.search('zip;base64,(.*?)"', page_path.read_text())[1])
    return zipfile.ZipFile(io.BytesIO(zip_bytes))


def list_attachments(page_path):
    return open_attachments(page_path).namelist()


def read_page_without_zip(page_path):
    return re.sub('zip;base64,.*?"', "", page_path.read_text())


def test_hand_in_is_offline_page_with_raw_html_escaped(lab_root):
    page_path = build_hand_in(lab_root, HAND_IN_SOURCE)
    page = ReportPage(page_path)
    assert page.scripts == ["application/json", "application/json", None]
    assert all(link.startswith(("data:", "#appendix")) or link == "logs/first" for link in page.links)
    for text in ("Li's <blink>report</blink>", "<script>alert(1)</script>", 'The "default" run', "x < 1"):
        assert text in page.text.replace("\xa0", " ")
    html = page_path.read_text()
    for markup in ("<msup><mi>\u03b8</mi>", "<mfrac>", "default-src 'none'", "image/jpeg"):
        assert markup in html
    assert html.count("Score: 500.0") == 2
    assert html.count("A1. first") == 1
    assert {"A1-first/policy.npz", "A1-first/test.csv", "A1-first/Pole_cart.py"} < set(list_attachments(page_path))


def test_hand_in_prints_included_files_omitted_files_and_warnings(lab_root, capsys):
    (lab_root / "logs" / "first" / "draft.docx").touch()
    build_hand_in(lab_root, HAND_IN_SOURCE)
    stdout = capsys.readouterr().out
    for expected_text in (
        "Included, line 11: first, a run",
        "Included, line 13: start at -5 deg (2).jpg",
        "Left out, line 11: in first, draft.docx",
        "Left out, line 14: https://example.org/b.png",
        r'line 14: a formula is not understood, so it stays text. Unknown command "\thetta"',
        'line 14: the link to "logs/first" carries no file',
    ):
        assert expected_text in stdout


@pytest.mark.parametrize(
    "source, encoding",
    [
        ("# A\r\n\r\n![](logs/first)\r\n", "utf-8-sig"),
        ("# A\n\n\uff01[]\uff08 logs/first/ \uff09", "utf-8"),
        ("#\u3000A\n\n![](logs/first)", "utf-8"),
        ('# A\n\n![] ("./logs/first")', "utf-8"),
        ("# A\n\n![]({lab_root}/logs/first)", "utf-8"),
    ],
)
def test_markdown_accepts_nonstandard_syntax(lab_root, source, encoding):
    expected_html = read_page_without_zip(build_hand_in(lab_root, "# A\n\n![](logs/first)\n"))
    assert read_page_without_zip(build_hand_in(lab_root, source.format(lab_root=lab_root), encoding)) == expected_html


def test_hand_in_zip_has_redacted_source_and_embed_index(lab_root):
    (lab_root / "zoom.py").write_text(f"print('<b>', '{lab_root}/a.csv')\n")
    source = f"# A\n![](logs/first)\n\n![My plot]({(lab_root / 'zoom.py').as_uri()})\n![](logs/first)\n"
    page_path = build_hand_in(lab_root, source)
    archive = open_attachments(page_path)
    assert archive.read("hand_in.md").decode() == "# A\n![](logs/first)\n\n![My plot](.../zoom.py)\n![](logs/first)\n"
    assert json.loads(archive.read("hand_in.json"))["embeds"] == [
        {"line": 2, "type": "run", "directory": "A1-first"},
        {"line": 4, "type": "script", "directory": None},
        {"line": 5, "type": "run", "directory": "A1-first"},
    ]
    assert "zoom.py My plotprint('<b>', '.../a.csv')" in ReportPage(page_path).text
    assert [label for label, _ in SubmissionFinder("cp437").find_submissions(page_path, "li")] == ["li"]


def test_hand_in_without_run_is_reported_as_empty_submission(tmp_path):
    ((_, error),) = SubmissionFinder("cp437").find_submissions(build_hand_in(tmp_path, "# A"), "li")
    assert error.code == "empty_hand_in"


def test_hand_in_notes_blank_fields_and_instructions_in_terminal_and_on_page(tmp_path, capsys):
    template = get_original_path("hand_in.md").read_text()
    page_text = ReportPage(build_hand_in(tmp_path, template)).text
    notes = re.findall(r"Note, line (\d+): (.*)", capsys.readouterr().out)
    assert [line for line, _ in notes] == ["3", "5", "9"]
    for line, message in notes:
        assert f"Line {line}: {message}" in page_text

    completed = template.replace("Name:", "Name: Li").replace("number:", "number: 007")
    page_path = build_hand_in(tmp_path, re.sub(r"(?s)Write your answer.*?\n\n", "", completed))
    assert "Note" not in capsys.readouterr().out
    assert "<aside" not in page_path.read_text()


@pytest.mark.parametrize(
    "source, code",
    [
        ("# A\n\n$$ r = x $\n\n## B\n\n![](logs/first)\n\n$$ y $$", "unclosed_formula"),
        ("# A\n\n    ![](logs/first)", "indented_embed"),
        ("# A\n\n```python\nx = 1\n\n![](logs/first)", "unclosed_code"),
        ("# A\n\n![](empty.png)", "invalid_image"),
    ],
)
def test_hand_in_is_not_written_if_content_would_be_hidden(lab_root, source, code):
    (lab_root / "empty.png").touch()
    with pytest.raises(LabError) as error_info:
        build_hand_in(lab_root, source)
    assert error_info.value.code == code
    assert error_info.value.line == 3
    assert not (lab_root / "hand_in.html").exists()


def test_hand_in_strips_photo_in_run_directory_and_names_damaged_image(lab_root, capsys):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "Li Ming"
    Image.new("RGB", (30, 20)).save(lab_root / "logs/first/photo.jpg", exif=exif)
    (lab_root / "logs/first/empty.png").touch()
    html = build_hand_in(lab_root, "![](logs/first)").read_text()
    (photo,) = map(base64.b64decode, re.findall('src="data:image/jpeg;base64,(.*?)"', html))
    assert b"Li Ming" not in photo
    assert "Left out, empty.png: the file is empty" in html
    assert "Left out, line 1: in first, empty.png: the file is empty" in capsys.readouterr().out


def test_hand_in_reports_each_invalid_path_with_line_and_close_matches(lab_root):
    with pytest.raises(LabError) as error_info:
        build_hand_in(lab_root, "# A\n\ntext\n![](logs/frist)\n\n![](my pictures/start.jpg)\n\n![](logs)")
    run_message, image_message, directory_message = str(error_info.value).splitlines()
    assert re.fullmatch(r"hand_in\.md, line 4: .*logs/frist\..*: logs/first", run_message)
    assert "line 6" in image_message
    assert "my pictures/start at -5" in image_message
    assert "line 8: logs is not" in directory_message
    assert not (lab_root / "hand_in.html").exists()


def test_hand_in_rejects_non_utf8_source(lab_root):
    with pytest.raises(LabError) as error_info:
        build_hand_in(lab_root, "# \u89d2\u5ea6", "gbk")
    assert error_info.value.code == "invalid_encoding"
    assert error_info.value.value == lab_root / "hand_in.md"
    assert not (lab_root / "hand_in.html").exists()


def test_report_command_builds_hand_in_template(lab):
    shutil.copy(get_original_path("hand_in.md"), lab.root)
    process = lab.run_command("report", "hand_in.md")
    assert "Wrote hand_in.html" in process.stdout, process.stderr


@needs_numba
def test_evaluate_command_grades_submissions_on_reference_test_plan(lab):
    def create_run(*edits, script="Pole_cart.py"):
        lab.edit_script(*edits).run_in_process(script)
        return lab.get_newest_run()

    reference_run = create_run({"cart_mass_kg": 2.0, "TEST.starts": "Starts(theta_deg=8)", "TOTAL_STEPS": 9_000})
    unedited_run = create_run({"NAME": "'Wang'"})
    comparison_directory = lab.compare({"gamma": [0.9, 0.99]}, 1).folder
    edited_run = create_run({"half_length_m": 0.4}, (REWARD_LINE, "return 2.0"))
    pid_run = create_run(script="examples/pid.py")
    frame_stack_run = create_run({"TOTAL_STEPS": 1_100}, wrap_env("gym.wrappers.FrameStackObservation({}, 2)"))
    submission_directory = lab.root / "handins"
    submission_directory.mkdir()
    shutil.copy(unedited_run / "report.html", submission_directory / "1 wang.html")
    embeds = (f"![](logs/{path.name})" for path in (comparison_directory, edited_run, pid_run, frame_stack_run))
    page_path = shutil.copy(build_hand_in(lab.root, "\n\n".join(embeds)), submission_directory / "2 li.html")
    assert sum(name.endswith("/test.csv") for name in list_attachments(page_path)) == 5

    process = lab.run_command("evaluate", "handins", "--like", reference_run, "--seed", 7, "--csv", "marks.csv")
    assert "cart_mass_kg=2.0), Starts(theta_deg=8.0)" in process.stdout, process.stderr
    rows = pd.read_csv(lab.root / "marks.csv").to_dict("records")
    unedited_row, low_gamma_row, duplicate_row = rows[:3]
    edited_row, *user_code_rows = rows[3:]
    assert [row["changed"] for row in rows[:3]] == ["NAME = 'Wang'", "NAME = 'Wang'; gamma=0.9", "NAME = 'Wang'"]
    assert edited_row["changed"] == "plant.half_length_m=0.4 (not 0.5); NAME = 'Wang'; half_length_m=0.4; return 2.0"
    assert "another plant" in edited_row["note"]
    assert pd.isna(duplicate_row["same_as"])
    assert "the unedited script's policy" in duplicate_row["note"]
    assert pd.isna(unedited_row["same_as"])
    assert pd.isna(low_gamma_row["same_as"])
    plant, test_plan = load_run(reference_run).conditions
    episodes = run_rollouts(load_run(edited_run).policy, test_plan.build_config(plant), 100, HOLDOUT_STREAM, 7)
    assert edited_row["rms_theta_deg"] == pytest.approx(summarize_episodes(episodes).rms_theta_deg)
    assert edited_row["checked"]
    for row, run_directory in zip(user_code_rows, (pid_run, frame_stack_run), strict=True):
        assert pd.isna(row["score"])
        assert row["claimed"] == load_run(run_directory).summary["score"]
        assert not row["checked"]
        assert row["note"].startswith("NOT CHECKED")


def test_grade_submissions_classifies_each_file_by_content(tmp_path, default_run):
    run_directory = default_run[0]
    html = (run_directory / "report.html").read_text()
    submission_directory = shutil.copytree(run_directory, tmp_path / "class")  # which is itself a run directory
    valid_files = {
        "bob.txt": html.encode(),
        "utf16.html": html.encode("utf-16"),
        "rewrapped.html": html.replace('" download=', '"\n download=').replace(" href", "\n href").encode(),
        "report.html": (ROOT / "tests/data/format-2/run/report.html").read_bytes(),
        "best/li.png": html.encode(),
    }
    invalid_files = {
        "carol.png": (run_directory / "theta_t.png").read_bytes(),
        "dave.py": b"print()",
        "erin.csv": (run_directory / "test.csv").read_bytes(),
        "start.html": html[:3_000].encode(),
        "middle.html": html[: html.index("zip;base64") + 900].encode(),
        "old.html": re.sub('<a id="polelab-run.*?>', "", html).encode(),
    }
    for name, content in (valid_files | invalid_files).items():
        (submission_directory / name).write_bytes(content)
    _, test_plan = load_run(run_directory).conditions
    grades = grade_submissions([submission_directory], GradingConfig(test_plan)).set_index("run")
    for name in valid_files:
        assert grades.loc[str(submission_directory / name), "checked"], name
    expected_notes = ["not a report"] * 3 + ["cut short"] * 2 + ["version 1.0"]
    for name, expected_note in zip(invalid_files, expected_notes, strict=True):
        row = grades.loc[str(submission_directory / name)]
        assert not row["checked"], name
        assert expected_note in row["note"]


def test_replay_limits_episodes_and_frames_and_preserves_peaks(lab):
    disturbance = "Disturbance(push_n=Between(5, 40), push_at_s=77.02)"
    lab.edit_script(
        ("import Controller", "import Between, Controller"),
        {"episodes": 12, "steps": 4_000, "TEST.disturbance": disturbance},
        script="examples/pid.py",
    ).run_in_process("examples/pid.py")
    run = load_run(lab.get_newest_run())
    html = (run.folder / "report.html").read_text()
    episodes = json.loads(re.search('json">(.*?)</script>', html)[1])["episodes"]
    failed_numbers = [episode["episode"] for episode in run.summary["episodes"] if episode["end"] != "time"]
    assert 0 < len(failed_numbers) < 10
    assert [episode["number"] for episode in episodes][: len(failed_numbers)] == failed_numbers
    for episode in episodes:
        theta = np.degrees(run.test.query(f"episode == {episode['number']}")["theta"])
        assert min(episode["theta"]) == pytest.approx(theta.min(), abs=1e-3)
        assert max(episode["theta"]) == pytest.approx(theta.max(), abs=1e-3)
        assert episode["push"]["from"] == 77.02
        assert 77.02 in episode["t"]
        assert len(episode["t"]) < 3_100
    assert "10 of the test&#39;s 12 episodes, failures first" in html
    assert "keeps the peaks" in html
    assert "push. Switches" in html
    assert "headline unsolved" in html
