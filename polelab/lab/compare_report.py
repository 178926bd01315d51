"""The output of a finished comparison: tables, verdict, saved runs, figure and report."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from polelab.bootstrap.paths import format_shell_path
from polelab.comparison.conditions import find_differing_conditions
from polelab.comparison.metrics import DRIFT, RMS_THETA
from polelab.comparison.runner import ComparisonRunner
from polelab.comparison.statistics import ComparisonStatistics, VariantResults, VariantSpec
from polelab.comparison.store import ResultStore
from polelab.comparison.summary_text import build_notes, build_verdict
from polelab.comparison.variant_facts import build_variant_facts
from polelab.display import comparison_tables, style, tables
from polelab.display.comparison import VariantRow, plot_comparison
from polelab.display.trajectories import Trace
from polelab.evaluation.metrics import EpisodeMetrics
from polelab.lab.console import format_hand_in_hint
from polelab.report.rendering import write_report
from polelab.runs import writer
from polelab.runs.history import compute_evaluation_interval
from polelab.runs.reader import SavedRun
from polelab.runs.settings import Json
from polelab.runs.writer import sanitize_name

MAX_PLOTTED_VARIANTS = 10
MAX_PRINTED_VARIANTS = 30
MAX_REPORTED_VARIANTS = 500


class Comparison(NamedTuple):
    """The result of `compare()`."""

    folder: Path  # the output directory
    runs: pd.DataFrame  # one row per variant and seed
    summary: pd.DataFrame  # one row per variant
    verdict: str
    differences: pd.DataFrame  # one row per statistically significant difference


class _MedianEpisode(NamedTuple):
    """The test episode of a saved run that is nearest to its variant's medians."""

    run: SavedRun
    metrics: EpisodeMetrics

    @property
    def log(self) -> pd.DataFrame:
        return self.run.test[self.run.test["episode"] == self.metrics.episode]

    @property
    def seed(self) -> int:
        """The script's SEED. The key `seed` of settings.json is the model's, and is None for a controller."""
        return self.run.settings["script_seed"]

    @property
    def name(self) -> str:
        return f"seed {self.seed}, episode {self.metrics.episode}"


type _MedianEpisodes = dict[VariantResults, _MedianEpisode]


def finalize_comparison(runner: ComparisonRunner, store: ResultStore, report: bool) -> Comparison:
    """Compute the statistics of the trials in `store`. If `report` is True, also print and save them."""
    runs = store.write_runs()
    statistics = ComparisonStatistics(runs, _build_variant_specs(runner, store))
    summary = comparison_tables.build_summary_frame(statistics)
    differences = comparison_tables.build_differences_frame(statistics)
    verdict = build_verdict(statistics)
    if report:
        writer.write_csv(store.directory / "summary.csv", summary, add_bom=True)
        writer.write_csv(store.directory / "differences.csv", differences, add_bom=True)
        _print_statistics(statistics, verdict)
        _write_comparison_report(runner, store, statistics, verdict)
    return Comparison(store.directory, runs, summary, "\n".join(verdict), differences)


def _build_variant_specs(runner: ComparisonRunner, store: ResultStore) -> list[VariantSpec]:
    variant_metadata = runner.variant_metadata
    all_conditions = find_differing_conditions(variant_metadata, [variant.path for variant in runner.variants])
    specs = []
    for variant, metadata, conditions, optional_metrics in zip(
        runner.variants, variant_metadata, all_conditions, store.list_optional_metrics(), strict=True
    ):
        total_steps = metadata["total_steps"]
        evaluation_interval = compute_evaluation_interval(total_steps) if total_steps else 0
        if total_steps is None:  # a loop of unknown length has a growing interval, so only equal steps are ties
            evaluation_interval = 1
        specs.append(VariantSpec(variant.label, variant.values, conditions, evaluation_interval, optional_metrics))
    return specs


def _print_statistics(statistics: ComparisonStatistics, verdict: list[str]) -> None:
    variants = statistics.get_best_variants(MAX_PRINTED_VARIANTS)
    for table in comparison_tables.split_table(comparison_tables.build_median_table(variants)):
        print(f"\n{tables.format_table(table)}")
    print("  In brackets: the likely share of all seeds (95% sure).")
    print("  The rest are medians: the middle seed's value, or the worse of the middle two.")
    if any(variant.median_failure_cause for variant in variants):
        print('  "failed" is the worst value: half or more of the seeds failed the test.')
    lines = ["", *verdict, *(f"Note: {note}" for note in build_notes(statistics))]
    print("\n".join(map(tables.escape_control_characters, lines)))


def _write_comparison_report(
    runner: ComparisonRunner, store: ResultStore, statistics: ComparisonStatistics, verdict: list[str]
) -> None:
    """Write the median runs, summary.json, episodes.csv, comparison.png and report.html."""
    directory = store.directory
    plotted_variants = statistics.get_best_variants(MAX_PLOTTED_VARIANTS)
    reported_variants = statistics.get_best_variants(MAX_REPORTED_VARIANTS)
    episodes, notes = _save_median_runs(runner, store, [variant for variant in plotted_variants if variant.seed_count])
    variant_count = len(statistics.variants)
    if variant_count > MAX_PLOTTED_VARIANTS:
        notes.append(f"The figure has the best {MAX_PLOTTED_VARIANTS} of {variant_count:,} settings: see summary.csv.")
    for note in notes:
        print(f"Note: {note}")
    summary_json = {
        "verdict": verdict,
        "diagnoses": build_notes(statistics) + notes,
        "table": comparison_tables.build_median_table(reported_variants),
        "table_key": comparison_tables.MEDIAN_TABLE_NOTE,
        "meanings": {metric.name: metric.description for metric in statistics.metrics},
        "leads": comparison_tables.build_difference_table(statistics, reported_variants),
        "leads_key": comparison_tables.DIFFERENCE_TABLE_NOTE,
        "episodes": _build_episode_table(episodes),
        "variants": _describe_variants(runner, reported_variants),
    }
    writer.write_json(directory / "summary.json", summary_json)
    if episodes:
        logs = [episode.log.assign(setting=variant.number, seed=episode.seed) for variant, episode in episodes.items()]
        writer.write_csv(directory / "episodes.csv", pd.concat(logs))
    _save_comparison_figure(store, plotted_variants, episodes)

    write_report(directory)
    print(f"\nSaved in {format_shell_path(directory)}. Open report.html there.\n{format_hand_in_hint(directory)}")
    if episodes:
        print(f"  To plot each setting's typical seed: python -m polelab plot {format_shell_path(directory)}")


def _describe_variants(runner: ComparisonRunner, variants: list[VariantResults]) -> list[Json]:
    """Return the number of each of `variants`, and the facts that the report's appendix shows beside its diff."""
    has_several_scripts = len({variant.path for variant in runner.variants}) > 1
    variant_metadata = runner.variant_metadata
    descriptions = []
    for variant in variants:
        index = variant.number - 1
        facts = build_variant_facts(variant_metadata[index], runner.variants[index].script.text, has_several_scripts)
        descriptions.append({"number": variant.number, **facts})
    return descriptions


def _save_median_runs(
    runner: ComparisonRunner, store: ResultStore, variants: list[VariantResults]
) -> tuple[_MedianEpisodes, list[str]]:
    """Rerun each variant's median seed into a run directory, unless an earlier call saved it.

    Return each variant's median episode, and a note for each rerun that did not reproduce its trial.
    """
    jobs = {variant: (variant.number - 1, variant.find_median_seed()) for variant in variants}
    directories = {
        variant: store.directory / f"{variant.number}-{sanitize_name(variant.label)}" for variant in variants
    }

    def has_saved_run(variant: VariantResults) -> bool:
        _, seed = jobs[variant]
        run = SavedRun(directories[variant])
        return (run.folder / "settings.json").is_file() and run.settings.get("script_seed") == seed

    runner.save_runs({jobs[variant]: directories[variant] for variant in variants if not has_saved_run(variant)})
    episodes = {}
    notes = []
    for variant in filter(has_saved_run, variants):
        run = SavedRun(directories[variant])
        row = store.trials[jobs[variant]].cells
        episodes[variant] = _MedianEpisode(run, _find_median_episode(variant, run))
        if any(run.summary[metric.column] != row[metric.column] for metric in (RMS_THETA, DRIFT)):
            notes.append(
                f"Seed {row['seed']} of #{variant.number} gave another result when it was run "
                "again for the figure. The script uses something that SEED does not fix."
            )
    return episodes, notes


def _find_median_episode(variant: VariantResults, run: SavedRun) -> EpisodeMetrics:
    def compute_distance(metrics: EpisodeMetrics) -> float:
        cause = metrics.outcome if metrics.failed else ""
        return variant.compute_distance_to_median(metrics.steps, cause, metrics.rms_theta_deg, metrics.final_x_m)

    return min(run.episodes, key=compute_distance)


def _build_episode_table(episodes: _MedianEpisodes) -> tables.TextTable:
    rows = [["setting", "is drawn from", "score", "ended by", RMS_THETA.name, DRIFT.name]]
    for variant, episode in episodes.items():
        metrics = episode.metrics
        rms_theta = RMS_THETA.format_cost(metrics.rms_theta_deg)
        drift = DRIFT.format_cost(abs(metrics.final_x_m))
        rows.append([f"#{variant.number}", episode.name, str(metrics.steps), metrics.outcome, rms_theta, drift])
    return rows


def _save_comparison_figure(store: ResultStore, variants: list[VariantResults], episodes: _MedianEpisodes) -> None:
    rows = []
    for variant in variants:
        trials = (store.trials[variant.number - 1, seed] for seed in variant.runs["seed"])
        curves = [np.array(trial.curve, float) for trial in trials if trial.curve]
        if variant not in episodes:
            rows.append(VariantRow(variant, curves, None, "no run finished"))
            continue
        episode = episodes[variant]
        caption = episode.name
        if episode.metrics.end.is_failure:
            caption += f": {episode.metrics.outcome} at {episode.log['t'].max():.2f} s"
        elif episode.metrics.failed:
            caption += f": {episode.metrics.outcome}"
        rows.append(VariantRow(variant, curves, Trace(episode.log, *episode.run.conditions), caption))
    style.save_figure(plot_comparison(rows), store.directory / "comparison.png")
