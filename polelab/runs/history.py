"""The training history of any method: one row per episode, and the early and periodic evaluations."""

import bisect
import itertools
import math
from array import array
from dataclasses import dataclass, fields
from statistics import fmean
from typing import NamedTuple

import numpy as np
lazy import pandas as pd

from polelab.evaluation.evaluator import Evaluator, compute_discounted_return
from polelab.evaluation.metrics import compute_rms, is_solved
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import EVALUATION_STREAM, Episode

EVALUATION_COUNT = 20  # periodic evaluations per run
EARLY_EVALUATION_COUNT = 4  # before the first periodic one, including the one at step 0
DEFAULT_GAMMA = 0.99  # for an agent whose settings have no gamma
EVALUATION_EPISODE_COUNT = 10
MAX_EVALUATION_STEPS = 500  # per episode
MAX_CHECKPOINT_EPISODES = 10  # in the replay
_MIN_GROWING_INTERVAL = 100  # in training steps
_SCORE_CHANGE_FRACTION = 0.1  # of the best score; a smaller change does not select a checkpoint for the replay
TRAIN_COLUMNS = ["steps", "length", "shaped_return", "epsilon", "loss"]


def compute_evaluation_interval(total_steps: int) -> int:
    """Return the number of training steps between two periodic evaluations."""
    return math.ceil(total_steps / EVALUATION_COUNT) or 1


def compute_growing_interval(steps: int) -> int:
    """Return the evaluation interval after `steps` steps, for an unknown total: 100, doubled at 1,600, 3,200, ..."""
    return _MIN_GROWING_INTERVAL << (steps // (16 * _MIN_GROWING_INTERVAL)).bit_length()


def _find_score_changes(evaluations: list[EvaluationResult], best_score: float) -> list[EvaluationResult]:
    """Return the evaluations at which the score changed on its way to `best_score`, the largest change first."""
    threshold = _SCORE_CHANGE_FRACTION * best_score
    changes = {}
    previous_score = evaluations[0].score
    for evaluation in evaluations:
        if abs(evaluation.score - previous_score) >= threshold:
            changes[evaluation] = abs(evaluation.score - previous_score)
            previous_score = evaluation.score
        if evaluation.score > best_score - threshold:
            break
    return sorted(changes, key=changes.__getitem__, reverse=True)


@dataclass(frozen=True)
class EvaluationResult:
    """The result of one evaluation during training: a row of progress.csv."""

    steps: int
    score: float
    mean_q: float  # max Q, averaged over the initial states
    discounted_return: float  # from the initial states, averaged; NaN if the rewards are unknown
    rms_x_m: float
    rms_theta_deg: float
    solved: bool

    @property
    def sort_key(self) -> tuple[float, float]:
        """Larger is better: the highest score and, among equal scores, the lowest RMS x."""
        return self.score, -self.rms_x_m


class CheckpointEpisode(NamedTuple):
    """The first episode of the evaluation after `steps` training steps. Every evaluation has the same starts."""

    steps: int
    episode: Episode


class TrainingHistory:
    """The episodes and evaluations of a run. Evaluations use the starts and the disturbance of `test_plan`.

    `evaluations` has the periodic evaluations. Only they determine the best checkpoint and the solved steps.
    `early_evaluations` precede them, and are only displayed.
    """

    def __init__(self, test_plan: TestPlan) -> None:
        self._evaluation_plan = test_plan.copy_unvalidated(
            episodes=EVALUATION_EPISODE_COUNT, steps=min(MAX_EVALUATION_STEPS, test_plan.steps)
        )
        self.evaluations: list[EvaluationResult] = []
        self.early_evaluations: list[EvaluationResult] = []
        self._first_episodes: dict[int, Episode] = {}  # of each evaluation, by training step
        self.best_evaluation: EvaluationResult | None = None
        self.best_evaluator: Evaluator | None = None
        self.max_abs_reward = math.nan  # over all training steps
        self._episodes = array("d")  # rows of TRAIN_COLUMNS, flattened

    def add_episode(self, steps: int, length: int, episode_return: float, epsilon: float, loss: float) -> None:
        """Append a training episode of `length` steps, which ended after `steps` training steps in total."""
        self._episodes.extend((steps, length, episode_return, epsilon, loss))

    def evaluate_checkpoint(self, steps: int, evaluator: Evaluator, gamma: float = DEFAULT_GAMMA) -> None:
        """Evaluate the checkpoint taken after `steps` training steps, and keep it if it is the best so far."""
        evaluation = self._run_evaluation(steps, evaluator, gamma)
        bisect.insort(self.evaluations, evaluation, key=lambda result: result.steps)  # deferred ones arrive late
        if self.best_evaluation is None or evaluation.sort_key > self.best_evaluation.sort_key:
            self.best_evaluation = evaluation
            self.best_evaluator = evaluator

    def evaluate_early_checkpoint(self, steps: int, evaluator: Evaluator, gamma: float) -> None:
        """Add an evaluation to `early_evaluations`, unless there is already one at `steps`."""
        if steps not in self._first_episodes:
            self.early_evaluations.append(self._run_evaluation(steps, evaluator, gamma))

    def _run_evaluation(self, steps: int, evaluator: Evaluator, gamma: float) -> EvaluationResult:
        episodes = evaluator.run_episodes(self._evaluation_plan, EVALUATION_STREAM)
        self._first_episodes[steps] = episodes[0]
        return EvaluationResult(
            steps=steps,
            score=fmean(episode.score for episode in episodes),
            mean_q=evaluator.compute_mean_q(episodes),
            discounted_return=compute_discounted_return(evaluator, episodes, gamma),
            rms_x_m=compute_rms(np.concatenate([episode.x_error for episode in episodes])),
            rms_theta_deg=math.degrees(compute_rms(np.concatenate([episode.states[:, 2] for episode in episodes]))),
            solved=is_solved(episodes),
        )

    def list_all_evaluations(self) -> list[EvaluationResult]:
        """Return the early and the periodic evaluations, with one for each step, in ascending order."""
        by_step = {evaluation.steps: evaluation for evaluation in (*self.early_evaluations, *self.evaluations)}
        return [by_step[steps] for steps in sorted(by_step)]

    def select_checkpoint_episodes(self) -> list[CheckpointEpisode]:
        """Return the episodes for the replay: of the first, best and last evaluations, and where the score rises.

        If there are too few changes, add the middle evaluation and the earliest ones.
        """
        if not self.best_evaluation:
            return []
        evaluations = self.list_all_evaluations()
        changes = _find_score_changes(evaluations, self.best_evaluation.score)
        middle_evaluation = self.evaluations[(len(self.evaluations) - 1) // 2]
        candidates = [evaluations[0], self.best_evaluation, evaluations[-1], *changes, middle_evaluation]
        candidates += evaluations[: EARLY_EVALUATION_COUNT + 3]
        steps_by_priority = list(dict.fromkeys(evaluation.steps for evaluation in candidates))
        selected_steps = sorted(steps_by_priority[:MAX_CHECKPOINT_EPISODES])
        return [CheckpointEpisode(steps, self._first_episodes[steps]) for steps in selected_steps]

    def find_first_solved_step(self) -> int | None:
        """Return the step of the first solved periodic evaluation, or None if there is none."""
        return next((evaluation.steps for evaluation in self.evaluations if evaluation.solved), None)

    def find_solved_from_step(self) -> int | None:
        """Return the step from which every periodic evaluation is solved, or None if the last is not."""
        solved_suffix = list(itertools.takewhile(lambda evaluation: evaluation.solved, reversed(self.evaluations)))
        return solved_suffix[-1].steps if solved_suffix else None

    def has_collapsed(self) -> bool:
        """Return True if an earlier evaluation is solved but the last is not."""
        return self.find_first_solved_step() is not None and self.find_solved_from_step() is None

    def get_episodes(self) -> np.ndarray:
        """Return a row of TRAIN_COLUMNS for each finished training episode."""
        return np.array(self._episodes).reshape(-1, len(TRAIN_COLUMNS))

    def build_train_table(self) -> pd.DataFrame:
        """Return the contents of train.csv."""
        table = pd.DataFrame(self.get_episodes(), columns=TRAIN_COLUMNS)
        table.insert(0, "episode", np.arange(1, len(table) + 1))
        return table.astype({"steps": int, "length": int})

    def build_progress_table(self) -> pd.DataFrame:
        """Return the contents of progress.csv."""
        return pd.DataFrame(self.list_all_evaluations(), columns=[field.name for field in fields(EvaluationResult)])

    def episodes_to_solve(self) -> int | None:
        """Return the episode count at which the last 100 episodes first averaged 195 steps, or None."""
        cumulative_steps = np.cumsum([0, *self.get_episodes()[:, 1]])
        solved_windows = np.flatnonzero(cumulative_steps[100:] - cumulative_steps[:-100] >= 195 * 100)
        return int(solved_windows[0]) + 100 if solved_windows.size else None
