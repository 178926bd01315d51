"""The rule for success, and the diagnoses of a test's failures and position errors."""

import math

import numpy as np
import pytest

from polelab import Plant, Settings, TestPlan
from polelab.display.tables import build_episode_table, format_headline
from polelab.evaluation.metrics import EpisodeMetrics, is_solved, summarize_episodes
from polelab.evaluation.rollout import Episode, EpisodeEnd, compute_score
from polelab.runs.diagnosis import diagnose_run, has_drifted
from polelab.runs.history import TrainingHistory
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import to_jsonable

SWING_UP_PLANT = Plant(theta_limit_deg=None)
TIMES_S = np.linspace(0, 10, 501)


def make_episode(length=500, end=EpisodeEnd.TIME, x=0.0, theta=0.0, plant=None):
    """Return an Episode with the given trajectories of x and theta."""
    config = TestPlan().build_config(plant or Plant())
    states = np.zeros((length + 1, 4))
    states[:, 0] = x
    states[:, 2] = theta
    return Episode(config, states, np.zeros(length), np.zeros(length), end, compute_score(config, states))


def list_diagnoses(summary, plant=None):
    return diagnose_run(RunMetadata(Settings(plant=plant or Plant())), TrainingHistory(TestPlan()), summary)


def test_one_late_failure_is_not_solved():
    episodes = [make_episode()] * 3 + [make_episode(490, EpisodeEnd.POSITION)] * 2
    summary = summarize_episodes(episodes)
    assert summary.score == 496
    assert not is_solved(episodes)
    assert format_headline(to_jsonable(summary)).endswith("not solved.")
    diagnoses = list_diagnoses(summary)
    assert diagnoses[0].startswith("The cart left the track in 2 of 5 test episodes.")
    assert "fell" not in " ".join(diagnoses)


def test_swing_up_outcomes_are_named_by_cause():
    episodes = [
        make_episode(theta=math.pi * (TIMES_S < 2), plant=SWING_UP_PLANT),
        make_episode(theta=math.pi * (TIMES_S < 6), plant=SWING_UP_PLANT),
        make_episode(theta=math.pi, plant=SWING_UP_PLANT),
        make_episode(100, EpisodeEnd.POSITION, plant=SWING_UP_PLANT),
    ]
    summary = summarize_episodes(episodes)
    assert [is_solved([episode]) for episode in episodes] == [True, False, False, False]
    assert [metrics.failed for metrics in summary.episodes] == [False, True, True, True]
    _, *rows = build_episode_table(summary.episodes, SWING_UP_PLANT, TestPlan())
    assert [row[2] for row in rows] == ["time limit", *["not upright in time"] * 2, "the cart left the track"]
    assert list_diagnoses(summary, SWING_UP_PLANT)[0] == (
        "The pole was not upright from 5 s on in 2 and the cart left the track in 1 of 4 test episodes."
    )


@pytest.mark.parametrize(
    "end, swings_freely, expected", [("time", False, False), ("angle", False, True), ("time", True, True)]
)
def test_failed_is_derived_for_older_formats(end, swings_freely, expected):
    entry = to_jsonable(summarize_episodes([make_episode()]).episodes[0]) | {"end": end}
    del entry["failed"]
    assert EpisodeMetrics.from_json(entry, swings_freely).failed is expected


@pytest.mark.parametrize(
    "x, behavior",
    [
        (0.55 * (1 - np.exp(-TIMES_S)) + 0.03 * np.sin(5 * TIMES_S), "has a steady offset"),
        (-0.55, "has a steady offset"),
        (0.055 * TIMES_S, "drifts"),
        (-0.01 * TIMES_S**2, "drifts"),
        (2 - 0.14 * TIMES_S, "approaches slowly"),
    ],
)
def test_position_error_distinguishes_offset_from_drift(x, behavior):
    summary = summarize_episodes([make_episode(x=x)])
    (diagnosis,) = list_diagnoses(summary)
    assert diagnosis.startswith(f"The cart {behavior}:")
    assert has_drifted(Settings(), summary) is (behavior == "drifts")
