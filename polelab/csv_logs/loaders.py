"""Load test logs and training logs: the lab's files, spreadsheet copies of them, and user-written ones."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from polelab.csv_logs.columns import (
    Column,
    build_columns,
    build_rename_hints,
    build_unknown_unit_hints,
    match_standard_columns,
)
from polelab.csv_logs.consistency import UnitMismatch, find_unit_mismatches
from polelab.csv_logs.reader import CsvFile, is_filled, normalize_name
from polelab.plant.column_names import KNOWN_HEADERS, UNIT_SCALES

MAX_PLAUSIBLE_THETA_RAD = 0.5  # a larger theta in a lab log may have been converted to degrees
_LAB_LOG_SIGNATURE = frozenset({"episode", "step", "t", "theta", "theta_dot", "end"})  # identifies the lab's test.csv
_LAB_UNITS = frozendict(  # the units that the lab's test.csv implies, as renames
    t="t_s", x="x_m", x_dot="x_dot_m_s", theta="theta_rad", theta_dot="theta_dot_rad_s", force="force_n"
)
_NULLABLE_COLUMNS = ("action", "reward", "force")


def read_log(
    file: str | Path,
    time_step_s: float = 0.02,
    rename: Mapping[str, str] | None = None,
    max_theta_rad: float | None = None,
    required_columns: Collection[str] = (),
) -> pd.DataFrame:
    """Read a test log from a CSV file, converted to SI units and radians.

    Args:
        file: The CSV file.
        time_step_s: The duration of a step, for a log without a time column, and to check that of a lab log.
        rename: Maps a column's name or number to a standard name with a unit, such as {"t": "t_ms"}.
        max_theta_rad: The largest plausible |theta|. Set it only for a log in a run directory.
        required_columns: The columns that must have a unit, besides the time and theta.
            Any other column without a unit is left unconverted.

    Returns:
        A table with `episode`, `t`, `theta` and the file's other numeric or standard columns.
        Its `attrs["notes"]` lists any assumption about the time, and an implausible theta.

    Raises:
        LabError: The file is malformed, or a column or its unit is ambiguous.
    """
    csv_file = CsvFile(Path(file), KNOWN_HEADERS)
    user_renames = dict(rename or {})
    new_headers = map(normalize_name, user_renames.values())
    renamed_names = {KNOWN_HEADERS[header][0] for header in new_headers if header in KNOWN_HEADERS}
    cells = csv_file.read_cells()

    def parse_table(implied_units: Mapping[str, str], mismatch: UnitMismatch | None = None) -> pd.DataFrame:
        renames = {name: header for name, header in implied_units.items() if name in csv_file.names} | user_renames
        columns = build_columns(csv_file, cells, renames)
        standard_columns = match_standard_columns(csv_file, columns)
        required_names = {"theta", *required_columns, *([mismatch.column] if mismatch else [])}
        if hints := build_rename_hints(standard_columns, required_names, time_step_s):
            hints = [*build_unknown_unit_hints(columns, standard_columns), *hints]
            evidence = f"{mismatch.evidence} " if mismatch else ""
            message = "\n  ".join([evidence + csv_file.describe_columns(), *hints])
            raise csv_file.make_error("ambiguous_columns", message)
        table = _build_table(csv_file, columns, standard_columns)
        table.attrs["notes"] = []
        has_batched_times = "t" in table and "step" in renamed_names and (table["t"].diff() == 0).any()
        if "t" not in table or has_batched_times:
            table["t"] = table["step"] * time_step_s
            table.attrs["notes"].append(f"a step is {time_step_s:g} s")
        if (peak_deg := math.degrees(table["theta"].abs().max())) > 360:
            table.attrs["notes"].append(f"theta reaches {peak_deg:,.0f} deg, more than a full turn; check its unit")
        return table

    if max_theta_rad is None and not _LAB_LOG_SIGNATURE <= set(csv_file.names):
        return _group_episodes(csv_file, parse_table({}), preserve_times=False)
    implied_units = dict(_LAB_UNITS)
    for name in renamed_names & {"x", "theta"}:
        implied_units = _remove_units(implied_units, name)
    if "theta" not in csv_file.names:
        implied_units = _remove_units(implied_units, "theta")
    if "t" in renamed_names:
        del implied_units["t"]
    mismatch = None
    while True:
        table = parse_table(implied_units, mismatch)  # after a mismatch it raises, unless another column has a unit
        mismatches = find_unit_mismatches(table, time_step_s, max_theta_rad or MAX_PLAUSIBLE_THETA_RAD)
        mismatch = next((entry for entry in mismatches if entry.column in implied_units), None)
        if not mismatch:
            return _group_episodes(csv_file, table, preserve_times=True)
        implied_units = _remove_units(implied_units, mismatch.column)


def _remove_units(implied_units: Mapping[str, str], name: str) -> dict[str, str]:
    """Return `implied_units` without column `name` and its rate, which users often convert together."""
    return {key: header for key, header in implied_units.items() if key not in (name, f"{name}_dot")}


def _build_table(csv_file: CsvFile, columns: list[Column], standard_columns: Mapping[str, Column]) -> pd.DataFrame:
    """Return the standard columns in SI units and radians, followed by any other numeric columns."""
    row_mask = pd.DataFrame({name: is_filled(column.cells) for name, column in standard_columns.items()}).any(axis=1)
    table = pd.DataFrame(index=row_mask.index[row_mask])
    for name, column in standard_columns.items():
        cells = column.cells[row_mask]
        if name == "end":
            table[name] = cells.astype(str).fillna("").str.strip().str.lower()
        else:
            scale = UNIT_SCALES.get(name, {}).get(column.unit, 1.0)
            table[name] = csv_file.parse_finite_numbers(cells, name, name in _NULLABLE_COLUMNS) * scale
    excluded_headers = {*table, *(column.header for column in standard_columns.values()), ""}
    for column in columns:
        if column.header not in excluded_headers:
            values = csv_file.parse_numbers(column.cells[row_mask])
            if values.notna().equals(is_filled(column.cells[row_mask])):
                table[column.header] = values
    return table


def _group_episodes(csv_file: CsvFile, table: pd.DataFrame, preserve_times: bool) -> pd.DataFrame:
    """Number the episodes if the file does not, and sort the rows by episode and time.

    Unless `preserve_times` is True, shift wall-clock times so that each episode starts at 0.
    """
    for name in {"episode", "step"} & set(table):
        is_fractional = table[name] % 1 != 0
        if is_fractional.any():
            row = is_fractional.idxmax()
            value = table[name][row]
            message = f"{name} is {value:g}, not an integer."
            raise csv_file.make_error("invalid_integer", message, row, column=name, value=value)
        table[name] = table[name].astype("int64")
    if "episode" not in table:
        table.insert(0, "episode", _infer_episode_numbers(csv_file, table["t"]))
    table = table.sort_values(["episode", "t"], kind="stable")
    is_duplicate = (table["episode"].diff() == 0) & (table["t"].diff() == 0)
    if is_duplicate.any():
        row = is_duplicate.idxmax()
        cause = f"episode {table['episode'][row]} already has a row at t = {table['t'][row]:g}."
        hint = (
            "If that row is a copy, delete it. If it starts an episode, give that its own number.\n"
            "  If the clock is too coarse, or the rows arrived in batches, count steps and add --time-step SECONDS:\n"
            "  if column number N counts the steps, add --rename N=step\n"
            "  if each row is one step, add --rename row=step"
        )
        raise csv_file.make_error("duplicate_time", f"{cause} {hint}", row, column="t", value=table["t"][row])
    start_times = table.groupby("episode")["t"].transform("first")
    if not preserve_times and (start_times.abs() > 2 * table["t"].diff().median()).any():
        table["t"] = (table["t"] - start_times).round(6)
        table.attrs["notes"].append("time is counted from each episode's first row")
    return table.reset_index(drop=True)


def _infer_episode_numbers(csv_file: CsvFile, times: pd.Series) -> pd.Series:
    """Return each row's episode number, from 1. An episode starts wherever the time resets."""
    is_reset = times.diff() < 0
    is_partial_reset = is_reset & (times > times.iloc[0])
    if is_partial_reset.any():
        message = "time goes back, but not to the start. Sort the rows, or add an episode column."
        raise csv_file.make_error("unsorted_time", message, is_partial_reset.idxmax(), column="t")
    episode_numbers = is_reset.cumsum() + 1
    if episode_numbers.iloc[-1] > max(1, len(times) / 2):
        message = "time keeps going back. Sort the rows by time."
        raise csv_file.make_error("descending_time", message, is_reset.idxmax(), column="t")
    return episode_numbers


class _CurveFormat(NamedTuple):
    """The layout of one type of training log."""

    step_column: str  # if it is the length column, the steps are the cumulative lengths
    length_column: str
    marker_columns: tuple[str, ...]  # further columns that identify the format
    description: str  # of the rows, for the legend
    window: int  # the number of rows in the moving average

    @property
    def columns(self) -> set[str]:
        return {self.step_column, self.length_column, *self.marker_columns}


_CURVE_FORMATS = (
    _CurveFormat("steps", "length", ("shaped_return",), "training episodes", 20),  # train.csv
    _CurveFormat("steps", "score", ("rms_x_m",), "evaluations", 1),  # progress.csv
    _CurveFormat("l", "l", ("r",), "training episodes", 20),  # SB3's monitor.csv
    _CurveFormat("time_total_timesteps", "rollout_ep_len_mean", (), "training episodes", 1),  # SB3's progress.csv
)
_EPISODE_LENGTH_COLUMNS = ("length", "episode_length", "ep_len")  # of a user's own log, beside `episode`


def read_curve(path: Path) -> pd.DataFrame | None:
    """Return a learning curve with the columns `steps` and `length`, or None if `path` is not a training log."""
    known_names = {"episode", "t", "theta", *_EPISODE_LENGTH_COLUMNS}
    known_names.update(*(curve_format.columns for curve_format in _CURVE_FORMATS))
    csv_file = CsvFile(path, known_names)
    for curve_format in _CURVE_FORMATS:
        if curve_format.columns <= set(csv_file.names):
            return _parse_curve(csv_file, _read_named_cells(csv_file), curve_format)
    for length_column in _EPISODE_LENGTH_COLUMNS:
        if {"episode", length_column} <= set(csv_file.names):
            return _parse_episode_lengths(csv_file, length_column)
    return None


def _read_named_cells(csv_file: CsvFile) -> pd.DataFrame:
    cells = csv_file.read_cells().set_axis(csv_file.names, axis=1)
    return cells.loc[:, ~cells.columns.duplicated()]


def _parse_episode_lengths(csv_file: CsvFile, length_column: str) -> pd.DataFrame | None:
    """Return the curve of a log with one row per episode, or None if its episodes have several rows."""
    cells = _read_named_cells(csv_file)
    episode_cells = cells["episode"][is_filled(cells["episode"])]
    if not episode_cells.is_unique:
        return None
    episode_numbers = csv_file.parse_finite_numbers(episode_cells, "episode").sort_values()
    follows_gap = episode_numbers.diff() > 1
    if follows_gap.any():
        row = follows_gap.idxmax()
        message = f"episode {episode_numbers[row] - 1:g} is missing, so the steps cannot be summed. Log every episode."
        raise csv_file.make_error("missing_episode", message, row, column="episode", value=episode_numbers[row])
    curve_format = _CurveFormat(length_column, length_column, (), "training episodes", 20)
    return _parse_curve(csv_file, cells.loc[episode_numbers.index], curve_format)


def _parse_curve(csv_file: CsvFile, cells: pd.DataFrame, curve_format: _CurveFormat) -> pd.DataFrame:
    cells = cells[is_filled(cells[curve_format.length_column])]
    steps = csv_file.parse_finite_numbers(cells[curve_format.step_column], curve_format.step_column)
    lengths = csv_file.parse_finite_numbers(cells[curve_format.length_column], curve_format.length_column)
    if curve_format.step_column == curve_format.length_column:
        steps = steps.cumsum()
    curve = pd.DataFrame({"steps": steps, "length": lengths})
    curve.attrs.update(meaning=curve_format.description, window=curve_format.window)
    return curve.sort_values("steps", kind="stable")
