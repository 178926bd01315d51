"""Save a run's standard figures, and rebuild a report from a run or comparison directory."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from polelab.bootstrap.paths import format_shell_path
from polelab.display import learning, style
from polelab.display.learning import plot_policy_map
from polelab.display.tables import escape_control_characters
from polelab.display.trajectories import Trace, plot_time_series, split_episodes
from polelab.errors import LabError
from polelab.evaluation.metrics import STATE_COLUMNS
from polelab.evaluation.plan import TestPlan
from polelab.plant.parameters import Plant
from polelab.report.rendering import write_report
from polelab.runs.history import DEFAULT_GAMMA
from polelab.runs.lookup import load_run
from polelab.runs.reader import SavedRun, is_comparison


def save_log_figure(log: pd.DataFrame, plant: Plant, test_plan: TestPlan, columns: Sequence[str], path: Path) -> None:
    """Plot `columns` of `log` against time. If `columns` is empty, plot the theta-t figure."""
    style.save_figure(plot_time_series(split_episodes(Trace(log, plant, test_plan)), columns), path)


def save_training_figure(run_directory: Path) -> None:
    """Write training.png, if the run has any evaluation."""
    run = SavedRun(run_directory)
    if (run_directory / "progress.csv").exists() and len(run.progress):
        gamma = run.settings["agent"].get("gamma", DEFAULT_GAMMA)
        figure = learning.plot_training(run.train, run.progress, run.plant.swings_freely, gamma)
        style.save_figure(figure, run_directory / "training.png")


def save_policy_figure(run_directory: Path, log: pd.DataFrame) -> None:
    """Write policy.png, unless user code transforms the observations or actions: the map would be wrong."""
    run = SavedRun(run_directory)
    with contextlib.suppress(LabError):  # the run may have no saved policy
        if not run.needs_user_code:
            plant, test_plan = run.conditions
            figure = plot_policy_map(run.policy, log, plant, test_plan.target_x_m)
            style.save_figure(figure, run_directory / "policy.png")


def save_missing_figures(directory: Path) -> pd.DataFrame | None:
    """Write each standard figure that `directory` lacks. Return the test log, or None if there is none.

    Raises:
        LabError: The run or comparison has no summary.json.
    """
    has_summary = (directory / "summary.json").exists()
    if is_comparison(directory):
        if not has_summary:
            raise LabError(
                f"{directory} is an unfinished or older comparison. Run its script again.", code="unfinished_comparison"
            )
        return None
    run = load_run(directory)
    if not has_summary:
        raise LabError(f"{directory} has no summary.json: a report needs a run that was tested.", code="untested_run")
    log = None
    if (directory / "test.csv").exists():
        log = run.test
        for name, columns in (("theta_t.png", []), ("states.png", [*STATE_COLUMNS, "action"])):
            if not (directory / name).exists() and set(columns) <= set(log):
                save_log_figure(log, *run.conditions, columns, directory / name)
        if not (directory / "policy.png").exists() and {*STATE_COLUMNS, "action"} <= set(log):
            save_policy_figure(directory, log)
    if not (directory / "training.png").exists():
        save_training_figure(directory)
    return log


def rebuild(path: Path) -> None:
    """Rewrite a report with the user's notes and images. `path` is its directory or its report.html."""
    directory = path.parent if path.name == "report.html" else path
    if directory.is_file():
        raise LabError(
            f"{directory} is neither a run directory nor a .md file such as hand_in.md.", code="invalid_report_source"
        )
    section = write_report(directory, save_missing_figures(directory))
    for figure in section.figures:
        if figure.error:
            print(escape_control_characters(figure.caption))
    if section.omitted_files:
        print(escape_control_characters(f"Left out: {', '.join(section.omitted_files)}."))
    print(f"Wrote {format_shell_path(directory / 'report.html')}")
