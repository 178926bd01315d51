"""Describe a comparison's statistics in short sentences, which students copy into their reports."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from polelab.comparison.metrics import FAILURE_COST, METRICS, NEVER_COST, Metric
from polelab.comparison.statistics import ComparisonStatistics, VariantResults

MAX_DETAIL_COUNT = 3  # the most examples of one finding
MAX_LISTED_VARIANTS = 8  # in one sentence
MAX_SUGGESTED_SEEDS = 200
_WARNINGS_BY_COLUMN = frozendict(
    diverged="Q grew past its true limit, so training diverged,",
    collapsed="Training passed an evaluation and failed the last one",
    solved_with_drift="The test was solved, but the cart ended far from its target,",
)

type _Variants = Sequence[VariantResults]


def build_verdict(statistics: ComparisonStatistics) -> list[str]:
    """Return the lines on what is not ranked, the failures, each metric's best variant, and each key's effect."""
    return [
        *_describe_unranked_variants(statistics),
        *_describe_failures(statistics.variants),
        *_describe_rankings(statistics),
        *_describe_effects(statistics),
        *_suggest_seed_count(statistics),
    ]


def build_notes(statistics: ComparisonStatistics) -> list[str]:
    """Return notes on the runs that raised an error, diverged, collapsed or drifted."""
    notes = []
    variants_with_errors = [variant for variant in statistics.variants if variant.error_count]
    for variant in variants_with_errors[:MAX_DETAIL_COUNT]:
        run = variant.error_runs.iloc[0]
        notes.append(f"{_format_variant(variant)}, seed {run['seed']}: {run['note']}")
    for column, warning in _WARNINGS_BY_COLUMN.items():
        affected = [variant for variant in statistics.variants if variant.count_runs(column)]
        if affected:
            notes.append(f"{warning} with {_format_run_counts(affected, column)}.")
    return notes


def _join_phrases(phrases: Iterable[str]) -> str:
    """Return "a, b and c"."""
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last


def _format_number(variant: VariantResults) -> str:
    return f"#{variant.number}"


def _format_variant(variant: VariantResults) -> str:
    return f"#{variant.number} ({variant.label})"


def _format_list(variants: _Variants, format_item: Callable[[VariantResults], str] = _format_number) -> str:
    """Return "#1 and #2". A long list ends with the count of the omitted variants."""
    if len(variants) > MAX_LISTED_VARIANTS + 1:
        remainder = f"{len(variants) - MAX_LISTED_VARIANTS:,} other settings"
        return _join_phrases([*map(format_item, variants[:MAX_LISTED_VARIANTS]), remainder])
    return _join_phrases(map(format_item, variants))


def _format_run_counts(variants: _Variants, column: str) -> str:
    """List `variants`, each with its count of the runs for which the boolean `column` is True."""

    def format_count(variant: VariantResults) -> str:
        if variant.is_deterministic:
            return _format_number(variant)
        return f"#{variant.number} ({variant.count_runs(column)} of {variant.seed_count} seeds)"

    return _format_list(variants, format_count)


def _format_metric_names(metrics: Iterable[Metric]) -> str:
    return _join_phrases(metric.name for metric in metrics)


def _group_variants(
    variants: Iterable[VariantResults], key: Callable[[VariantResults], Hashable]
) -> list[list[VariantResults]]:
    groups: dict[Hashable, list[VariantResults]] = {}
    for variant in variants:
        groups.setdefault(key(variant), []).append(variant)
    return list(groups.values())


def _group_by_conditions(statistics: ComparisonStatistics) -> list[list[VariantResults]]:
    """Return the variants without errors, in groups that have the same test and plant."""
    variants = (variant for variant in statistics.variants if not variant.error_count)
    return _group_variants(variants, lambda variant: variant.spec.conditions)


def _group_by_evaluation_interval(variants: _Variants) -> list[list[VariantResults]]:
    """Return the `variants` that train, in groups that are comparable in a training metric."""
    trained = (variant for variant in variants if variant.spec.evaluation_interval)
    return _group_variants(trained, lambda variant: variant.spec.evaluation_interval)


def _describe_unranked_variants(statistics: ComparisonStatistics) -> Iterator[str]:
    """Yield the reasons why some pairs of variants get no rank test."""

    def format_error_count(variant: VariantResults) -> str:
        return f"#{variant.number} ({variant.error_count} of {statistics.seed_count} runs)"

    variants_with_errors = [variant for variant in statistics.variants if variant.error_count]
    if variants_with_errors:
        yield f"Errors stopped {_format_list(variants_with_errors, format_error_count)}. Such a setting is not ranked."
    variants = [variant for variant in statistics.variants if not variant.error_count]
    condition_groups = _group_by_conditions(statistics)
    if len(condition_groups) > 1:
        differences = filter(None, (_describe_condition(variants, name) for name in variants[0].spec.conditions))
        yield f"Settings with different tests or plants are not ranked against each other. {' '.join(differences)}"

    deterministic = [variant for variant in variants if variant.is_deterministic]
    if statistics.seed_count == 1 and any(variant.spec.evaluation_interval for variant in variants):
        yield "Nothing is ranked: one seed is one result, and another seed may differ. Use 10 to rank the settings."
    elif len(deterministic) == 1:
        yield f"{_format_variant(deterministic[0])} gives one result for all seeds, so it has values but is not ranked."
    elif deterministic:
        names = _format_list(deterministic, _format_variant)
        yield f"{names} each give one result for all seeds, so they have values but are not ranked."

    groups = _group_variants(variants, lambda variant: variant.fingerprints)
    duplicate_groups = [group for group in groups if len(group) > 1]
    for group in duplicate_groups[:MAX_DETAIL_COUNT]:
        yield f"{_format_list(group)} gave identical runs, so the edit between them changed nothing."
    if any(len(_group_by_evaluation_interval(group)) > 1 for group in condition_groups):
        names = _format_metric_names(metric for metric in METRICS if metric.is_training_metric)
        yield f'Trainings of different lengths are not ranked in "{names}": their evaluations differ.'


def _describe_condition(variants: _Variants, name: str) -> str:
    """Return a sentence with the values of the condition `name`, or "" if all `variants` have the same."""
    groups = _group_variants(variants, lambda variant: variant.spec.conditions[name])
    clauses = [f"{group[0].spec.conditions[name]} in {_format_list(group)}" for group in groups[:MAX_LISTED_VARIANTS]]
    if len(groups) > MAX_LISTED_VARIANTS:
        clauses.append("other values in the rest")
    return f"{name} is {'; '.join(clauses)}." if len(groups) > 1 else ""


def _describe_failures(variants: _Variants) -> Iterator[str]:
    """Yield a sentence for each variant with failed runs, which counts them by cause."""
    finished = [variant for variant in variants if variant.seed_count]
    failed = [variant for variant in finished if variant.failure_count]
    if finished and not failed:
        yield "No run failed." if len(finished) == len(variants) else "No run that finished failed."
    listed = failed[:MAX_LISTED_VARIANTS] if len(failed) > MAX_LISTED_VARIANTS + 1 else failed
    for variant in listed:
        cause_counts = variant.count_failure_causes()
        extent = "" if variant.is_deterministic else f" on {variant.failure_count} of {variant.seed_count} seeds"
        causes = [f"{cause} on {count}" if len(cause_counts) > 1 else cause for cause, count in cause_counts]
        yield f"{_format_variant(variant)} failed{extent}: {_join_phrases(causes)}."
    if len(failed) > len(listed):
        yield f"{len(failed) - len(listed):,} other settings had failed runs too: summary.csv has their counts."


def _describe_rankings(statistics: ComparisonStatistics) -> Iterator[str]:
    """Yield a sentence for each metric, in each group of variants that have the same test and plant."""
    all_groups = _group_by_conditions(statistics)
    groups = [group for group in all_groups if len(group) > 1]
    for group in groups[:MAX_DETAIL_COUNT]:
        metrics_by_text: dict[tuple[str, str], list[Metric]] = {}  # metrics with the same text share a sentence
        for metric in statistics.metrics:
            if metric.is_training_metric:
                subgroups = _group_by_evaluation_interval(group)
                has_scope = len(all_groups) > 1 or len(subgroups) > 1
            else:
                subgroups = [[variant for variant in group if metric in variant.costs]]
                has_scope = len(all_groups) > 1 or subgroups != [group]
            for variants in [subgroup for subgroup in subgroups if len(subgroup) > 1][:MAX_DETAIL_COUNT]:
                scope = f", among {_format_list(variants)}" if has_scope else ""
                metrics_by_text.setdefault((scope, _describe_ranking(statistics, variants, metric)), []).append(metric)
        for (scope, text), metrics in metrics_by_text.items():
            names = _format_metric_names(metrics)
            if not metrics[0].is_user_defined and not names.startswith("x "):  # identifiers keep their case
                names = names[0].upper() + names[1:]
            yield f"{names}{scope}: {text}."
    if len(groups) > MAX_DETAIL_COUNT:
        yield "For the settings with other tests or plants, see summary.csv and differences.csv."


def _describe_ranking(statistics: ComparisonStatistics, variants: _Variants, metric: Metric) -> str:
    """Say which of `variants` is best in `metric`, and what the rank tests show of the best ranked one."""

    def format_median(variant: VariantResults) -> str:
        return metric.format_cost(variant.medians[metric])

    ordered = statistics.sort_by_metric(variants, metric)
    best = ordered[0]
    ranked = [variant for variant in ordered if statistics.is_ranked(variant, metric)]
    if all(variant.medians[metric] >= NEVER_COST for variant in variants):
        text = 'no setting has a value, because every median is "never" or "failed"'
        if all(variant.medians[metric] == FAILURE_COST for variant in variants):
            text = "no setting has a value, because half or more of each setting's runs failed"
        if ranked and statistics.get_worse_variants(ranked[0], metric):
            text += f"; #{ranked[0].number} is {_describe_rank_tests(statistics, ranked[0], metric, [])}"
        return text

    def is_tied(variant: VariantResults) -> bool:
        is_equal = format_median(variant) == format_median(best) and variant.failure_count == best.failure_count
        return is_equal and not statistics.is_outranked(variant, metric)

    tied = [variant for variant in variants if variant is best or is_tied(variant)]
    if len(tied) == len(variants):
        return f"all tie, with {format_median(best)}"
    if len(tied) > 1:
        names = _format_list(tied, _format_variant if len(tied) == 2 else _format_number)
        text = f"{names} tie for best, with {format_median(best)}"
    elif best in ranked:
        text = f"{_format_variant(best)} is best, with {format_median(best)}"
    else:
        text = f"{_format_variant(best)} has the best value, {format_median(best)}"
    if not ranked:
        return text

    if ranked[0] not in tied:
        if ranked[0].medians[metric] >= NEVER_COST:
            return f"{text}; no ranked setting has a value"
        text += f"; of the ranked settings, {_format_variant(ranked[0])} is best, with {format_median(ranked[0])}"
        return f"{text}, and is {_describe_rank_tests(statistics, ranked[0], metric, [])}"
    test_results = _describe_rank_tests(statistics, ranked[0], metric, tied)
    subject = "it" if len(tied) == 1 else _format_number(ranked[0])
    return f"{text}; {subject} is {test_results}" if test_results else text


def _describe_rank_tests(
    statistics: ComparisonStatistics, variant: VariantResults, metric: Metric, excluded: _Variants
) -> str:
    """Return "ahead of #1, and undecided against #2 (0.51 deg)" for `variant`, without the `excluded` variants."""

    def format_with_median(other: VariantResults) -> str:
        if other.medians[metric] == FAILURE_COST:  # the other seeds explain why the pair is undecided
            return f"#{other.number} (failed on {other.failure_count} of {other.seed_count} seeds)"
        return f"#{other.number} ({metric.format_cost(other.medians[metric])})"

    clauses = []
    if worse := statistics.get_worse_variants(variant, metric):
        clauses.append(f"ahead of {_format_list(worse)}")
    undecided = [other for other in statistics.get_undecided_variants(variant, metric) if other not in excluded]
    if undecided:
        undecided = statistics.sort_by_metric(undecided, metric)
        clauses.append(f"undecided against {_format_list(undecided, format_with_median)}")
    return ", and ".join(clauses)


def _describe_effects(statistics: ComparisonStatistics) -> list[str]:
    """If several grid keys vary, return a sentence for each. The key with the most differences comes first."""
    grid_values = [variant.spec.values for variant in statistics.variants]
    varied_keys = [key for key in grid_values[0] if len({values[key] for values in grid_values}) > 1]
    if len(varied_keys) < 2:
        return []
    effects = [_describe_effect(statistics, key) for key in varied_keys]
    return [sentence for _, sentence in sorted(effects, key=lambda effect: -effect[0]) if sentence]


def _describe_effect(statistics: ComparisonStatistics, key: str) -> tuple[int, str]:
    """Return the count of significant differences between variants that differ only in `key`, and a sentence."""

    def get_other_values(variant: VariantResults) -> Hashable:
        return tuple(value for name, value in variant.spec.values.items() if name != key)

    groups = _group_variants(statistics.variants, get_other_values)
    pairs = [pair for group in groups for pair in itertools.combinations(group, 2)]
    if all(a.fingerprints and a.fingerprints == b.fingerprints for a, b in pairs):
        return 0, f"{key} changed nothing: the runs are identical."
    pairs = [pair for pair in pairs if statistics.is_comparable(*pair)]
    metrics_by_pair = {  # by (better, worse)
        ordered_pair: metrics
        for pair in pairs
        for ordered_pair in (pair, pair[::-1])
        if (metrics := statistics.get_better_metrics(*ordered_pair))
    }
    if not metrics_by_pair:
        return 0, f"These seeds cannot tell whether {key} matters." if pairs else ""

    clauses = []
    for better, worse in sorted(metrics_by_pair, key=lambda pair: -len(metrics_by_pair[pair]))[:MAX_DETAIL_COUNT]:
        better_name, worse_name = (f"#{variant.number} ({variant.spec.values[key]})" for variant in (better, worse))
        metric_names = _format_metric_names(metrics_by_pair[better, worse])
        clauses.append(f"{better_name} is ahead of {worse_name} in {metric_names}")
    decided_count = len(set(map(frozenset, metrics_by_pair)))
    lead_in = ". For example," if len(metrics_by_pair) > MAX_DETAIL_COUNT else ":"
    sentence = (
        f"{key} matters in {decided_count:,} of the {len(pairs):,} pairs that differ in it alone"
        f"{lead_in} {'; '.join(clauses)}."
    )
    return sum(map(len, metrics_by_pair.values())), sentence


def _suggest_seed_count(statistics: ComparisonStatistics) -> Iterator[str]:
    near_miss = statistics.near_miss
    if statistics.are_seeds_too_few:
        yield f"{statistics.seed_count} seeds are too few to show that any setting is ahead, however far. Use more."
    elif near_miss and statistics.required_seed_count <= max(MAX_SUGGESTED_SEEDS, 2 * statistics.seed_count):
        yield (
            f"If #{near_miss.better.number} is really ahead of #{near_miss.worse.number} in {near_miss.metric.name}, "
            f"about {statistics.required_seed_count} seeds would show it."
        )
