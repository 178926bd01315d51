"""The training callback: records metadata and history, runs evaluations, saves checkpoints and prints progress."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polelab import global_rng
from polelab.display.tables import format_number
from polelab.errors import LabError
from polelab.evaluation.evaluator import Evaluator
from polelab.lab.console import ENGINE_NAMES, format_duration
from polelab.runs import writer
from polelab.runs.adapter import ModelAdapter
from polelab.runs.history import DEFAULT_GAMMA, EARLY_EVALUATION_COUNT, EvaluationResult, compute_evaluation_interval
from polelab.runs.metadata import RunMetadata
from polelab.runs.warm_start import read_parent
from polelab.sb3.callback import EpisodeCallback

CHECKPOINT_INTERVAL_S = 5.0  # the minimum interval between writes of best/ during training
_STATUS_INTERVAL_S = 0.5
_HEADER = "steps", "episodes", "training length", "eval score", "mean Q", "epsilon", "loss"
_ROW_FORMAT = "  {:>11}  {:>8}  {:>15}  {:>12}  {:>8}  {:>7}  {:>8}"
# Column indices in the array of TrainingHistory.get_episodes().
_STEPS_COLUMN = 0
_LENGTH_COLUMN = 1
_EPSILON_COLUMN = 3
_LOSS_COLUMN = 4


class TrainingLogger(EpisodeCallback):
    """The callback to pass to `learn()`. Its step count accumulates over several calls.

    Args:
        adapter: The adapter of the model to train.
        start_run: Called once, when the metadata is known. Returns the run directory.
        saves_checkpoints: Whether to serialize the model of the best evaluation.
    """

    def __init__(self, adapter: ModelAdapter, start_run: Callable[[], Path], saves_checkpoints: bool = True) -> None:
        super().__init__()
        self.adapter = adapter
        self.model = adapter.model
        self.saves_checkpoints = saves_checkpoints
        self.checkpoint_files: dict[str, bytes] = {}
        self.learn_call_count = 0
        self.deferred_evaluations: list[tuple[int, Evaluator]] = []  # (step, snapshot)
        self.deferred_early_evaluations: list[tuple[int, Evaluator]] = []
        self._start_run = start_run
        self._step_offset = 0  # the run's step count minus the model's
        self._last_pause_step = 0
        self._last_evaluation_step = 0  # of the periodic evaluations
        self._learn_start_time: int | None = None  # SB3's start_time in the last learn() with this callback
        self._initial_settings: dict[str, Any] = {}
        self._next_checkpoint_time = time.perf_counter() + CHECKPOINT_INTERVAL_S
        self._training_start_time = time.perf_counter()
        self._last_print_time = self._training_start_time
        adapter.prepare_training()
        self._steps_before = adapter.count_steps()
        start_from = adapter.requested_settings.start_from
        self._parent_run = read_parent(start_from, adapter.get_policy()) if start_from else None
        if self._parent_run:
            adapter.load_policy(self._parent_run.policy)

    @property
    def steps(self) -> int:
        """The number of steps trained in this run, over all `learn()` calls."""
        return self.model.num_timesteps + self._step_offset

    @property
    def elapsed_s(self) -> float:
        """The time since training started, in seconds."""
        return time.perf_counter() - self._training_start_time

    def on_start(self, steps: int | None) -> None:
        """Record the metadata of a `learn()` call of `steps` steps, and schedule its evaluations.

        `steps` is None for a script's own loop of unknown length.
        """
        adapter = self.adapter
        steps = None if steps is None else math.ceil(steps)
        metadata = adapter.read_metadata(steps)
        if self.learn_call_count:
            self._add_total_steps(steps)
        else:
            metadata.settings.validate_against_plant()
            self._set_initial_metadata(metadata)
            adapter.record_initial_state()
            self._initial_settings = adapter.get_mutable_settings()
            if metadata.engine == "stock" and metadata.settings.seed is not None:
                global_rng.seed_generators(metadata.settings.seed)  # another model may have advanced the global RNGs
        self.learn_call_count += 1
        self._learn_start_time = getattr(self.model, "start_time", None)
        self._add_unlogged_steps()
        self._schedule_evaluation()
        if self.learn_call_count == 1:
            self._run_directory = self._start_run()
            if steps != 0:
                self._print_engine()
                self._training_start_time = time.perf_counter()
        if steps != 0 and not self.steps:
            self._evaluate_early_checkpoint()

    def _set_initial_metadata(self, metadata: RunMetadata) -> None:
        """Store `metadata` with the steps that the weights were trained for before this run."""
        metadata = dataclasses.replace(metadata, steps_before=self._steps_before)
        self.adapter.metadata = self._parent_run.add_to_metadata(metadata) if self._parent_run else metadata

    @property
    def total_steps(self) -> int | None:
        """The number of steps requested over all `learn()` calls. None during a loop of unknown length."""
        return self.adapter.metadata.settings.total_steps

    def _set_total_steps(self, total_steps: int | None) -> None:
        self.adapter.update_metadata(settings=self.adapter.metadata.settings.copy_unvalidated(total_steps=total_steps))

    def _add_total_steps(self, steps: int | None) -> None:
        self._set_total_steps(None if steps is None or self.total_steps is None else self.total_steps + steps)

    def _add_unlogged_steps(self) -> None:
        """Advance `steps` by the steps of any `learn()` calls without this callback since the last pause."""
        unlogged_steps = max(0, self.adapter.count_steps() - self._steps_before - self._last_pause_step)
        self._last_pause_step += unlogged_steps
        self._step_offset = self._last_pause_step - self.model.num_timesteps
        self._add_total_steps(unlogged_steps)
        self.adapter.update_metadata(steps_unlogged=self.adapter.metadata.steps_unlogged + unlogged_steps)

    def _has_missed_last_call(self) -> bool:
        """Return True if the last `learn()` call did not receive this callback. SB3 sets `start_time` in each."""
        return not self.learn_call_count or getattr(self.model, "start_time", None) != self._learn_start_time

    def _print_engine(self) -> None:
        engine = ENGINE_NAMES[str(self.adapter.metadata.engine)]
        reason = self.adapter.metadata.engine_note
        print("\nCtrl-C stops and saves.")
        print(f"Training on {engine}, which is slower: {reason}" if reason else f"Training on {engine}.")

    def _schedule_evaluation(self) -> None:
        interval = compute_evaluation_interval(self.adapter.metadata.settings.total_steps)
        self.next_flush_step = self._find_next_multiple(interval)  # the next periodic evaluation
        self.next_interval_step = self.next_flush_step
        if not self._last_evaluation_step:
            early_step = self._find_next_multiple(math.ceil(interval / EARLY_EVALUATION_COUNT))
            self.next_interval_step = min(early_step, self.next_flush_step)

    def _find_next_multiple(self, interval: int) -> int:
        """Return the model's step count at which `steps` next reaches a multiple of `interval`."""
        return (self.steps // interval + 1) * interval - self._step_offset

    def on_episode(self, steps: int, length: int, episode_return: float, epsilon: float, loss: float) -> None:
        """Add a finished training episode to the history. `steps` is the model's step count."""
        self.adapter.history.add_episode(steps + self._step_offset, length, episode_return, epsilon, loss)

    def on_interval(self) -> None:
        """Run the evaluation that is due, and schedule the next one."""
        if self.model.num_timesteps < self.next_flush_step:
            self._evaluate_early_checkpoint()
        else:
            self._evaluate_periodic_checkpoint()
        self._schedule_evaluation()

    def _evaluate_early_checkpoint(self) -> None:
        """Evaluate the current weights for display only, or defer that if it would step the training env."""
        evaluator = self.adapter.create_evaluator()
        if evaluator.uses_training_env:
            self.deferred_early_evaluations.append((self.steps, evaluator))
        else:
            self.adapter.history.evaluate_early_checkpoint(self.steps, evaluator, self._get_gamma())

    def _evaluate_periodic_checkpoint(self) -> None:
        """Evaluate the current weights, or defer that if it would step the training env. Print a row."""
        history = self.adapter.history
        evaluator = self.adapter.create_evaluator()
        self._run_or_defer_evaluation(self.steps, evaluator)
        self._save_checkpoint_if_due()
        if not self._last_evaluation_step:
            self._print_table_start()
        self._last_evaluation_step = self.steps
        evaluation = None if evaluator.uses_training_env else history.evaluations[-1]
        self._print_row(self.steps, evaluation, getattr(self.model, "exploration_rate", None))

    def _run_or_defer_evaluation(self, steps: int, evaluator: Evaluator) -> None:
        if evaluator.uses_training_env:
            self.deferred_evaluations.append((steps, evaluator))
        else:
            self._run_evaluation(steps, evaluator)

    def _save_checkpoint_if_due(self) -> None:
        """Write best/, at most once per CHECKPOINT_INTERVAL_S."""
        if time.perf_counter() > self._next_checkpoint_time:
            self._next_checkpoint_time = time.perf_counter() + CHECKPOINT_INTERVAL_S
            with contextlib.suppress(OSError):  # a failed checkpoint write must not abort training
                writer.write_files(self._run_directory, self.checkpoint_files)

    def _print_table_start(self) -> None:
        """Print the header and the early evaluations. The compiled loop has reported their episodes only by now."""
        self._print_line(_ROW_FORMAT.format(*_HEADER))
        for evaluation in self.adapter.history.early_evaluations:
            if evaluation.steps < self.steps:
                self._print_row(evaluation.steps, evaluation)

    def _print_row(self, steps: int, evaluation: EvaluationResult | None, epsilon: float | None = None) -> None:
        """Print the row for `steps`. `evaluation` is None if deferred. `epsilon` defaults to the last episode's."""
        episodes = self.adapter.history.get_episodes()
        episodes = episodes[episodes[:, _STEPS_COLUMN] <= steps]
        mean_length = loss = math.nan
        if len(episodes):
            mean_length = episodes[-20:, _LENGTH_COLUMN].mean()
            loss = episodes[-1, _LOSS_COLUMN]
            if epsilon is None:
                epsilon = episodes[-1, _EPSILON_COLUMN]
        row = _ROW_FORMAT.format(
            f"{steps:,}",
            f"{len(episodes):,}",
            format_number(mean_length, ".0f"),
            f"{evaluation.score:.0f}" if evaluation else "later",
            format_number(evaluation.mean_q if evaluation else None, ".3g"),
            format_number(epsilon, ".2f"),
            format_number(loss, ".2g"),
        )
        self._print_line(row)

    def on_pause(self) -> None:
        """Refresh the status line, if stdout is a terminal."""
        self._last_pause_step = self.steps
        if time.perf_counter() - self._last_print_time > _STATUS_INTERVAL_S and self.steps and sys.stdout.isatty():
            status = f"  {self.steps:>11,} steps"
            if self.total_steps and self.steps <= self.total_steps:
                remaining_s = self.elapsed_s * (self.total_steps - self.steps) / self.steps
                status = f"  {self.steps:>11,} of {self.total_steps:,} steps, about {format_duration(remaining_s)} left"
            self._print_line(status, end="\r")

    def _print_line(self, line: str, end: str = "\n") -> None:
        print(line.ljust(70), end=end, flush=True)  # the padding overwrites the status line
        self._last_print_time = time.perf_counter()

    def run_deferred_evaluations(self) -> None:
        """Run the evaluations that need the training env, and so were deferred until training ended."""
        while self.deferred_evaluations:
            self._run_evaluation(*self.deferred_evaluations.pop(0))
            self.episode_lengths = []  # the evaluation reset the env, which ended the training episodes

    def run_deferred_early_evaluations(self) -> None:
        """Run the deferred evaluations that are only for display."""
        while self.deferred_early_evaluations:
            steps, evaluator = self.deferred_early_evaluations.pop(0)
            self.adapter.history.evaluate_early_checkpoint(steps, evaluator, self._get_gamma())

    def _get_gamma(self) -> float:
        return self.adapter.metadata.settings.agent.get("gamma", DEFAULT_GAMMA)

    def _run_evaluation(self, steps: int, evaluator: Evaluator) -> None:
        """Add an evaluation to the history, and serialize its checkpoint if it is the best so far."""
        self.adapter.history.evaluate_checkpoint(steps, evaluator, self._get_gamma())
        if self.saves_checkpoints and self.adapter.history.best_evaluator is evaluator:
            with evaluator.restore_snapshot():
                model_files = self.adapter.serialize_model()
            self.checkpoint_files = {f"best/{name}": content for name, content in model_files.items()}

    def serialize_files(self) -> dict[str, bytes]:
        """Serialize the current model, the training logs and the best checkpoint, keyed by file name."""
        model_files = self.adapter.serialize_model()
        return {**model_files, **writer.serialize_training_logs(self.adapter.history), **self.checkpoint_files}

    def finish_training(self) -> None:
        """Run the last evaluation and finalize the metadata, after `learn()` has returned normally.

        Raises:
            LabError: The last `learn()` call did not receive this callback.
        """
        if self._has_missed_last_call():
            self.finalize_metadata()  # the model is still saved, with the steps that it has trained
            raise LabError(
                "The training log was not given to learn(). Write callback=log, or with "
                "callbacks of your own, callback=[log, my_callback].",
                code="missing_callback",
                parameter="callback",
            )
        self._add_unlogged_steps()  # a QTable has no start_time
        if self.steps != self._last_evaluation_step:
            self._evaluate_periodic_checkpoint()
        self.adapter.history.max_abs_reward = self.max_abs_reward
        self.finalize_metadata()

    def list_warnings(self) -> list[str]:
        """Return the messages about how training ended, after `finish_training`."""
        if self.steps < (self.total_steps or 0):
            return [f"A callback ended it at step {self.steps:,}, since it did not return True."]
        return []

    def finalize_metadata(self, stopped_by: str | None = None) -> None:
        """Record what is known only after training. `stopped_by` is "signal", "error" or None."""
        if not self.learn_call_count:  # learn() never received this callback
            self._set_initial_metadata(self.adapter.read_metadata(0))
            self._last_pause_step = 0
        if self._has_missed_last_call():
            self._add_unlogged_steps()
        if self.total_steps is None:
            self._set_total_steps(self.steps)
        final_settings = self.adapter.get_mutable_settings()
        changes = [
            f"{name} from {initial_value} to {final_settings[name]}"
            for name, initial_value in self._initial_settings.items()
            if final_settings[name] != initial_value
        ]
        self.adapter.finalize_metadata()
        engine, engine_note = self.adapter.get_engine()
        self.adapter.update_metadata(steps_trained=self.steps, stopped_by=stopped_by)
        self.adapter.update_metadata(engine=engine, engine_note=engine_note, changed_in_training=tuple(changes))
