"""Test a comparison's statistics against SciPy and by simulation."""

import math
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from polelab.comparison import statistics
from polelab.comparison.metrics import METRICS
from polelab.comparison.statistics import ComparisonStatistics, VariantSpec
from polelab.comparison.summary_text import build_verdict
from polelab.display import comparison_tables

BALANCING_SCORE = {"none": 0.0, "some": 0.4, "most": 0.8, "all": 1.0}  # the fraction of runs that survive


def make_runs(scores, **columns):
    """Return a runs table from `scores`, of shape (variants, seeds). Columns not in `columns` are constant."""
    scores = np.asarray(scores, float)
    defaults = dict(rms_theta_deg=1, final_abs_x_m=0.1, settling_time_s=1, switches_per_s=30, rms_force_n=10)
    defaults.update(solved_from_step=5_000, seed=np.arange(scores.shape[1]), status="ok", note="Oops")
    defaults.update(fingerprint=np.arange(scores.size).reshape(scores.shape), score=scores)
    defaults.update(solved=scores == 500, held=scores == 500, collapsed=False, drifted=False)
    defaults.update(ends=np.where(scores == 500, "time:5", "angle:5"))
    columns = defaults | columns
    table = pd.DataFrame({name: np.broadcast_to(values, scores.shape).ravel() for name, values in columns.items()})
    table.attrs["settings"] = len(scores)
    return table


def make_equal_variants(survival_rate, size, rng):
    """Return identically distributed variants. Independent metrics are the worst case for the Bonferroni rule."""
    scores = np.where(rng.random(size) < survival_rate, 500, rng.uniform(20, 470, size))
    metrics = {metric.column: rng.lognormal(size=size) for metric in METRICS[1:-1]}
    return make_runs(scores, **metrics, solved_from_step=5_000 * rng.geometric(0.3, size))


def compute_statistics(table, **spec_fields):
    """Return the statistics of `table`. Each of `spec_fields` lists a VariantSpec field's value for each variant."""
    count = table.attrs["settings"]
    labels = [*"ABCDEFGHI", *(f"S{index}" for index in range(9, count))][:count]
    specs = [VariantSpec(label, {"key": label}, frozendict(), 5_000) for label in labels]
    for name, values in spec_fields.items():
        specs = [spec._replace(**{name: value}) for spec, value in zip(specs, values, strict=True)]
    return ComparisonStatistics(table, specs)


def get_significant_pairs(table, **spec_fields):
    """Return (metric column, better label, worse label) for each significant difference."""
    differences = compute_statistics(table, **spec_fields).differences
    return {(metric.column, better.label, worse.label) for metric, better, worse, _ in differences}


def get_verdict_text(table, **spec_fields):
    return " ".join(build_verdict(compute_statistics(table, **spec_fields)))


def test_summary_uses_upper_median_and_wilson_interval():
    theta = [0.1, 0.2, 0.3, 9, 0.4, 1.42, 0.01, 0.01]
    result = compute_statistics(make_runs([[500] * 6 + [10, 480]], rms_theta_deg=theta, settling_time_s=np.nan))
    row = comparison_tables.build_summary_frame(result).iloc[0]
    z = 1.959964
    n = 8
    p = 6 / 8
    center = p + z**2 / (2 * n)
    half_width = z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    expected = np.array([center - half_width, center + half_width]) / (1 + z**2 / n)
    np.testing.assert_allclose([row["solved_low"], row["solved_high"]], expected, atol=1e-6)
    assert row["rms_theta_deg"] == 1.42
    assert math.isnan(row["settling_time_s"])
    header, cells = comparison_tables.build_median_table(result.variants)
    assert cells[1:6] == ["6/8 (41-93%)", "500", "1.42 deg", "0.10 m", "never"]
    assert "IQM" not in str(header)
    assert result.variants[0].find_median_seed() == 5


@pytest.mark.parametrize("survival_rate, size", [(0.4, (2, 10)), (1, (5, 10)), (0.8, (2, 30))])
def test_equal_variants_respect_error_rate(survival_rate, size):
    """At a true rate of 5%, more than 11 false positives in 100 have a probability below 1%."""
    rng = np.random.default_rng(0)
    assert sum(bool(get_significant_pairs(make_equal_variants(survival_rate, size, rng))) for _ in range(100)) <= 11


@pytest.mark.parametrize("seed", range(5))
def test_p_value_and_z_score_match_scipy_with_ties(seed):
    a, b = np.random.default_rng(seed).integers([[0], [2]], [[3], [6]], (2, 6)).astype(float)
    permutation_method = stats.PermutationMethod(n_resamples=np.inf)
    exact = stats.mannwhitneyu(a, b, alternative="less", method=permutation_method).pvalue
    asymptotic = stats.mannwhitneyu(a, b, alternative="less", method="asymptotic").pvalue
    assert statistics.compute_p_value(a, b) == pytest.approx(exact)
    assert stats.norm.sf(statistics.compute_z_scores(np.array([a, b]))[0, 1]) == pytest.approx(asymptotic)


def test_p_value_matches_fisher_test_for_survival_counts():
    table = make_runs([[500] * 20, [500] * 11 + list(range(100, 109))])
    difference = compute_statistics(table).differences[0]
    assert difference.p == pytest.approx(stats.fisher_exact([[20, 0], [11, 9]], "greater").pvalue)


def test_each_metric_is_tested_separately():
    table = make_runs([[500] * 10] * 2, final_abs_x_m=[[0.02], [0.28]], solved_from_step=[[5e4], [1e4]])
    assert [difference.p for difference in compute_statistics(table).differences] == pytest.approx(
        [1 / math.comb(20, 10)] * 2
    )
    assert get_significant_pairs(table) == {("final_abs_x_m", "A", "B"), ("solved_from_step", "B", "A")}


def test_early_failure_wins_no_metric():
    low_costs = {metric.column: [[0.001], [9]] for metric in METRICS[1:]}
    table = make_runs([[9] * 10, [500] * 10], **{**low_costs, "settling_time_s": [[0], [np.nan]]})
    expected = {(metric.column, "B", "A") for metric in METRICS if metric.name != "settling time"}
    assert get_significant_pairs(table) == expected  # "never" in the settling time ties with a failure


@pytest.mark.parametrize("variant_count, survival_rate", [(25, 1), (25, 0.5), (80, 0)])
def test_large_difference_is_significant_among_many_variants(variant_count, survival_rate):
    table = make_equal_variants(survival_rate, (variant_count, 10), np.random.default_rng(2))
    table.loc[:9, ["score", "held", "final_abs_x_m"]] = 500, True, 1e-4
    pairs = get_significant_pairs(table)
    worse_labels = {worse for column, better, worse in pairs if (column, better) == ("final_abs_x_m", "A")}
    assert len(worse_labels) == variant_count - 1
    assert re.search(r"[Dd]rift[^:]*: #1 \(A\) is best, with 0.00 m; it is ahead of #2, ", get_verdict_text(table))


def test_training_metric_ties_within_evaluation_interval():
    assert not get_significant_pairs(make_runs([[500] * 10] * 2, solved_from_step=[[10_002], [10_000]]))
    table = make_runs([[500] * 10] * 2, solved_from_step=[[500], [15_000]])
    assert not get_significant_pairs(table, evaluation_interval=[500, 15_000])
    assert 'not ranked in "solved from"' in get_verdict_text(table, evaluation_interval=[500, 15_000])


@pytest.mark.parametrize("effect", ["drift", "falls"])
def test_required_seed_count_is_sufficient_and_not_excessive(effect):
    def make_table(seeds):
        quantiles = (np.arange(seeds) + 0.5) / seeds
        if effect == "falls":
            return make_runs([[500] * seeds, np.where(quantiles < 0.6, 500, 400 * quantiles)])
        spread = stats.norm.ppf(quantiles)
        return make_runs(np.full((2, seeds), 500), final_abs_x_m=[3 + spread, 3.6 + spread])

    required_seed_count = compute_statistics(make_table(10)).required_seed_count
    assert f"about {required_seed_count} seeds would show it" in get_verdict_text(make_table(10))
    assert get_significant_pairs(make_table(required_seed_count))
    assert not get_significant_pairs(make_table(required_seed_count // 3))


@pytest.mark.parametrize("majority_ends, minority_ends", [("position:4 time:1", "angle:5"), ("time:5", "position:5")])
def test_median_seed_fails_as_most_seeds_did(majority_ends, minority_ends):
    scores = [100, 110, 120, 130, 300, 400, 410, 420, 500, 500]  # seed 4 has the median score
    ends = [majority_ends] * 4 + [minority_ends] + [majority_ends] * 3 + ["time:5"] * 2
    (variant,) = compute_statistics(make_runs([scores], ends=ends)).variants
    assert variant.find_median_seed() == 5
