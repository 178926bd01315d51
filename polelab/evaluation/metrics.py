"""Control metrics of test episodes, and the table that is saved as test.csv."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
lazy import pandas as pd

from polelab.evaluation.rollout import UPRIGHT_DEG, Episode, EpisodeEnd
from polelab.evaluation.step_response import StepMetrics, compute_step_metrics
from polelab.plant.parameters import Disturbance
from polelab.plant.physics import DisturbanceIndex, SimulationConfig

STATE_COLUMNS = ["x", "x_dot", "theta", "theta_dot"]
SETTLED_DEG = 1.0
SWING_UP_WITHIN_S = 5.0


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of `values`."""
    return math.sqrt(np.square(values).sum() / len(values))


def has_failed(end: EpisodeEnd, swings_freely: bool, swing_up_time_s: float | None) -> bool:
    """Return True if an episode failed. This is the only rule for success.

    An episode fails if it ends before its step limit. A swing-up also fails unless it is upright in time.
    """
    return end.is_failure or (swings_freely and not is_swing_up_in_time(swing_up_time_s))


def is_solved(episodes: Iterable[Episode]) -> bool:
    """Return True if none of `episodes` failed."""
    return not any(
        has_failed(episode.end, episode.config.swings_freely, compute_swing_up_time(episode)) for episode in episodes
    )


def is_swing_up_in_time(swing_up_time_s: float | None) -> bool:
    """Return True if the pole swung up, and did so within SWING_UP_WITHIN_S."""
    return swing_up_time_s is not None and swing_up_time_s <= SWING_UP_WITHIN_S


def compute_swing_up_time(episode: Episode) -> float | None:
    """Return the time in s from which the pole stays within UPRIGHT_DEG. None without a successful swing-up."""
    if not episode.config.swings_freely or episode.end.is_failure:
        return None
    return _find_band_entry_time(episode.states[:, 2], episode.config.time_step, UPRIGHT_DEG, min_fraction=0.1)


def has_received_push(episode: Episode) -> bool:
    """Return True if a push began before `episode` ended."""
    return bool(episode.config.push) and episode.config.push_from < episode.length


def _find_band_entry_time(
    theta: np.ndarray, time_step: float, band_deg: float = SETTLED_DEG, min_fraction: float = 1 / 3
) -> float | None:
    """Return the time in s at which `theta` (rad) last entered +/- `band_deg`.

    Return None unless it then stayed inside for at least `min_fraction` of the whole duration.
    """
    outside_steps = np.flatnonzero(np.abs(theta) > math.radians(band_deg))
    entry_step = int(outside_steps[-1]) + 1 if outside_steps.size else 0
    return round(entry_step * time_step, 9) if entry_step <= (1 - min_fraction) * (len(theta) - 1) else None


def compute_settling_time(episode: Episode) -> float | None:
    """Return the time in s until theta stays within SETTLED_DEG, or None. Steps after a push are ignored."""
    config = episode.config
    theta = episode.states[:, 2]
    if config.push and config.push_from > 0:
        theta = theta[: config.push_from + 1]
    return None if episode.end.is_failure else _find_band_entry_time(theta, config.time_step)


def compute_recovery_time(config: SimulationConfig, theta: np.ndarray) -> float | None:
    """Return the settling time in s from the start of the push. None if there is no push or no recovery.

    `theta` is the angle in rad at each step of an episode that did not fail.
    """
    return _find_band_entry_time(theta[config.push_from :], config.time_step) if config.push else None


def compute_drift_velocity(episode: Episode) -> float:
    """Return the slope, in m/s, of the least-squares line through x over the second half of `episode`."""
    x = episode.x_error[episode.length // 2 :]
    t = (np.arange(len(x)) - (len(x) - 1) / 2) * episode.config.time_step  # centered on zero
    return float((t * x).sum() / np.square(t).sum())


@dataclass(frozen=True)
class EpisodeMetrics:
    """One entry under `episodes` in summary.json. docs/files.md defines each metric."""

    episode: int
    steps: int
    end: EpisodeEnd
    rms_theta_deg: float
    peak_theta_deg: float
    rms_x_m: float
    final_x_m: float
    settling_time_s: float | None
    switches_per_s: float
    shaped_return: float | None = None
    recovery_time_s: float | None = None
    swing_up_time_s: float | None = None
    rms_force_n: float | None = None
    was_pushed: bool = False
    drawn: dict[str, float] = field(default_factory=dict)  # the sampled value of each Between in the Disturbance
    drift_m_s: float | None = None  # see `compute_drift_velocity`
    failed: bool = False  # see `has_failed`
    # The fields of StepMetrics. None without a step reference, and in a failed episode.
    rise_time_s: float | None = None
    overshoot_percent: float | None = None
    undershoot_percent: float | None = None
    x_settling_time_s: float | None = None
    steady_state_error_m: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the user-defined metrics

    def __post_init__(self) -> None:
        if self.end.is_failure:
            object.__setattr__(self, "failed", True)

    @classmethod
    def from_json(cls, entry: Mapping[str, Any], swings_freely: bool) -> EpisodeMetrics:
        """Parse an entry of summary.json. Formats 1 to 3 have no `failed` key, so it is derived for them.

        Raises:
            KeyError, TypeError, ValueError: `entry` is malformed.
        """
        end = EpisodeEnd(entry["end"])
        failed = entry.get("failed", has_failed(end, swings_freely, entry.get("swing_up_time_s")))
        return cls(**{**entry, "end": end, "failed": bool(failed)})

    @property
    def outcome(self) -> str:
        """The cause of the failure as text for display, or "time limit" if the episode did not fail."""
        if self.failed and not self.end.is_failure:
            return "not upright in time"
        return self.end.description


@dataclass(frozen=True)
class Summary:
    """The result of a test: its score, the metrics aggregated over all episodes, and those of each episode."""

    score: float
    max_score: int
    solved: bool
    rms_theta_deg: float
    peak_theta_deg: float
    rms_x_m: float
    final_abs_x_m: float
    settling_time_s: float | None
    settled_episodes: int
    recovery_time_s: float | None
    swing_up_time_s: float | None
    rms_force_n: float | None
    switches_per_s: float
    shaped_return: float | None
    ends: dict[EpisodeEnd, int]
    episodes: list[EpisodeMetrics]
    reference_step_m: float | None = None  # the size of a step reference
    # The means of the fields of StepMetrics. Each is None if it is None in any episode.
    rise_time_s: float | None = None
    overshoot_percent: float | None = None
    undershoot_percent: float | None = None
    x_settling_time_s: float | None = None
    steady_state_error_m: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the means of the user-defined metrics


def _get_sampled_values(episode: Episode) -> dict[str, float]:
    """Return the value that `episode` sampled for each Disturbance field that is a range."""
    config = episode.config
    if episode.sampled_disturbance is None or config.lows == config.highs:
        return {}
    defaults = Disturbance.get_defaults()
    ranges = zip(DisturbanceIndex._fields, episode.sampled_disturbance.tolist(), config.lows, config.highs, strict=True)
    return {name: type(defaults[name])(value) for name, value, low, high in ranges if low < high}


def _measure_step_response(episode: Episode) -> StepMetrics:
    """Return the step metrics of `episode`. All are None if it ended early, or if no step occurred in it."""
    config = episode.config
    if config.reference_step is None or episode.end.is_failure or config.reference_from >= episode.length:
        return StepMetrics()
    return compute_step_metrics(episode.states[config.reference_from :, 0], config.reference_step, config.time_step)


def compute_episode_metrics(episode: Episode, episode_number: int = 1) -> EpisodeMetrics:
    """Return the metrics of `episode`. `episode_number` counts from 1, and x is measured from the setpoint."""
    x = episode.x_error
    theta = np.degrees(episode.states[:, 2])
    duration_s = episode.length * episode.config.time_step
    survived = not episode.end.is_failure
    swing_up_time_s = compute_swing_up_time(episode)
    return EpisodeMetrics(
        episode=episode_number,
        steps=episode.score,
        end=episode.end,
        rms_theta_deg=compute_rms(theta),
        peak_theta_deg=float(np.abs(theta).max()),
        rms_x_m=compute_rms(x),
        final_x_m=float(x[-1]),
        settling_time_s=compute_settling_time(episode),
        recovery_time_s=compute_recovery_time(episode.config, episode.states[:, 2]) if survived else None,
        swing_up_time_s=swing_up_time_s,
        rms_force_n=compute_rms(episode.forces),
        drawn=_get_sampled_values(episode),
        was_pushed=has_received_push(episode),
        switches_per_s=int(np.count_nonzero(np.diff(episode.forces))) / duration_s,
        shaped_return=None if episode.rewards is None else float(episode.rewards.sum()),
        drift_m_s=compute_drift_velocity(episode),
        failed=has_failed(episode.end, episode.config.swings_freely, swing_up_time_s),
        **_measure_step_response(episode)._asdict(),
    )


def _compute_optional_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None


def _compute_mean_step_metrics(rows: Sequence[EpisodeMetrics]) -> dict[str, Any]:
    """Return the mean of each step metric, or None if a row has none: omitting that row would bias the mean."""
    columns = {name: [getattr(row, name) for row in rows] for name in StepMetrics._fields}
    return {name: None if None in values else fmean(values) for name, values in columns.items()}


def summarize_episodes(
    episodes: Iterable[Episode], user_metrics: Mapping[str, Sequence[float]] | None = None
) -> Summary:
    """Return the Summary of a test. `episodes` must not be empty, and may be a generator.

    `user_metrics` is the result of `compute_user_metrics`: one value per episode, by name.
    """
    user_metrics = user_metrics or {}
    rows: list[EpisodeMetrics] = []
    for index, episode in enumerate(episodes):  # only the metrics are kept, because episodes may be long
        user_values = {name: values[index] for name, values in user_metrics.items()}
        rows.append(replace(compute_episode_metrics(episode, index + 1), metrics=user_values))
    return Summary(
        score=fmean(row.steps for row in rows),
        max_score=episode.config.max_steps,
        solved=not any(row.failed for row in rows),
        rms_theta_deg=fmean(row.rms_theta_deg for row in rows),
        peak_theta_deg=max(row.peak_theta_deg for row in rows),
        rms_x_m=fmean(row.rms_x_m for row in rows),
        final_abs_x_m=fmean(abs(row.final_x_m) for row in rows),
        settling_time_s=_compute_optional_mean(row.settling_time_s for row in rows),
        recovery_time_s=_compute_optional_mean(row.recovery_time_s for row in rows),
        swing_up_time_s=_compute_optional_mean(row.swing_up_time_s for row in rows),
        rms_force_n=_compute_optional_mean(row.rms_force_n for row in rows),
        settled_episodes=sum(row.settling_time_s is not None for row in rows),
        switches_per_s=fmean(row.switches_per_s for row in rows),
        shaped_return=_compute_optional_mean(row.shaped_return for row in rows),
        ends=dict(Counter(row.end for row in rows)),
        episodes=rows,
        reference_step_m=episode.config.reference_step,
        metrics={name: fmean(values) for name, values in user_metrics.items()},
        **_compute_mean_step_metrics(rows),
    )


def _get_rewards_or_nan(episode: Episode) -> np.ndarray:
    return np.full(episode.length, np.nan) if episode.rewards is None else episode.rewards


def build_test_log(episodes: Sequence[Episode]) -> pd.DataFrame:
    """Return the contents of test.csv. Each episode's last row is its final state, with no action."""
    row_counts = np.array([episode.length + 1 for episode in episodes])
    steps = np.concatenate([np.arange(row_count) for row_count in row_counts])
    ends = np.full(len(steps), "", object)
    ends[row_counts.cumsum() - 1] = [episode.end.value for episode in episodes]
    states = np.concatenate([episode.states for episode in episodes])
    actions = np.concatenate([np.append(episode.actions, np.nan) for episode in episodes])
    log = pd.DataFrame(
        {
            "episode": np.repeat(np.arange(1, len(episodes) + 1), row_counts),
            "step": steps,
            "t": np.round(steps * episodes[0].config.time_step, 9),
            **dict(zip(STATE_COLUMNS, states.T, strict=True)),
            "action": pd.array(actions, "Int64"),
            "reward": np.concatenate([np.append(_get_rewards_or_nan(episode), np.nan) for episode in episodes]),
            "end": ends,
            "force": np.concatenate([np.append(episode.forces, np.nan) for episode in episodes]),
        }
    )
    if episodes[0].config.reference_amplitude:
        log["x_ref"] = np.concatenate([episode.x_reference for episode in episodes])
    if any(episode.logged_values for episode in episodes):
        log = log.join(pd.DataFrame([values for episode in episodes for values in (*episode.logged_values, {})]))
    return log
