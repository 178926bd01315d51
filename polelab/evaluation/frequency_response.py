"""Measure the closed loop's frequency response from the reference to x, with one episode per frequency."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polelab.evaluation.evaluator import EpisodeRunner
from polelab.evaluation.plan import TestPlan
from polelab.evaluation.rollout import Episode
from polelab.plant.parameters import Plant
from polelab.plant.reference import SineReference

FREQUENCIES_HZ = tuple(np.geomspace(0.05, 2.0, 17).tolist())  # ten per decade
MAX_AMPLITUDE_M = 0.3
MAX_AMPLITUDE_FRACTION = 0.125  # of x_limit_m
MIN_STEPS_PER_PERIOD = 4
BANDWIDTH_GAIN_DB = -3.0


class FrequencyResponse(NamedTuple):
    """The gain and phase of x relative to a sine reference. Both are NaN where the episode failed."""

    amplitude_m: float
    frequencies_hz: np.ndarray
    gain_db: np.ndarray
    phase_deg: np.ndarray  # unwrapped; negative if x lags the reference

    @property
    def failed(self) -> np.ndarray:
        """For each frequency, True if the pole fell or the cart left the track."""
        return np.isnan(self.gain_db)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> FrequencyResponse:
        """Parse the untrusted result of `to_json`. Raise KeyError, TypeError or ValueError if it is malformed."""
        columns = np.array([content["frequencies_hz"], content["gain_db"], content["phase_deg"]], float)
        if columns.ndim != 2 or not (columns[0] > 0).all():
            raise ValueError("frequencies_hz must be a list of positive numbers")
        return cls(float(content["amplitude_m"]), *columns)

    def to_json(self) -> dict[str, Any]:
        """Return the fields by name, with None in place of NaN."""
        return {
            "amplitude_m": self.amplitude_m,
            "frequencies_hz": self.frequencies_hz.tolist(),
            "gain_db": [None if math.isnan(gain) else gain for gain in self.gain_db.tolist()],
            "phase_deg": [None if math.isnan(phase) else phase for phase in self.phase_deg.tolist()],
        }

    def count_passband_frequencies(self) -> int:
        """Return the number of frequencies below the first one that failed or is under BANDWIDTH_GAIN_DB."""
        return int(np.cumprod(self.gain_db >= BANDWIDTH_GAIN_DB).sum())

    def find_bandwidth_hz(self) -> float | None:
        """Return the lowest frequency at which the gain falls to BANDWIDTH_GAIN_DB, by log-log interpolation.

        Return None if that is outside `frequencies_hz`, or if an episode failed at a lower frequency.
        """
        index = self.count_passband_frequencies()
        if index in (0, len(self.frequencies_hz)) or self.failed[index]:
            return None
        neighbors = [index, index - 1]  # in order of increasing gain
        return math.exp(np.interp(BANDWIDTH_GAIN_DB, self.gain_db[neighbors], np.log(self.frequencies_hz[neighbors])))


def measure_frequency_response(
    run_episode: EpisodeRunner, plant: Plant, base_plan: TestPlan, frequencies_hz: Sequence[float] = FREQUENCIES_HZ
) -> FrequencyResponse:
    """Run one episode with a sine reference at each frequency that `plant.time_step_s` resolves.

    Each episode discards its first `base_plan.steps` steps, which contain the transient. It then measures
    whole periods, for at least twice as many steps.
    """
    amplitude_m = min(MAX_AMPLITUDE_M, MAX_AMPLITUDE_FRACTION * plant.x_limit_m)
    max_frequency_hz = 1 / (MIN_STEPS_PER_PERIOD * plant.time_step_s)
    frequencies_hz = [frequency_hz for frequency_hz in frequencies_hz if frequency_hz <= max_frequency_hz]
    transient_steps = base_plan.steps
    responses = np.full(len(frequencies_hz), complex(math.nan))
    for index, frequency_hz in enumerate(frequencies_hz):
        period_steps = 1 / (frequency_hz * plant.time_step_s)
        period_count = max(1, math.ceil(2 * transient_steps / period_steps))
        test_plan = base_plan.copy_unvalidated(
            steps=transient_steps + round(period_count * period_steps),
            reference=SineReference(amplitude_m=amplitude_m, frequency_hz=frequency_hz),
        )
        episode = run_episode(test_plan, 0)
        if not episode.end.is_failure:
            responses[index] = _estimate_response(episode, frequency_hz, transient_steps)

    survived = ~np.isnan(responses)
    phase = np.angle(responses)
    phase[survived] = np.unwrap(phase[survived])
    gain_db = 20 * np.log10(np.maximum(np.abs(responses), 1e-9))  # the floor avoids -inf for a stationary cart
    return FrequencyResponse(amplitude_m, np.array(frequencies_hz), gain_db, np.degrees(phase))


def _estimate_response(episode: Episode, frequency_hz: float, first_step: int) -> complex:
    """Return the ratio of the phasors of x and of the reference, from `first_step` on.

    The least-squares fit includes an offset and a slope, so that a drift of the cart does not count as a response.
    """
    signals = np.column_stack([episode.states[:, 0], episode.x_reference])[first_step:]
    angles = 2 * np.pi * frequency_hz * episode.config.time_step * np.arange(len(signals))
    basis = np.column_stack([np.sin(angles), np.cos(angles), np.ones_like(angles), angles])
    sine, cosine, _, _ = np.linalg.lstsq(basis, signals)[0]
    x_phasor, reference_phasor = sine + 1j * cosine
    return complex(x_phasor / reference_phasor)
