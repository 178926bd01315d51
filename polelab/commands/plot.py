"""The `plot` command: plot test logs or training logs from runs, comparisons or CSV files."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from polelab.bootstrap.paths import format_shell_path, quote_shell_argument
from polelab.commands.labels import label_paths, name_paths
from polelab.csv_logs.columns import strip_unit
from polelab.csv_logs.loaders import read_curve, read_log
from polelab.csv_logs.reader import normalize_name
from polelab.display import style, tables
from polelab.display.learning import plot_learning_curves
from polelab.display.trajectories import Trace, overlay_traces, plot_time_series, split_episodes
from polelab.errors import LabError
from polelab.file_io import find_unused_path
from polelab.runs.reader import SavedRun
from polelab.validation import make_float_validator, raise_invalid_value

MAX_PRINTED_EPISODES = 50


class _LogRenames(NamedTuple):
    """The --rename options that apply to one log."""

    prefix: str  # selects the log, as "mine.csv:" does in --rename mine.csv:t=t_s
    renames: dict[str, str]


def plot_logs(
    paths: Sequence[Path],
    columns: Sequence[str] = (),
    episodes: Sequence[int] = (),
    times: Sequence[float] | None = None,
    out: Path | None = None,
    rename: Sequence[str] = (),
    labels: Sequence[str] = (),
    title: str = "",
    time_step_s: float = 0.02,
) -> None:
    """Save one figure of the logs at `paths`: learning curves for training logs, otherwise time series.

    Args:
        paths: Run directories, comparison directories or CSV files.
        columns: The columns to plot. By default, plot the theta-t figure.
        episodes: The episode numbers to plot. By default, plot all of a single log, or one of each of several.
        times: The first and last time to plot, in seconds.
        out: The figure's path. The default is plot.png, numbered if that exists.
        rename: Column renames, each "OLD=NEW" or "FILE:OLD=NEW".
        labels: One legend label per log.
        title: The figure's title.
        time_step_s: The duration of a step, for a log without a time column.
    """
    output_path = out or find_unused_path(Path("plot.png"))
    style.validate_figure_format(output_path)
    make_float_validator(0, exclude_low=True)("--time-step", time_step_s)
    labeled_paths = label_paths(paths)
    if labels and len(labels) != len(labeled_paths):
        hint = f"give {len(labeled_paths)}, one for each of: {', '.join(dict(labeled_paths))}."
        raise_invalid_value("--labels", labels, hint)
    path_names = dict(zip(paths, name_paths(paths), strict=True))  # --rename selects a log by its path, not its edits
    renames_by_path = _parse_renames([(path_names.get(path, label), path) for label, path in labeled_paths], rename)
    if labels:
        labeled_paths = [(label, path) for label, (_, path) in zip(labels, labeled_paths, strict=True)]

    file_curves = [(label, read_curve(path)) for label, path in labeled_paths if path.is_file()]
    curves = [(label, curve) for label, curve in file_curves if curve is not None]
    if curves:
        if len(curves) < len(labeled_paths):
            raise LabError(f"{curves[0][0]} is a training log. Plot it apart from test logs.", code="mixed_log_types")
        figure = plot_learning_curves(curves, title)
    else:
        columns = list(map(strip_unit, columns))
        traces: list[Trace] = []
        for label, path in labeled_paths:
            is_untested = (path / "settings.json").exists() and not (path / "test.csv").exists()
            if is_untested and len(labeled_paths) > 1:
                print(tables.escape_control_characters(f"{label} was not tested, so it is left out."))
                continue
            trace = _read_trace(path, renames_by_path[path], columns, time_step_s)
            trace = trace._replace(label=label, color=style.get_color(len(traces)))
            traces.append(_select_rows(path, trace, columns, episodes, times or (-math.inf, math.inf)))
        if not traces:
            raise LabError("None of these runs has a test.csv to plot.", code="untested_run")
        if len(traces) == 1 and not labels:
            traces = split_episodes(traces[0], color_each_episode=bool(episodes))
        else:
            traces = overlay_traces(traces, include_backgrounds=bool(episodes) or len(traces) == 1)
        figure = plot_time_series(traces, columns, title)
    style.save_figure(figure, output_path)
    print(f"Wrote {format_shell_path(output_path)}")


def _parse_renames(labeled_paths: list[tuple[str, Path]], options: Sequence[str]) -> dict[Path, _LogRenames]:
    """Assign each --rename option to a log. The only log, or the only CSV file, needs no prefix."""
    file_paths = [path for _, path in labeled_paths if path.is_file() or len(labeled_paths) == 1]
    renames_by_path = {
        path: _LogRenames("" if file_paths == [path] else f"{label}:", {}) for label, path in labeled_paths
    }
    for option in options:
        old_name, _, new_name = option.rpartition("=")
        if not (normalize_name(old_name) and normalize_name(new_name)):
            raise_invalid_value("--rename", option, "write OLD=NEW, as in --rename PoleAngle=theta_rad.")
        matches = [entry for entry in renames_by_path.values() if old_name.startswith(entry.prefix)]
        if not matches:
            raise_invalid_value("--rename", option, f"say which log it is for, as in {labeled_paths[-1][0]}:{option}")
        prefix, renames = max(matches, key=lambda entry: len(entry.prefix))
        renames[old_name.removeprefix(prefix)] = new_name
    return renames_by_path


def _read_trace(path: Path, log_renames: _LogRenames, required_columns: list[str], time_step_s: float) -> Trace:
    """Read a run's test log, with its plant and test plan, or a standalone CSV file."""
    prefix, renames = log_renames
    csv_path = path / "test.csv" if path.is_dir() else path
    try:
        if csv_path.name == "test.csv" and (csv_path.parent / "settings.json").exists():
            run = SavedRun(csv_path.parent)
            return Trace(run.read_test(renames, required_columns), *run.conditions)
        return Trace(read_log(csv_path, time_step_s, renames, required_columns=required_columns))
    except LabError as error:
        # Add this log's prefix to each suggested --rename option, so that it can be pasted into a shell.
        message = re.sub(r"(?<=--rename )\S+", lambda match: quote_shell_argument(prefix + match[0]), str(error))
        raise LabError(
            message, code=error.code, parameter=error.parameter, value=error.value, line=error.line
        ) from None


def _select_rows(
    path: Path,
    trace: Trace,
    columns: Sequence[str],
    episodes: Sequence[int],
    times: Sequence[float],
) -> Trace:
    """Print the metrics of `episodes`, and return `trace` with only their rows within `times`."""
    log = trace.log
    notes = [*log.attrs["notes"], *(f"it has no column {column}" for column in columns if column not in log)]
    if episodes:
        missing_episodes = sorted(set(episodes) - set(log["episode"].unique()))
        if missing_episodes:
            episode_range = f"{log['episode'].min()} to {log['episode'].max()}"
            raise LabError(
                f"{path} has no episode {missing_episodes[0]}. Its episodes go from {episode_range}.",
                code="missing_episode",
                parameter="--episodes",
                value=missing_episodes[0],
            )
        log = log[log["episode"].isin(episodes)]
    is_in_range = log["t"].between(*times)
    if not is_in_range.any():
        time_range = f"{log['t'].min():g} to {log['t'].max():g} s"
        raise LabError(
            f"{path} has no rows from {times[0]:g} to {times[1]:g} s. It covers {time_range}.",
            code="empty_time_range",
            parameter="--time",
            value=times,
        )
    episode_numbers = log["episode"].unique()
    if len(episode_numbers) > MAX_PRINTED_EPISODES:
        notes.append(f"{MAX_PRINTED_EPISODES} of {len(episode_numbers):,} are listed; --episodes picks others")
    rows = tables.build_log_table(log[log["episode"].isin(episode_numbers[:MAX_PRINTED_EPISODES])])
    print(tables.escape_control_characters(trace.label) + "".join(f"\n  Note: {note}." for note in notes))
    print(tables.format_table(rows, left_aligned_columns=[3]))
    return trace._replace(log=log[is_in_range])
