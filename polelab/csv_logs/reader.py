"""Parse a CSV file, detecting its delimiter, decimal mark and header row."""

import csv
import re
import unicodedata
from collections.abc import Container
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from polelab.errors import LabError

MAX_CSV_FILE_BYTES = 2_000_000_000
MAX_HEADER_LINE = 100
_NUMERIC_DTYPE_KINDS = "fiu"
_GROUPED_NUMBER = re.compile(r"\W*[1-9]\d{0,2}([.,]\d{3})+ *")  # "1,020" is either 1020 or 1.02


def normalize_name(name: str) -> str:
    """Convert "Theta (deg)" to "theta_deg". Only ASCII punctuation is removed, so no unit is lost."""
    name = unicodedata.normalize("NFKC", name).lower().replace("\u00b0", " deg")
    return re.sub(r"[^a-z0-9%\x80-\U0010ffff]+", "_", name).strip("_")


def is_filled(cells: pd.Series) -> pd.Series:
    """Return a mask of the cells that are neither missing nor blank."""
    if cells.dtype.kind in _NUMERIC_DTYPE_KINDS:
        return cells.notna()
    return cells.fillna("").astype(str).str.strip() != ""


def _has_numbers(cells: list[str]) -> bool:
    return any(re.match(r"\s*[-+\[(]*\.?\d", cell) for cell in cells)


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


class CsvFile:
    """A CSV file with a detected header. Rows are numbered from 1, as in a spreadsheet.

    The header is the line with the most `known_names`, or else the first line of text above a line of numbers.

    Raises:
        LabError: The file is missing, too large, not UTF-8, or has no header.
    """

    def __init__(self, path: Path, known_names: Container[str]) -> None:
        self.path = path
        self.decimal_mark = "."
        if not path.is_file():
            raise self.make_error("missing_file", "there is no such file. Check its name and directory.")
        if path.stat().st_size > MAX_CSV_FILE_BYTES:
            message = f"it is over the limit of {MAX_CSV_FILE_BYTES // 10**9} GB. Split it."
            raise self.make_error("file_too_large", message)
        with self._open_text() as stream:
            lines = [stream.readline(100_000) for _ in range(MAX_HEADER_LINE + 1)]
        if "\0" in "".join(lines):
            message = "this is not UTF-8 text. In your spreadsheet, save it as 'CSV UTF-8'."
            raise self.make_error("invalid_encoding", message)
        self._detect_header(lines, known_names)
        self.names = list(map(normalize_name, self.header))

    def _detect_header(self, lines: list[str], known_names: Container[str]) -> None:
        """Set `header`, `header_line` and `delimiter` from the best candidate in `lines`."""
        best_score = 0, False
        for line_number, line in enumerate(lines[:-1], 1):
            next_line = next((other for other in lines[line_number:] if other.strip(",; \t\r\n")), "")
            for delimiter in ",;\t":
                cells = _split_line(line, delimiter)
                next_cells = _split_line(next_line, delimiter)
                known_count = sum(normalize_name(cell) in known_names for cell in cells)
                is_text_above_numbers = (
                    1 < len(cells) <= len(next_cells) and _has_numbers(next_cells) and not _has_numbers(cells)
                )
                score = (known_count if known_count > 1 else 0), is_text_above_numbers
                if score > best_score:
                    best_score = score
                    self.header_line = line_number
                    self.delimiter = delimiter
                    self.header = cells
        if not any(best_score):
            raise self.make_error(
                "missing_header",
                f"none of the first {MAX_HEADER_LINE} rows is a header over rows of numbers. It "
                "needs a line such as t_s,theta_deg, and below it, only a number in each cell.",
            )

    def _open_text(self) -> IO[str]:
        return self.path.open(encoding="utf-8-sig", errors="replace")  # replacement cannot affect ASCII numbers

    def make_error(
        self, code: str, message: str, row: Any = None, *, column: str | None = None, value: object = None
    ) -> LabError:
        """Return a LabError whose message starts with the file's path and, if there is one, the `row` number."""
        line = int(row) if row else None
        location = f"{self.path}, row {line}" if line else self.path
        return LabError(f"{location}: {message}", code=code, parameter=column, value=value, line=line)

    def _make_extra_cells_error(self, row: Any) -> LabError:
        message = "it has more cells than the header. Remove them, or name their columns."
        return self.make_error("extra_cells", message, row)

    def describe_columns(self) -> str:
        """List the header's cells with their numbers, for an error message."""
        entries = (f"{number}: {cell.strip()[:40]!r}" for number, cell in enumerate(self.header[:40], 1))
        return f"Its columns are {', '.join(entries)}"

    def _read_frame(self, **options: Any) -> pd.DataFrame:
        """Parse the rows below the header, passing `options` to `pd.read_csv`."""
        options.update(skip_blank_lines=False, skipinitialspace=True, low_memory=False)
        options.update(sep=self.delimiter, keep_default_na=False, na_values=[""])
        with self._open_text() as stream:
            for _ in range(self.header_line):
                stream.readline()
            try:  # one extra column accepts rows with a trailing delimiter
                return pd.read_csv(stream, names=range(len(self.header) + 1), **options)
            except pd.errors.ParserError as error:
                # pandas reports "line N" (from 1) for extra cells, and "row N" (from 0) for an unclosed quote.
                position_type, position = (re.findall(r"(line|row) (\d+)", str(error)) or [("row", 0)])[0]
        row = self.header_line + int(position)
        if position_type == "line":
            raise self._make_extra_cells_error(row)
        raise self.make_error("unclosed_quote", "a quotation mark is never closed.", row + 1)

    def read_cells(self) -> pd.DataFrame:
        """Detect the decimal mark, and return the non-empty rows, indexed by row number and by column from 0."""
        sample = self._read_frame(dtype=str, nrows=1000)
        if not isinstance(sample.index, pd.RangeIndex):  # pandas used the first row's extra cells as an index
            raise self._make_extra_cells_error(self.header_line + 1)
        unambiguous_cells = (cell for cell in sample.stack().dropna() if not _GROUPED_NUMBER.fullmatch(cell))
        decimal_marks = re.findall(r"(?m)^\W*\d+([.,])[\deE+-]+ *$", "\n".join(unambiguous_cells))
        self.decimal_mark = "," if decimal_marks.count(",") > decimal_marks.count(".") else "."
        cells = self._read_frame(decimal=self.decimal_mark)
        cells.index += self.header_line + 1
        extra_column = cells.pop(len(self.header))
        if row := extra_column.first_valid_index():
            raise self._make_extra_cells_error(row)
        return cells.dropna(how="all")

    def parse_numbers(self, cells: pd.Series) -> pd.Series:
        """Return `cells` as floats, with NaN where a cell is not a number with this file's decimal mark."""
        if cells.dtype.kind in _NUMERIC_DTYPE_KINDS:
            return cells.astype(float)
        text = cells.astype(str).str.normalize("NFKC").str.strip().str.replace("\u2212", "-")
        if self.decimal_mark == ",":
            text = text.str.replace(".", "?").str.replace(",", ".")
        return pd.to_numeric(text.str.removeprefix("'"), errors="coerce").astype(float)

    def parse_finite_numbers(self, cells: pd.Series, name: str, allow_empty: bool = False) -> pd.Series:
        """Return the cells of column `name` as floats. Raise LabError at the first that is not a finite number."""
        if cells.empty:
            raise self.make_error("no_rows", "there are no rows under the header.")
        values = self.parse_numbers(cells)
        has_content = is_filled(cells)
        is_invalid = ~np.isfinite(values)
        if allow_empty:
            is_invalid &= has_content
        if is_invalid.any():
            row = is_invalid.idxmax()
            text = str(cells[row])[:40] if has_content[row] else ""
            cause = f"{name} is {repr(text) if text else 'empty'}, not a number such as 1{self.decimal_mark}5."
            hint = "Correct or delete that row."
            if _GROUPED_NUMBER.fullmatch(text):
                hint = (
                    "Is that a thousands separator, or a decimal mark? Save the column "
                    f"without thousands separators, and with {self.decimal_mark!r} as the decimal mark."
                )
            elif values.isna().all():
                hint = "No row has a number there. Choose another column, or correct this one."
            raise self.make_error("invalid_number", f"{cause} {hint}", row, column=name, value=text)
        return values
