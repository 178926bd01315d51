"""Retest untrusted runs. An invalid submission becomes a row with a note, and never aborts the grading.

A mark is always measured here. What a run reports about itself appears only in the column "claimed".
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import pandas as pd

from polelab.agents.policy import Policy
from polelab.errors import LabError
from polelab.evaluation.metrics import summarize_episodes
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import HOLDOUT_STREAM, run_rollouts
from polelab.evaluation.step_response import StepMetrics
from polelab.grading.changes import describe_changes, list_easier_conditions, summarize_changes
from polelab.grading.claims import check_claim, get_claimed_score
from polelab.grading.discovery import SubmissionFinder
from polelab.plant.parameters import Plant, StartAt
from polelab.plant.reference import StepReference
from polelab.runs.edits import list_edits
from polelab.runs.reader import SavedRun

DEFAULT_EPISODE_COUNT = 100
MAX_ERROR_NOTE_LENGTH = 400
TERMINAL_ONLY_COLUMN = "changed_summary"

_SCORE_COLUMNS = ("score", "score_low", "score_high", "solved", "failed_episodes")
_CONTROL_COLUMNS = (
    "rms_theta_deg",
    "peak_theta_deg",
    "rms_x_m",
    "final_abs_x_m",
    "settling_time_s",
    "settled_episodes",
    "rms_force_n",
    "switches_per_s",
)
_PUSH_COLUMNS = ("recovery_time_s", "recovered_episodes")
_Z_95 = NormalDist().inv_cdf(0.975)

type Cells = dict[str, object]  # by column


class GradingConfig(NamedTuple):
    """The conditions under which every submitted policy is retested."""

    test_plan: TestPlan
    seed: int = 0  # selects the set of episodes
    own_plant: bool = False  # use each run's plant instead of a common one
    reference: SavedRun | None = None  # use this run's plant instead of the standard one

    @property
    def common_plant(self) -> Plant:
        return self.reference.plant if self.reference else Plant()


@dataclass
class Grade:
    """One row of a table of marks. `label` identifies the submission, and `digest` its policy."""

    label: str
    cells: Cells = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    digest: str = ""


def compute_score_interval(scores: Sequence[int], max_score: int) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean score, by the normal approximation. NaN for one episode."""
    if len(scores) < 2:
        return math.nan, math.nan
    mean = fmean(scores)
    margin = _Z_95 * stdev(scores) / math.sqrt(len(scores))
    return max(0, mean - margin), min(max_score, mean + margin)


def describe_error(error: Exception) -> str:
    """Return the note for a submission that `error` prevented from being tested."""
    reason = error if isinstance(error, LabError) else repr(error)
    return f"not tested: {reason}"[:MAX_ERROR_NOTE_LENGTH]


class Grader:
    """Grades runs under one GradingConfig. A policy that is submitted several times is tested once."""

    def __init__(self, config: GradingConfig) -> None:
        self.config = config
        self._marks_cache: dict[tuple[str, Plant, TestPlan], Cells] = {}
        self._unedited_digests: set[str] = set()  # of policies that a handed-out script produces
        if config.reference and config.reference.has_policy:
            self._unedited_digests.add(config.reference.policy.digest)

    def grade_run(self, label: str, run: SavedRun | Exception) -> Grade:
        """Return the grade of `run`. If it is an error or raises one, the grade has a note instead of marks."""
        grade = Grade(label, {"checked": False})
        try:
            if isinstance(run, Exception):
                raise run
            self._fill_grade(grade, run)
        except Exception as error:  # a corrupt zip file can raise almost any exception
            grade.notes.append(describe_error(error))
        return grade

    def build_table(self, grades: Sequence[Grade], label_column: str, columns: Sequence[str] = ()) -> pd.DataFrame:
        """Return one row per grade: its label in `label_column`, its cells in `columns`, and then its marks."""
        rows = []
        first_label_by_digest: dict[str, str] = {}
        for grade in grades:
            notes = grade.notes
            same_as = None
            if grade.digest in self._unedited_digests:
                notes = [*notes, "the unedited script's policy"]
            elif grade.digest:
                same_as = first_label_by_digest.get(grade.digest)
                first_label_by_digest.setdefault(grade.digest, grade.label)
            rows.append({label_column: grade.label, **grade.cells, "note": "; ".join(notes), "same_as": same_as})
        mark_columns = ["method", "claimed", "easier_test", *_SCORE_COLUMNS, *self._list_control_columns()]
        comment_columns = ["note", "checked", "changed", "same_as", TERMINAL_ONLY_COLUMN]
        table = pd.DataFrame(rows, columns=[label_column, *columns, *mark_columns, *comment_columns])
        return table.astype({column: "Int64" for column in mark_columns if column.endswith("_episodes")})

    def _list_control_columns(self) -> list[str]:
        """Return the control metrics that the test defines."""
        columns: list[str] = [*_CONTROL_COLUMNS]
        if self.config.test_plan.disturbance.push_n:
            columns += _PUSH_COLUMNS
        if self.config.own_plant or self.config.common_plant.swings_freely:
            columns.append("swing_up_time_s")
        if isinstance(self.config.test_plan.reference, StepReference):
            columns += StepMetrics._fields
        return columns

    def _fill_grade(self, grade: Grade, run: SavedRun) -> None:
        """Add the cells and notes of `run` to `grade`, so that those before an error are kept."""
        reference = self.config.reference
        grade.cells["claimed"] = get_claimed_score(run)
        plant, test_plan = self._select_conditions(run)
        if reference:
            grade.cells["changed"] = describe_changes(run, reference)
            grade.cells[TERMINAL_ONLY_COLUMN] = summarize_changes(run, reference)
        assigned_episode_count = (reference.conditions[1] if reference else TestPlan()).episodes
        assigned_plan = test_plan.copy_unvalidated(episodes=assigned_episode_count)
        grade.cells["easier_test"] = "; ".join(list_easier_conditions(run, plant, assigned_plan))

        if run.needs_user_code:
            grade.cells["method"] = str(run.settings.get("method"))[:20]
            grade.notes.append(f"NOT CHECKED: it needs its script's code ({run.user_code_description})")
            if run.has_policy:
                score = self._measure_marks(run.policy, plant, test_plan)["score"]
                grade.notes.append(f"without that code, your test gives {score:.1f}")
        else:
            grade.cells |= self._measure_marks(run.policy, plant, test_plan)
            grade.cells |= {"method": run.policy.kind, "checked": True}
            if plant.force_levels != self.config.common_plant.force_levels:
                grade.notes.append(f"tested with its {plant.force_levels} force levels")
        grade.notes += check_claim(run)
        grade.notes += _describe_claimed_conditions(run, plant, test_plan)
        if run.has_policy:
            grade.digest = run.policy.digest
            if run.edits_diff is not None and not list_edits(run.edits_diff):
                self._unedited_digests.add(grade.digest)

    def _select_conditions(self, run: SavedRun) -> tuple[Plant, TestPlan]:
        """Return the plant and the test plan on which `run` is retested."""
        run_plant, run_test_plan = run.conditions
        test_plan = self.config.test_plan
        if not self.config.own_plant:  # a policy's action space is fixed
            return self.config.common_plant.copy_unvalidated(force_levels=run_plant.force_levels), test_plan
        starts = StartAt(theta_deg=180) if run_plant.swings_freely else test_plan.starts
        return run_plant, test_plan.copy_unvalidated(target_x_m=run_test_plan.target_x_m, starts=starts)

    def _measure_marks(self, policy: Policy, plant: Plant, test_plan: TestPlan) -> Cells:
        cache_key = policy.digest, plant, test_plan
        if cache_key in self._marks_cache:
            return self._marks_cache[cache_key]
        config = test_plan.build_config(plant)
        summary = summarize_episodes(run_rollouts(policy, config, test_plan.episodes, HOLDOUT_STREAM, self.config.seed))
        names = "score", "solved", *_CONTROL_COLUMNS, "recovery_time_s", "swing_up_time_s", *StepMetrics._fields
        marks: Cells = {name: getattr(summary, name) for name in names}
        scores = [episode.steps for episode in summary.episodes]
        marks["score_low"], marks["score_high"] = compute_score_interval(scores, summary.max_score)
        marks["failed_episodes"] = sum(episode.failed for episode in summary.episodes)
        marks["recovered_episodes"] = sum(episode.recovery_time_s is not None for episode in summary.episodes)
        self._marks_cache[cache_key] = marks
        return marks


def _describe_claimed_conditions(run: SavedRun, plant: Plant, test_plan: TestPlan) -> list[str]:
    """Return a note if the run's own test differs from `test_plan` on `plant`, whether it is easier or harder."""
    run_plant, run_test_plan = run.conditions
    differences = []
    if run.env_description and not run.needs_user_code:
        differences.append(f"in an env with {run.env_description}, which this test lacks")
    if run_plant != plant:
        differences.append("on another plant")
    if run_test_plan.target_x_m != test_plan.target_x_m:
        differences.append(f"with a target of {run_test_plan.target_x_m:g} m")
    if run_test_plan.reference != test_plan.reference:
        differences.append("with another reference" if run_test_plan.reference else "without the reference")
    if run_test_plan.steps != test_plan.steps:
        differences.append(f"out of {run_test_plan.steps}")
    if (run_test_plan.starts, run_test_plan.disturbance) != (test_plan.starts, test_plan.disturbance):
        differences.append("with other starts or disturbances")
    return [f"claimed {', '.join(differences)}"] if differences else []


def grade_submissions(paths: Iterable[Path], grading_config: GradingConfig, zip_encoding: str = "gbk") -> pd.DataFrame:
    """Return one row per run under `paths`, and one with a note for every other entry."""
    grader = Grader(grading_config)
    grades = []
    for path in paths:
        for label, run in SubmissionFinder(zip_encoding).find_submissions(path, str(path)):
            grades.append(grader.grade_run(label, run))
    return grader.build_table(grades, "run")
