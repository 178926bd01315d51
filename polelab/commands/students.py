"""`evaluate --students` and `--answers`: combine the marks of each hand-in with its text."""

import re
from collections import Counter, UserString
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from polelab.grading.grader import Grade, Grader, GradingConfig
from polelab.grading.hand_ins import grade_hand_ins
from polelab.report.answers import AnswerSheet, Assignment
from polelab.report.answers_page import StudentAnswers

STUDENT_COLUMNS = ("name", "student_number", "blank_questions", "run")
_EXACT_INTEGER_PATTERN = re.compile(r"[1-9][0-9]{0,10}")  # Excel shows a longer one with an exponent
_NUMBER_LIKE_PATTERN = re.compile(r"[0-9][0-9A-Za-z ./:-]{0,99}")  # has no quote, so it cannot end a string literal


def grade_students(
    paths: Iterable[Path], grading_config: GradingConfig, assignment: Assignment, zip_encoding: str = "gbk"
) -> tuple[pd.DataFrame, list[StudentAnswers]]:
    """Return a table with one row per hand-in under `paths`, and the answers of each. Only final runs are tested."""
    grader = Grader(grading_config)
    grades = []
    students = []
    for grade, markdown, missing_reason, runs in grade_hand_ins(paths, grader, zip_encoding):
        sheet = None if markdown is None else assignment.parse_answers(markdown, runs)
        if sheet:
            _add_sheet_cells(grade, sheet, assignment)
        elif missing_reason not in grade.notes:
            grade.notes.insert(0, missing_reason)
        grades.append(grade)
        students.append(StudentAnswers(grade.label, sheet, missing_reason))
    number_counts = Counter(grade.cells.get("student_number") for grade in grades)
    for grade in grades:
        if (number := grade.cells.get("student_number")) and number_counts[number] > 1:
            grade.notes.append(f"{number_counts[number]} hand-ins have this student number")
    return grader.build_table(grades, "file", STUDENT_COLUMNS), students


def _add_sheet_cells(grade: Grade, sheet: AnswerSheet, assignment: Assignment) -> None:
    grade.cells["name"] = sheet.name
    grade.cells["student_number"] = sheet.student_number
    grade.cells["blank_questions"] = "; ".join(assignment.list_blank_questions(sheet))
    grade.notes[:0] = [warning.summary for warning in sheet.warnings]


def format_excel_text(cell: object) -> object:
    """Return `cell` as the string literal ="007" if Excel would alter it by reading it as a number or a date.

    The result is a UserString, which `encode_csv` does not escape as it does a user's formula.
    """
    if isinstance(cell, str) and _NUMBER_LIKE_PATTERN.fullmatch(cell) and not _EXACT_INTEGER_PATTERN.fullmatch(cell):
        return UserString(f'="{cell}"')
    return cell
