"""`evaluate --students` and `--answers`: one row per hand-in, and one page of answers."""

import csv
import re
import shutil

import pytest
from support import ROOT, ReportPage

from polelab import LabError, TestPlan
from polelab.bootstrap.paths import get_original_path
from polelab.commands.evaluate import evaluate_runs
from polelab.commands.report import write_hand_in
from polelab.commands.students import grade_students
from polelab.grading.grader import GradingConfig
from polelab.report.answers import Assignment

DATA_DIRECTORY = ROOT / "tests" / "data"
GRADING_CONFIG = GradingConfig(TestPlan(episodes=2, steps=50))
TEMPLATE = """# Lab

Name:

Student number:

Delete this.

## 1. Rates

Which rate works?

## 2. Size

How small?

## Your final run
"""


def fill_template(name, student_number, first_answer="", final_answer=""):
    markdown = TEMPLATE.replace("Name:", f"Name: {name}").replace("number:", f"number: {student_number}")
    return markdown.replace("works?\n", f"works?\n\n{first_answer}\n") + f"\n{final_answer}\n"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """Evaluate a small class, and return the directory that has students.csv and answers.html."""
    root = tmp_path_factory.mktemp("marking")
    shutil.copytree(DATA_DIRECTORY / "format-3" / "run", root / "new")
    shutil.copytree(DATA_DIRECTORY / "format-2" / "run", root / "old")
    shutil.copytree(DATA_DIRECTORY / "format-3" / "comparison", root / "comparison")
    markup = "<script>alert(1)</script> <center>{{ 7 * 7 }}\n\n![](https://example.org/a.png)"
    sources = {
        "1-wang": fill_template("王芳", "0012345", "![](new)\n\n![](old) $\\theta^2$", "![](new)\n\n![](comparison)"),
        "2-copy": fill_template("=1+1 <u>x</u>", '1"&A1&"', markup, "![](new)"),
        "3-no-run": fill_template("Bo", "202712345678", "ORIGINAL"),
    }
    (root / "class").mkdir()
    for name, source in sources.items():
        (root / f"{name}.md").write_text(source)
        write_hand_in(root / f"{name}.md")
        page = (root / f"{name}.html").read_text()
        (root / "class" / f"{name}.html").write_text(page.replace("ORIGINAL", "EDITED IN HTML"))
    shutil.copy(DATA_DIRECTORY / "format-3" / "hand_in.html", root / "class" / "4-released.html")
    (root / "class" / "5-essay.pdf").write_text("%PDF")
    (root / "questions.md").write_text(TEMPLATE)
    paths = dict(students_path=root / "students.csv", answers_path=root / "answers.html")
    assert evaluate_runs([root / "class"], GRADING_CONFIG, None, questions_path=root / "questions.md", **paths) == 0
    return root


def test_students_csv_has_one_row_per_file_with_final_run(output_directory):
    with (output_directory / "students.csv").open(encoding="utf-8-sig") as file:
        wang, duplicate, no_run, released, essay = csv.DictReader(file)
    assert (wang["name"], wang["run"], wang["blank_questions"], wang["checked"]) == ("王芳", "A1-new", "2", "True")
    assert (duplicate["same_as"], duplicate["score"]) == (wang["file"], wang["score"])
    assert (no_run["name"], no_run["score"], no_run["blank_questions"]) == ("Bo", "", "2; Your final run")
    assert "no single run" in no_run["note"]
    assert (released["run"], released["checked"], released["blank_questions"]) == ("A2-run", "True", "")
    assert "no Markdown" in released["note"]
    assert essay["score"] == ""
    assert "not a report" in essay["note"]


def test_students_csv_preserves_text_for_excel(output_directory):
    content = (output_directory / "students.csv").read_text()
    assert content.startswith("\ufefffile,name,student_number,")
    rows = list(csv.DictReader(content.splitlines()))
    assert [row["student_number"] for row in rows] == ['="0012345"', '1"&A1&"', '="202712345678"', "", ""]
    assert rows[1]["name"] == "'=1+1 <u>x</u>"


def test_answers_page_groups_markdown_by_question_and_escapes_html(output_directory):
    html = (output_directory / "answers.html").read_text()
    page = ReportPage(output_directory / "answers.html")
    assert page.scripts == []
    assert all(link.startswith("#") for link in page.links)
    assert "<script>alert(1)</script>" in page.text
    assert "{{ 7 * 7 }}" in page.text
    assert "<u>" not in html
    assert html.count("<center>") == html.count("</center>")
    first, second, _ = re.findall(r"(?s)<section.*?</section>", html)
    assert first.index("王芳") < first.index("<msup>") < first.index("ORIGINAL")
    assert first.count("Which rate works?") == 1
    assert second.count("Left blank") == 3
    assert "EDITED" not in html
    assert re.search("4-released.html: it has no Markdown.*5-essay.pdf", page.text)


@pytest.mark.parametrize("target", ["class", "class/1-wang.html", "students.csv"])
def test_evaluate_rejects_output_path_that_would_replace_other_data(output_directory, target):
    with pytest.raises(LabError) as exc_info:
        evaluate_runs([], GRADING_CONFIG, output_directory / "students.csv", answers_path=output_directory / target)
    assert exc_info.value.parameter == "--answers"


@pytest.mark.parametrize(
    "source",
    [
        "Name: Li Na\nStudent number: 007",
        "**Name:** Li Na\r\n\r\n**Student number**\uff1a007",
        "姓名\uff1aLi Na\uff0c学号\uff1a007",
        "- name: Li Na\n- Student Number: 007",
        "Name:\nLi Na\n\nStudent number:\n007",
        "Name: Li Na    007",
        "Name: Li Na (007)\n\nStudent number:",
    ],
)
def test_parse_answers_reads_fields(source):
    sheet = Assignment(TEMPLATE).parse_answers(f"# Lab\n\n{source}\n\n## 1. Rates\n\nName: other")
    assert (sheet.name, sheet.student_number, sheet.preamble) == ("Li Na", "007", "")


@pytest.mark.parametrize(
    "source",
    [
        "| 姓名 | 班级 | 学号 |\n|-|-|-|\n| Li Na | 2 | 007 |",
        "| **Name:** | Li Na |\n|-|-|\n| Student number | 007 |",
        "| 姓名 | Li Na | 学号 | 007 |\n|-|-|-|-|\n| 班级 | 2 | | |",
        "| Name: Li Na | Student number: 007 |\n|-|-|",
    ],
)
def test_parse_answers_reads_fields_in_table(source):
    sheet = Assignment(TEMPLATE).parse_answers(source)
    assert (sheet.name, sheet.student_number) == ("Li Na", "007")


def test_parse_answers_reads_fields_if_template_is_same_file():
    source = fill_template("Li", "007")
    assert Assignment(source).parse_answers(source).warnings == []


@pytest.mark.parametrize(
    "old_text, new_text, expected_run, expected_note",
    [
        ("Name: Li", "Name:\nLi", "old", ""),
        ("![](old)", "![](old)\n![](old)", "old", ""),
        ("number: 007", "number:", "old", "no student number"),
        ("## 4. Exploration", "## 探索", "old", 'it lacks 1 of the 9 headings: "4. Exploration"'),
        ("![](old)", "`![](old)`", "new", '"Your final run" shows no single run, so the run on line'),
        ("![](old)", "old", "new", '"Your final run" shows no single run'),
        ("![](old)", "![](comparison)", "new", '"Your final run" shows no single run'),
        ("![](old)", "![](old)\n![](new)", "new", '"Your final run" shows 2 runs'),
    ],
)
def test_report_prints_what_marking_reads(output_directory, capsys, old_text, new_text, expected_run, expected_note):
    template = get_original_path("hand_in.md").read_text()
    source = re.sub(r"(?s)Name:.*?(?=## 1)", "Name: Li\n\nStudent number: 007\n\n", template)
    source = source.replace("## 2.", "![](new)\n\n## 2.") + "\n![](old)\n"
    (output_directory / "li.md").write_text(source.replace(old_text, new_text))
    write_hand_in(output_directory / "li.md")
    stdout = capsys.readouterr().out
    grades, _ = grade_students([output_directory / "li.html"], GRADING_CONFIG, Assignment(template))
    row = grades.iloc[0]
    assert f"Name: Li. Student number: {row['student_number'] or '(none)'}." in stdout
    assert f"Final run, which is marked: {expected_run}, line" in stdout
    assert row["run"].endswith(expected_run)
    assert stdout.count("Note, line") == bool(expected_note)
    assert expected_note in stdout
    assert row["note"].startswith(expected_note)


def test_grade_students_identifies_run_report_and_markdown_source(output_directory):
    paths = [output_directory / "old" / "report.html", output_directory / "1-wang.md"]
    grades, _ = grade_students(paths, GRADING_CONFIG, Assignment(TEMPLATE))
    report_row, source_row = grades.to_dict("records")
    assert (report_row["run"], report_row["checked"]) == ("report.html", True)
    assert report_row["note"].startswith("it is a run's report or directory, with no name or answers")
    assert source_row["note"] == "not tested: it is Markdown source, which carries no run. Ask for hand_in.html"


def test_parse_answers_keeps_all_text_when_headings_are_edited():
    first_answer = "fast\n\n### 2. A subheading\n\n```\n## 2. Size\n```\n\n## Results\n"
    source = f"Name: Li\nwith Bo\n\n# 1、学习率\n\nWhich rate\nworks?\n\n{first_answer}\n#### your FINAL run\n"
    assignment = Assignment(TEMPLATE)
    sheet = assignment.parse_answers(source)
    assert "with Bo" in sheet.preamble
    assert sheet.answers == [first_answer, None, ""]
    assert assignment.list_blank_questions(sheet) == ["2", "Your final run"]


def test_evaluate_rejects_template_without_questions(tmp_path):
    (tmp_path / "questions.md").write_text("# Title\n\nText")
    paths = dict(students_path=tmp_path / "students.csv", questions_path=tmp_path / "questions.md")
    with pytest.raises(LabError) as exc_info:
        evaluate_runs([], GRADING_CONFIG, None, **paths)
    assert exc_info.value.code == "no_questions"
