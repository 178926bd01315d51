"""A comparison's medians and significant differences, by the Mann-Whitney U test, which is exact with ties.

The verdict, the tables and the figure only present what is computed here.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, stats

from polelab.comparison.conditions import Conditions
from polelab.comparison.metrics import (
    DRIFT,
    FAILURE_COST,
    METRICS,
    NEVER_COST,
    RMS_FORCE,
    RMS_THETA,
    SCORE,
    Metric,
    compute_median,
)
from polelab.evaluation.rollout import EpisodeEnd

MAX_EXACT_SEED_COUNT = 60  # with more seeds, the normal approximation is as accurate
FAMILY_ERROR_RATE = 0.05  # the probability of any significant difference among equal variants
MIN_NEAR_MISS_Z = 1.0  # an undecided difference with a lower z-score is not reported
SWING_UP_FAILURE = "not upright in time"  # the cause if a run failed although every episode reached the time limit


def compute_z_scores(costs: np.ndarray) -> np.ndarray:
    """Return the matrix whose element [a, b] is the z-score for "variant a has lower costs than variant b".

    `costs` has the shape (variants, seeds). This is the normal approximation of U, with tie and
    continuity corrections. A pair whose runs all tie gets NaN.
    """
    variant_count, n = costs.shape
    values, value_indices = np.unique(costs, return_inverse=True)
    variant_indices = np.repeat(np.arange(variant_count), n)
    value_counts = sparse.csr_array(
        (np.ones(costs.size), (variant_indices, value_indices.ravel())), (variant_count, len(values))
    )
    # For each pair, the sum of t^3 - t over the values, where t is the value's count in both variants.
    cubes = value_counts.power(3).sum(axis=1)
    cross_terms = (value_counts.power(2) @ value_counts.T).toarray()
    tie_term = np.add.outer(cubes, cubes) + 3 * (cross_terms + cross_terms.T) - 2 * n
    variance = n * n / 12 * (2 * n + 1 - tie_term / (2 * n * (2 * n - 1)))

    def compute_u(sorted_costs: np.ndarray) -> np.ndarray:
        """Count, against each variant, the pairs of runs in which `sorted_costs` is lower. A tie counts 0.5."""
        return (sorted_costs.searchsorted(costs, "left") + sorted_costs.searchsorted(costs, "right")).sum(axis=1) / 2

    u = np.array([compute_u(sorted_costs) for sorted_costs in np.sort(costs, axis=1)])
    return (u - n * n / 2 - 0.5) / np.sqrt(np.where(variance > 1e-9, variance, np.nan))


def compute_p_value(lower: np.ndarray, higher: np.ndarray) -> float:
    """Return the one-sided p-value for "`lower` has lower costs than `higher`". Their lengths must be equal."""
    n = len(lower)
    ranks = stats.rankdata(np.concatenate([lower, higher]))
    if n > MAX_EXACT_SEED_COUNT:
        return float(stats.mannwhitneyu(ranks[:n], ranks[n:], alternative="less").pvalue)
    doubled_ranks = (2 * ranks).astype(int)  # tied ranks can be half-integers
    cdf = _compute_rank_sum_cdf(tuple(sorted(doubled_ranks.tolist())))
    rank_sum = doubled_ranks[:n].sum()
    return float(cdf[rank_sum]) if rank_sum < len(cdf) else 1.0


@functools.lru_cache(maxsize=1_000)
def _compute_rank_sum_cdf(ranks: tuple[int, ...]) -> np.ndarray:
    """Return the CDF of the sum of a random half of `ranks`, for each sum up to the mean.

    SciPy's exact method ignores ties, and its permutation test would enumerate every subset.
    """
    sample_size = len(ranks) // 2
    subset_counts = np.zeros((sample_size + 1, sum(ranks) // 2 + 1))  # indexed by [subset size, rank sum]
    subset_counts[0, 0] = 1
    for rank in ranks:
        subset_counts[1:, rank:] += subset_counts[:-1, :-rank].copy()
    return subset_counts[sample_size].cumsum() / math.comb(len(ranks), sample_size)


def estimate_seed_count(z: float, seed_count: int, alpha: float) -> int:
    """Return the seeds that give 80% power at level `alpha`, for the effect that gave `z` on `seed_count` seeds.

    z grows with the square root of the seed count. The result is rounded up to a multiple of 10.
    """
    required = seed_count * ((stats.norm.isf(alpha) + stats.norm.isf(0.2)) / z) ** 2
    return 10 * math.ceil(max(required, seed_count + 1) / 10)


@functools.lru_cache(maxsize=1_000)
def _find_failure_cause(ends: str) -> str:
    """Return the most frequent cause in a failed run. `ends` is its cell of runs.csv, such as "angle:2 time:3"."""
    counts = {EpisodeEnd(end): int(count) for end, count in (item.split(":") for item in ends.split())}
    failures = [end for end in counts if end.is_failure]
    return max(failures, key=counts.__getitem__).description if failures else SWING_UP_FAILURE


class VariantSpec(NamedTuple):
    """The properties of a variant that are the same for all its seeds."""

    label: str
    values: Mapping[str, object]  # by grid key
    conditions: Conditions = frozendict()  # variants are ranked against each other only if these are equal
    evaluation_interval: int = 0  # in training steps; 0 if the variant does not train
    optional_metrics: tuple[Metric, ...] = ()  # the step metrics and user metrics that its runs have

    def has_metric(self, metric: Metric) -> bool:
        """Return True if the variant's runs measure `metric`."""
        if metric.is_training_metric:
            return bool(self.evaluation_interval)
        return metric in (*METRICS, RMS_FORCE, *self.optional_metrics)


def _select_metrics(runs: pd.DataFrame, specs: Sequence[VariantSpec]) -> tuple[Metric, ...]:
    """Return METRICS, RMS_FORCE if it varies among the solved `runs`, and the optional metrics of any of `specs`."""
    forces_n = runs.loc[runs["held"].fillna(False).astype(bool), RMS_FORCE.column]
    does_force_vary = len(set(map(RMS_FORCE.format_cost, forces_n))) > 1
    optional_metrics = dict.fromkeys(metric for spec in specs for metric in spec.optional_metrics)
    return *METRICS, *([RMS_FORCE] if does_force_vary else []), *optional_metrics


class VariantResults:
    """The runs of one variant, with their costs and medians by metric.

    `number` counts from 1, as in "#1". Runs that raised an error are only in `error_runs` and `error_count`.
    """

    def __init__(self, number: int, spec: VariantSpec, runs: pd.DataFrame, metrics: Sequence[Metric]) -> None:
        self.number = number
        self.spec = spec
        self.label = spec.label
        self.error_runs = runs[runs["status"] == "error"]
        self.error_count = len(self.error_runs)
        runs = runs[runs["status"] != "error"]
        survived = runs["held"].to_numpy(bool)
        self.runs = runs.assign(diverged=runs["status"] == "diverged", solved_with_drift=runs["drifted"] & survived)
        self.seed_count = len(self.runs)
        self.failure_count = int((~survived).sum())
        self.failure_causes = [  # of each run; "" if it did not fail
            "" if has_survived else _find_failure_cause(ends)
            for has_survived, ends in zip(survived, runs["ends"], strict=True)
        ]
        self.fingerprints = tuple(self.runs["fingerprint"])
        self.is_deterministic = len(set(self.fingerprints)) == 1
        self.costs = {
            metric: metric.compute_costs(self.runs[metric.column].to_numpy(float, na_value=np.nan), survived)
            for metric in metrics
            if spec.has_metric(metric)
        }
        self.medians = {metric: float(compute_median(self.costs.get(metric, np.zeros(0)))) for metric in metrics}

    def count_runs(self, column: str) -> int:
        """Return the number of runs for which the boolean `column` is True."""
        return int(self.runs[column].sum())

    def count_failure_causes(self) -> list[tuple[str, int]]:
        """Return (cause, run count) for the failed runs, the most frequent cause first."""
        return Counter(filter(None, self.failure_causes)).most_common()

    @functools.cached_property
    def median_failure_cause(self) -> str:
        """The most frequent cause of failure if the median run failed, and otherwise an empty string."""
        return self.count_failure_causes()[0][0] if self.medians[RMS_THETA] == FAILURE_COST else ""

    def compute_distance_to_median(self, score: float, failure_cause: str, rms_theta: float, drift: float) -> float:
        """Return the log-ratio distance of a run or an episode from this variant's medians.

        `rms_theta` is in degrees and `drift` in meters. The distance is infinite unless
        `failure_cause` equals `median_failure_cause`.
        """

        def compute_log_ratio(value: float, metric: Metric) -> float:
            return abs(math.log((abs(value) + 0.02) / (abs(self.medians[metric]) + 0.02)))

        if failure_cause != self.median_failure_cause:
            return math.inf
        if failure_cause:
            return compute_log_ratio(score, SCORE)
        return 2 * compute_log_ratio(rms_theta, RMS_THETA) + compute_log_ratio(drift, DRIFT)

    def find_median_seed(self) -> int:
        """Return the seed of the run that is closest to the medians."""
        rows = self.runs[["score", RMS_THETA.column, DRIFT.column]].to_numpy().tolist()
        distances = [
            self.compute_distance_to_median(score, cause, rms_theta, drift)
            for cause, (score, rms_theta, drift) in zip(self.failure_causes, rows, strict=True)
        ]
        return int(self.runs["seed"].iloc[np.argmin(distances)])


class SignificantDifference(NamedTuple):
    """`better` has lower costs than `worse` in `metric`, with the one-sided p-value `p`."""

    metric: Metric
    better: VariantResults
    worse: VariantResults
    p: float


class ComparisonStatistics:
    """Rank tests of each ordered pair of comparable variants, in each metric.

    The tests share FAMILY_ERROR_RATE equally (Bonferroni). A pair whose runs all tie cannot be
    significant, so it is not counted (Tarone). `runs` is sorted by variant and seed, and has the
    same seeds for each of `specs`.

    Attributes:
        metrics: The metrics that are ranked, starting with METRICS.
        differences: The significant differences.
        are_seeds_too_few: True if no result could be significant with this seed count.
        near_miss: Of the undecided differences that are large enough to matter, the one with the highest z-score.
        required_seed_count: The seeds that would probably make `near_miss` significant.
    """

    def __init__(self, runs: pd.DataFrame, specs: Sequence[VariantSpec]) -> None:
        self.seed_count = n = len(runs) // len(specs)
        variant_runs = (runs.iloc[start : start + n] for start in range(0, len(runs), n))
        self.metrics = metrics = _select_metrics(runs, specs)
        self.variants = list(map(VariantResults, itertools.count(1), specs, variant_runs, itertools.repeat(metrics)))
        self._comparable = {metric: self._find_comparable_pairs(metric) for metric in metrics}
        costs = {metric: self._build_cost_matrix(metric) for metric in metrics}
        z = {metric: np.where(self._comparable[metric], compute_z_scores(costs[metric]), np.nan) for metric in metrics}
        test_count = sum(np.isfinite(z_scores).sum() for z_scores in z.values())
        alpha = FAMILY_ERROR_RATE / max(1, test_count)
        is_small_sample = alpha < FAMILY_ERROR_RATE and n < 30
        self.are_seeds_too_few = is_small_sample and math.comb(2 * n, n) < 1 / alpha
        # The exact test is slow. A pair whose approximate p exceeds sqrt(alpha) is far from significant.
        min_z = math.inf if self.are_seeds_too_few else stats.norm.isf(math.sqrt(alpha))

        self.differences: list[SignificantDifference] = []
        self._is_ahead = {metric: np.zeros_like(self._comparable[metric]) for metric in metrics}  # [better, worse]
        for metric in metrics:
            for a, b in np.argwhere(z[metric] > min_z):
                p = compute_p_value(costs[metric][a], costs[metric][b])
                if p <= alpha:
                    self.differences.append(SignificantDifference(metric, self.variants[a], self.variants[b], p))
                    self._is_ahead[metric][a, b] = True
        self.near_miss, self.required_seed_count = self._find_near_miss(z, alpha)

    def _find_comparable_pairs(self, metric: Metric) -> np.ndarray:
        """Return a boolean matrix of the pairs of variants that can be tested in `metric`."""
        is_usable = [
            not variant.error_count and not variant.is_deterministic and metric in variant.costs
            for variant in self.variants
        ]
        comparable = np.logical_and.outer(is_usable, is_usable)
        comparable &= _build_equality_matrix([variant.spec.conditions for variant in self.variants])
        if metric.is_training_metric:
            comparable &= _build_equality_matrix([variant.spec.evaluation_interval for variant in self.variants])
        return comparable & ~_build_equality_matrix([variant.fingerprints for variant in self.variants])

    def _build_cost_matrix(self, metric: Metric) -> np.ndarray:
        """Return the costs to rank, with the shape (variants, seeds). A variant without usable costs gets zeros."""
        costs = np.zeros((len(self.variants), self.seed_count))
        for row, variant in zip(costs, self.variants, strict=True):
            if not variant.error_count and metric in variant.costs:
                row[:] = np.minimum(variant.costs[metric], NEVER_COST)  # "never" ties with a failure
                if metric.is_training_metric:  # its resolution is one evaluation interval
                    row[row < 1e15] //= variant.spec.evaluation_interval
        return costs

    def _find_near_miss(self, z: dict[Metric, np.ndarray], alpha: float) -> tuple[SignificantDifference | None, int]:
        """Return `near_miss` and the seed count that it needs, or (None, 0). `z` has the z-scores by metric."""
        failure_counts = [variant.failure_count for variant in self.variants]
        has_fewer_failures = np.less.outer(failure_counts, failure_counts)
        candidates = {}
        for metric in self.metrics:
            medians = np.array([variant.medians[metric] for variant in self.variants])
            is_relevant = has_fewer_failures | metric.find_relevant_differences(medians)
            candidates[metric] = np.where(is_relevant & ~self._is_ahead[metric], np.nan_to_num(z[metric]), 0)
        metric = max(self.metrics, key=lambda metric: candidates[metric].max())
        z_scores = candidates[metric]
        a, b = np.unravel_index(z_scores.argmax(), z_scores.shape)
        max_z = z_scores[a, b]
        if max_z < MIN_NEAR_MISS_Z:
            return None, 0
        difference = SignificantDifference(metric, self.variants[a], self.variants[b], stats.norm.sf(max_z))
        return difference, estimate_seed_count(max_z, self.seed_count, alpha)

    def get_worse_variants(self, variant: VariantResults, metric: Metric) -> list[VariantResults]:
        """Return the variants that are significantly worse than `variant` in `metric`."""
        return [self.variants[index] for index in np.flatnonzero(self._is_ahead[metric][variant.number - 1])]

    def get_undecided_variants(self, variant: VariantResults, metric: Metric) -> list[VariantResults]:
        """Return the variants that are comparable with `variant` in `metric`, and do not differ significantly."""
        row = variant.number - 1
        is_decided = self._is_ahead[metric][row] | self._is_ahead[metric][:, row]
        return [self.variants[index] for index in np.flatnonzero(self._comparable[metric][row] & ~is_decided)]

    def get_better_metrics(self, a: VariantResults, b: VariantResults) -> list[Metric]:
        """Return the metrics in which `a` is significantly better than `b`."""
        return [metric for metric, is_ahead in self._is_ahead.items() if is_ahead[a.number - 1, b.number - 1]]

    def is_comparable(self, a: VariantResults, b: VariantResults) -> bool:
        """Return True if `a` and `b` were tested against each other in any metric."""
        return bool(self._comparable[SCORE][a.number - 1, b.number - 1])

    def is_outranked(self, variant: VariantResults, metric: Metric) -> bool:
        """Return True if any variant is significantly better than `variant` in `metric`."""
        return bool(self._is_ahead[metric][:, variant.number - 1].any())

    def sort_by_metric(self, variants: Iterable[VariantResults], metric: Metric) -> list[VariantResults]:
        """Return `variants`, best first: by median, then by failure count, then by the count of worse variants.

        Outranked variants come last, because a low median can hide many failed runs.
        """

        def get_sort_key(variant: VariantResults) -> tuple[bool, float, int, int]:
            worse_count = self._is_ahead[metric][variant.number - 1].sum()
            return self.is_outranked(variant, metric), variant.medians[metric], variant.failure_count, -worse_count

        return sorted(variants, key=get_sort_key)

    def is_ranked(self, variant: VariantResults, metric: Metric) -> bool:
        """Return True if `variant` was tested against any other variant in `metric`."""
        return bool(self._comparable[metric][variant.number - 1].any())

    def rank_variants(self) -> list[VariantResults]:
        """Return the variants, best first: by median score, then by the sum of the ranks of all medians."""
        medians = pd.DataFrame([list(variant.medians.values()) for variant in self.variants])
        ranks = medians.rank(na_option="bottom")
        return [self.variants[index] for index in np.lexsort((ranks.sum(axis=1), ranks[0]))]

    def get_best_variants(self, count: int) -> list[VariantResults]:
        """Return the `count` best variants of rank_variants(), in grid order."""
        return sorted(self.rank_variants()[:count], key=lambda variant: variant.number)


def _build_equality_matrix(values: Sequence[Hashable]) -> np.ndarray:
    """Return the boolean matrix of values[a] == values[b]."""
    codes_by_value = {value: index for index, value in enumerate(values)}
    codes = [codes_by_value[value] for value in values]
    return np.equal.outer(codes, codes)
