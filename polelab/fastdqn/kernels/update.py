"""One DQN update, as in SB3's `DQN.train`: sample a batch, compute targets, loss and gradient, and apply Adam."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from polelab.agents.policy import argmax
from polelab.fastdqn.kernels.network import Network, Workspace, backward, forward, get_layer_matrix
from polelab.fastdqn.kernels.simd import prefetch_element
from polelab.fastdqn.kernels.state import interpolate_schedule
from polelab.jit import StructRow, kernel

MIN_MOMENT = np.float32(1e-30)  # smaller Adam moments are flushed to zero, because subnormal floats are slow


class ReplayArrays(NamedTuple):
    """Views of SB3's replay buffer. Index `row * n_envs + env_index` holds one transition."""

    observations: np.ndarray
    next_observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    timeouts: np.ndarray
    n_envs: int
    n_steps: int


class Batch(NamedTuple):
    """The mini-batch. Each array has one element per sample."""

    first_indices: np.ndarray  # the sampled index in the replay buffer
    last_indices: np.ndarray  # the last index of its n-step window
    actions: np.ndarray
    td_targets: np.ndarray
    q_gradients: np.ndarray  # d loss / d Q


class Learner(NamedTuple):
    """All data that an update reads and writes."""

    network: Network
    target_weights: np.ndarray
    first_moment: np.ndarray  # Adam's running mean of the gradient
    second_moment: np.ndarray  # Adam's running mean of the squared gradient
    workspace: Workspace
    batch: Batch
    replay_buffer: ReplayArrays


@kernel
def sample_batch(learner: Learner, stored_rows: int, rng: Generator) -> None:
    """Sample replay buffer indices uniformly, with replacement. `stored_rows` includes overwritten rows.

    Each index starts a window of n_steps transitions, which is cut at the end of its episode or at the newest row.
    """
    replay_buffer = learner.replay_buffer
    batch = learner.batch
    capacity = len(replay_buffer.rewards)
    env_count = replay_buffer.n_envs
    newest_row_start = (stored_rows - 1) * env_count % capacity
    for i in range(len(batch.first_indices)):
        index = int(rng.random() * min(stored_rows * env_count, capacity))
        batch.first_indices[i] = index
        prefetch_element(replay_buffer.observations, index)
        prefetch_element(replay_buffer.actions, index)
        for _ in range(replay_buffer.n_steps - 1):
            if replay_buffer.dones[index] or 0 <= index - newest_row_start < env_count:
                break
            index = _get_next_index(replay_buffer, index)
        batch.last_indices[i] = index
        prefetch_element(replay_buffer.next_observations, index)
        prefetch_element(replay_buffer.rewards, index)
        prefetch_element(replay_buffer.dones, index)


@kernel
def _get_next_index(replay_buffer: ReplayArrays, index: int) -> int:
    """Return the index of the same env's next transition in the ring buffer."""
    index += replay_buffer.n_envs
    return index if index < len(replay_buffer.rewards) else index - len(replay_buffer.rewards)


@kernel
def has_pending_rewards(replay_buffer: ReplayArrays, batch: Batch) -> bool:
    """Return whether an n-step window includes a recent step whose reward has not been computed yet."""
    is_pending = False
    for i in range(len(batch.last_indices)):
        is_pending |= math.isnan(replay_buffer.rewards[batch.last_indices[i]])
    return is_pending


@kernel
def _load_inputs(network: Network, observations: np.ndarray, indices: np.ndarray) -> None:
    """Copy observations[indices] to the input layer."""
    inputs = get_layer_matrix(network.layers, network.activations, 0, len(indices))
    for k in range(observations.shape[1]):  # in this loop order, the cache misses overlap
        for i in range(len(indices)):
            network.activations[i * inputs.stride + k] = observations[indices[i], k]


@kernel
def compute_td_targets(learner: Learner, hyperparameters: StructRow) -> None:
    """Set batch.td_targets to y = r + gamma max Q_target(s'). With n_steps > 1, r is the window's discounted sum.

    In Double DQN, the online network selects the next action, and the target network evaluates it.
    """
    network = learner.network
    batch = learner.batch
    replay_buffer = learner.replay_buffer
    batch_size = len(batch.last_indices)
    _load_inputs(network, replay_buffer.next_observations, batch.last_indices)
    if hyperparameters.double:
        forward(network, network.weights, batch_size, None)
        for i in range(batch_size):
            batch.actions[i] = argmax(network.q_values, i)
    forward(network, learner.target_weights, batch_size, None)
    for i in range(batch_size):
        index = batch.first_indices[i]
        reward = float(replay_buffer.rewards[index])
        discount = hyperparameters.gamma
        while index != batch.last_indices[i]:
            index = _get_next_index(replay_buffer, index)
            reward += discount * replay_buffer.rewards[index]
            discount *= hyperparameters.gamma
        terminated = replay_buffer.dones[index] and not replay_buffer.timeouts[index]  # truncation still bootstraps
        next_action = batch.actions[i] if hyperparameters.double else argmax(network.q_values, i)
        batch.td_targets[i] = reward + (0.0 if terminated else discount) * network.q_values[i, next_action]


@kernel
def compute_td_loss(batch: Batch, q_values: np.ndarray, squared_loss: bool) -> float:
    """Return the mean squared or Huber loss of Q(s, a) against the TD targets, and set batch.q_gradients."""
    batch_size = len(batch.td_targets)
    total = 0.0
    for i in range(batch_size):
        td_error = q_values[i, batch.actions[i]] - batch.td_targets[i]
        gradient = 2.0 * td_error if squared_loss else min(max(td_error, -1.0), 1.0)
        total += td_error * td_error if squared_loss else gradient * (td_error - gradient / 2)  # Huber
        batch.q_gradients[i] = gradient / batch_size
    return total / batch_size


@functools.partial(kernel, fastmath={"reassoc", "contract"})
def compute_clip_factor(gradient: np.ndarray, max_norm: float) -> float:
    """Return the factor, at most 1, that limits the L2 norm of `gradient` to `max_norm`."""
    squared_norm = np.float32(0)
    for i in range(gradient.size):
        squared_norm += gradient[i] * gradient[i]
    return min(1.0, max_norm / (math.sqrt(squared_norm) + 1e-6))


@functools.partial(kernel, fastmath={"contract"})
def apply_adam_step(learner: Learner, hyperparameters: StructRow, learning_rate: float, step: int) -> None:
    """Update the weights with Adam, from the clipped gradient. `step` counts from 1."""
    weights = learner.network.weights
    gradient = learner.workspace.weight_gradients
    clip_factor = np.float32(compute_clip_factor(gradient, hyperparameters.max_grad_norm))
    one_minus_beta1 = np.float32(1 - hyperparameters.beta1)
    one_minus_beta2 = np.float32(1 - hyperparameters.beta2)
    beta2 = np.float32(hyperparameters.beta2)
    eps = np.float32(hyperparameters.adam_eps)
    step_size = np.float32(learning_rate / (1 - math.pow(hyperparameters.beta1, step)))
    bias_correction = np.float32(1 / math.sqrt(1 - math.pow(hyperparameters.beta2, step)))
    for i in range(weights.size):
        clipped = gradient[i] * clip_factor
        first_moment = learner.first_moment[i] + one_minus_beta1 * (clipped - learner.first_moment[i])
        second_moment = beta2 * learner.second_moment[i] + one_minus_beta2 * clipped * clipped
        learner.first_moment[i] = np.float32(0) if abs(first_moment) < MIN_MOMENT else first_moment
        learner.second_moment[i] = np.float32(0) if second_moment < MIN_MOMENT else second_moment
        weights[i] -= step_size * first_moment / (np.float32(math.sqrt(second_moment)) * bias_correction + eps)


@kernel
def update_network(learner: Learner, hyperparameters: StructRow, counters: StructRow, loop_state: StructRow) -> float:
    """Take one gradient step that moves Q(s, a) toward the batch's TD targets. Return the loss."""
    network = learner.network
    batch = learner.batch
    replay_buffer = learner.replay_buffer
    batch_size = len(batch.first_indices)
    for i in range(batch_size):
        batch.actions[i] = replay_buffer.actions[batch.first_indices[i]]
    _load_inputs(network, replay_buffer.observations, batch.first_indices)
    forward(network, network.weights, batch_size, batch.actions)
    loss = compute_td_loss(batch, network.q_values, hyperparameters.squared_loss)
    backward(network, learner.workspace, batch.actions, batch.q_gradients)
    counters.adam_steps += 1
    loop_state.learning_rate = interpolate_schedule(hyperparameters.lr_schedule, counters.progress_remaining)
    loop_state.operation_count += 4 * batch_size * network.weights.size
    apply_adam_step(learner, hyperparameters, loop_state.learning_rate, counters.adam_steps)
    return loss
