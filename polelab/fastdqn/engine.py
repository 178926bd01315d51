"""Run the compiled loop, handle its requests, and keep the SB3 model's state synchronized with it."""

import enum
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.utils import update_learning_rate

from polelab import jit
from polelab.fastdqn.eligibility import ScheduleParameters, get_schedule_parameters
from polelab.fastdqn.kernels import loop, state
from polelab.fastdqn.kernels.struct_pointer import PinnedStruct
from polelab.fastdqn.tensor_views import TensorViews
from polelab.fastdqn.torch_dqn import TorchDQN
from polelab.plant.kernels import create_carts
from polelab.plant.parameters import Disturbance, Plant, Starts, build_simulation_config
from polelab.sb3.callback import EpisodeCallback

STEP_BUFFER_CAPACITY = 8_192
_PLACEHOLDER_CONFIG = build_simulation_config(Plant(), Starts(), Disturbance(), 0)  # for when Python steps the envs


class ExitReason(enum.Enum):
    """Why `Engine.run_loop` returned."""

    FINISHED = enum.auto()
    STOPPED = enum.auto()  # by a callback
    MODEL_CHANGED = enum.auto()  # by a callback; the caller must still run this rollout's updates


class FinishedEpisode(NamedTuple):
    """A training episode, with the loop's counters at its end."""

    env_index: int
    length: int
    episode_return: float
    timesteps: int
    epsilon: float
    loss: float
    learning_rate: float
    update_count: int


class Engine:
    """The base class of the engines in `backends.py`, which add request handlers for stepping the envs.

    SB3's `_setup_learn` must have run.

    Args:
        model: The model to train.
        rng: The generator for exploration and for sampling batches.
        episode_callback: Notified of finished episodes and of pauses.
        log_interval: The number of episodes between dumps of SB3's logger.
    """

    has_callbacks = False
    unstored_steps = 0  # steps that are counted already, but are not yet in the replay buffer

    def __init__(
        self, model: TorchDQN, rng: Generator, episode_callback: EpisodeCallback | None, log_interval: int | None
    ) -> None:
        env_count = model.n_envs
        self.model = model
        self.episode_callback = episode_callback
        self.log_interval = log_interval
        self.views = TensorViews(model)

        # Shared with the compiled loop.
        self.hyperparameters = np.zeros(1, state.HYPERPARAMETER_DTYPE)
        self.counters = np.zeros(1, state.COUNTER_DTYPE)
        self.loop_state_array = np.zeros(1, state.LOOP_STATE_DTYPE)
        self.loop_state = self.loop_state_array[0]
        self.loop_state["loss"] = math.nan
        self.step = state.create_vec_step(env_count, self.views.learner.replay_buffer.observations.shape[1])
        self.step_buffer = state.create_step_buffer(math.ceil(STEP_BUFFER_CAPACITY / env_count) * env_count)
        self.config = _PLACEHOLDER_CONFIG
        self.carts = create_carts(0)
        self.rng = rng
        self.env_rng = rng

        # Of each env's current episode.
        self.episode_lengths = episode_callback.episode_lengths if episode_callback else [0] * env_count
        self.episode_returns = episode_callback.episode_returns if episode_callback else [0.0] * env_count

        # The latest value of each custom schedule, as a constant schedule.
        self.custom_epsilon: ScheduleParameters = (0.0, 0.0, 1.0)
        self.custom_learning_rate: ScheduleParameters = (0.0, 0.0, 1.0)

        self._last_hyperparameters: tuple[object, ...] = ()
        self.logged_timesteps = model.num_timesteps
        self.logged_update_count = model._n_updates
        self.handlers: dict[int, Callable[[], ExitReason | None]] = {
            state.PAUSE_REQUEST: self.handle_pause,
            state.ROLLOUT_END_REQUEST: self.end_rollout,
        }

    def run_loop(self) -> ExitReason:
        """Run the compiled loop until it finishes or a handler returns an ExitReason. An engine runs only once."""
        self.read_model()
        self.step.observations[:] = self.model._last_obs.reshape(self.step.observations.shape)
        callback = self.episode_callback
        self.loop_state["pause_timestep"] = callback.next_interval_step if callback else math.inf
        context = loop.TrainingContext(
            learner=self.views.learner,
            hyperparameters=self.hyperparameters,
            counters=self.counters,
            loop_state=self.loop_state_array,
            step=self.step,
            step_buffer=self.step_buffer,
            config=self.config,
            carts=self.carts,
            agent_bit_generator=jit.get_bit_generator_address(self.rng.bit_generator),
            env_bit_generator=jit.get_bit_generator_address(self.env_rng.bit_generator),
        )
        pinned_context = PinnedStruct(context)  # this reference must outlive the loop
        try:
            for request in jit.CompiledFunction(loop.train_dqn)(pinned_context):
                exit_reason = self.handlers[request]()
                if exit_reason:
                    return exit_reason
            return ExitReason.FINISHED
        finally:
            try:
                self.finalize_training()
            finally:
                self.views.release_tensors()
                self.handlers.clear()  # a reference cycle through them would keep the replay buffer alive

    def finalize_training(self) -> None:
        """Leave the model in the state that SB3 would, also after an exception."""
        self.flush_step_buffer()
        self.write_model()

    def handle_pause(self) -> None:
        """Update the logs and the model, and notify the episode callback."""
        callback = self.episode_callback
        is_rollout_boundary = self.loop_state["is_rollout_boundary"]
        if callback and is_rollout_boundary and self.counters[0]["timesteps"] < callback.next_flush_step:
            self.write_counters()  # a flush would split the sum of an episode's rewards, and change its rounding
        else:
            self.flush_step_buffer()
            self.write_model()
            self.loop_state["operation_count"] = 0
        if callback and is_rollout_boundary:
            callback.on_rollout_boundary()
            self.loop_state["pause_timestep"] = callback.next_interval_step
            self.loop_state["is_rollout_boundary"] = False
        elif callback:
            callback.on_pause()

    def end_rollout(self) -> ExitReason | None:
        """Evaluate a custom learning rate schedule exactly when SB3 would: before a rollout's updates."""
        model = self.model
        timesteps, *_, progress_remaining = self.counters.item()
        will_update = timesteps > model.learning_starts and model.gradient_steps != 0
        if will_update and not get_schedule_parameters(model.lr_schedule):
            learning_rate = model.lr_schedule(progress_remaining)
            self.custom_learning_rate = learning_rate, learning_rate, 1.0
            self.hyperparameters["lr_schedule"] = self.custom_learning_rate
        return None

    def read_model(self) -> None:
        """Copy the model's hyperparameters and counters to the loop. A callback may have changed any of them.

        With callbacks this runs on every step, so each row is written as one tuple, in the order of its dtype.
        """
        model = self.model
        replay_buffer = self.views.replay_buffer
        adam_options = self.views.optimizer.param_groups[0]
        frequency, unit = model.train_freq
        lr_schedule = get_schedule_parameters(model.lr_schedule)
        hyperparameters = (
            model._total_timesteps,
            model.learning_starts,
            frequency,
            unit is TrainFrequencyUnit.EPISODE,
            model.gradient_steps,
            max(model.target_update_interval // model.n_envs, 1),
            model.tau,
            get_schedule_parameters(model.exploration_schedule) or self.custom_epsilon,
            lr_schedule or self.custom_learning_rate,
            getattr(replay_buffer, "gamma", model.gamma),  # an n-step buffer has a separate gamma
            model.double,
            model.loss == "squared",
            model.max_grad_norm,
            *adam_options["betas"],
            adam_options["eps"],
            self.has_callbacks,
            not lr_schedule,  # has_custom_lr_schedule
        )
        if hyperparameters != self._last_hyperparameters:  # comparing is faster than writing
            self.hyperparameters[0] = hyperparameters
            self._last_hyperparameters = hyperparameters
        self.counters[0] = (
            model.num_timesteps,
            model._n_calls,
            model._n_updates,
            self.views.adam_steps,
            replay_buffer.pos + replay_buffer.full * replay_buffer.buffer_size,  # stored_rows
            model.exploration_rate,
            model._current_progress_remaining,
        )

    def write_counters(self) -> None:
        """Copy the loop's counters to the model and its replay buffer."""
        model = self.model
        replay_buffer = self.views.replay_buffer
        # This can run on every step, and one item() call is faster than reading each field by name.
        timesteps, vec_steps, update_count, _, stored_rows, epsilon, progress_remaining = self.counters.item()
        model.num_timesteps = timesteps
        model._n_calls = vec_steps
        model._n_updates = update_count
        model.exploration_rate = epsilon
        model._current_progress_remaining = progress_remaining
        replay_buffer.pos = stored_rows % replay_buffer.buffer_size
        replay_buffer.full = stored_rows >= replay_buffer.buffer_size

    def write_model(self) -> None:
        """Update the model's counters, optimizer and logger from the loop."""
        self.write_counters()
        timesteps, _, update_count, adam_steps, _, epsilon, _ = self.counters.item()
        loss, learning_rate = self.loop_state_array.item()[2:4]
        if adam_steps > self.views.adam_steps:
            self.views.adam_steps = adam_steps
            update_learning_rate(self.views.optimizer, learning_rate)
        self._record_metrics(timesteps - self.unstored_steps, epsilon, loss, learning_rate, update_count)

    def _record_metrics(
        self, timesteps: int, epsilon: float, loss: float, learning_rate: float, update_count: int
    ) -> None:
        """Record in SB3's logger the metrics that have changed since the last call."""
        logger = self.model.logger
        if timesteps > self.logged_timesteps:
            logger.record("rollout/exploration_rate", epsilon)
        if update_count > self.logged_update_count:
            logger.record("train/learning_rate", learning_rate)
            logger.record("train/n_updates", update_count, exclude="tensorboard")
            logger.record("train/loss", loss)
        self.logged_timesteps = timesteps
        self.logged_update_count = update_count

    def flush_step_buffer(self) -> None:
        """Add the buffered rewards to their episodes, report the finished episodes, and empty the step buffer."""
        env_count = self.model.n_envs
        rewards = self.step_buffer.rewards[: self.loop_state["buffered_steps"]]
        next_indices = list(range(env_count))  # of each env's first step that has not been added

        def accumulate_rewards(env_index: int, end_index: int) -> None:
            env_rewards = rewards[next_indices[env_index] : end_index : env_count]
            self.episode_lengths[env_index] += len(env_rewards)
            self.episode_returns[env_index] += float(np.add.reduce(env_rewards))
            next_indices[env_index] += len(env_rewards) * env_count

        episodes = []
        for last_step_index, *counters in self.step_buffer.episodes[: self.loop_state["finished_episodes"]].tolist():
            env_index = last_step_index % env_count
            accumulate_rewards(env_index, last_step_index + 1)
            episodes.append(
                FinishedEpisode(env_index, self.episode_lengths[env_index], self.episode_returns[env_index], *counters)
            )
            self.episode_lengths[env_index] = 0
            self.episode_returns[env_index] = 0.0
        for env_index in range(env_count):
            accumulate_rewards(env_index, len(rewards))
        self.loop_state["buffered_steps"] = 0
        self.loop_state["finished_episodes"] = 0
        if self.episode_callback:
            self.episode_callback.max_abs_reward = np.abs(rewards).max(initial=self.episode_callback.max_abs_reward)
        self._report_episodes(episodes)

    def _report_episodes(self, episodes: list[FinishedEpisode]) -> None:
        """Notify the monitors, the logger and the episode callback, with num_timesteps as at each episode's end."""
        model = self.model
        interval = self.log_interval
        current_timesteps = model.num_timesteps
        # Without an output format, a dump only clears the logger, so the last dump is sufficient.
        dump_threshold = 0 if model.logger.output_formats else model._episode_num + len(episodes)
        for timesteps, group in itertools.groupby(episodes, key=lambda episode: episode.timesteps):
            model.num_timesteps = timesteps
            simultaneous_episodes = list(group)
            self.update_monitors(simultaneous_episodes)
            for episode in simultaneous_episodes:
                model._episode_num += 1
                if interval and model._episode_num % interval == 0 and model._episode_num + interval > dump_threshold:
                    self._record_metrics(
                        timesteps, episode.epsilon, episode.loss, episode.learning_rate, episode.update_count
                    )
                    model.dump_logs()
                if self.episode_callback:
                    self.episode_callback.on_episode(
                        timesteps, episode.length, episode.episode_return, episode.epsilon, episode.loss
                    )
        model.num_timesteps = current_timesteps

    def update_monitors(self, episodes: list[FinishedEpisode]) -> None:
        """Add `episodes` to the Monitor wrappers. Only an engine that bypasses `env.step` needs to override this."""
