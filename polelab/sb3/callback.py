"""A training callback that works on every engine, including the compiled one."""

import math
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback


def wrap_function_callbacks(callback: Any) -> Any:
    """Wrap each function in a callback list in ConvertCallback. SB3 accepts a function alone, but not in a list."""
    if not isinstance(callback, list):
        return callback
    return [item if isinstance(item, BaseCallback) else ConvertCallback(item) for item in callback]


class EpisodeCallback(BaseCallback):
    """An SB3 callback that does not require a call on each step.

    Subclasses override `on_start`, `on_episode`, `on_interval` and `on_pause`. On SB3's loop, or together with other
    callbacks, SB3's callback events invoke these hooks. Otherwise the compiled loop invokes them when it pauses.
    """

    model: Any  # an SB3 algorithm or a QTable
    next_interval_step: float = math.inf  # `on_interval` is called once `num_timesteps` reaches this
    next_flush_step: float = 0  # before this timestep, the compiled loop may postpone `on_episode` past `on_interval`

    def __init__(self) -> None:
        super().__init__()
        self.episode_lengths: list[int] = []  # of the current episode in each env
        self.episode_returns: list[float] = []
        self.max_abs_reward = 0.0  # over all steps
        self._loss = math.nan

    def on_start(self, step_count: int | None) -> None:
        """Handle the start of a `learn()` call of `step_count` steps, or None if that is unknown."""

    def on_episode(self, step: int, length: int, episode_return: float, epsilon: float, loss: float) -> None:
        """Handle a training episode that ended at timestep `step`. `epsilon` and `loss` are NaN if unavailable."""

    def on_interval(self) -> None:
        """Handle the model reaching `next_interval_step`. An override must advance that attribute."""

    def on_pause(self) -> None:
        """Handle a pause between rollouts. These are frequent, so a progress display can update here."""

    def start_training(self, step_count: int | None) -> None:
        """Reset the episode counters if the envs were reset, and call `on_start`."""
        env_count = getattr(self.model, "n_envs", 1)
        if len(self.episode_lengths) != env_count or not self.model.num_timesteps:  # the envs were reset
            self.episode_lengths = [0] * env_count
            self.episode_returns = [0.0] * env_count
        self.on_start(step_count)

    def on_rollout_boundary(self) -> None:
        """Call `on_interval` if it is due, and then `on_pause`."""
        if self.model.num_timesteps >= self.next_interval_step:
            self.on_interval()
        self.on_pause()

    def _on_training_start(self) -> None:
        self.start_training(self.model._total_timesteps - self.model.num_timesteps)

    def _on_step(self) -> bool:
        outcomes = zip(self.locals["rewards"].tolist(), self.locals["dones"].tolist(), strict=True)
        for index, (reward, done) in enumerate(outcomes):
            self.episode_lengths[index] += 1
            self.episode_returns[index] += reward
            self.max_abs_reward = max(self.max_abs_reward, abs(reward))
            if done:
                epsilon = getattr(self.model, "exploration_rate", math.nan)
                length = self.episode_lengths[index]
                self.on_episode(self.num_timesteps, length, self.episode_returns[index], epsilon, self._loss)
                self.episode_lengths[index] = 0
                self.episode_returns[index] = 0.0
        return True

    def _on_rollout_start(self) -> None:
        logged = self.logger.name_to_value
        self._loss = logged.get("train/loss", logged.get("train/value_loss", self._loss))
        self.on_rollout_boundary()

    def _on_training_end(self) -> None:
        self.on_rollout_boundary()
        self.locals = {}  # a reference cycle through it would keep the replay buffer alive
