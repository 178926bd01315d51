"""Diagnose a run: messages that say what failed and which setting to change."""

import math
from collections import Counter
from statistics import fmean

import numpy as np

from polelab.agents.policy import get_method
from polelab.evaluation.metrics import SWING_UP_WITHIN_S, Summary
from polelab.evaluation.rollout import EpisodeEnd
from polelab.plant.reward import is_plus_one
from polelab.runs.history import DEFAULT_GAMMA, TrainingHistory
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import Settings

DRIFT_FRACTION = 0.2  # of x_limit_m
STEADY_FRACTION = 0.4  # see `_compute_drift_ratio`
# The last evaluation score is reported if it is below the best one by at least both of these.
MIN_SCORE_DROP_FRACTION = 0.2
MIN_SCORE_DROP = 20


def diagnose_divergence(settings: Settings, history: TrainingHistory) -> str:
    """Return a message if DQN's Q-values have diverged, and "" otherwise.

    The true |Q| is at most max |reward| / (1 - gamma).
    """
    if not get_method(settings.method).is_dqn or not history.evaluations:
        return ""
    hint = "Lower learning_rate, or raise target_update_interval."
    if "target_update_interval" not in settings.agent:  # a script's own loop
        hint = "Check the TD target and the loss. Lower the learning rate, or update the target network less often."
    q = np.abs([evaluation.mean_q for evaluation in history.evaluations])
    if not np.isfinite(q).all():
        return f"Training diverged: the Q-values are no longer finite numbers. {hint}"
    gamma = settings.agent.get("gamma", DEFAULT_GAMMA)
    q_bound = history.max_abs_reward / (1 - gamma) if gamma < 1 else math.inf
    inherited_q = q[0] if settings.start_from else 0  # the parent run may have had another reward function
    if q.max() > 1.5 * max(q_bound, inherited_q) + 1:
        return (
            f"Training diverged: Q reached {q.max():,.0f}, but with these rewards and gamma its "
            f"true size is at most {q_bound:,.0f}. {hint}"
        )
    return ""


def _rewards_early_termination(history: TrainingHistory) -> bool:
    """Return True if the mean training return is negative, and longer episodes had lower returns."""
    _, lengths, returns = history.get_episodes()[:, :3].T
    if len(lengths) < 10 or returns.mean() >= 0:
        return False
    covariance = np.mean((lengths - lengths.mean()) * (returns - returns.mean()))
    return bool(covariance < -1e-9)


def _ends_far_from_target(settings: Settings, summary: Summary) -> bool:
    """Return True if a solved test ended, on average, beyond DRIFT_FRACTION of `x_limit_m`."""
    return summary.solved and summary.final_abs_x_m > DRIFT_FRACTION * settings.plant.x_limit_m


def _compute_drift_ratio(settings: Settings, summary: Summary) -> float:
    """Return the cart's late velocity away from its target, relative to its final distance over the test's duration.

    The ratio is 1 for a constant drift from the target, 0 for a steady offset, and negative for an approach.
    """
    velocities = [(episode.drift_m_s or 0.0) * math.copysign(1, episode.final_x_m) for episode in summary.episodes]
    duration_s = summary.max_score * settings.plant.time_step_s
    return fmean(velocities) * duration_s / summary.final_abs_x_m


def has_drifted(settings: Settings, summary: Summary) -> bool:
    """Return True if the cart left the track, or if it ended far from its target and was still moving away."""
    if EpisodeEnd.POSITION in summary.ends:
        return True
    return _ends_far_from_target(settings, summary) and _compute_drift_ratio(settings, summary) > STEADY_FRACTION


def diagnose_run(metadata: RunMetadata, history: TrainingHistory, summary: Summary) -> list[str]:
    """Return one message for each problem of a run. A message names a cause only if the run's data show it."""
    settings = metadata.settings
    messages = [_describe_failures(settings, summary), diagnose_divergence(settings, history)]
    messages += _diagnose_model(metadata)
    if metadata.parent_env:
        messages.append(
            f"The weights from {settings.start_from} were trained in an env with "
            f"{metadata.parent_env}, which this script's env lacks."
        )
    has_learned = not metadata.unchanged_weights_cause
    if has_learned and not summary.solved and _rewards_early_termination(history):
        messages.append(
            "The reward is negative, and longer training episodes earned less. So the agent learns "
            "to fail early. Add a constant that makes a balanced step positive."
        )
    messages.append(_describe_score_drop(settings, history))
    if has_drifted(settings, summary) or _ends_far_from_target(settings, summary):
        messages.append(_describe_position_error(settings, history, summary))
    if has_learned and history.evaluations and not summary.solved:
        messages.append("One seed proves little: compare settings over many before you conclude.")
    return [message for message in messages if message]


def _describe_score_drop(settings: Settings, history: TrainingHistory) -> str:
    """Return a message if the last evaluation score is far below the best one, and "" otherwise."""
    best_evaluation = history.best_evaluation
    if not best_evaluation:
        return ""
    last_score = history.evaluations[-1].score
    if best_evaluation.score - last_score < max(MIN_SCORE_DROP, MIN_SCORE_DROP_FRACTION * best_evaluation.score):
        return ""
    message = (
        f"The evaluation score was {best_evaluation.score:g} at step {best_evaluation.steps:,}, and "
        f"{last_score:g} at the end. The {settings.test.model} model was tested."
    )
    if settings.test.model == "best":
        return message
    return f'{message} To test and use the best checkpoint, set model="best" in the TestPlan and run the script again.'


def _diagnose_model(metadata: RunMetadata) -> list[str]:
    """Return the messages about how the model was trained and saved."""
    messages = []
    if metadata.unchanged_weights_cause:
        messages.append(f"The weights did not change in training: {metadata.unchanged_weights_cause}")
    if metadata.steps_unlogged:
        messages.append(
            f"{metadata.steps_unlogged:,} of the {metadata.steps_trained:,} training steps ran in a learn() call "
            "without callback=log, so train.csv and progress.csv have no rows for them."
        )
    if metadata.is_model_loadable is False:
        messages.append(
            "SB3's load() cannot rebuild model.zip, because the script replaced the network or the optimizer. "
            'Build the model as the script does, and then call model.set_parameters("model.zip").'
        )
    return messages


def _describe_failures(settings: Settings, summary: Summary) -> str:
    """Return how many test episodes failed and why, or "" if none did."""
    failures = [episode for episode in summary.episodes if episode.failed]
    if not failures:
        return ""
    late_cause = f"the pole was not upright from {SWING_UP_WITHIN_S:g} s on"
    counts = Counter(episode.outcome if episode.end.is_failure else late_cause for episode in failures)
    causes = " and ".join(f"{cause} in {count}" for cause, count in counts.items())
    message = f"{causes[0].upper()}{causes[1:]} of {len(summary.episodes)} test episodes."
    if settings.plant.swings_freely:  # its score is not a duration
        return message
    shortest_s = min(episode.steps for episode in failures) * settings.plant.time_step_s
    message += f" The shortest lasted {shortest_s:.2f} s."
    pushed_count = sum(episode.was_pushed for episode in failures)
    if pushed_count:
        message += f" {pushed_count} of these {len(failures)} had been pushed by then."
    return message


def _describe_position_error(settings: Settings, history: TrainingHistory, summary: Summary) -> str:
    target_x_m = settings.test.target_x_m
    target = f"its target at {target_x_m:g} m" if target_x_m else "the center"
    if settings.test.reference:
        target = "the reference"
    if has_drifted(settings, summary):
        behavior = "drifts"
    elif _compute_drift_ratio(settings, summary) < -STEADY_FRACTION:
        behavior = "approaches slowly"
    else:
        behavior = "has a steady offset"
    message = f"The cart {behavior}: it ends {summary.final_abs_x_m:.2f} m from {target} on average."
    if history.evaluations and is_plus_one(settings.reward):
        return f"{message} A reward of +1 is the same anywhere on the track."
    return message
