"""The `evaluate` command: retest saved runs, and print one row for each run or for each hand-in."""

import codecs
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from polelab.bootstrap.cures import need
from polelab.bootstrap.paths import format_shell_path, get_original_path
from polelab.display import tables
from polelab.errors import LabError
from polelab.file_io import write_text
from polelab.grading import grader
from polelab.grading.grader import GradingConfig
from polelab.lab.console import describe_episodes, describe_test_conditions
from polelab.runs import writer
from polelab.runs.archives import MAX_REPORT_BYTES, open_report_zip, read_with_limit
from polelab.validation import make_int_validator, raise_invalid_value
lazy from polelab.commands.students import format_excel_text, grade_students
lazy from polelab.report.answers import Assignment
lazy from polelab.report.answers_page import render_answers_page
lazy from polelab.report.result import read_text


def evaluate_runs(
    paths: Sequence[Path],
    grading_config: GradingConfig,
    csv_path: Path | None,
    zip_encoding: str = "gbk",
    *,
    students_path: Path | None = None,
    answers_path: Path | None = None,
    questions_path: Path | None = None,
) -> int:
    """Retest the runs under `paths`, print their grades, and write each output whose path is set.

    Args:
        paths: The submissions, or directories of them.
        grading_config: The conditions of the test.
        csv_path: The output with one row per run.
        zip_encoding: Decodes the names in zip files from Windows.
        students_path: The output with one row per hand-in.
        answers_path: The output with all answers, grouped by question.
        questions_path: The assignment's template. The default is the handed-out hand_in.md.

    Returns:
        The exit status: 1 if no run could be tested, otherwise 0.
    """
    _validate_options(grading_config, zip_encoding)
    _validate_output_paths({"--csv": csv_path, "--students": students_path, "--answers": answers_path})
    assignment = _load_assignment(questions_path) if students_path or answers_path else None
    heading = f"{describe_episodes(grading_config.test_plan, 'new episode')}, on {_describe_plant(grading_config)}:"
    print(tables.escape_control_characters(heading), flush=True)

    # Every input is read before any output is written, because an output may be inside one of `paths`.
    if csv_path or not assignment:
        run_grades = grader.grade_submissions(paths, grading_config, zip_encoding)
    if assignment:
        grades, students = grade_students(paths, grading_config, assignment, zip_encoding)
    else:
        grades = run_grades
    print(tables.format_grade_table(grades))

    if csv_path:
        _write_grades(csv_path, run_grades)
    if students_path:
        _write_grades(students_path, grades.assign(student_number=grades["student_number"].map(format_excel_text)))
    if assignment and answers_path:
        write_text(answers_path, render_answers_page(assignment.questions, students))
        print(f"Wrote {format_shell_path(answers_path)}")
    return 0 if grades["checked"].any() or (csv_path and run_grades["checked"].any()) else 1


def _write_grades(path: Path, grades: pd.DataFrame) -> None:
    writer.write_csv(path, grades.drop(columns=grader.TERMINAL_ONLY_COLUMN), add_bom=True)
    print(f"Wrote {format_shell_path(path)}")


def _load_assignment(questions_path: Path | None) -> Assignment:
    for package in ("markdown_it", "mdit_py_plugins", "math_core", "nh3"):
        need(package, "Reading hand-ins")
    if questions_path and not questions_path.is_file():
        raise_invalid_value("--questions", str(questions_path), "there is no such file. Give your hand_in.md.")
    assignment = Assignment(read_text(questions_path or get_original_path("hand_in.md")))
    if not assignment.questions:
        raise LabError(
            "The questions' file has no heading such as `## 1. Title`. Give your hand_in.md to --questions.",
            code="no_questions",
            parameter="--questions",
        )
    return assignment


def _is_report(path: Path) -> bool:
    with contextlib.suppress(LabError, OSError):
        open_report_zip(read_with_limit(path, MAX_REPORT_BYTES))
        return True
    return False


def _validate_output_paths(paths_by_option: Mapping[str, Path | None]) -> None:
    """Raise LabError if a path cannot be written, or if writing it would replace a submission or another output."""
    options_by_path: dict[Path, str] = {}
    for option, path in paths_by_option.items():
        if path is None:
            continue
        if not path.parent.is_dir():
            hint = f"there is no directory {path.parent}. Create it, or choose another."
            raise_invalid_value(option, str(path), hint)
        if path.is_dir() or _is_report(path):
            raise_invalid_value(option, str(path), "that is a directory or a report. Name the file to write.")
        if (first_option := options_by_path.setdefault(path.resolve(), option)) != option:
            raise_invalid_value(option, str(path), f"{first_option} writes that file. Choose another name.")


def _validate_options(grading_config: GradingConfig, zip_encoding: str) -> None:
    make_int_validator(0, 2**32 - 1)("--seed", grading_config.seed)
    if grading_config.reference and grading_config.own_plant:
        raise LabError(
            "--like and --own-plant each choose the plant. Give only one of them.",
            code="conflicting_options",
            parameter="--own-plant",
        )
    try:
        codecs.lookup(zip_encoding)
    except LookupError:
        raise_invalid_value("--zip-encoding", zip_encoding, "use a code page, such as gbk, big5 or cp850.")


def _describe_plant(grading_config: GradingConfig) -> str:
    if grading_config.own_plant:
        return "each run's own plant"
    reference = grading_config.reference
    if not reference:
        return "the standard plant"
    conditions = describe_test_conditions(grading_config.test_plan)
    description = f"the plant of {reference.name}: {reference.plant}, {conditions}"
    if grading_config.test_plan.reference:
        description += f", following {grading_config.test_plan.reference.description}"
    if reference.env_description:
        description += f", without its {reference.env_description}"
    return description
