"""Read the score that a run claims, and compare it with the run's own log."""

import contextlib
import io
import math
from statistics import fmean

import numpy as np
import pandas as pd

from polelab.csv_logs.reader import MAX_CSV_FILE_BYTES
from polelab.errors import LabError
from polelab.evaluation.rollout import UPRIGHT_DEG
from polelab.runs.archives import read_with_limit
from polelab.runs.reader import SavedRun

SCORE_TOLERANCE = 0.05  # steps; half of the last digit that is printed


def get_claimed_score(run: SavedRun) -> float:
    """Return the score in the run's summary.json, or NaN if it is missing or invalid."""
    with contextlib.suppress(LabError, KeyError, TypeError, ValueError, OverflowError):
        return float(run.summary["score"])
    return math.nan


def _compute_logged_score(run: SavedRun) -> float:
    """Return the mean score of the episodes in the run's test.csv."""
    content = read_with_limit(run.folder / "test.csv", MAX_CSV_FILE_BYTES)
    log = pd.read_csv(io.BytesIO(content), usecols=["episode", "step", "theta"], dtype=float)
    if not run.plant.swings_freely:
        return float(log.groupby("episode")["step"].max().mean())
    is_upright = (log["step"] > 0) & (np.abs(log["theta"]) <= math.radians(UPRIGHT_DEG))
    return float(is_upright.groupby(log["episode"]).sum().mean())


def check_claim(run: SavedRun) -> list[str]:
    """Return a note if test.csv contradicts the claimed score. Without that file, use the summary's episodes."""
    claimed_score = get_claimed_score(run)
    if math.isnan(claimed_score):
        return []
    has_log = (run.folder / "test.csv").is_file()
    source = "test.csv" if has_log else "list of episodes"
    try:
        logged_score = _compute_logged_score(run) if has_log else fmean(episode.steps for episode in run.episodes)
    except LabError, TypeError, ValueError:
        return [f"the claim cannot be compared with its {source}, which is unreadable"]
    if abs(logged_score - claimed_score) <= SCORE_TOLERANCE:
        return []
    return [f"CONTRADICTED: it claims {claimed_score:.1f}, but its {source} gives {logged_score:.1f}"]
