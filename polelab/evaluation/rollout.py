"""Run greedy episodes of any policy on the lab's simulator, compiled with Numba where possible."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.random import PCG64, BitGenerator, Generator

from polelab import jit
from polelab.agents.controller import Controller
from polelab.agents.policy import Policy, select_greedy_action
from polelab.plant import kernels, physics
from polelab.plant.parameters import ParameterRanges
from polelab.plant.physics import SimulationConfig, State
lazy from polelab.fastdqn.kernels.inference import to_kernel_policy

# Independent random streams, so that no policy is scored on the episodes that were used to select it.
TEST_STREAM = 1
EVALUATION_STREAM = 2
HOLDOUT_STREAM = 3

UPRIGHT_DEG = 12.0
MAX_CHUNK_OPERATIONS = 1_000_000_000  # weights x steps per compiled call; Python handles Ctrl-C between calls

# The columns of an episode's rows. Columns 0 to 3 are the state.
ACTION_COLUMN = 4
FORCE_COLUMN = 5


class EpisodeEnd(StrEnum):
    """Why an episode ended. The values are those of the `end` column of test.csv."""

    TIME = "time"
    ANGLE = "angle"
    POSITION = "position"
    OTHER = "other"

    @property
    def is_failure(self) -> bool:
        return self is not EpisodeEnd.TIME

    @property
    def description(self) -> str:
        return {
            EpisodeEnd.TIME: "time limit",
            EpisodeEnd.ANGLE: "the pole fell",
            EpisodeEnd.POSITION: "the cart left the track",
            EpisodeEnd.OTHER: "the env stopped",
        }[self]


class Episode(NamedTuple):
    """A test episode, with one row per physics step."""

    config: SimulationConfig
    states: np.ndarray  # the state before each action, and then the final state
    actions: np.ndarray
    forces: np.ndarray  # the actual motor force, in N
    end: EpisodeEnd  # OTHER in a Simulation that is still running
    score: int  # see `compute_score`
    rewards: np.ndarray | None = None
    sampled_disturbance: np.ndarray | None = None  # the values of the Disturbance fields in this episode
    parameter_ranges: ParameterRanges | None = None  # set if user code may have changed the parameters
    follows_policy: bool = True  # False if a wrapper changed the policy's observations or actions
    normalizers: frozenset[str] = frozenset()  # the user-defined wrappers that normalized the observations
    logged_values: Sequence[Mapping[str, float]] = ()  # for each step, if a Controller has a `log` parameter

    @property
    def length(self) -> int:
        return len(self.actions)

    @property
    def x_reference(self) -> np.ndarray:
        """The cart's setpoint, in m, for each state: the reference, or else the constant target."""
        if not self.config.reference_amplitude:
            return np.full(len(self.states), self.config.target_x)
        return np.array([physics.compute_reference(self.config, step) for step in range(len(self.states))])

    @property
    def x_error(self) -> np.ndarray:
        """The cart position relative to its setpoint, in m, for each state."""
        return self.states[:, 0] - self.x_reference


def compute_score(config: SimulationConfig, states: np.ndarray) -> int:
    """Return the number of steps survived or, in a swing-up, the number of steps within UPRIGHT_DEG."""
    if config.swings_freely:
        return int(np.count_nonzero(np.abs(states[1:, 2]) <= math.radians(UPRIGHT_DEG)))
    return len(states) - 1


def find_termination_cause(config: SimulationConfig, state: State) -> EpisodeEnd | None:
    """Return ANGLE or POSITION for the limit that `state` exceeds, or None if it is within both."""
    if not physics.has_fallen(config, state):
        return None
    return EpisodeEnd.ANGLE if abs(state[2]) > config.theta_limit else EpisodeEnd.POSITION


def _simulate_steps(
    kernel_policy: object,
    config: SimulationConfig,
    bit_generator: BitGenerator,
    rows: np.ndarray,
    action_buffer: np.ndarray,
    observation: np.ndarray,
    python_action: np.ndarray,
    step: int,
    stop_step: int,
) -> Iterator[int]:
    """Fill `rows` with (state, action, force) from `step` until `stop_step` or termination. Yield the step reached.

    If `kernel_policy` is None, first yield -1 at each step: the caller then writes an action to `python_action[0]`.
    """
    rng = Generator(bit_generator)
    state = float(rows[step, 0]), float(rows[step, 1]), float(rows[step, 2]), float(rows[step, 3])
    while step < stop_step and not physics.has_fallen(config, state):
        measurement = physics.measure_state(config, physics.subtract_reference(config, state, step), rng)
        if step:
            kernels.push_observation(observation, int(rows[step - 1, ACTION_COLUMN]), config.force_levels, measurement)
        else:
            kernels.reset_observation(observation, measurement)
        action = select_greedy_action(kernel_policy, observation)
        if action < 0:
            yield -1
            action = int(python_action[0])
        motor_force = physics.compute_motor_force(config, action, action_buffer, step)
        rows[step, ACTION_COLUMN] = action
        rows[step, FORCE_COLUMN] = motor_force
        state = physics.integrate_step(config, state, physics.compute_net_force(config, state, motor_force, step))
        step += 1
        rows[step, 0], rows[step, 1], rows[step, 2], rows[step, 3] = state
    yield step


@functools.cache
def _compile_simulator(policy_type_name: str) -> Callable[..., Iterator[int]]:
    """Return `_simulate_steps` compiled. `policy_type_name` is the cache key: each type needs a separate version."""
    return jit.CompiledFunction(_simulate_steps)


class RolloutRunner:
    """Run episodes of `policy`, one at a time. `use_jit=False` uses Python even if Numba is available."""

    def __init__(self, policy: Policy, use_jit: bool = True) -> None:
        self.policy = policy
        self.chunk_step_count = max(1, min(1_000_000, MAX_CHUNK_OPERATIONS // policy.weight_count))
        self.rng = Generator(PCG64(0))
        self.observation = np.zeros(kernels.get_observation_size(policy.memory_steps))  # the policy's latest input
        self._action_buffer = np.zeros(physics.ACTION_BUFFER_SIZE, np.int64)
        self._python_action = np.zeros(1, np.int64)
        self._kernel_policy: object = None
        self._simulate_steps: Callable[..., Iterator[int]] = _simulate_steps
        if use_jit and jit.get_numba():
            self._kernel_policy = to_kernel_policy(policy)
            self._simulate_steps = _compile_simulator(type(self._kernel_policy).__name__)

    def run_steps(self, config: SimulationConfig, rows: np.ndarray, step: int, stop_step: int) -> int:
        """Fill `rows` from `step` until `stop_step` or termination, and return the step reached."""
        # A memoryview is faster than NumPy for single elements.
        observation_view = self.observation.data
        action_view = self._python_action.data
        for reached_step in self._simulate_steps(
            self._kernel_policy,
            config,
            self.rng.bit_generator,
            rows,
            self._action_buffer,
            self.observation,
            self._python_action,
            step,
            stop_step,
        ):
            if reached_step < 0:
                action_view[0] = self.policy.act(observation_view.tolist())
        return reached_step

    def start_episode(
        self, config: SimulationConfig, episode_index: int, stream: int = TEST_STREAM, seed: int = 0
    ) -> Simulation:
        """Reset the policy and return a new Simulation.

        `episode_index`, `stream` and `seed` determine the initial state and the noise. The training seed does not.
        """
        self.rng.bit_generator.state = _get_initial_rng_state(stream, episode_index, seed)
        self.policy.reset()
        return Simulation(self, config)


class Simulation:
    """An episode in progress. `end` is None until it terminates or reaches its step limit."""

    def __init__(self, runner: RolloutRunner, config: SimulationConfig) -> None:
        self.runner = runner
        self.config = config
        self.length = 0
        self.end: EpisodeEnd | None = None
        self._logged_values = runner.policy.logged_values if isinstance(runner.policy, Controller) else ()
        rng = runner.rng
        self._rows = np.empty((config.max_steps + 1, 6))
        self._rows[0, :4] = physics.adjust_start(config, physics.sample_standard_start(config, rng), rng)
        self._sampled_disturbance = np.array(config.lows)
        if config.lows != config.highs:
            physics.sample_disturbance(config, self._sampled_disturbance, rng)
            self.config = physics.apply_disturbance(config, self._sampled_disturbance.tolist())

    def advance(self, step_count: int) -> None:
        """Simulate up to `step_count` more steps, and update `length` and `end`."""
        config = self.config
        stop_step = min(self.length + step_count, config.max_steps)
        self.length = self.runner.run_steps(config, self._rows, self.length, stop_step)
        termination_cause = find_termination_cause(config, self._rows[self.length, :4].tolist())
        self.end = termination_cause or (EpisodeEnd.TIME if self.length >= config.max_steps else None)

    def run_to_end(self) -> Episode:
        """Simulate the remaining steps and return the episode."""
        while not self.end:
            self.advance(self.runner.chunk_step_count)
        return self.get_episode()

    def get_episode(self) -> Episode:
        """Return the steps simulated so far. The episode's arrays are views, not copies."""
        states = self._rows[: self.length + 1, :4]
        return Episode(
            config=self.config,
            states=states,
            actions=self._rows[: self.length, ACTION_COLUMN],
            forces=self._rows[: self.length, FORCE_COLUMN],
            end=self.end or EpisodeEnd.OTHER,
            score=compute_score(self.config, states),
            sampled_disturbance=self._sampled_disturbance,
            logged_values=self._logged_values,
        )


def create_episode_rng(stream: int, episode_index: int, seed: int = 0) -> Generator:
    """Return the generator of one episode's initial state, disturbance and noise."""
    return np.random.default_rng([seed, episode_index, stream])


@functools.lru_cache(maxsize=1024)
def _get_initial_rng_state(stream: int, episode_index: int, seed: int) -> Mapping[str, Any]:
    return create_episode_rng(stream, episode_index, seed).bit_generator.state


def run_rollouts(
    policy: Policy, config: SimulationConfig, episode_count: int, stream: int = TEST_STREAM, seed: int = 0
) -> Iterator[Episode]:
    """Yield `episode_count` greedy episodes of `policy`, without rewards."""
    runner = RolloutRunner(policy)
    for episode_index in range(episode_count):
        yield runner.start_episode(config, episode_index, stream, seed).run_to_end()
