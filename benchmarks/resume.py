"""Benchmark of resuming a finished comparison. Run: python benchmarks/resume.py"""

from harness import create_temporary_lab, measure_process, print_speedup, run_groups

GRID = {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995]}
SEED_COUNT = 10


def resume() -> None:
    """Time a comparison of 50 runs, and then the same command again. The second must take under half as long."""
    with create_temporary_lab() as lab:
        measure_process(lab, "Pole_cart.py")  # fills the compile cache, so that neither measurement includes it
        lab.edit_script({"COMPARE": GRID, "COMPARE_SEEDS": SEED_COUNT})
        first = measure_process(lab, "Pole_cart.py")
        resumed = measure_process(lab, "Pole_cart.py")
    if "50 of them are already done" not in resumed.stdout:
        raise RuntimeError(f"The comparison did not resume:\n{resumed.stdout}")
    print_speedup("Resuming a finished comparison of 50 runs", resumed.elapsed_s, first.elapsed_s, "the first time")


if __name__ == "__main__":
    run_groups({"resume": resume})
