"""Tabular Q-learning and SARSA, on the same physics and reward as DQN."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import BitGenerator, Generator

from polelab import global_rng, jit
from polelab.agents.policy import METHODS, QTableArrays, TablePolicy, argmax, get_cell_index
from polelab.jit import kernel
from polelab.plant import kernels
from polelab.plant.physics import SimulationConfig
from polelab.plant.reward import bind_force_argument, compute_reward, is_plus_one
from polelab.validation import (
    MAX_STEPS,
    MAX_TABLE_CELLS,
    ValidatedConfig,
    Validator,
    make_field,
    make_float_validator,
    make_int_validator,
    raise_invalid_value,
)

CHUNK_STEP_COUNT = 50_000  # the maximum per call of the training loop
_REWARD_INDEX = 6  # in the reward buffer, after the values of REWARD_ARGUMENTS
_LOOP_STATE_DTYPE = np.dtype([("episode_count", "i8"), ("next_action", "i8"), ("episode_return", "f8")])


def _make_state_validator(validate_item: Validator) -> Validator:
    """Return a validator for a sequence with one item per state variable."""

    def validate_items(name: str, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list) or len(value) != 4:
            raise_invalid_value(name, value, "use four values, for x, x_dot, theta and theta_dot.")
        return tuple(validate_item(name, item) for item in value)

    return validate_items


@dataclass(frozen=True, kw_only=True)
class TableSettings(ValidatedConfig):
    """The hyperparameters of a QTable.

    `buckets` and `bounds` are for x, x_dot, theta and theta_dot; the bounds are in m, m/s, degrees and degrees/s.
    Alpha and epsilon start at 1, and decay tenfold every `decay_episodes`, down to their final values.
    """

    buckets: tuple[int, ...] = make_field((1, 1, 6, 3), _make_state_validator(make_int_validator(1, 1_000)))
    bounds: tuple[float, ...] = make_field(
        (2.4, 0.5, 12.0, 50.0), _make_state_validator(make_float_validator(0, exclude_low=True))
    )
    gamma: float = make_field(0.99, make_float_validator(0, 1))
    final_alpha: float = make_field(0.1, make_float_validator(0, 1, exclude_low=True))
    final_epsilon: float = make_field(0.01, make_float_validator(0, 1))
    decay_episodes: float = make_field(100.0, make_float_validator(0, exclude_low=True))


class _Hyperparameters(NamedTuple):
    is_sarsa: bool
    is_plus_one: bool  # the reward is always 1, so the loop does not yield to Python
    gamma: float
    final_alpha: float
    final_epsilon: float
    decay_episodes: float


@kernel
def select_action(q: np.ndarray, cell: int, epsilon: float, rng: Generator) -> int:
    """Return an epsilon-greedy action for row `cell` of `q`."""
    return int(rng.random() * q.shape[1]) if rng.random() < epsilon else argmax(q, cell)


def train_table(
    table: QTableArrays,
    hyperparameters: _Hyperparameters,
    config: SimulationConfig,
    carts: np.ndarray,
    loop_states: np.ndarray,
    reward_buffer: np.ndarray,
    episode_log: np.ndarray,
    bit_generator: BitGenerator,
) -> Iterator[None]:
    """Update `table` in place for `len(episode_log)` steps. `carts` and `loop_states` have one record each.

    Each finished episode fills one row of `episode_log`: last step, length, return and epsilon.
    The generator yields when it needs a reward. The caller then reads the state, the action and `terminated` from
    `reward_buffer`, and writes the reward to `reward_buffer[_REWARD_INDEX]`.
    """
    q = table.q
    rng = Generator(bit_generator)
    first_episode = loop_states[0].episode_count
    for step in range(len(episode_log)):
        decay = math.pow(0.1, loop_states[0].episode_count / hyperparameters.decay_episodes)
        alpha = max(hyperparameters.final_alpha, decay)
        epsilon = max(hyperparameters.final_epsilon, decay)
        cell = get_cell_index(table, carts[0].observation)
        action = loop_states[0].next_action
        if carts[0].length == 0 or not hyperparameters.is_sarsa:
            action = select_action(q, cell, epsilon, rng)
        terminated = kernels.step_cart(config, carts[0], action, rng)
        if not hyperparameters.is_plus_one:
            for k in range(4):
                reward_buffer[k] = carts[0].state[k]
            reward_buffer[4] = action
            reward_buffer[5] = terminated
            yield None

        cart = carts[0]
        loop_state = loop_states[0]
        reward = reward_buffer[_REWARD_INDEX]
        next_cell = get_cell_index(table, cart.observation)
        if hyperparameters.is_sarsa:  # on-policy: the value of the next action actually taken
            loop_state.next_action = select_action(q, next_cell, epsilon, rng)
            next_value = q[next_cell, loop_state.next_action]
        else:  # off-policy: the value of the greedy action
            next_value = q[next_cell, argmax(q, next_cell)]
        td_target = reward + (0.0 if terminated else hyperparameters.gamma * next_value)
        q[cell, action] += alpha * (td_target - q[cell, action])

        loop_state.episode_return += reward
        if terminated or cart.length >= config.max_steps:
            row = loop_state.episode_count - first_episode
            episode_log[row, 0] = step + 1
            episode_log[row, 1] = cart.length
            episode_log[row, 2] = loop_state.episode_return
            episode_log[row, 3] = epsilon
            loop_state.episode_count += 1
            loop_state.episode_return = 0.0
            kernels.reset_cart(config, cart, rng)


class QTable:
    """A tabular agent, built from Settings whose `method` is "q_table" or "sarsa"."""

    def __init__(self, settings: Any) -> None:
        if not METHODS[settings.method].is_table:
            raise_invalid_value("method", settings.method, 'a QTable needs "q_table" or "sarsa".')
        self.settings = settings
        table_settings = TableSettings(**settings.agent)
        self.kind = settings.method
        self.num_timesteps = 0
        self.engine = "compiled" if jit.get_numba() else "python"
        self.engine_note = jit.explain_missing_numba()
        force_levels = settings.plant.force_levels
        max_cells = 2 * MAX_TABLE_CELLS // force_levels
        if math.prod(table_settings.buckets) > max_cells:
            raise_invalid_value("buckets", table_settings.buckets, f"use at most {max_cells:,} cells in all.")
        bounds = np.array([*table_settings.bounds[:2], *np.radians(table_settings.bounds[2:])])
        self._policy = TablePolicy(self.kind, np.zeros((*table_settings.buckets, force_levels)), bounds)
        self._hyperparameters = _Hyperparameters(
            is_sarsa=METHODS[self.kind].on_policy,
            is_plus_one=is_plus_one(settings.reward),
            gamma=table_settings.gamma,
            final_alpha=table_settings.final_alpha,
            final_epsilon=table_settings.final_epsilon,
            decay_episodes=table_settings.decay_episodes,
        )
        self._rng = np.random.default_rng(settings.seed)
        global_rng.seed_generators(settings.seed)  # as SB3 does, since the reward may use the global generators
        self._config = settings.build_config()
        self._carts = kernels.create_carts(1)
        kernels.reset_cart(self._config, self._carts[0], self._rng)
        self._loop_states = np.zeros(1, _LOOP_STATE_DTYPE).view(np.recarray)
        self._train_table = jit.CompiledFunction(train_table) if jit.get_numba() else train_table

    def get_policy(self) -> TablePolicy:
        """Return a policy with a copy of the current Q-values."""
        table = self._policy.table
        return TablePolicy(self.kind, table.q.reshape(self._policy.shape), table.bounds)

    def load_policy(self, policy: TablePolicy) -> None:
        """Copy the Q-values of `policy`. Training continues with `final_alpha` and `final_epsilon`."""
        self._policy.table.q[...] = policy.table.q
        self._loop_states.episode_count[0] = 10**15

    def learn(self, total_timesteps: int, callback: Any = None) -> QTable:
        """Train for `total_timesteps` more steps. `callback` is an EpisodeCallback, such as a run's logger."""
        step_count = make_int_validator(0, MAX_STEPS)("total_timesteps", total_timesteps)
        end_step = self.num_timesteps + step_count
        if callback:
            callback.start_training(step_count)
        while self.num_timesteps < end_step:
            chunk_start = self.num_timesteps
            next_interval_step = callback.next_interval_step if callback else end_step
            chunk_end = int(min(end_step, chunk_start + CHUNK_STEP_COUNT, next_interval_step))
            episodes = self._train_chunk(chunk_end - chunk_start)
            self.num_timesteps = chunk_end
            if callback:
                for step, length, episode_return, epsilon in episodes:
                    callback.on_episode(chunk_start + int(step), int(length), episode_return, epsilon, math.nan)
                callback.on_rollout_boundary()
        return self

    def _train_chunk(self, step_count: int) -> list[list[float]]:
        """Train for `step_count` steps. Return [last step, length, return, epsilon] for each finished episode."""
        episode_log = np.empty((step_count, 4))
        reward_buffer = np.ones(_REWARD_INDEX + 1)
        first_episode = self._loop_states.episode_count[0]
        reward = bind_force_argument(self.settings.reward, self._config)
        reward_requests = self._train_table(
            self._policy.table,
            self._hyperparameters,
            self._config,
            self._carts,
            self._loop_states,
            reward_buffer,
            episode_log,
            self._rng.bit_generator,
        )
        for _ in reward_requests:
            x, x_dot, theta, theta_dot, action, terminated, _ = reward_buffer.tolist()
            reward_buffer[_REWARD_INDEX] = compute_reward(
                reward, x, x_dot, theta, theta_dot, int(action), bool(terminated)
            )
            self.num_timesteps += 1  # the reward function may read it
        return episode_log[: self._loop_states.episode_count[0] - first_episode].tolist()
