"""`Run`: train, save, test, plot and report one model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure
lazy from matplotlib.text import Text
lazy from torch import nn

from polelab import jit
from polelab.agents.policy_file import is_compatible_with_plant
from polelab.bootstrap.paths import format_shell_path
from polelab.bootstrap.signals import defer_signals, is_closed_pipe
from polelab.display import tables
from polelab.errors import LabError
from polelab.evaluation.evaluator import Evaluator
from polelab.evaluation.metrics import STATE_COLUMNS, Summary, build_test_log, has_received_push, summarize_episodes
from polelab.evaluation.rollout import TEST_STREAM, Episode
from polelab.evaluation.user_metrics import MetricFunctions, compute_user_metrics, describe_summary_extras
from polelab.lab.console import describe_conditions, describe_run, describe_test, format_hand_in_hint
from polelab.lab.watch import watch_run
from polelab.runs import hooks, writer
from polelab.runs.adapter import ModelAdapter
from polelab.runs.adapter_factory import create_adapter
from polelab.runs.edits import summarize_diff
from polelab.runs.history import TrainingHistory
from polelab.runs.metadata import RunMetadata
from polelab.runs.reader import SavedRun
from polelab.runs.settings import Settings
from polelab.runs.warm_start import resolve_parent_path
from polelab.validation import MAX_STEPS, make_int_validator, raise_invalid_value
lazy from polelab.display.style import add_cjk_font, save_figure
lazy from polelab.lab import stress
lazy from polelab.lab.logger import TrainingLogger
lazy from polelab.lab.module_logger import ModuleLogger
lazy from polelab.lab.reporting import save_log_figure, save_policy_figure, save_training_figure
lazy from polelab.plant.wrapper import Env
lazy from polelab.report.rendering import write_report
lazy from polelab.runs.module_adapter import TRAINING_USAGE, ModuleAdapter

MAX_PRINTED_EPISODES = 30
_TORCH_TEST_NOTE = (
    "The module is tested through torch, because it is not provably a chain of Linear layers with one activation.\n"
    "It has no policy.npz for the commands: call run.watch() or run.stress() in the script."
)


def _validate_loop_arguments(model: Any, settings: Settings, **arguments: object) -> int | None:
    """Check the keyword arguments of `Run.training`. Return `total_steps`, which only a torch module may have."""
    if not isinstance(model, nn.Module):
        create_adapter(model, settings)  # an unsupported `model` takes precedence over its arguments
        for name, value in arguments.items():
            if value is not None:
                hint = f"run.training() takes it only with a torch module, not with {type(model).__name__}. Remove it."
                raise_invalid_value(name, value, hint)
    elif arguments["env"] is None:
        raise_invalid_value("env", None, f"a torch module needs it. Write:\n  {TRAINING_USAGE}")
    total_steps = arguments["total_steps"]
    return None if total_steps is None else make_int_validator(0, MAX_STEPS)("total_steps", total_steps)


class Run:
    """Train, save, test and report a model. Each model is written to a new run directory.

    Args:
        settings: The requested settings, including the test plan.
        logs: The parent of the run directories.
        script: The script to copy into the run directory, usually `__file__`.
    """

    def __init__(self, settings: Settings, logs: Path, script: str | Path | None = None) -> None:
        self._requested_settings = resolve_parent_path(settings, Path(logs))
        self._hooks = hooks.current
        self._logs_directory = self._hooks.get_logs_directory(Path(logs))
        self._script = self._hooks.get_script(script, Path(logs).parent)
        self._adapter = ModelAdapter(None, self._requested_settings)  # a placeholder until there is a model
        self._logger: TrainingLogger | None = None
        self._final_evaluator: Evaluator | None = None
        self._test_log: pd.DataFrame | None = None

    @property
    def metadata(self) -> RunMetadata:
        """The content of settings.json."""
        return self._adapter.metadata

    @property
    def history(self) -> TrainingHistory:
        """The training episodes and evaluations so far."""
        return self._adapter.history

    @property
    def settings(self) -> Settings:
        """The requested settings or, once training has started, the values read from the model and env."""
        return self.metadata.settings

    @functools.cached_property
    def folder(self) -> Path:
        """The run directory. It is created on first access, so that invalid settings leave no files."""
        return writer.create_run_directory(self._logs_directory, self.settings.name)

    def _set_adapter(self, adapter: ModelAdapter, logger: TrainingLogger | None = None) -> None:
        """Switch to another model, and discard the previous model's state."""
        if self._adapter.model is not None:  # use a new directory, to preserve the previous model's files
            vars(self).pop("folder", None)
        self._adapter = adapter
        self._logger = logger
        self._final_evaluator = None
        self._test_log = None

    def _collect_sources(self) -> writer.ScriptSource:
        """Return the script with the modules imported so far. A function may import one during training."""
        return self._script._replace(modules=self._script.modules | frozendict(self._hooks.get_modules()))

    def _start_run(self) -> Path:
        """Print and save the metadata, once it is known. Return the run directory."""
        self._hooks.on_start(self.metadata)
        script = self._collect_sources()
        print(describe_run(self.metadata, summarize_diff(script.compute_diff()) if script.name else ""))
        return self.save_settings()

    def _create_logger(self, model: Any, env: Env | None, seed: int | None, gamma: float | None) -> TrainingLogger:
        """Return a new logger for `model`. The other arguments are those of `training`."""
        if isinstance(model, nn.Module):
            adapter = ModuleAdapter(model, self._requested_settings, env, seed, gamma)
            return ModuleLogger(adapter, self._start_run, self._hooks.saves_checkpoints)
        model_adapter = create_adapter(model, self._requested_settings)
        return TrainingLogger(model_adapter, self._start_run, self._hooks.saves_checkpoints)

    @contextlib.contextmanager
    def training(
        self,
        model: Any,
        *,
        env: Env | None = None,
        total_steps: int | None = None,
        seed: int | None = None,
        gamma: float | None = None,
    ) -> Iterator[Any]:
        """Yield the training log. Save the model on exit, even after Ctrl-C or an error.

        Pass the log to `model.learn()` as its callback. For a torch module, call `log.record_step()` after each
        `env.step()` instead. The keyword arguments are only for a torch module.

        Args:
            model: An SB3 model, a QTable, or a torch module from a batch of observations to a value for each action.
            env: The env that the loop steps: a CartPoleLab, with any wrappers outside it.
            total_steps: The number of steps that the loop will take, if that is known. It schedules the evaluations.
            seed: The seed that the script has used. It is only recorded.
            gamma: The loop's discount factor, for the return that is compared with Q. The default is 0.99.
        """
        step_count = _validate_loop_arguments(
            model, self._requested_settings, env=env, total_steps=total_steps, seed=seed, gamma=gamma
        )
        logger = self._logger
        if not logger or not logger.adapter.wraps_model(model) or (env is not None and env is not logger.model.env):
            logger = self._create_logger(model, env, seed, gamma)
            self._set_adapter(logger.adapter, logger)
        notice = "The first run compiles for some seconds. Later runs start at once."
        try:
            with jit.announce_compilation(notice):
                if isinstance(model, nn.Module):
                    logger.start_training(step_count)
                yield logger
                logger.finish_training()
            elapsed_s = logger.elapsed_s
            self._write_files(logger.serialize_files)
        except BaseException as error:
            is_interrupted = isinstance(error, KeyboardInterrupt) or is_closed_pipe(error)
            if not is_interrupted and not logger.adapter.has_trained():
                self._remove_output_directory()
            elif logger.steps or logger.adapter.has_changed_weights():
                with defer_signals():
                    logger.finalize_metadata("signal" if is_interrupted else "error")
                    self._write_files(logger.serialize_files)
                print(f"\nStopped at step {logger.steps:,}. Saved in {format_shell_path(self.folder)}")
                if (self.folder / "policy.npz").exists():
                    print(f"To test it: python -m polelab evaluate {format_shell_path(self.folder)}")
            raise
        if logger.steps:
            print(f"Trained in {elapsed_s:.1f} s.")
        for warning in logger.list_warnings():
            print(warning)
        if self.metadata.env_modifications or self.metadata.varying:
            print(f"What acted on the cart:\n{describe_conditions(self.metadata)}")
        if self.metadata.changed_in_training:
            print(f"Training changed {', '.join(self.metadata.changed_in_training)}.")

    def _remove_output_directory(self) -> None:
        """Remove the run directory, unless the script has written other files there."""
        run_directory = vars(self).pop("folder", None)
        if run_directory:
            with contextlib.suppress(OSError):
                for name in ("settings.json", *self._collect_sources().serialize_files()):
                    (run_directory / name).unlink(missing_ok=True)
                run_directory.rmdir()

    def _write_files(self, serialize_files: Callable[[], dict[str, bytes]]) -> None:
        """Write the result of `serialize_files` and settings.json, with signals deferred throughout."""
        with defer_signals():
            writer.write_files(self.folder, serialize_files())
            self.save_settings()

    def save_settings(self) -> Path:
        """Write settings.json, edits.diff and the copies of the sources. Return the run directory."""
        self._collect_sources().save(self.folder, self.metadata.to_json())
        return self.folder

    def save(self, model: Any) -> None:
        """Save a trained model with its training logs, or a policy or torch module that this run does not train."""
        if self._logger and self._logger.adapter.wraps_model(model):
            adapter = self._logger.adapter
            try:
                self._logger.finish_training()  # raises if learn() was called again without the callback
            finally:  # `training` wrote every file, but the script may have modified the model since
                self._write_files(adapter.serialize_model)
        else:
            adapter = create_adapter(model, self._requested_settings)
            if self._logger and isinstance(adapter, ModuleAdapter):
                print(
                    f"Note: this {type(model).__name__} is not the model that run.training() trained, which is in "
                    f"{format_shell_path(self.folder)}\nIt gets a new run directory, with no training log."
                )
            try:
                adapter.metadata = adapter.read_untrained_metadata()
            except LabError:
                if isinstance(adapter, ModuleAdapter):  # the script may have trained it, with no other copy
                    self._set_adapter(adapter)
                    writer.write_files(self.folder, adapter.serialize_weights())
                    print(f"The weights are saved in {format_shell_path(self.folder / 'model.pt')}")
                raise
            adapter.metadata.settings.validate_against_plant()
            self._set_adapter(adapter)
            self._start_run()
            empty_logs = writer.serialize_training_logs(self.history)
            self._write_files(lambda: adapter.serialize_model() | empty_logs)
        self._final_evaluator = adapter.create_evaluator()

    def test(self, metrics: MetricFunctions | None = None) -> pd.DataFrame:
        """Test the saved model, print its metrics and write summary.json. Return the test log.

        `metrics` maps a name to a function from one episode's rows of the test log to a number. Lower is better.
        """
        test_plan = self._requested_settings.test
        evaluator = self._select_evaluator()
        episodes = evaluator.run_episodes(test_plan, TEST_STREAM, include_rewards=True)
        # After the test, so that a stateful wrapper enters the test as training left it.
        self._run_deferred_evaluations()
        if self._logger and self._logger.deferred_early_evaluations:
            self._logger.run_deferred_early_evaluations()
            self._write_files(lambda: writer.serialize_training_logs(self.history))
        self._adapter.metadata = self.metadata.merge_test_conditions(
            test_plan, episodes, is_compatible_with_plant(evaluator.policy, self.settings.plant)
        )
        self.save_settings()
        model_name = test_plan.select_model("final", "best" if self.history.best_evaluation else None)
        print(f"\n{describe_test(self.metadata, model_name, any(map(has_received_push, episodes)))}")
        if self.metadata.engine in (None, "torch") and self.metadata.model_changes:
            print(_TORCH_TEST_NOTE)
        return self.record_episodes(episodes, metrics)

    def _run_deferred_evaluations(self) -> None:
        logger = self._logger
        if logger and logger.deferred_evaluations:
            logger.run_deferred_evaluations()
            self._write_files(lambda: writer.serialize_training_logs(self.history) | logger.checkpoint_files)
            scores = (f"{evaluation.score:.0f}" for evaluation in self.history.evaluations)
            print("The evaluation scores, made now in your env:", *scores)

    def record_episodes(self, episodes: list[Episode], metrics: MetricFunctions | None = None) -> pd.DataFrame:
        """Print the metrics of `episodes` and write them to summary.json. Return their log.

        Raises:
            LabError: A function in `metrics` failed. test.csv and summary.json have been written without `metrics`.
        """
        self._test_log = build_test_log(episodes)
        try:
            user_metrics = compute_user_metrics(metrics, self._test_log)
        except LabError:
            self._save_summary(summarize_episodes(episodes))
            self.save_log(self._test_log)
            print(f"test.csv and summary.json are saved in {format_shell_path(self.folder)}")
            raise
        summary = summarize_episodes(episodes, user_metrics)
        self._save_summary(summary)
        self._hooks.on_test(self.metadata, self.history, summary, self._test_log, self.folder)
        return self._test_log.copy()  # the caller may modify the copy

    def _save_summary(self, summary: Summary) -> None:
        """Write summary.json, and print the table of episodes, the result and the diagnoses."""
        summary_json = writer.build_summary_json(self.metadata, self.history, summary)
        writer.write_json(self.folder / "summary.json", summary_json)
        printed_episodes = summary.episodes[:MAX_PRINTED_EPISODES]
        rows = tables.build_episode_table(printed_episodes, self.settings.plant, self.settings.test)
        print(tables.format_table(rows, left_aligned_columns=[2]))
        if len(summary.episodes) > MAX_PRINTED_EPISODES:
            print("  ... the other episodes are in summary.json")
        print(tables.format_headline(summary_json))
        for line in describe_summary_extras(summary_json):
            print(line)
        for diagnosis in summary_json["diagnoses"]:
            print(f"Note: {diagnosis}")

    def save_log(self, log: pd.DataFrame, name: str = "test.csv") -> None:
        """Write `log` to the CSV file `name` in the run directory."""
        writer.write_csv(self.folder / name, log)

    def plot(self, log: pd.DataFrame, name: str, columns: Sequence[str] | str = ()) -> None:
        """Plot `columns` of `log` against time, in the file `name`. By default, plot the theta-t figure."""
        if not {"episode", "t"} <= set(log) or log.empty:
            raise LabError(
                f"log has {len(log):,} rows and the columns {list(log)}: "
                "a plot needs at least one row, and the columns episode and t.",
                code="invalid_log",
                parameter="log",
            )
        columns = [columns] if isinstance(columns, str) else columns
        save_log_figure(log, self.settings.plant, self.settings.test, columns, self.folder / name)

    def save_figure(self, figure: Figure, name: str) -> None:
        """Save a matplotlib figure as `name` in the run directory. The report includes PNG files."""
        add_cjk_font(*figure.findobj(Text))
        save_figure(figure, self.folder / name)

    def report(self) -> None:
        """Write training.png, policy.png and report.html, and print their location. Call `test()` first."""
        if self._test_log is None:
            raise LabError("The report needs the test's results. Call run.test() first.", code="untested_run")
        save_training_figure(self.folder)
        save_policy_figure(self.folder, self._test_log)
        write_report(self.folder, self._test_log)
        has_policy = (self.folder / "policy.npz").exists()
        watch_hint = " To see it balance, and push it: python -m polelab watch" if has_policy else ""
        print(f"\nSaved in {format_shell_path(self.folder)}")
        print(f"  Open report.html there.{watch_hint}")
        print(format_hand_in_hint(self.folder))

    def test_and_report(self, metrics: MetricFunctions | None = None) -> pd.DataFrame:
        """Test, save the log, plot and report, as the end of Pole_cart.py does. Return the test log."""
        log = self.test(metrics)
        self.save_log(log)
        self.plot(log, "theta_t.png")
        self.plot(log, "states.png", [*STATE_COLUMNS, "action"])
        self.report()
        return log

    def _select_evaluator(self) -> Evaluator:
        """Return the evaluator of the model that the test plan selects: the final one or the best checkpoint."""
        if not self._final_evaluator:
            raise LabError("There is no saved model to test. Call run.save(model) first.", code="unsaved_model")
        test_plan = self._requested_settings.test
        if test_plan.model == "best":
            self._run_deferred_evaluations()
        return test_plan.select_model(self._final_evaluator, self.history.best_evaluator)

    def stress(self) -> None:
        """Run the stress test with the script's user code, and save the result in stress.json."""
        if not self._hooks.is_interactive:
            return
        plant = self.settings.plant
        name = self.settings.name or self.folder.name
        result = stress.measure_stress(name, self._select_evaluator(), plant)
        writer.write_json(self.folder / "stress.json", result.to_json())
        stress.report_stress([result], [plant], self.folder, None)

    def watch(self, gif: str | None = None, seconds: float = 10.0) -> None:
        """Open the viewer or, if `gif` is a file name, write a GIF of `seconds` to the run directory.

        A LabError, such as a missing display, is printed instead of raised.
        """
        if not self._hooks.is_interactive:
            return
        run = SavedRun(self.folder)
        gif_path = self.folder / gif if gif else None
        try:
            evaluator = self._select_evaluator()
            watch_run(run, gif_path, seconds, None if evaluator.uses_training_env else evaluator.policy)
        except LabError as error:
            print(error)
