"""Stress tests: the initial states and disturbances that a policy tolerates, and its frequency response."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from polelab.agents.policy import Policy
from polelab.evaluation.evaluator import Evaluator
from polelab.evaluation.frequency_response import FrequencyResponse, measure_frequency_response
from polelab.evaluation.plan import HOLD_STEPS, TestPlan
from polelab.evaluation.rollout import UPRIGHT_DEG
from polelab.plant.parameters import Disturbance, Plant, StartAt, Starts
from polelab.plant.physics import STANDARD_SPREAD
from polelab.validation import raise_invalid_value

HOLD_EPISODES = 5
TRIAL_SECONDS = 10.0
TRIAL_EPISODES = 10  # per level of a sweep
MIN_TIME_STEP_S = 0.0005
PASS_FRACTION = 0.9
PUSH_AT_S = 2.0
PUSH_FOR_S = 0.1
THETA_DOT_DEG_S = 200.0  # the largest |theta_dot| in the two maps
ANGLE_COUNT = 48  # initial angles in the "angle" sweep
MAP_POINTS = 41  # grid points per axis in the region of attraction
DISTURBANCE_SWEEPS = frozendict(  # sweep name -> (Disturbance field, levels)
    push=("push_n", np.arange(41.0)),
    noise=("noise_theta_deg", np.arange(0, 20.5, 0.5)),
    delay=("delay_steps", np.arange(13)),
    length=("length_scale", 2.0 ** np.arange(-4, 4.1, 0.25)),
    mass=("pole_mass_scale", 2.0 ** np.arange(-4, 8.1, 0.25)),
)
_LEVEL_COUNT = sum(len(levels) for _, levels in DISTURBANCE_SWEEPS.values())
STRESS_EPISODE_COUNT = 2 * ANGLE_COUNT + MAP_POINTS**2 + TRIAL_EPISODES * _LEVEL_COUNT


def _encode_map(cells: np.ndarray) -> list[str]:
    """Return one string of 0s and 1s for each row of the boolean array `cells`."""
    return ["".join("1" if cell else "0" for cell in row) for row in cells.tolist()]


def _decode_map(rows: list[str]) -> np.ndarray:
    return np.array([list(map(int, row)) for row in rows], bool)


class Sweep(NamedTuple):
    """The fraction of episodes survived at each level of one parameter."""

    levels: np.ndarray
    survived: np.ndarray
    nominal: float  # the level with no disturbance

    def find_tolerated_range(self) -> tuple[float, float] | None:
        """Return the lowest and highest of the contiguous levels around `nominal` that reach PASS_FRACTION.

        Return None if the nominal level itself fails.
        """
        passed = self.survived >= PASS_FRACTION
        low = high = int(np.argmin(np.abs(self.levels - self.nominal)))
        if not passed[low]:
            return None
        while low > 0 and passed[low - 1]:
            low -= 1
        while high + 1 < len(passed) and passed[high + 1]:
            high += 1
        return float(self.levels[low]), float(self.levels[high])


class StressResult(NamedTuple):
    """The result of `run_stress_test`. The field names are the keys of stress.json."""

    name: str
    held: list[int]  # steps survived in each long episode
    hold_x: np.ndarray  # x in m during the first long episode, at every tenth step
    time_step_s: float
    sweeps: dict[str, Sweep]
    theta_limit_deg: float  # the largest |theta| in the two maps, which have one row per theta_dot
    recovers: np.ndarray  # the region of attraction, with the cart centered and at rest
    prefers_right: np.ndarray  # the action map, on a finer grid; empty if the policy acts through a wrapper
    is_reference: bool = False
    frequency_response: FrequencyResponse | None = None  # None in a stress.json of format 3 or earlier

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> StressResult:
        """Parse the untrusted `content` of stress.json.

        Raises:
            KeyError, TypeError, ValueError, OverflowError: `content` is malformed.
        """
        sweeps = {}
        for name in ("angle", *DISTURBANCE_SWEEPS):
            levels, survived, nominal = content["sweeps"][name]
            levels, survived = np.array([levels, survived], float)  # raises unless their lengths are equal
            sweeps[name] = Sweep(levels, survived, float(nominal))
        response = content.get("frequency_response")
        result = cls(
            name="",
            held=[int(steps) for steps in content["held"]],
            hold_x=np.array(content["hold_x"], float).ravel(),
            time_step_s=float(content["time_step_s"]),
            sweeps=sweeps,
            theta_limit_deg=float(content["theta_limit_deg"]),
            recovers=_decode_map(content["recovers"]),
            prefers_right=_decode_map(content["prefers_right"]),
            frequency_response=FrequencyResponse.from_json(response) if response else None,
        )
        if not result.held:
            raise ValueError("held is empty; expected the length of each long episode")
        if result.recovers.shape != (MAP_POINTS, MAP_POINTS):
            raise ValueError(f"recovers has shape {result.recovers.shape}; expected {(MAP_POINTS, MAP_POINTS)}")
        return result

    def to_json(self) -> dict[str, Any]:
        """Return the content of stress.json."""
        return {
            **self._asdict(),
            "hold_x": self.hold_x.round(4),
            "recovers": _encode_map(self.recovers),
            "prefers_right": _encode_map(self.prefers_right),
            "frequency_response": self.frequency_response.to_json() if self.frequency_response else None,
        }


def run_stress_test(
    name: str, evaluator: Evaluator, plant: Plant, on_episode: Callable[[], object] = lambda: None
) -> StressResult:
    """Run the sweeps, the long episodes, the frequency response and the two maps.

    In a swing-up, the angle limit is UPRIGHT_DEG.

    Args:
        name: The label of the result.
        evaluator: The policy to test.
        plant: The nominal plant.
        on_episode: A progress callback, called STRESS_EPISODE_COUNT times.

    Raises:
        LabError: `plant.time_step_s` is below MIN_TIME_STEP_S.
    """
    limit_deg = UPRIGHT_DEG if plant.swings_freely else plant.theta_range_deg
    dt = plant.time_step_s
    if dt < MIN_TIME_STEP_S:
        raise_invalid_value("time_step_s", dt, f"stress would take hours. Use {MIN_TIME_STEP_S:g} s or more.")
    allows_random_starts = min(math.radians(limit_deg), plant.x_limit_m) > STANDARD_SPREAD
    starts = Starts() if allows_random_starts else StartAt()
    base_plan = TestPlan(episodes=1, steps=round(TRIAL_SECONDS / dt), starts=starts)
    base_disturbance = Disturbance(push_at_s=PUSH_AT_S, push_for_s=max(PUSH_FOR_S, dt))

    def survives_episode(test_plan: TestPlan, episode_index: int = 0) -> bool:
        on_episode()
        return not run_episode(test_plan, episode_index).end.is_failure

    def can_recover(theta_deg: float, theta_dot_deg_s: float = 0.0) -> bool:
        start = StartAt(theta_deg=theta_deg, theta_dot_deg_s=theta_dot_deg_s)
        return survives_episode(base_plan.copy_unvalidated(starts=start))

    def measure_survival_fraction(parameter: str, level: float) -> float:
        """Run TRIAL_EPISODES episodes with `parameter` at `level`. A push alternates in direction."""
        values = [level, -level if parameter == "push_n" else level]
        disturbances = [base_disturbance.copy_unvalidated(**{parameter: value}) for value in values]
        test_plans = [base_plan.copy_unvalidated(disturbance=disturbance) for disturbance in disturbances]
        return fmean(survives_episode(test_plans[index % 2], index) for index in range(TRIAL_EPISODES))

    with evaluator.open_episode_runner(limit_deg) as run_episode:
        angles = np.linspace(0, limit_deg, ANGLE_COUNT + 1)[:-1]
        fractions = [(can_recover(angle) + can_recover(-angle)) / 2 for angle in angles]
        sweeps = {"angle": Sweep(angles, np.array(fractions), 0)}
        for sweep_name, (parameter, levels) in DISTURBANCE_SWEEPS.items():
            fractions = [measure_survival_fraction(parameter, level) for level in levels.tolist()]
            sweeps[sweep_name] = Sweep(levels, np.array(fractions), getattr(base_disturbance, parameter))

        long_plan = base_plan.copy_unvalidated(steps=HOLD_STEPS)
        long_episodes = [run_episode(long_plan, index) for index in range(HOLD_EPISODES)]
        frequency_response = measure_frequency_response(run_episode, plant, base_plan)

        unit_grid = np.linspace(-1, 1, MAP_POINTS)
        theta_grid = unit_grid * limit_deg * 0.999
        theta_dot_grid = unit_grid * THETA_DOT_DEG_S
        region = np.array([[can_recover(theta, theta_dot) for theta in theta_grid] for theta_dot in theta_dot_grid])

    policy = None if evaluator.uses_training_env else evaluator.policy
    action_map = _compute_action_map(policy, theta_grid[-1], theta_dot_grid[-1]) if policy else np.zeros(0, bool)
    return StressResult(
        name=name,
        held=[episode.score for episode in long_episodes],
        hold_x=long_episodes[0].states[::10, 0],
        time_step_s=dt,
        sweeps=sweeps,
        theta_limit_deg=limit_deg,
        recovers=region,
        prefers_right=action_map,
        frequency_response=frequency_response,
    )


def _compute_action_map(policy: Policy, max_theta_deg: float, max_theta_dot_deg_s: float) -> np.ndarray:
    """Return a boolean grid, indexed by [theta_dot, theta], that is True where `policy` pushes right."""
    point_count = 41 if policy.is_stateful else 201  # a stateful policy needs a reset at each point
    rad_per_deg_grid = np.radians(np.linspace(-1, 1, point_count))
    states = np.zeros((point_count, 4))
    states[:, 2] = rad_per_deg_grid * max_theta_deg
    rows = []
    for theta_dot in rad_per_deg_grid * max_theta_dot_deg_s:
        states[:, 3] = theta_dot
        rows.append(policy.compute_values(states).argmax(axis=1) > (policy.force_levels - 1) / 2)
    return np.array(rows)
