"""Test the verdict's sentences on synthetic tables of runs."""

import re

import numpy as np
import pytest
from comparison.test_statistics import (
    compute_statistics,
    get_significant_pairs,
    get_verdict_text,
    make_equal_variants,
    make_runs,
)

from polelab.comparison.conditions import find_differing_conditions
from polelab.comparison.metrics import METRICS
from polelab.comparison.summary_text import build_notes, build_verdict
from polelab.display import comparison_tables
from polelab.evaluation.plan import TestPlan
from polelab.plant.parameters import Disturbance, Plant
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import Settings

SPREAD = np.linspace(0, 1, 10)  # one value per seed


def get_verdict(table, **spec_fields):
    return build_verdict(compute_statistics(table, **spec_fields))


def make_metadata(varying_in_test=frozendict(), **settings):
    return RunMetadata(Settings(**settings), varying_in_test=dict(varying_in_test)).to_json()


def test_verdict_names_failures_then_best_and_undecided_variants():
    scores = [[20] * 10, [500] * 10, [500] * 10, [500] * 3 + [90] * 7]
    ends = [["angle:5"] * 10, ["time:5"] * 10, ["time:5"] * 10, ["time:5"] * 3 + ["angle:1 position:4"] * 7]
    ends[3][-1] = "angle:2 time:3"
    drift = [SPREAD, 0.03 + SPREAD / 1_000, 0.1 + SPREAD / 1_000, 0.5 + SPREAD]
    theta = [SPREAD, 0.4 + SPREAD, 0.3 + SPREAD, 5 + SPREAD]
    verdict = get_verdict(make_runs(scores, ends=ends, final_abs_x_m=drift, rms_theta_deg=theta))
    assert verdict[:5] == [
        "#1 (A) failed on 10 of 10 seeds: the pole fell.",
        "#4 (D) failed on 7 of 10 seeds: the cart left the track on 6 and the pole fell on 1.",
        "Score: #2 (B) and #3 (C) tie for best, with 500; #2 is ahead of #1, and undecided against #4 (90).",
        "RMS theta: #3 (C) is best, with 0.86 deg; it is ahead of #1 and #4, and undecided against #2 (0.96 deg).",
        "Drift: #2 (B) is best, with 0.03 m; it is ahead of #1, #3 and #4.",
    ]


@pytest.mark.parametrize("ends, cause", [("position:5", "the cart left the track"), ("time:5", "not upright in time")])
def test_verdict_names_no_best_value_if_all_variants_fail(ends, cause):
    verdict = get_verdict(make_runs([[9] * 10, [482] * 10], ends=ends))
    assert verdict == [
        f"#1 (A) failed on 10 of 10 seeds: {cause}.",
        f"#2 (B) failed on 10 of 10 seeds: {cause}.",
        "Score: #2 (B) is best, with 482; it is ahead of #1.",
        "RMS theta, drift, settling time, switching rate and solved from: "
        "no setting has a value, because half or more of each setting's runs failed.",
    ]


def test_verdict_names_no_best_variant_if_all_tie():
    verdict = get_verdict(make_runs([[500] * 10] * 3, settling_time_s=np.nan))
    assert verdict[:2] == ["No run failed.", "Score: all tie, with 500."]
    assert 'Settling time: no setting has a value, because every median is "never" or "failed".' in verdict
    assert not re.search("best|ahead", " ".join(verdict))


def test_deterministic_variant_with_best_value_is_named():
    """Exercise 26 in kind: #2 has no seeds, and beats the best ranked variant."""
    fingerprints = [range(10), [77] * 10, range(10, 20), [88] * 10]
    scores = [[500] * 10] * 3 + [[30] * 10]
    table = make_runs(scores, fingerprint=fingerprints, rms_theta_deg=[[0.31], [0.2], [1.5], [0.1]])
    verdict = get_verdict(table, evaluation_interval=[5_000, 0, 5_000, 0])
    assert verdict[:4] == [
        "#2 (B) and #4 (D) each give one result for all seeds, so they have values but are not ranked.",
        "#4 (D) failed: the pole fell.",
        "Score: #1, #2 and #3 tie for best, with 500.",
        "RMS theta: #2 (B) has the best value, 0.20 deg; "
        "of the ranked settings, #1 (A) is best, with 0.31 deg, and is ahead of #3.",
    ]


def test_outranked_variant_is_not_best_despite_lowest_median():
    is_failed = np.arange(200) < 98
    drift = [np.where(np.arange(200) < 198, 0.10, 0.30), np.where(np.arange(200) < 99, 0.01, 0.11)]
    table = make_runs([np.where(is_failed, 50, 500), [500] * 200], final_abs_x_m=[drift[0][::-1], drift[1]])
    result = compute_statistics(table)
    assert result.variants[0].medians[METRICS[2]] < result.variants[1].medians[METRICS[2]]
    assert "Drift: #2 (B) is best, with 0.11 m; it is ahead of #1." in build_verdict(result)


def test_verdict_is_short_for_1000_variants():
    table = make_equal_variants(0.9, (1_000, 10), np.random.default_rng(0))
    table.loc[9_990:, ["score", "held", "final_abs_x_m"]] = 500, True, 1e-4
    verdict = get_verdict(table)
    assert len(verdict) <= 17
    assert max(map(len, verdict)) < 400
    assert any(line.startswith("Drift: #1000 (S999) is best, with 0.00 m") for line in verdict)
    failed_count = (~table["held"].to_numpy().reshape(1_000, 10)).any(axis=1).sum()
    assert verdict[8].startswith(f"{failed_count - 8} other settings had failed runs")


@pytest.mark.parametrize("lowest_rate, has_advice", [(31, False), (0.5, True)])
def test_seed_advice_needs_relevant_difference(lowest_rate, has_advice):
    """Both cases have the same ranks. In exercise 4, the medians are 31.6 and 32.1."""
    rates = [lowest_rate + 2 * SPREAD, lowest_rate + 0.5 + 2 * SPREAD]
    text = get_verdict_text(make_runs([[500] * 10] * 2, switches_per_s=rates))
    assert "undecided against #2" in text
    assert ("seeds would show it" in text) == has_advice


@pytest.mark.parametrize(
    "columns, expected",
    [
        (dict(fingerprint=[[1], [2]]), "#1 (A) and #2 (B) each give one result for all seeds"),
        (dict(fingerprint=range(10)), "#1 and #2 gave identical runs, so the edit between them changed nothing"),
        (dict(status=[["ok"], ["error"]]), "Errors stopped #2 (10 of 10 runs)"),
    ],
)
def test_verdict_starts_with_unranked_variants(columns, expected):
    table = make_runs([[500] * 10] * 2, rms_theta_deg=[[0.3], [0.4]], **columns)
    text = get_verdict_text(table)
    assert text.startswith(expected)
    assert not get_significant_pairs(table)
    assert not re.search("ahead|undecided|would show|is best", text)


@pytest.mark.parametrize(
    "settings, expected",
    [
        (dict(test=TestPlan(disturbance=Disturbance(push_n=5))), "test.disturbance.push_n is 0 in #1 and #2; 5 in #3."),
        (dict(plant=Plant(half_length_m=1)), "plant.half_length_m is 0.5 in #1 and #2; 1 in #3."),
        (dict(varying_in_test={"half_length_m": [0.4, 0.9]}), "is 0.5 in #1 and #2; varied by the env in #3."),
    ],
)
def test_script_with_other_test_or_plant_is_named_and_not_ranked(settings, expected):
    conditions = find_differing_conditions([make_metadata(), make_metadata(), make_metadata(**settings)], "abc")
    table = make_runs([[500] * 10] * 3, rms_theta_deg=[[0.3], [0.4], [0.1]])
    first, *others = get_verdict(table, conditions=conditions)
    assert first.startswith("Settings with different tests or plants are not ranked against each other.")
    assert first.endswith(expected)
    assert "RMS theta, among #1 and #2: #1 (A) is best, with 0.30 deg; it is ahead of #2." in others
    assert "#3" not in " ".join(others)
    assert get_significant_pairs(table, conditions=conditions) == {("rms_theta_deg", "A", "B")}


@pytest.mark.parametrize(
    "settings, is_ranked",
    [
        (dict(plant=Plant(half_length_m=1)), True),
        (dict(test=TestPlan(model="best")), True),
        (dict(plant=Plant(x_limit_m=1)), False),
        (dict(test=TestPlan(steps=100)), False),
    ],
)
@pytest.mark.parametrize("scripts", ["aa", "aabb"])
def test_grid_key_is_ranked_unless_it_changes_the_test(settings, is_ranked, scripts):
    variant_metadata = [make_metadata(), make_metadata(**settings)] * (len(scripts) // 2)
    assert (len(set(find_differing_conditions(variant_metadata, scripts))) == 1) == is_ranked


def test_verdict_lists_strongest_grid_key_first():
    values = [dict(starts=s, reward=r) for s in ("narrow", "wide") for r in ("+1", "centred")]
    table = make_runs([[90] * 10, [500] * 10] * 2, solved_from_step=[[9e4], [5e4], [9e4], [3e4]])
    *_, first, second = get_verdict(table, values=values)
    assert first.startswith("reward matters in 2 of the 2 pairs that differ in it alone: #2 (centred) is ahead of #1")
    assert second == (
        "starts matters in 1 of the 2 pairs that differ in it alone: #4 (wide) is ahead of #2 (narrow) in solved from."
    )


def test_verdict_reports_too_few_seeds():
    text = get_verdict_text(make_runs([[9] * 3, [500] * 3] * 2), values=[dict(a=a, b=b) for a in "xy" for b in "xy"])
    assert "cannot tell whether b matters" in text
    assert "3 seeds are too few" in text


def test_drift_note_counts_only_solved_runs():
    table = make_runs([[500] * 3 + [90] * 7], drifted=True, ends=["time:5"] * 3 + ["position:5"] * 7)
    (note,) = build_notes(compute_statistics(table))
    assert note.endswith("with #1 (3 of 10 seeds).")


def make_random_statistics(rng):
    size = rng.integers(2, 7), rng.choice([1, 3, 10, 20])
    table = make_equal_variants(rng.choice([0.2, 0.9, 1, 1], (size[0], 1)), size, rng)
    for metric in METRICS[1:-1]:
        table[metric.column] *= np.repeat(rng.choice([1, 1, 30], size[0]), size[1])
    table.loc[rng.random(len(table)) < 0.01, "status"] = "error"
    if rng.random() < 0.2:
        table.loc[: size[1] - 1] = table.iloc[[0] * size[1]].to_numpy()
    conditions = [frozendict({"test.steps": steps}) for steps in rng.choice(["500"] * 9 + ["100"], size[0])]
    return compute_statistics(table, conditions=conditions)


def parse_variant_numbers(text):
    spans = re.findall(r"#(\d+)(?:-(\d+))?", text)
    return {number for low, high in spans for number in range(int(low), int(high or low) + 1)}


def assert_ranking_sentence_is_true(line, metric, result):
    """Assert that `line` claims exactly the significant differences of its subject in `metric`."""
    differences = {(item.better.number, item.worse.number) for item in result.differences if item.metric == metric}
    claims, _, undecided = line.partition(": ")[2].partition("undecided against")
    claims, _, worse = claims.partition("ahead of")
    if worse or undecided:
        subject = int(re.findall(r"#(\d)", claims)[-1])
        assert parse_variant_numbers(worse) == {b for a, b in differences if a == subject}
        assert not any(
            {subject, other} == set(pair) for other in parse_variant_numbers(undecided) for pair in differences
        )
    for number, value in re.findall(r"#(\d) \(\w\) (?:is best, with|has the best value,) (.*?)(?:;|, |\.$)", claims):
        assert value == metric.format_cost(result.variants[int(number) - 1].medians[metric])
        assert int(number) not in {b for _, b in differences}


@pytest.mark.parametrize("seed", range(6))
def test_verdict_and_tables_agree_with_statistics(seed):
    rng = np.random.default_rng(seed)
    claim_count = 0
    for result in (make_random_statistics(rng) for _ in range(15)):
        verdict = build_verdict(result)
        text = " ".join(verdict)
        differences = {(better.number, worse.number, metric.name) for metric, better, worse, _ in result.differences}
        assert len(comparison_tables.build_differences_frame(result)) == len(differences)
        table_differences = {
            (better, worse, metric.name)
            for better, row in enumerate(comparison_tables.build_difference_table(result, result.variants)[1:], 1)
            for metric, cell in zip(METRICS, row[1:], strict=True)
            for worse in parse_variant_numbers(cell)
        }
        assert table_differences == differences
        ranked = [variant for difference in result.differences for variant in (difference.better, difference.worse)]
        assert not any(variant.error_count or variant.is_deterministic for variant in ranked)

        for metric in METRICS:
            lines = [line for line in verdict if metric.name.lower() in line.lower().partition(": ")[0]]
            lines = [line for line in lines if not line.startswith("If ")]
            assert lines or not any(result.is_ranked(variant, metric) for variant in result.variants)
            for line in lines:
                assert_ranking_sentence_is_true(line, metric, result)
        for better, worse, name in re.findall(r"If #(\d) is really ahead of #(\d) in (.*?),", text):
            assert (int(better), int(worse), name) not in differences
        failed = set(map(int, re.findall(r"#(\d) \(\w\) failed", text)))
        assert failed == {variant.number for variant in result.variants if not variant.runs["held"].all()}
        assert not (failed and "No run" in text)
        claim_count += text.count("is ahead of")
    assert claim_count > 5
