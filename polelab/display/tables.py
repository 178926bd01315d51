"""Format results as text tables, for both the terminal and the report."""

import functools
import textwrap
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
lazy import pandas as pd

from polelab.evaluation.metrics import EpisodeMetrics, compute_rms
from polelab.evaluation.plan import HOLD_STEPS, TestPlan
from polelab.evaluation.rollout import EpisodeEnd
from polelab.evaluation.stress import StressResult, Sweep
from polelab.plant.parameters import Plant
from polelab.runs.settings import Json

type TextTable = list[list[str]]  # the first row is the header

_GRADE_TEXT_WIDTH = 100
_GRADE_TEXT_HEADERS = frozendict(  # the columns that are printed below the table of marks
    blank_questions="blank", easier_test="easier test", note="note", changed_summary="changed"
)
_SWEEP_LABELS = frozendict(
    angle="largest start angle (deg)",
    push="largest push of 0.1 s (N)",
    noise="most noise on theta (deg)",
    delay="longest delay (steps)",
    length="pole length (x trained)",
    mass="pole mass (x trained)",
)


def format_number(value: object, format_spec: str, missing_text: str = "-") -> str:
    """Return `format(value, format_spec)`, or `missing_text` if `value` is None or NaN."""
    return missing_text if pd.isna(value) else format(value, format_spec)


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of `text`, so that a name cannot send commands to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def get_display_width(text: str) -> int:
    """Return the width of `text` in terminal columns. A CJK character takes two."""
    return len(text) + sum(unicodedata.east_asian_width(char) in "WF" for char in text if char > "~")


def format_table(rows: TextTable, left_aligned_columns: Sequence[int] = (0,)) -> str:
    """Return `rows` as aligned text. Columns are right-aligned, except for `left_aligned_columns`."""
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - get_display_width(cell))
            cells.append(cell + padding if index in left_aligned_columns else padding + cell)
        lines.append(("  " + "  ".join(cells)).rstrip())
    return "\n".join(lines)


def format_headline(summary: Json) -> str:
    """Return the line that states a run's score. `summary` is the content of summary.json."""
    outcome = "solved" if summary["solved"] else "not solved"
    swing_up_time_s = summary.get("swing_up_time_s")
    swing_up_text = "" if swing_up_time_s is None else f" The swing-up takes {swing_up_time_s:.2f} s."
    return f"Score: {summary['score']:,.1f} of {summary['max_score']:,} steps, {outcome}.{swing_up_text}"


def _format_seconds(seconds: float | None) -> str:
    return "no" if seconds is None else f"{seconds:.2f} s"


def _format_sampled_value(name: str, episode: EpisodeMetrics) -> str:
    return f"{episode.drawn.get(name, 0):.3g}"


def build_episode_table(episodes: Sequence[EpisodeMetrics], plant: Plant, test_plan: TestPlan) -> TextTable:
    """Return a table with one row per test episode, and the columns that apply to `plant` and `test_plan`."""
    x_label = "x error" if test_plan.target_x_m or test_plan.reference else "x"
    formatters: dict[str, Callable[[EpisodeMetrics], str]] = {
        "episode": lambda episode: str(episode.episode),
        "score": lambda episode: str(episode.steps),
        "ended by": lambda episode: episode.outcome,
        "RMS theta": lambda episode: f"{episode.rms_theta_deg:.2f} deg",
        "peak theta": lambda episode: f"{episode.peak_theta_deg:.2f} deg",
        f"RMS {x_label}": lambda episode: f"{episode.rms_x_m:.3f} m",
        f"final {x_label}": lambda episode: f"{episode.final_x_m:+.3f} m",
        "upright from": lambda episode: _format_seconds(episode.swing_up_time_s),
        "settled": lambda episode: _format_seconds(episode.settling_time_s),
        "recovered": lambda episode: _format_seconds(episode.recovery_time_s),
        "switches": lambda episode: f"{episode.switches_per_s:.0f}/s",
    }
    for name in episodes[0].drawn:  # the value sampled from each Between range
        formatters[name] = functools.partial(_format_sampled_value, name)
    if not test_plan.disturbance.push_n and not any(episode.was_pushed for episode in episodes):
        del formatters["recovered"]
    del formatters["peak theta" if plant.swings_freely else "upright from"]
    rows = [[format_cell(episode) for format_cell in formatters.values()] for episode in episodes]
    return [list(formatters), *rows]


def build_log_table(log: pd.DataFrame) -> TextTable:
    """Return a table with one row per episode of a log that was read from a file."""
    # In another program's log, the last row may or may not be a step, so rows are counted instead.
    is_lab_format = {"step", "end"} <= set(log)
    rows = [["episode", "steps" if is_lab_format else "rows", "until", "end", "RMS theta"]]
    for episode_number, episode_log in log.groupby("episode"):
        end = episode_log["end"].iloc[-1] if is_lab_format else ""
        end = EpisodeEnd(end).description if end in EpisodeEnd else end
        length = np.ptp(episode_log["step"]) if is_lab_format else len(episode_log)
        end_time = f"{episode_log['t'].max():.2f} s"
        rms_theta = f"{compute_rms(np.degrees(episode_log['theta'])):.3f} deg"
        rows.append([str(episode_number), str(length), end_time, end or "not recorded", rms_theta])
    return rows


def _format_cells(values: pd.Series, format_spec: str = "", missing_text: str = "") -> list[str]:
    return [format_number(value, format_spec, missing_text) for value in values]


def format_grade_table(grades: pd.DataFrame) -> str:
    """Return `grades` as a table with one row per run or per hand-in, and then the notes of each row.

    "same as" holds a row number. A newline in a column's key splits its header into two rows.
    """
    labels = grades.iloc[:, 0]
    row_numbers = {label: str(number) for number, label in enumerate(labels, 1)}
    identity_names = ("file", "name", "student_number") if "file" in grades else ("run", "method")
    identity_columns = {name.replace("_", "\n"): _format_cells(grades[name], "", "-") for name in identity_names}
    intervals = zip(grades["score_low"], grades["score_high"], strict=True)
    mark_columns = {
        "claimed": _format_cells(grades["claimed"], ".6g", "-"),
        "score": _format_cells(grades["score"], ".1f", "-"),
        "95%\ninterval": ["-" if pd.isna(low) else f"{low:.0f} to {high:.0f}" for low, high in intervals],
        "failed": _format_cells(grades["failed_episodes"], ".0f", "-"),
        "RMS theta\n(deg)": _format_cells(grades["rms_theta_deg"], ".2f", "-"),
        "drift\n(m)": _format_cells(grades["final_abs_x_m"], ".2f", "-"),
        "same\nas": [row_numbers.get(label, "") for label in grades["same_as"]],
    }
    number_column = {"": [str(number) for number in range(1, len(grades) + 1)]}
    columns = number_column | identity_columns | mark_columns
    header_rows = zip(*(header.rpartition("\n")[::2] for header in columns), strict=True)
    rows = [list(row) for row in (*header_rows, *zip(*columns.values(), strict=True))]
    return "\n\n".join([format_table(rows, range(1, len(identity_columns) + 1)), *_format_grade_notes(grades)])


def _format_grade_notes(grades: pd.DataFrame) -> list[str]:
    """Return a wrapped paragraph for each row of `grades` that has text in a column of _GRADE_TEXT_HEADERS."""
    wrapper = textwrap.TextWrapper(
        _GRADE_TEXT_WIDTH, initial_indent=" " * 5, subsequent_indent=" " * 7, break_on_hyphens=False
    )
    columns = {header: _format_cells(grades[name]) for name, header in _GRADE_TEXT_HEADERS.items() if name in grades}
    paragraphs = []
    for index, label in enumerate(grades.iloc[:, 0]):
        notes = [
            escape_control_characters(f"{name}: {cells[index]}") for name, cells in columns.items() if cells[index]
        ]
        if notes:
            heading = escape_control_characters(f"  {index + 1}  {label}")
            paragraphs.append("\n".join([heading, *map(wrapper.fill, notes)]))
    return paragraphs


def _format_tolerated_range(sweep: Sweep) -> str:
    """Format the levels that pass. A bound at either end of the sweep gets the prefix "under" or "over"."""
    tolerated_range = sweep.find_tolerated_range()
    if tolerated_range is None:
        return "fails anyway"
    low, high = tolerated_range
    low_prefix = "under " if low == sweep.levels[0].item() else ""
    high_prefix = "over " if high == sweep.levels[-1].item() else ""
    if sweep.nominal:
        return f"{low_prefix}{low:.2g} to {high_prefix}{high:.3g}"
    return f"{high_prefix}{high:.4g}"


def build_stress_table(results: Sequence[StressResult]) -> TextTable:
    """Return a table with one row per robustness metric and one column per policy."""
    hold_counts = (f"{result.held.count(HOLD_STEPS)} of {len(result.held)}" for result in results)
    sweep_rows = (
        [label, *(_format_tolerated_range(result.sweeps[key]) for result in results)]
        for key, label in _SWEEP_LABELS.items()
    )
    return [
        ["measure", *(result.name for result in results)],  # "measure" is a column name of stress.csv
        [f"{HOLD_STEPS:,}-step holds", *hold_counts],
        ["shortest hold (steps)", *(f"{min(result.held):,}" for result in results)],
        *sweep_rows,
        ["region of attraction (% of map)", *(f"{100 * result.recovers.mean():.0f}" for result in results)],
    ]
