"""Grade the final run of each hand-in, and read the hand-in's Markdown."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from polelab.errors import LabError
from polelab.grading.discovery import SubmissionFinder
from polelab.grading.grader import Grade, Grader
from polelab.runs.archives import ReadablePath, read_with_limit
from polelab.runs.reader import MAX_JSON_BYTES, SavedRun, is_comparison

MAX_MARKDOWN_BYTES = 1_000_000
_APPENDIX_PATTERN = re.compile(r"A(\d{1,9})-")  # starts the name of each directory in a hand-in's zip


class GradedHandIn(NamedTuple):
    """The grade of a submission's final run, and its Markdown or else the reason that it has none.

    `runs` has the line and the directory of each single run that the Markdown shows, in page order.
    """

    grade: Grade
    markdown: str | None
    missing_markdown_reason: str = ""
    runs: Sequence[tuple[int, str]] = ()


def grade_hand_ins(paths: Iterable[Path], grader: Grader, zip_encoding: str = "gbk") -> Iterator[GradedHandIn]:
    """Yield one result for each hand-in under `paths`, and one for every other entry."""
    finder = SubmissionFinder(zip_encoding, expand_reports=False)
    for path in paths:
        for label, run in finder.find_submissions(path, str(path)):
            if isinstance(run, Exception):
                grade = grader.grade_run(label, run)
                yield GradedHandIn(grade, None, grade.notes[0])
            elif not (run.folder / "settings.json").is_file():
                yield _grade_hand_in(label, run.folder, grader)
            elif is_comparison(run):
                error = LabError("it is a comparison, with no single run", code="no_final_run")
                yield GradedHandIn(grader.grade_run(label, error), None, "it is not a hand-in")
            else:
                grade = grader.grade_run(label, run)
                grade.cells["run"] = Path(run.name).name
                yield GradedHandIn(grade, None, "it is a run's report or directory, with no name or answers")


def _grade_hand_in(label: str, archive: ReadablePath, grader: Grader) -> GradedHandIn:
    runs = []
    try:
        runs = _list_single_runs(archive)
        if not runs:
            raise LabError("it shows no single run", code="no_final_run")
        final_run = SavedRun(archive / runs[-1][1])
    except Exception as error:  # a corrupt zip file can raise almost any exception
        grade = grader.grade_run(label, error)
    else:
        grade = grader.grade_run(label, final_run)
        grade.cells["run"] = final_run.name
    if not (archive / "hand_in.md").is_file():
        return GradedHandIn(grade, None, "it has no Markdown, as in version 3.0. Open it for the name and the answers")
    try:
        return GradedHandIn(grade, read_with_limit(archive / "hand_in.md", MAX_MARKDOWN_BYTES).decode(), runs=runs)
    except Exception as error:
        return GradedHandIn(grade, None, f"its Markdown is unreadable ({error})")


def _list_single_runs(archive: ReadablePath) -> list[tuple[int, str]]:
    """Return the line and the directory of each single run, in page order.

    Without hand_in.json, the appendix gives the order, and each line is 0.
    """
    if (archive / "hand_in.json").is_file():
        content = read_with_limit(archive / "hand_in.json", MAX_JSON_BYTES)
        try:
            embeds = json.loads(content)["embeds"]
            return [(int(embed["line"]), str(embed["directory"])) for embed in embeds if embed["type"] == "run"]
        except (KeyError, TypeError, ValueError) as error:
            raise LabError(f"its hand_in.json is damaged: {error!r}", code="damaged_report") from None
    names_by_number = {}
    for child in archive.iterdir():
        if (match := _APPENDIX_PATTERN.match(child.name)) and not is_comparison(SavedRun(child)):
            names_by_number[int(match[1])] = child.name
    return [(0, names_by_number[number]) for number in sorted(names_by_number)]
