"""The training log of a script's own loop around a torch module."""

import math
from typing import Any

import torch

from polelab.errors import LabError
from polelab.evaluation.evaluator import Evaluator
from polelab.lab.logger import TrainingLogger
from polelab.runs.history import compute_evaluation_interval, compute_growing_interval
from polelab.runs.module_adapter import ModuleAdapter
from polelab.validation import raise_invalid_value

_RECORD_STEP_USAGE = "After each env.step(), write: log.record_step(reward, terminated or truncated)"


def _to_float(name: str, value: Any) -> float:
    """Return the number or one-element tensor `value` of the parameter `name` as a float, or NaN for None."""
    if value is None:
        return math.nan
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except TypeError, ValueError, RuntimeError:
        raise_invalid_value(name, value, "give log.record_step() one number for it.")


class ModuleLogger(TrainingLogger):
    """The `log` that `run.training` yields for a torch module.

    Without `total_steps`, or beyond it, the evaluations follow `compute_growing_interval`. Before `total_steps`, that
    schedule only takes snapshots, which are evaluated if the loop ends early.
    """

    adapter: ModuleAdapter
    _last_epsilon: Any = None
    _last_loss: Any = None

    def start_training(self, step_count: int | None) -> None:
        self._step_count = step_count
        self._start_step = self.model.num_timesteps
        self._wrapper = self.adapter.get_wrapper()
        self._initial_episode_length = self._wrapper.episode_length
        self._has_missed_done = False
        self._snapshots: list[tuple[int, Evaluator]] = []  # (step, snapshot)
        super().start_training(step_count)

    def _is_before_total(self) -> bool:
        return self.steps < (self.total_steps or 0)

    def _schedule_evaluation(self) -> None:
        if self._is_before_total():
            super()._schedule_evaluation()
        else:
            self.next_flush_step = self._find_next_multiple(compute_growing_interval(self.steps))
            self.next_interval_step = self.next_flush_step

    def _take_snapshot_if_due(self) -> None:
        """Take a snapshot at each step of the growing schedule, while that is denser than the periodic one."""
        interval = compute_growing_interval(self.steps)
        if self.steps % interval or self.steps == self._last_evaluation_step or not self._is_before_total():
            return
        if interval < compute_evaluation_interval(self.total_steps or 0):
            self._snapshots.append((self.steps, self.adapter.create_evaluator()))

    def _has_env_stepped(self) -> bool:
        """Return True if the env has begun an episode in this run, or has continued an earlier one."""
        wrapper = self._wrapper
        return bool(wrapper.parameter_ranges.ranges) or wrapper.episode_length > self._initial_episode_length

    def record_step(self, reward: float, done: bool, epsilon: float | None = None, loss: Any = None) -> None:
        """Record one `env.step`, and evaluate the module if that is due.

        Args:
            reward: The reward of this step.
            done: `terminated or truncated`.
            epsilon: The current exploration rate. None keeps the previous value.
            loss: The loss of the latest update, as a number or a tensor. None keeps the previous value.
        """
        reward = _to_float("reward", reward)
        if not self.model.num_timesteps and not self._has_env_stepped():
            raise LabError(
                "log.record_step() was called, but the env given to run.training(env=...) was never stepped. "
                "The run would record a plant that did not run. Call reset() and step() on that same env.",
                code="env_not_stepped",
                parameter="env",
            )
        self.model.num_timesteps += 1
        self.episode_lengths[0] += 1
        self.episode_returns[0] += reward
        self.max_abs_reward = max(self.max_abs_reward, abs(reward))
        if epsilon is not None:
            self._last_epsilon = epsilon
        if loss is not None:
            self._last_loss = loss
        if done:
            self._finish_episode()
        elif self._has_env_restarted():
            self._has_missed_done = True
        if done or self.model.num_timesteps >= self.next_interval_step:
            self.on_rollout_boundary()
        self._take_snapshot_if_due()

    def _has_env_restarted(self) -> bool:
        """Return True if the env was reset within the recorded episode."""
        recorded_length = min(self.episode_lengths[0], self.model.num_timesteps - self._start_step)
        return recorded_length > self._wrapper.episode_length + 1  # an autoreset wrapper takes one step to reset

    def _finish_episode(self) -> None:
        epsilon = _to_float("epsilon", self._last_epsilon)
        loss = _to_float("loss", self._last_loss)
        self.on_episode(self.model.num_timesteps, self.episode_lengths[0], self.episode_returns[0], epsilon, loss)
        self.episode_lengths[0] = 0
        self.episode_returns[0] = 0.0

    def finish_training(self) -> None:
        """Run the last evaluation and finalize the metadata. Raise LabError if the loop never called `record_step`."""
        expects_steps = self._has_env_stepped() if self._step_count is None else self._step_count > 0
        if expects_steps and self.model.num_timesteps == self._start_step:
            raise LabError(
                f"The loop never called log.record_step(), so there is no training log. {_RECORD_STEP_USAGE}",
                code="missing_record_step",
            )
        self.on_pause()  # otherwise the steps of an unfinished episode would count as unlogged
        snapshots, self._snapshots = self._snapshots, []
        if self._is_before_total():
            for steps, evaluator in snapshots:
                if steps < self.steps:  # the base class evaluates the last step
                    self._run_or_defer_evaluation(steps, evaluator)
        super().finish_training()

    def list_warnings(self) -> list[str]:
        warnings = []
        if self._step_count is not None and self._is_before_total():
            warnings.append(
                f"The loop ended after {self.steps:,} calls of log.record_step(), before total_steps = "
                f"{self.total_steps:,}. If it loops by episodes, leave out total_steps. "
                "Call record_step() once for each step, not once for each episode."
            )
        lengths = self.adapter.history.build_train_table()["length"]
        if self._has_missed_done:
            warnings.append(
                "The env was reset, but log.record_step() did not get done=True, so train.csv misses the ends of "
                f"episodes. {_RECORD_STEP_USAGE}"
            )
        elif len(lengths) > 1 and lengths.max() == 1:
            warnings.append(f"Every call of log.record_step() had done=True. {_RECORD_STEP_USAGE}")
        return warnings
