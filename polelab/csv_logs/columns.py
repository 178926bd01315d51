"""Map a log's columns to standard names and units. A unit is never inferred: the error lists every choice."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import pandas as pd

from polelab.csv_logs.reader import CsvFile, normalize_name
from polelab.plant.column_names import KNOWN_HEADERS, STANDARD_COLUMNS, UNIT_SCALES

_NUMBER_PATTERN = r"(?<![\w.])[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


class Column(NamedTuple):
    """One column of a CSV file."""

    rename_key: str  # the OLD to suggest in --rename: its name, or its number if the name is empty or not ASCII
    header: str  # normalized, and after any rename
    cells: pd.Series
    is_renamed: bool = False

    @property
    def unit(self) -> str:
        """The unit in `header`, or "" if it has none. `header` must be in KNOWN_HEADERS."""
        return KNOWN_HEADERS[self.header][1]


def build_columns(csv_file: CsvFile, cells: pd.DataFrame, renames: Mapping[str, str]) -> list[Column]:
    """Return the columns of `cells`, with `renames` applied.

    A key of `renames` is a column's name, its number from 1, or "row" for the row index.
    A value with commas splits a column of arrays, such as "[0.01 -0.2 0.03 0.4]", into one column per name.
    """
    entries = []  # (the keys that select a column, that column)
    for index, (raw_header, name) in enumerate(zip(csv_file.header, csv_file.names, strict=True)):
        number = str(index + 1)
        rename_key = name if raw_header.isascii() and name else number
        entries.append(({name, number}, Column(rename_key, name, cells[index])))
    if "row" in map(normalize_name, renames) and "row" not in csv_file.names:
        entries.append(({"row"}, Column("row", "", pd.Series(range(len(cells)), cells.index))))

    for old_name, new_name in renames.items():
        indices = [index for index, (keys, _) in enumerate(entries) if normalize_name(old_name) in keys]
        if not indices:
            message = f"it has no column {old_name!r}. Give a name or number. {csv_file.describe_columns()}"
            raise csv_file.make_error("missing_column", message, column=old_name)
        for index in indices:
            keys, column = entries[index]
            if "," in new_name:
                entries += [({part.header}, part) for part in _split_column(csv_file, column, new_name)]
            else:
                entries[index] = keys, column._replace(header=normalize_name(new_name), is_renamed=True)
    return [column for _, column in entries]


def _split_column(csv_file: CsvFile, column: Column, new_names: str) -> list[Column]:
    """Split a column of arrays into one column for each of the comma-separated `new_names`."""
    names = list(map(normalize_name, new_names.split(",")))
    numbers = column.cells.fillna("").astype(str).str.findall(_NUMBER_PATTERN)
    has_wrong_length = numbers.map(len) != len(names)
    if has_wrong_length.any():
        message = f"the cell has no number for each of {new_names}."
        raise csv_file.make_error("array_length_mismatch", message, has_wrong_length.idxmax(), column=column.rename_key)
    return [Column(name, name, numbers.str[index].astype(float), is_renamed=True) for index, name in enumerate(names)]


def match_standard_columns(csv_file: CsvFile, columns: list[Column]) -> dict[str, Column]:
    """Return the recognized columns by standard name. Prefer a renamed column, then one with a unit."""
    matches: dict[str, Column] = {}
    candidates = [column for column in columns if column.header in KNOWN_HEADERS]
    for column in sorted(candidates, key=lambda column: (not column.is_renamed, not column.unit)):
        name, _ = KNOWN_HEADERS[column.header]
        preferred = matches.setdefault(name, column)
        is_tie = preferred.header == column.header and preferred.is_renamed == column.is_renamed
        if is_tie and preferred is not column:
            message = f"two columns are named '{column.header}'. Rename one of them."
            raise csv_file.make_error("duplicate_column", message, column=column.header)
    renamed = {name for name, column in matches.items() if column.is_renamed}
    if "step" in renamed and "t" not in renamed:
        matches.pop("t", None)  # the user chose to derive the time from the steps
    return {name: matches[name] for name in STANDARD_COLUMNS if name in matches}


def strip_unit(header: str) -> str:
    """Return the standard name for a header with a unit ("theta" for "theta_deg"), or else the normalized header."""
    header = normalize_name(header)
    name, unit = KNOWN_HEADERS.get(header, ("", ""))
    return name if unit else header


def build_unknown_unit_hints(columns: list[Column], standard_columns: Collection[str]) -> list[str]:
    """Return a hint for each column such as theta_turns: a missing standard name, followed by an unknown unit."""
    hints = []
    for column in columns:
        prefixes = [name for name in UNIT_SCALES if column.header.startswith(f"{name}_")]
        name = max(prefixes, key=len, default="")
        if name and name not in standard_columns and column.header not in KNOWN_HEADERS:
            unit = column.header.removeprefix(f"{name}_")
            known_units = ", ".join(UNIT_SCALES[name])
            hints.append(f"In {column.header}, {unit!r} is not a unit of {name}. Its units are {known_units}.")
    return hints


def build_rename_hints(
    standard_columns: Mapping[str, Column], required_columns: Collection[str], time_step_s: float
) -> list[str]:
    """Return hints with every valid --rename option, or [] if none is needed.

    Theta and the time must be present, and the time and any of `required_columns` that is present must have units.
    """

    def format_options(old_name: str, name: str, *alternatives: str) -> str:
        new_names = [*(f"{name}_{unit}" for unit in UNIT_SCALES[name]), *alternatives]
        return " or ".join(f"--rename {old_name}={new_name}" for new_name in new_names)

    hints = []
    if "theta" not in standard_columns:
        hints += [
            "No column is named as the pole's angle. If the file has none, plot cannot draw it.",
            f"If column number N is the angle, add {format_options('N', 'theta')}",
            "If its cells hold the whole state, add --rename N=x,x_dot,theta,theta_dot",
        ]
    for name, column in standard_columns.items():
        if name != "t" and name in UNIT_SCALES and name in required_columns and not column.unit:
            hints.append(f"Column {column.rename_key} has no unit. Add {format_options(column.rename_key, name)}")

    time_column = standard_columns.get("t") or standard_columns.get("step")
    if time_column:
        is_explicit_step = time_column.is_renamed and "t" not in standard_columns
        if time_column.unit or is_explicit_step:
            return hints
        key = time_column.rename_key
        hints.append(f"Column {key} has no unit. Add {format_options(key, 't', 'step')}")
    candidate = "another column, number N," if time_column else "column number N"
    return [
        *hints,
        f"If {candidate} is the time, add {format_options('N', 't', 'step')}",
        "If each row is one step, add --rename row=step",
        f"A step is {time_step_s:g} s, unless you add --time-step with another length.",
    ]
