"""Helpers shared by the benchmarks. Each benchmark prints rows of a Markdown table as it measures them."""

import contextlib
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from support import LabCopy, apply_edits  # noqa: E402

SLIDE_HYPERPARAMETERS = dict(
    learning_rate=1e-3,
    buffer_size=100_000,
    learning_starts=1_000,
    batch_size=64,
    gamma=0.99,
    train_freq=4,
    target_update_interval=1_000,
)


class ProcessResult(NamedTuple):
    """The wall-clock time, peak memory and output of a process. Results sort by time."""

    elapsed_s: float
    peak_mb: float
    stdout: str


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table, even while stdout is suppressed."""
    print("| " + " | ".join(map(str, cells)) + " |", file=sys.__stdout__, flush=True)


def print_speedup(label: str, polelab_s: float, baseline_s: float, note: str = "") -> None:
    """Print a row with both times and their ratio."""
    print_row(label, f"{polelab_s:.3g} s", f"{baseline_s:.3g} s", f"{baseline_s / polelab_s:.3g}x", note)


def suppress_stdout() -> contextlib.AbstractContextManager[Any]:
    """Discard the output of the block."""
    return contextlib.redirect_stdout(io.StringIO())


def time_call(function: Callable[..., Any], *arguments: Any, **kwargs: Any) -> float:
    """Call `function` with stdout suppressed, and return the elapsed seconds."""
    with suppress_stdout():
        start = time.perf_counter()
        function(*arguments, **kwargs)
        return time.perf_counter() - start


@contextlib.contextmanager
def create_temporary_lab(*edits: tuple[str, str] | dict[str, Any]) -> Iterator[LabCopy]:
    """Yield a temporary lab, with `edits` applied to its Pole_cart.py."""
    with tempfile.TemporaryDirectory() as directory:
        yield LabCopy(Path(directory) / "lab").edit_script(*edits)


def measure_process(lab: LabCopy, *arguments: object, **options: Any) -> ProcessResult:
    """Run Python with `arguments` in `lab`, and measure its time and peak memory. Linux only."""
    start = time.perf_counter()
    with lab.start_python(Path(__file__).with_name("peak.py"), *arguments, **options) as process:
        stdout, stderr = process.communicate()
    elapsed_s = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(stderr)
    return ProcessResult(elapsed_s, int(stderr.split()[-1]) / 1_000, stdout)


def measure_median_process(lab: LabCopy, *arguments: object, **options: Any) -> ProcessResult:
    """Return the median of three runs. A first run that fills a cache is the slowest, so it is discarded."""
    return sorted(measure_process(lab, *arguments, **options) for _ in range(3))[1]


def load_script_variables(script: str, *edits: dict[str, Any]) -> dict[str, Any]:
    """Execute `script` up to its `Run(...)`, with `edits` applied, and return its global variables."""
    source = apply_edits((ROOT / script).read_text(), edits).partition("\nrun = Run(")[0]
    variables = {"__name__": "script", "__file__": str(ROOT / script)}
    with mock.patch("polelab.bootstrap.prepare"):
        exec(source, variables)
    return variables


def measure_compile_time(lab: LabCopy) -> float:
    """Return the seconds that an empty Numba cache adds to a short `learn()`."""
    code = "from polelab import FastDQN; FastDQN('MlpPolicy', 'CartPole-v1').learn(200)"
    environment = {"NUMBA_CACHE_DIR": str(lab.root / "cache")}
    cold = measure_process(lab, "-c", code, env=environment)
    warm = measure_process(lab, "-c", code, env=environment)
    return cold.elapsed_s - warm.elapsed_s


def run_groups(groups: Mapping[str, Callable[[], None]]) -> None:
    """Run the groups named on the command line, or all."""
    names = sys.argv[1:] or list(groups)
    if set(names) - groups.keys():
        sys.exit(f"Choose from: {' '.join(groups)}")
    if "OPENBLAS_L2_SIZE" in os.environ:
        sys.exit("Unset OPENBLAS_L2_SIZE and OPENBLAS_CORETYPE: they slow NumPy.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # users' Pythons cache their bytecode
    for name in names:
        print(f"\n{name}", flush=True)
        groups[name]()
