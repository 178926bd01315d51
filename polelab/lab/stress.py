"""Run and report stress tests against an LQR baseline, for the `stress` command and `Run.stress()`."""

from pathlib import Path

import pandas as pd

from polelab.agents.lqr import design_baseline
from polelab.bootstrap.paths import format_shell_path
from polelab.display import style, tables
from polelab.display.control_plots import plot_stress
from polelab.display.frequency_response import build_frequency_response_rows
from polelab.evaluation import stress as sweeps
from polelab.evaluation.evaluator import Evaluator, SimulatorEvaluator
from polelab.evaluation.stress import StressResult
from polelab.lab.console import create_progress_bar
from polelab.lab.reporting import rebuild
from polelab.plant.parameters import Plant
from polelab.plant.reward import plus_one
from polelab.runs import writer


def measure_stress(name: str, evaluator: Evaluator, plant: Plant) -> StressResult:
    """Run the stress test of `evaluator`. Show a progress bar if it takes more than a second."""
    bar_format = "Stress: {percentage:3.0f}%|{bar:30}| {elapsed} so far"
    with create_progress_bar(bar_format, sweeps.STRESS_EPISODE_COUNT, delay=1) as bar:
        return sweeps.run_stress_test(name, evaluator, plant, bar.update)


def report_stress(
    results: list[StressResult], plants: list[Plant], run_directory: Path | None, output_path: Path | None
) -> None:
    """Print and plot `results`, with an LQR baseline (Q = I, R = 1) for each distinct plant.

    Args:
        results: The stress results of the runs.
        plants: The plants of those runs.
        run_directory: If set, write stress.png and stress.csv there, and rebuild its report.
        output_path: If set, save the figure there too.
    """
    plants = list(dict.fromkeys(plants))
    results = list(results)
    for plant in plants:
        name = "LQR" if len(plants) == 1 else f"LQR, {plant}"
        baseline = measure_stress(name, SimulatorEvaluator(design_baseline(plant), plant, plus_one), plant)
        results.append(baseline._replace(is_reference=True))
    table = tables.build_stress_table(results)
    table += build_frequency_response_rows([result.frequency_response for result in results])
    print(tables.format_table(table))
    print(
        f"A level is tolerated if {sweeps.PASS_FRACTION * sweeps.TRIAL_EPISODES:.0f} of "
        f"{sweeps.TRIAL_EPISODES} episodes last {sweeps.TRIAL_SECONDS:g} s.\n"
        "The bandwidth is where the gain from a sine reference to x falls to -3 dB.\n"
        "Each run's plant gets an LQR, which has its force levels and holds the cart at x = 0."
    )
    figure = plot_stress(results)
    for path in filter(None, [output_path, run_directory and run_directory / "stress.png"]):
        style.save_figure(figure, path)
        print(f"Wrote {format_shell_path(path)}")
    if run_directory:
        header, *rows = table
        writer.write_csv(run_directory / "stress.csv", pd.DataFrame(rows, columns=header), add_bom=True)
        if (run_directory / "report.html").exists():
            rebuild(run_directory)
