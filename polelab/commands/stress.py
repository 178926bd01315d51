"""The `stress` command: compare the robustness of runs with an LQR baseline."""

from collections.abc import Sequence
from pathlib import Path

from polelab.commands.labels import label_paths
from polelab.display import style
from polelab.evaluation.evaluator import SimulatorEvaluator
from polelab.file_io import find_unused_path
from polelab.lab.stress import measure_stress, report_stress
from polelab.lab.watch import warn_about_custom_env
from polelab.plant.reward import plus_one
from polelab.runs.lookup import load_run


def stress_runs(paths: Sequence[Path], output_path: Path | None) -> None:
    """Stress test the runs at `paths`, reusing saved results, and save the figure to `output_path` if that is set.

    A single run's figure and table are written to its directory, so that its report includes them.
    """
    if output_path:
        style.validate_figure_format(output_path)
    labeled_paths = label_paths(paths)
    results = []
    plants = []
    for label, path in labeled_paths:
        run = load_run(path)
        plants.append(run.plant)
        if run.saved_stress:
            results.append(run.saved_stress._replace(name=f"{label} (saved)"))
            continue
        warn_about_custom_env(run)
        evaluator = SimulatorEvaluator(run.policy, run.plant, plus_one)
        name = f"{label} (plain plant)" if run.env_description else label
        results.append(measure_stress(name, evaluator, run.plant))
    _, first_path = labeled_paths[0]
    run_directory = first_path if len(labeled_paths) == 1 and first_path.is_dir() else None
    if not output_path and not run_directory:
        output_path = find_unused_path(Path("stress.png"))
    report_stress(results, plants, run_directory, output_path)
