"""The data that the compiled loop shares with Python: requests, hyperparameters, counters and recent steps."""

from typing import NamedTuple

import numpy as np

from polelab.jit import kernel

# The requests that the loop yields to Python.
STEP_REQUEST = 0  # step the envs with `VecStep.actions`, and write the results to `VecStep`
REWARD_REQUEST = 1  # call the reward function for the steps in the step buffer
ROLLOUT_START_REQUEST = 2  # notify the callbacks
ROLLOUT_END_REQUEST = 3  # notify the callbacks, and evaluate a custom learning rate schedule
PAUSE_REQUEST = 4  # flush the step buffer, write the logs, and handle Ctrl-C

HYPERPARAMETER_DTYPE = np.dtype(
    [
        ("total_timesteps", "f8"),
        ("learning_starts", "f8"),
        ("train_freq", "i8"),
        ("train_freq_in_episodes", "?"),
        ("gradient_steps", "i8"),
        ("target_update_interval", "i8"),  # in vec_steps
        ("tau", "f8"),
        ("epsilon_schedule", "f8", 3),  # see `interpolate_schedule`
        ("lr_schedule", "f8", 3),
        ("gamma", "f8"),
        ("double", "?"),
        ("squared_loss", "?"),
        ("max_grad_norm", "f8"),
        ("beta1", "f8"),
        ("beta2", "f8"),
        ("adam_eps", "f8"),
        ("has_callbacks", "?"),
        ("has_custom_lr_schedule", "?"),
    ],
    align=True,
)
COUNTER_DTYPE = np.dtype(  # mirrors the model's counters
    [
        ("timesteps", "i8"),  # SB3's num_timesteps
        ("vec_steps", "i8"),  # SB3's _n_calls: one for each step of all the envs together
        ("update_count", "i8"),  # SB3's _n_updates, incremented after a rollout's last update
        ("adam_steps", "i8"),
        ("stored_rows", "i8"),  # rows written to the replay buffer
        ("epsilon", "f8"),
        ("progress_remaining", "f8"),  # from 1 to 0
    ]
)
LOOP_STATE_DTYPE = np.dtype(  # has no counterpart in the model
    [
        ("rollout_steps", "i8"),
        ("rollout_episodes", "i8"),
        ("loss", "f8"),  # the mean over the last rollout's updates
        ("learning_rate", "f8"),  # of the last update
        ("buffered_steps", "i8"),  # steps in the step buffer
        ("rewarded_steps", "i8"),  # buffered steps whose rewards are in the replay buffer
        ("finished_episodes", "i8"),  # episodes in the step buffer
        ("operation_count", "i8"),  # weights x observations processed since the last pause
        ("pause_timestep", "f8"),  # pause at the first rollout boundary from this timestep on
        ("is_rollout_boundary", "i8"),  # whether the current pause is the one at pause_timestep
    ]
)
EPISODE_DTYPE = np.dtype(  # the counters at the end of an episode
    [
        ("last_step_index", "i8"),  # in the step buffer
        ("timesteps", "i8"),
        ("epsilon", "f8"),
        ("loss", "f8"),
        ("learning_rate", "f8"),
        ("update_count", "i8"),
    ]
)


class VecStep(NamedTuple):
    """The current step. Each array has one row per env."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # NaN marks a reward that Python has not computed yet
    next_observations: np.ndarray  # if done, the first observation of the next episode
    terminal_observations: np.ndarray  # if done, the last observation of the finished episode
    dones: np.ndarray
    timeouts: np.ndarray


class StepBuffer(NamedTuple):
    """The steps since the last pause, in order, with the envs interleaved."""

    states: np.ndarray  # shape (4, capacity); with actions and terminated, the reward function's arguments
    actions: np.ndarray
    terminated: np.ndarray
    rewards: np.ndarray
    replay_indices: np.ndarray  # the index of each step in the replay buffer
    episodes: np.ndarray  # of EPISODE_DTYPE


def create_vec_step(env_count: int, observation_size: int) -> VecStep:
    """Return a zero-filled VecStep."""
    shape = env_count, observation_size
    return VecStep(
        observations=np.zeros(shape, np.float32),
        actions=np.zeros(env_count, np.int64),
        rewards=np.zeros(env_count),
        next_observations=np.zeros(shape, np.float32),
        terminal_observations=np.zeros(shape, np.float32),
        dones=np.zeros(env_count, bool),
        timeouts=np.zeros(env_count, bool),
    )


def create_step_buffer(capacity: int) -> StepBuffer:
    """Return a zero-filled StepBuffer for `capacity` steps."""
    return StepBuffer(
        states=np.zeros((4, capacity)),
        actions=np.zeros(capacity, np.int64),
        terminated=np.zeros(capacity, bool),
        rewards=np.zeros(capacity),
        replay_indices=np.zeros(capacity, np.int64),
        episodes=np.zeros(capacity, EPISODE_DTYPE),
    )


@kernel
def interpolate_schedule(schedule: np.ndarray, progress_remaining: float) -> float:
    """Return the current value of the linear schedule (start, end, end_fraction).

    The value goes from start to end over the first end_fraction of training, and is constant afterwards.
    """
    start, end, end_fraction = schedule[0], schedule[1], schedule[2]
    progress = 1 - progress_remaining
    return end if progress > end_fraction else start + progress * (end - start) / end_fraction
