"""The slide "DQN workflow", compiled. `train_dqn` calls its steps:

1. `select_actions`: choose a, epsilon-greedily.
2. `step_envs`: execute a, and observe r and s'.
3. `store_transitions`: store (s, a, r, s') in the replay buffer.
4. `sample_batch`: sample a mini-batch.
5. `compute_td_targets`: y = r + gamma max Q_target(s', a').
6. `update_network`: take a gradient step on the loss of Q(s, a) against y.
7. `update_target_network`: periodically copy the weights to the target network.

Steps 4 to 6 are defined in `update.py`. As in SB3, the interval of step 7 counts env steps, so its call is in the
rollout loop, after step 3.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import BitGenerator, Generator

from polelab.fastdqn.kernels import state
from polelab.fastdqn.kernels.network import select_network_action
from polelab.fastdqn.kernels.state import StepBuffer, VecStep, interpolate_schedule
from polelab.fastdqn.kernels.update import (
    Learner,
    compute_td_targets,
    has_pending_rewards,
    sample_batch,
    update_network,
)
from polelab.jit import kernel
from polelab.plant import kernels
from polelab.plant.physics import SimulationConfig

OPERATIONS_PER_PAUSE = 1_000_000_000  # weights x observations: about ten pauses per second


class TrainingContext(NamedTuple):
    """All data that the loop reads and writes."""

    learner: Learner
    hyperparameters: np.ndarray  # one row of HYPERPARAMETER_DTYPE
    counters: np.ndarray  # one row of COUNTER_DTYPE
    loop_state: np.ndarray  # one row of LOOP_STATE_DTYPE
    step: VecStep
    step_buffer: StepBuffer
    config: SimulationConfig
    carts: np.ndarray  # empty if Python steps the envs
    agent_bit_generator: BitGenerator  # both are addresses, from `jit.get_bit_generator_address`
    env_bit_generator: BitGenerator


def train_dqn(context: TrainingContext) -> Iterator[int]:
    """Train until total_timesteps. Yield a request from `state.py` whenever `engine.py` must run Python code.

    Numba would copy a row that a variable holds across a `yield`, so the rows are indexed at each use.
    """
    while context.counters[0].timesteps < context.hyperparameters[0].total_timesteps:
        # Collect a rollout.
        if context.hyperparameters[0].has_callbacks:
            yield state.ROLLOUT_START_REQUEST
        context.loop_state[0].rollout_steps = 0
        context.loop_state[0].rollout_episodes = 0
        while not is_rollout_complete(context):
            select_actions(context)  # step 1
            if len(context.carts):
                step_envs(context)  # step 2
            else:
                yield state.STEP_REQUEST  # step 2, in Python
            store_transitions(context)  # step 3
            if context.counters[0].vec_steps % context.hyperparameters[0].target_update_interval == 0:
                update_target_network(context.learner, context.hyperparameters[0].tau)  # step 7
            is_buffer_full = context.loop_state[0].buffered_steps == len(context.step_buffer.replay_indices)
            if is_buffer_full or context.loop_state[0].operation_count > OPERATIONS_PER_PAUSE:
                yield state.PAUSE_REQUEST
        if context.hyperparameters[0].has_callbacks or context.hyperparameters[0].has_custom_lr_schedule:
            yield state.ROLLOUT_END_REQUEST

        # Learn from the replay buffer.
        gradient_steps = count_gradient_steps(context)
        total_loss = 0.0
        for _ in range(gradient_steps):
            sample_batch(  # step 4
                context.learner, context.counters[0].stored_rows, Generator(context.agent_bit_generator)
            )
            if has_pending_rewards(context.learner.replay_buffer, context.learner.batch):
                yield state.REWARD_REQUEST
                store_rewards(context)
            compute_td_targets(context.learner, context.hyperparameters[0])  # step 5
            total_loss += update_network(  # step 6
                context.learner, context.hyperparameters[0], context.counters[0], context.loop_state[0]
            )
            if context.loop_state[0].operation_count > OPERATIONS_PER_PAUSE:
                yield state.PAUSE_REQUEST
        if gradient_steps:
            context.counters[0].update_count += gradient_steps
            context.loop_state[0].loss = total_loss / gradient_steps
        if context.counters[0].timesteps >= context.loop_state[0].pause_timestep:
            context.loop_state[0].is_rollout_boundary = True
            yield state.PAUSE_REQUEST


@kernel
def select_actions(context: TrainingContext) -> None:
    """Select an epsilon-greedy action for each env. As in SB3, one sample decides whether all envs explore."""
    network = context.learner.network
    step = context.step
    counters = context.counters[0]
    rng = Generator(context.agent_bit_generator)
    env_count = len(step.actions)
    explore = counters.timesteps < context.hyperparameters[0].learning_starts or rng.random() < counters.epsilon
    for env_index in range(env_count):
        if explore:
            step.actions[env_index] = int(rng.random() * network.q_values.shape[1])
        else:
            step.actions[env_index] = select_network_action(network, step.observations[env_index])
    counters.timesteps += env_count
    context.loop_state[0].operation_count += env_count * network.weights.size


@kernel
def step_envs(context: TrainingContext) -> None:
    """Execute the actions, and reset finished envs. Write the reward function's arguments to the step buffer."""
    config = context.config
    step = context.step
    step_buffer = context.step_buffer
    rng = Generator(context.env_bit_generator)
    offset = context.loop_state[0].buffered_steps
    for env_index in range(len(context.carts)):
        cart = context.carts[env_index]
        action = step.actions[env_index]
        terminated = kernels.step_cart(config, cart, action, rng)
        step.timeouts[env_index] = cart.length >= config.max_steps and not terminated
        step.dones[env_index] = terminated or step.timeouts[env_index]

        step_buffer.actions[offset + env_index] = action
        step_buffer.terminated[offset + env_index] = terminated
        for k in range(4):
            step_buffer.states[k, offset + env_index] = cart.state[k]

        for k in range(step.observations.shape[1]):
            step.next_observations[env_index, k] = step.observations[env_index, k]
        kernels.push_observation(step.next_observations[env_index], action, config.force_levels, cart.observation)
        if step.dones[env_index]:
            for k in range(step.observations.shape[1]):
                step.terminal_observations[env_index, k] = step.next_observations[env_index, k]
            kernels.reset_cart(config, cart, rng)
            kernels.reset_observation(step.next_observations[env_index], cart.observation)


@kernel
def store_transitions(context: TrainingContext) -> None:
    """Store (s, a, r, s') in the replay buffer, and advance the observations, the counters and epsilon."""
    replay_buffer = context.learner.replay_buffer
    step = context.step
    hyperparameters = context.hyperparameters[0]
    counters = context.counters[0]
    env_count = len(step.actions)
    counters.progress_remaining = 1 - counters.timesteps / hyperparameters.total_timesteps
    counters.epsilon = interpolate_schedule(hyperparameters.epsilon_schedule, counters.progress_remaining)
    for env_index in range(env_count):
        index = counters.stored_rows * env_count % len(replay_buffer.rewards) + env_index
        done = step.dones[env_index]
        for k in range(step.observations.shape[1]):
            replay_buffer.observations[index, k] = step.observations[env_index, k]
            step.observations[env_index, k] = step.next_observations[env_index, k]
            next_value = step.terminal_observations[env_index, k] if done else step.next_observations[env_index, k]
            replay_buffer.next_observations[index, k] = next_value
        replay_buffer.actions[index] = step.actions[env_index]
        replay_buffer.rewards[index] = step.rewards[env_index]
        replay_buffer.dones[index] = done
        replay_buffer.timeouts[index] = step.timeouts[env_index]
        record_step(context, index, step.rewards[env_index], done)
    counters.stored_rows += 1
    counters.vec_steps += 1
    context.loop_state[0].rollout_steps += 1


@kernel
def update_target_network(learner: Learner, tau: float) -> None:
    """Set target = (1 - tau) target + tau online (a Polyak update). tau = 1 is the slide's copy."""
    weights = learner.network.weights
    target_weights = learner.target_weights
    online_factor = np.float32(tau)
    target_factor = np.float32(1 - tau)
    for i in range(weights.size):
        target_weights[i] = target_factor * target_weights[i] + online_factor * weights[i]


@kernel
def record_step(context: TrainingContext, replay_index: int, reward: float, done: bool) -> None:
    """Append a step, and its episode if `done`, to the step buffer, from which Python writes the logs."""
    step_buffer = context.step_buffer
    counters = context.counters[0]
    loop_state = context.loop_state[0]
    step_buffer.replay_indices[loop_state.buffered_steps] = replay_index
    step_buffer.rewards[loop_state.buffered_steps] = reward
    if done:
        episode = step_buffer.episodes[loop_state.finished_episodes]
        episode.last_step_index = loop_state.buffered_steps
        episode.timesteps = counters.timesteps
        episode.update_count = counters.update_count
        episode.epsilon = counters.epsilon
        episode.loss = loop_state.loss
        episode.learning_rate = loop_state.learning_rate
        loop_state.finished_episodes += 1
        loop_state.rollout_episodes += 1
    loop_state.buffered_steps += 1


@kernel
def store_rewards(context: TrainingContext) -> None:
    """Copy the rewards that Python has just computed from the step buffer to the replay buffer."""
    step_buffer = context.step_buffer
    loop_state = context.loop_state[0]
    for index in range(loop_state.rewarded_steps, loop_state.buffered_steps):
        context.learner.replay_buffer.rewards[step_buffer.replay_indices[index]] = step_buffer.rewards[index]
    loop_state.rewarded_steps = loop_state.buffered_steps


@kernel
def is_rollout_complete(context: TrainingContext) -> bool:
    """Return whether train_freq steps or episodes have been collected in the current rollout."""
    hyperparameters = context.hyperparameters[0]
    loop_state = context.loop_state[0]
    collected = loop_state.rollout_episodes if hyperparameters.train_freq_in_episodes else loop_state.rollout_steps
    return collected >= hyperparameters.train_freq


@kernel
def count_gradient_steps(context: TrainingContext) -> int:
    """Return the number of updates after this rollout. gradient_steps = -1 means one per transition."""
    hyperparameters = context.hyperparameters[0]
    if context.counters[0].timesteps <= hyperparameters.learning_starts:
        return 0
    transition_count = context.loop_state[0].rollout_steps * len(context.step.actions)
    return hyperparameters.gradient_steps if hyperparameters.gradient_steps >= 0 else transition_count
