"""The engines that step the envs: inside the compiled loop ("compiled"), or in Python ("hybrid").

With compiled envs, the loop requests rewards only when it has sampled a transition that has none. Python then calls
the reward function for every step since the last request. `eligibility.py` has verified that the function is pure,
so the deferred call returns the same value.
"""

import math
import time
from array import array

import numpy as np
from numpy.random import Generator
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from polelab.errors import LabError
from polelab.fastdqn.eligibility import get_schedule_parameters
from polelab.fastdqn.engine import Engine, ExitReason, FinishedEpisode
from polelab.fastdqn.kernels import state
from polelab.fastdqn.torch_dqn import TorchDQN
from polelab.plant.kernels import create_carts
from polelab.plant.reward import bind_force_argument, compute_rewards, is_plus_one
from polelab.sb3.callback import EpisodeCallback
from polelab.sb3.env_inspection import EnvStack, VecStepResult, make_step_function


class CompiledEngine(Engine):
    """Simulate the envs in `stacks` inside the compiled loop, and write their state back afterwards."""

    def __init__(
        self,
        model: TorchDQN,
        rng: Generator,
        stacks: list[EnvStack],
        episode_callback: EpisodeCallback | None,
        log_interval: int | None,
    ) -> None:
        super().__init__(model, rng, episode_callback, log_interval)
        self.stacks = stacks
        self.reward_function = bind_force_argument(stacks[0].reward, stacks[0].config)
        self.config = stacks[0].config
        self.env_rng = stacks[0].cart.np_random
        self.carts = create_carts(len(stacks))
        for env_index, stack in enumerate(stacks):
            self._read_env(env_index, stack)
        self.initial_episode_lengths = list(self.episode_lengths)  # Monitor.total_steps already includes these
        self.has_custom_reward = not is_plus_one(self.reward_function)
        self.step.rewards[:] = math.nan if self.has_custom_reward else 1.0
        # Memory views yield Python numbers, with less overhead than NumPy arrays.
        columns = *self.step_buffer.states, self.step_buffer.actions, self.step_buffer.terminated
        self.argument_views = [column.data for column in columns]
        self.reward_view = self.step_buffer.rewards.data
        self.rewarded_steps = 0  # buffered steps whose rewards have been computed
        self.has_reward_failed = False
        self.handlers[state.REWARD_REQUEST] = self.compute_pending_rewards

    def compute_pending_rewards(self) -> None:
        """Call the reward function for the buffered steps that have no reward yet."""
        start = self.rewarded_steps
        end = int(self.loop_state["buffered_steps"])
        try:
            rewards = compute_rewards(self.reward_function, [view[start:end] for view in self.argument_views])
        except LabError:
            self.has_reward_failed = True
            raise
        self.reward_view[start:end] = memoryview(array("d", rewards))  # type: ignore[assignment]
        self.rewarded_steps = end

    def flush_step_buffer(self) -> None:
        """Store the pending rewards in the replay buffer, then flush."""
        if self.has_custom_reward:
            if not self.has_reward_failed:
                self.compute_pending_rewards()
            indices = self.step_buffer.replay_indices[: self.rewarded_steps]
            self.views.learner.replay_buffer.rewards[indices] = self.step_buffer.rewards[: self.rewarded_steps]
        self.rewarded_steps = 0
        self.loop_state["rewarded_steps"] = 0
        super().flush_step_buffer()

    def finalize_training(self) -> None:
        """Leave the model and the envs in the state that SB3 would, also after an exception."""
        try:
            if self.has_custom_reward and not self.has_reward_failed:
                self.compute_pending_rewards()
        finally:
            if self.has_reward_failed:
                self._drop_unrewarded_steps()
            super().finalize_training()
            self._write_envs()

    def _drop_unrewarded_steps(self) -> None:
        """Drop the transitions that have no reward from the replay buffer, after the reward function raised."""
        counters = self.counters[0]
        replay_buffer = self.views.replay_buffer
        dropped_rows = (self.loop_state["buffered_steps"] - self.rewarded_steps) // len(self.stacks)
        counters["stored_rows"] = max(0, counters["stored_rows"] % replay_buffer.buffer_size - dropped_rows)
        replay_buffer.rewards[counters["stored_rows"] :] = 0
        last_step_indices = self.step_buffer.episodes["last_step_index"][: self.loop_state["finished_episodes"]]
        self.loop_state["finished_episodes"] = (last_step_indices < self.rewarded_steps).sum()
        self.loop_state["buffered_steps"] = self.rewarded_steps

    def write_model(self) -> None:
        """Update the model from the loop, including its last observations."""
        super().write_model()
        replay_buffer = self.views.replay_buffer
        self.model._last_obs = self.step.observations.copy()
        self.model._last_original_obs = replay_buffer.observations[replay_buffer.pos - 1].copy()

    def update_monitors(self, episodes: list[FinishedEpisode]) -> None:
        """Add `episodes` to the Monitor wrappers and to the model's episode info buffer."""
        for episode in episodes:
            stack = self.stacks[episode.env_index]
            monitor = stack.monitor
            if not monitor:
                continue
            elapsed_s = time.time() - monitor.t_start
            episode_return = episode.episode_return if stack.monitor_records_reward else float(episode.length)
            monitor.total_steps += episode.length
            monitor.episode_returns.append(episode_return)
            monitor.episode_lengths.append(episode.length)
            monitor.episode_times.append(elapsed_s)
            info = {"r": round(episode_return, 6), "l": episode.length, "t": round(elapsed_s, 6)}
            if monitor.results_writer:
                monitor.results_writer.write_row(info)
            self.model._update_info_buffer([{"episode": info}])

    def _read_env(self, env_index: int, stack: EnvStack) -> None:
        """Copy the state of an env and its wrappers to the cart at `env_index`."""
        cart = self.carts[env_index]
        cart["state"] = stack.cart.state
        cart["sampled_disturbance"] = stack.wrapper.sampled_disturbance if stack.wrapper else stack.config.lows
        if stack.monitor:
            cart["length"] = len(stack.monitor.rewards)
            self.episode_returns[env_index] = sum(stack.monitor.rewards)
        if stack.time_limits:
            cart["length"] = stack.time_limits[0]._elapsed_steps
        if stack.wrapper:
            cart["length"] = stack.wrapper.episode_length
            cart["action_buffer"] = stack.wrapper.action_buffer
            stack.wrapper.record_parameters()
        self.episode_lengths[env_index] = int(cart["length"])

    def _write_envs(self) -> None:
        """Copy the state of each cart back to its env and wrappers."""
        vars(self.model.env)["buf_obs"][None][:] = self.step.observations
        for env_index, (cart, stack) in enumerate(zip(self.carts, self.stacks, strict=True)):
            length = int(cart["length"])
            stack.cart.state = cart["state"].copy()
            for time_limit in stack.time_limits:
                time_limit._elapsed_steps = length  # type: ignore[assignment]
            if stack.wrapper:
                stack.wrapper.episode_length = length
                stack.wrapper.action_buffer = cart["action_buffer"].tolist()
                stack.wrapper.sampled_disturbance[:] = cart["sampled_disturbance"]
                stack.wrapper.last_observation[:] = self.step.observations[env_index]
                stack.wrapper.last_state = tuple(cart["state"].tolist())
                stack.wrapper.refresh_config()
            if stack.monitor:  # Monitor uses only the length and the sum of its reward list
                mean_reward = self.episode_returns[env_index] / max(length, 1) if stack.monitor_records_reward else 1.0
                stack.monitor.rewards = [mean_reward] * length
                stack.monitor.total_steps += length - self.initial_episode_lengths[env_index]


class HybridEngine(Engine):
    """Step any env in Python. The only supported callback is an EpisodeCallback."""

    def __init__(
        self, model: TorchDQN, rng: Generator, episode_callback: EpisodeCallback | None, log_interval: int | None
    ) -> None:
        super().__init__(model, rng, episode_callback, log_interval)
        self.step_function = make_step_function(model.env)
        self.next_observations = self.step.next_observations.reshape(model._last_obs.shape)  # a view
        self.has_episode_ended = False
        self.handlers[state.STEP_REQUEST] = self.step_envs

    def step_envs(self) -> ExitReason | None:
        """Step the envs with the actions that the loop has selected."""
        if self.has_episode_ended:
            self.flush_step_buffer()
        self.write_counters()  # a reward function or a wrapper may read the model's counters
        self.model.num_timesteps -= self.model.n_envs  # SB3 counts a step only after the envs have taken it
        result = self.step_function(self.step.actions.copy())
        self.model.num_timesteps += self.model.n_envs
        self.write_step_result(result)
        return None

    def write_step_result(self, result: VecStepResult) -> None:
        """Copy `result` to the loop's current step, and update the model's last observations and episode infos."""
        model = self.model
        step = self.step
        observations, rewards, dones, infos = result
        self.next_observations[...] = observations
        step.rewards[...] = rewards
        step.dones[...] = dones
        for env_index, info in enumerate(infos):
            step.timeouts[env_index] = info.get("TimeLimit.truncated", False)
            if dones[env_index]:
                terminal_observation = info.get("terminal_observation")
                if terminal_observation is None:
                    terminal_observation = observations[env_index]
                step.terminal_observations[env_index] = np.ravel(terminal_observation)
                self.has_episode_ended = True
            if dones[env_index] or "episode" in info:
                model._update_info_buffer([info], dones[env_index : env_index + 1])
        model._last_original_obs = model._last_obs
        model._last_obs = observations

    def flush_step_buffer(self) -> None:
        """Flush, and clear `has_episode_ended`."""
        self.has_episode_ended = False
        super().flush_step_buffer()


class CallbackEngine(HybridEngine):
    """A hybrid engine for any SB3 callback. It updates the model before each callback call and rereads it after."""

    has_callbacks = True

    def __init__(self, model: TorchDQN, rng: Generator, callback: BaseCallback, log_interval: int | None) -> None:
        super().__init__(model, rng, None, log_interval)
        self.callback = callback
        self.has_rollout_hooks = _overrides_rollout_hooks(callback)
        self.handlers[state.ROLLOUT_START_REQUEST] = self.start_rollout
        self.callback_locals = {  # callbacks look these up by SB3's names
            "self": model,
            "env": model.env,
            "callback": callback,
            "train_freq": model.train_freq,
            "replay_buffer": model.replay_buffer,
            "learning_starts": model.learning_starts,
            "action_noise": None,
            "log_interval": log_interval,
            "continue_training": True,
        }

    def _sync_model(self) -> None:
        if self.has_episode_ended:
            self.flush_step_buffer()
        self.write_model()

    def start_rollout(self) -> None:
        """Call the callback's `on_rollout_start`."""
        if not self.has_rollout_hooks:
            return
        self._sync_model()
        self.callback.on_rollout_start()
        self.read_model()
        self.step.observations[...] = self.model._last_obs.reshape(self.step.observations.shape)

    def step_envs(self) -> ExitReason | None:
        """Step the envs and call the callback's `on_step`. Return STOPPED if that returns False."""
        model = self.model
        actions = self.step.actions.copy()
        self.unstored_steps = model.n_envs
        self._sync_model()
        model.num_timesteps -= model.n_envs  # SB3 counts a step only after the envs have taken it
        result: VecStepResult = self.step_function(actions)
        model.num_timesteps += model.n_envs

        rollout_steps, rollout_episodes, *_ = self.loop_state_array.item()
        self.callback_locals.update(zip(("new_obs", "rewards", "dones", "infos"), result, strict=True))
        self.callback_locals.update(actions=actions, buffer_actions=actions)
        self.callback_locals.update(num_collected_steps=rollout_steps + 1, num_collected_episodes=rollout_episodes)
        self.callback.update_locals(self.callback_locals)
        continue_training = self.callback.on_step()

        if continue_training and not get_schedule_parameters(model.exploration_schedule):
            epsilon = model.exploration_schedule(1 - model.num_timesteps / model._total_timesteps)
            self.custom_epsilon = epsilon, epsilon, 1.0
        self.read_model()
        if not continue_training:
            return ExitReason.STOPPED
        self.step.actions[...] = actions
        self.unstored_steps = 0
        self.write_step_result(result)
        return None

    def end_rollout(self) -> ExitReason | None:
        """Call the callback's `on_rollout_end`. Return MODEL_CHANGED if the tensor views are no longer valid."""
        if self.has_rollout_hooks:
            self._sync_model()
            self.callback.on_rollout_end()
            self.read_model()
        return super().end_rollout() if self.views.is_valid() else ExitReason.MODEL_CHANGED


def _overrides_rollout_hooks(callback: BaseCallback) -> bool:
    """Return whether `callback` overrides a rollout start or end hook. Most callbacks do not."""
    if type(callback) is CallbackList:
        return any(map(_overrides_rollout_hooks, callback.callbacks))
    names = ("on_rollout_start", "_on_rollout_start", "on_rollout_end", "_on_rollout_end")
    methods = (getattr(getattr(callback, name), "__func__", None) for name in names)
    return list(methods) != [getattr(BaseCallback, name) for name in names]
