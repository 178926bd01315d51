"""Measures examples/dqn_from_scratch.py, and the exercises on the DQN algorithm.

rl_env/bin/python benchmarks/from_scratch.py [GROUP ...]
"""

import itertools
import statistics
import time
from unittest import mock

from harness import ROOT, create_temporary_lab, load_script_variables, print_row, run_groups, time_call
from support import parse_exercises

from polelab import compare, load_run
from polelab.lab.module_logger import ModuleLogger
from polelab.runs.reader import list_variant_runs

SCRIPT = "examples/dqn_from_scratch.py"
FRESH_SEEDS = range(2_000, 2_020)  # no setting of the example was chosen on these
EXERCISE_NUMBERS = (9, 10, 11, 12)
REPEAT_COUNT = 3


def count_solved_seeds() -> None:
    """Train the unedited example on each of FRESH_SEEDS, and print how many are solved."""
    result = compare(ROOT / SCRIPT, {"case": {"from scratch": {}}}, FRESH_SEEDS, report=False)
    print(result.summary.round(2).to_string(), flush=True)
    print_row("Solved", f"{result.runs['solved'].sum()} of {len(FRESH_SEEDS)}")


def time_script(script: str, *edits: dict[str, object]) -> float:
    """Return the wall-clock seconds of a process that runs `script` with `edits` applied."""
    with create_temporary_lab() as lab:
        lab.edit_script(*edits, script=script)
        start = time.perf_counter()
        process = lab.run_python(script)
        process.check_returncode()
        return time.perf_counter() - start


def time_logging() -> tuple[float, float]:
    """Return the seconds of the example's training that `run.training` and its log take, and those of the bare loop.

    Both come from one run, because two runs differ by more than the logging takes.
    """
    source = (ROOT / SCRIPT).read_text()
    training = source[source.index("\nrun = Run(") : source.index("\nrun.save(")]
    call_times = []
    record_step = ModuleLogger.record_step

    def time_record_step(*arguments: object, **keywords: object) -> None:
        start = time.perf_counter()
        record_step(*arguments, **keywords)
        call_times.append((start, time.perf_counter()))

    with create_temporary_lab() as lab, mock.patch.object(ModuleLogger, "record_step", time_record_step):
        total_s = time_call(exec, training, load_script_variables(SCRIPT) | {"LAB": lab.root})
    bare_s = sum(next_start - end for (_, end), (next_start, _) in itertools.pairwise(call_times))
    return total_s - bare_s, bare_s


def compare_times() -> None:
    """Print median times of alternating runs, so that a change of the machine's speed affects both sides."""
    script_times = [(time_script(SCRIPT), time_script("Pole_cart.py", {"FAST": False})) for _ in range(REPEAT_COUNT)]
    example_s, sb3_s = map(statistics.median, zip(*script_times, strict=True))
    print_row("The example; FAST = False", f"{example_s:.1f} s", f"{sb3_s:.1f} s", f"{example_s / sb3_s:.2f}")

    logging_s, bare_s = time_logging()
    print_row("The logging; the bare loop", f"{logging_s:.1f} s", f"{bare_s:.1f} s", f"{logging_s / bare_s:.1%}")


def run_exercises() -> None:
    """Run each of EXERCISE_NUMBERS as printed. Print its output, its time and its evaluations."""
    for title, (script, edits) in parse_exercises().items():
        if int(title.partition(".")[0]) not in EXERCISE_NUMBERS:
            continue
        with create_temporary_lab() as lab:
            start = time.perf_counter()
            process = lab.edit_script(*edits, script=script).run_python(script)
            print(f"\n{title}\n{process.stdout}{process.stderr}")
            process.check_returncode()
            print_row(title, f"{time.perf_counter() - start:.0f} s")
            for directory in list_variant_runs(lab.get_newest_run()) or [lab.get_newest_run()]:
                progress = load_run(directory).progress
                print_row(directory.name, "mean Q", progress["mean_q"].round(1).tolist())


GROUPS = frozendict(seeds=count_solved_seeds, time=compare_times, answers=run_exercises)

if __name__ == "__main__":
    run_groups(GROUPS)
