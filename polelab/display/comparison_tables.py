"""Format a comparison's statistics as tables for the terminal, the report and the CSV files."""

import functools
import itertools
import math
from collections.abc import Sequence

import pandas as pd
from scipy import stats

from polelab.comparison.metrics import METRICS, NEVER_COST, Metric
from polelab.comparison.statistics import ComparisonStatistics, VariantResults
from polelab.display.tables import TextTable
from polelab.runs.settings import Json

MAX_VALUE_COLUMNS = 1 + len(METRICS)  # per table in the terminal; the first one has "seeds solved"
MEDIAN_TABLE_NOTE = (
    "Each value is the median over the seeds: with an even number, the worse of the middle two. "
    "A run is solved if no test episode failed. An episode fails if the pole falls or the cart leaves the track, "
    "or if a swing-up is not upright in time. A failed run counts as the worst, in every metric but the score."
)
DIFFERENCE_TABLE_NOTE = (
    "A pair that is in neither order is undecided: these seeds cannot tell. "
    'That is so unless the verdict says that it is not ranked, as for "-".'
)


@functools.cache
def _compute_wilson_interval(solved_count: int, seed_count: int) -> tuple[float, float]:
    return tuple(stats.binomtest(solved_count, seed_count).proportion_ci(method="wilson"))


def _compute_solved_interval(variant: VariantResults) -> tuple[float, float]:
    """Return the 95% confidence interval of the solved fraction, or NaNs for a deterministic or empty variant."""
    if variant.is_deterministic or not variant.seed_count:
        return math.nan, math.nan
    return _compute_wilson_interval(variant.count_runs("solved"), variant.seed_count)


def _format_solved_count(variant: VariantResults) -> str:
    if not variant.seed_count:
        return "-"
    solved_count = variant.count_runs("solved")
    low, high = _compute_solved_interval(variant)
    if math.isnan(low):
        return "yes" if solved_count else "no"
    return f"{solved_count}/{variant.seed_count} ({100 * low:.0f}-{high:.0%})"


def build_median_table(variants: Sequence[VariantResults]) -> TextTable:
    """Return a table with each variant's median per metric. It has an "errors" column only if a run raised one."""
    rows = [["setting", "seeds solved", *(metric.name for metric in variants[0].medians), "errors"]]
    for variant in variants:
        label = f"#{variant.number} {variant.label}"
        medians = (metric.format_cost(cost) for metric, cost in variant.medians.items())
        rows.append([label, _format_solved_count(variant), *medians, str(variant.error_count)])
    return rows if any(variant.error_count for variant in variants) else [row[:-1] for row in rows]


def split_table(table: TextTable) -> list[TextTable]:
    """Split a median table after every MAX_VALUE_COLUMNS value columns. Each part repeats the first column."""
    if len(table[0]) <= MAX_VALUE_COLUMNS + 2:  # a single extra column needs no table of its own
        return [table]
    column_groups = itertools.batched(range(1, len(table[0])), MAX_VALUE_COLUMNS, strict=False)
    return [[[row[0], *(row[index] for index in columns)] for row in table] for columns in column_groups]


def build_difference_table(statistics: ComparisonStatistics, variants: Sequence[VariantResults]) -> TextTable:
    """Return a table of the significantly worse variants, per variant and metric, or [] if there are none."""
    if not statistics.differences:
        return []

    def format_cell(variant: VariantResults, metric: Metric) -> str:
        worse_numbers = [worse.number for worse in statistics.get_worse_variants(variant, metric)]
        if worse_numbers:
            return _format_number_ranges(worse_numbers)
        return "none" if statistics.is_ranked(variant, metric) else "-"

    metrics = statistics.metrics
    rows = [[f"#{variant.number}", *(format_cell(variant, metric) for metric in metrics)] for variant in variants]
    return [["is ahead of", *(metric.name for metric in metrics)], *rows]


def _format_number_ranges(numbers: list[int]) -> str:
    """Join three or more consecutive numbers into a range: [1, 2, 3, 5] gives "#1-3 #5"."""
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        group = [number for _, number in pairs]
        parts += [f"#{group[0]}-{group[-1]}"] if len(group) > 2 else [f"#{number}" for number in group]
    return " ".join(parts)


def build_summary_frame(statistics: ComparisonStatistics) -> pd.DataFrame:
    """Return the content of summary.csv. A median that the text table shows as "never" or "failed" is NaN."""
    rows = []
    for variant in statistics.variants:
        row: Json = {"setting": variant.label, "seeds": variant.seed_count, "errors": variant.error_count}
        for flag in ("diverged", "solved", "held", "collapsed", "drifted"):
            row[flag] = variant.count_runs(flag)
        row["solved_share"] = row["solved"] / variant.seed_count if variant.seed_count else math.nan
        row["solved_low"], row["solved_high"] = _compute_solved_interval(variant)
        for metric, cost in variant.medians.items():
            row[metric.column] = metric.to_value(cost) if cost < NEVER_COST else math.nan
        rows.append(row)
    return pd.DataFrame(rows)


def build_differences_frame(statistics: ComparisonStatistics) -> pd.DataFrame:
    """Return the content of differences.csv: one row per significant difference."""
    rows = [
        (difference.metric.column, difference.better.label, difference.worse.label, difference.p)
        for difference in statistics.differences
    ]
    return pd.DataFrame(rows, columns=["measure", "better", "worse", "p"])
