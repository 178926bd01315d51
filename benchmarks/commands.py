"""Benchmarks of complete processes, started as users start them."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil
from comparison.test_statistics import compute_statistics, make_equal_variants
from harness import (
    SLIDE_HYPERPARAMETERS,
    ProcessResult,
    create_temporary_lab,
    load_script_variables,
    measure_median_process,
    measure_process,
    print_row,
    print_speedup,
    time_call,
)
from support import STANDARD_SCRIPTS, insert_after_training, insert_top_level_code, parse_exercises, wrap_env

from polelab.comparison.summary_text import build_notes, build_verdict
from polelab.display.comparison_tables import build_median_table, build_summary_frame

LIST_TARGETS_S = frozendict({50: 1, 500: 3})  # by the number of runs
REPEATED_RUN_CODE = """
import runpy, time
times = []
for _ in range(4):
    start = time.perf_counter()
    runpy.run_path("Pole_cart.py", run_name="__main__")
    times.append(time.perf_counter() - start)
print(sorted(times[1:])[1])
"""
SINGLE_FIGURE_CODE = """
import pandas, matplotlib.pyplot as plt
plt.plot([0, 1]); plt.savefig("one.png")
"""
LONG_RUN_CODE = f"""
import time
from polelab import FastDQN
model = FastDQN("MlpPolicy", "CartPole-v1", seed=500, **{ {**SLIDE_HYPERPARAMETERS, "buffer_size": 10**7} })
model.learn(2_000)
for _ in range(10):
    start = time.perf_counter()
    model.learn(1_000_000, reset_num_timesteps=False)
    print(f"{{time.perf_counter() - start:.1f}}", end=" ")
"""
STOCK_FULL_BUFFER_CODE = f"""
from stable_baselines3 import DQN
model = DQN("MlpPolicy", "CartPole-v1", **{ {**SLIDE_HYPERPARAMETERS, "buffer_size": 10**7} })
for name in "observations next_observations actions rewards dones timeouts".split():
    getattr(model.replay_buffer, name).fill(0)  # ten million real steps would take two hours
model.replay_buffer.full = True
model.learn(2_000)
"""
STOCK_ON_POLICY_CODE = """
import torch, stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
torch.set_num_threads(1)
env = make_vec_env("CartPole-v1", 8)
sb3.{algorithm}("MlpPolicy", env, seed=0, **{agent}).learn({TOTAL_STEPS}).save("model")
"""
WINDOW_CODE = """
import pygame, threading
from polelab import load_run
from polelab.viewer.window import show_window
from polelab.viewer.session import WatchSession
run = load_run()
plant, test_plan = run.conditions
config = test_plan.build_config(plant)._replace(max_steps=30_000)
threading.Timer(20, lambda: pygame.event.post(pygame.event.Event(pygame.QUIT))).start()
print(show_window(WatchSession(run.policy, config), plant, "benchmark"))
"""
DISABLE_PRIVATE_API_CODE = {  # each disables one use of a private API before the script runs
    "Skipping torch's compiler": (
        "from polelab.fastdqn import torch_startup\n"
        "assert torch_startup._WRAPPER_CACHE_ATTRIBUTE\n"  # fails if the constant is renamed
        "torch_startup._WRAPPER_CACHE_ATTRIBUTE = '_'"
    ),
    "Reading Numba's cache directly": (
        "from numba.core.caching import Cache; original = Cache._load_overload\n"
        "del Cache._load_overload\n"
        "Cache.load_overload = lambda self, sig, context: (context.refresh(), original(self, sig, context))[1]"
    ),
    "Optimizing each kernel once": "import sys; sys.modules['polelab.jit.callee'] = None",
}


@functools.cache
def measure_stock_script() -> ProcessResult:
    """Measure Pole_cart.py with FAST = False."""
    with create_temporary_lab({"FAST": False}) as lab:
        return measure_process(lab, "Pole_cart.py")


def benchmark_script() -> None:
    """Time Pole_cart.py against importing SB3, and against FAST = False."""
    with create_temporary_lab() as lab:
        measure_process(lab, "Pole_cart.py")
        samples = [
            (measure_process(lab, "Pole_cart.py"), measure_process(lab, "-c", "import stable_baselines3"))
            for _ in range(7)
        ]
        warm, baseline = (sorted(column)[3] for column in zip(*samples, strict=True))

        def print_import_ratio(label: str, polelab_s: float, note: str = "") -> None:
            print_row(
                label,
                f"{polelab_s:.2f} s",
                f"{baseline.elapsed_s:.2f} s",
                f"{polelab_s / baseline.elapsed_s:.2f}x the cost",
                note,
            )

        print_import_ratio("Warm Pole_cart.py, against importing SB3", warm.elapsed_s, f"{warm.peak_mb:.0f} MB")
        (lab.root / "rl_env").symlink_to(sys.prefix)
        launcher_code = f"import os; os.execl(*[{sys._base_executable!r}] * 2, 'Pole_cart.py')"
        print_import_ratio(
            "Started by a Python that re-executes it", measure_median_process(lab, "-c", launcher_code).elapsed_s
        )
        (lab.root / "rl_env").unlink()
        print_import_ratio(
            "Again in the same process", float(measure_process(lab, "-c", REPEATED_RUN_CODE).stdout.split()[-1])
        )
        cold = measure_process(lab, "Pole_cart.py", env={"NUMBA_CACHE_DIR": str(lab.root / "cold")})
        print_row("Compiling on the first run", f"{cold.elapsed_s - warm.elapsed_s:.1f} s")
    print_speedup("Warm Pole_cart.py, against FAST = False", warm.elapsed_s, measure_stock_script().elapsed_s)


def benchmark_edits() -> None:
    """Time the script after each type of edit. The `script` group must have filled the cache."""
    wrapper = insert_top_level_code("class DoubledReward(gym.RewardWrapper):\n    def reward(self, r): return 2 * r")
    for label, name, edits in (
        ("A user's wrapper", "Pole_cart.py", (wrapper, wrap_env("DoubledReward({})"))),
        ("A 30,000-step test", "Pole_cart.py", ({"TEST.steps": 30_000},)),
        ("101 force levels", "Pole_cart.py", ({"force_levels": 101},)),
        ("Double DQN", "Pole_cart.py", ({"double": True},)),
        ("Swing-up", "examples/swing_up.py", ()),
        ("The PID, with its stress", "examples/pid.py", ({"STRESS": True},)),
        ("The robust network, with its stress", "examples/robust.py", ()),
        ("The Kalman filter, with its stress", "examples/kalman.py", ()),
        ("The MPC, with its stress", "examples/mpc.py", ()),
        (
            "A wrapper, with its stress",
            "Pole_cart.py",
            (wrapper, wrap_env("DoubledReward({})"), insert_after_training("run.stress()")),
        ),
    ):
        with create_temporary_lab() as lab:
            lab.edit_script(*edits, script=name)
            result = measure_process(lab, name)
            if name != "Pole_cart.py":  # the first run of an example may compile
                result = min(result, measure_process(lab, name))
            size = (lab.get_newest_run() / "report.html").stat().st_size
            print_row(
                label,
                f"{result.elapsed_s:.1f} s",
                f"{result.peak_mb:.0f} MB",
                f"report {size / 1e6:.1f} MB",
            )


def benchmark_ppo() -> None:
    """Time the example, with its tests, figures and report, against a script that only trains."""
    name = "examples/ppo.py"
    example = load_script_variables(name)
    for method in ("ppo", "a2c"):
        stock_code = STOCK_ON_POLICY_CODE.format(algorithm=method.upper(), agent=example[method], **example)
        with create_temporary_lab() as lab:
            lab.edit_script({"METHOD": repr(method)}, script=name)
            samples = [
                (measure_process(lab, name).elapsed_s, measure_process(lab, "-c", stock_code).elapsed_s)
                for _ in range(3)
            ]
        polelab_s, stock_s = np.median(samples, axis=0)
        print_row(f"{name}, {method}", f"{polelab_s:.1f} s", f"{stock_s:.1f} s", f"{polelab_s / stock_s - 1:+.0%}")


def benchmark_long_run() -> None:
    """Measure the time and memory of 10 million steps with a replay buffer of 10 million transitions."""
    with create_temporary_lab() as lab:
        result = measure_process(lab, "-c", LONG_RUN_CODE)
        stock = measure_process(lab, "-c", STOCK_FULL_BUFFER_CODE)
    print_row("Seconds for each of 10 million steps, buffer of 10 million", result.stdout)
    ratio = result.peak_mb / stock.peak_mb
    print_row(
        "Its memory against SB3's",
        f"{result.peak_mb:.0f} MB",
        f"{stock.peak_mb:.0f} MB",
        f"{ratio:.2f}x",
    )


def benchmark_comparison() -> None:
    """Time a comparison of 50 runs against one run with FAST = False."""
    with create_temporary_lab({"COMPARE": {"learning_rate": [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]}}) as lab:
        times = []
        for _ in range(3):
            times.append(measure_process(lab, "Pole_cart.py").elapsed_s)
            shutil.rmtree(lab.root / "logs")
    print_speedup(
        "5 settings x 10 seeds, against one FAST = False run",
        sorted(times)[1],
        measure_stock_script().elapsed_s,
    )


def benchmark_comparison_memory() -> None:
    """Measure the memory of a comparison and its workers as the number of finished runs grows."""
    grid = {"COMPARE": {"gamma": [0.95, 0.96, 0.97, 0.98, 0.99]}, "COMPARE_SEEDS": 100}
    with create_temporary_lab(grid, {"TOTAL_STEPS": 20_000}) as lab, lab.start_python("Pole_cart.py") as process:
        script = psutil.Process(process.pid)
        run_count_thresholds = [50, 250, 490]
        while run_count_thresholds:
            time.sleep(0.1)
            run_count = sum(len(path.read_bytes().split(b"\n")) for path in lab.root.glob("logs/*/*.jsonl"))
            if run_count > run_count_thresholds[0]:
                sizes = [member.memory_info().rss / 1e6 for member in (script, *script.children())]
                print_row(f"After {run_count_thresholds.pop(0)} runs", *(f"{size:.0f} MB" for size in sizes))
        process.communicate()


def benchmark_search() -> None:
    """Time examples/search.py for three seeds."""
    for seed in (2_000, 4_000, 6_000):
        with create_temporary_lab() as lab:
            result = measure_process(lab.edit_script({"SEED": seed}, script="examples/search.py"), "examples/search.py")
            steps = pd.read_csv(lab.get_newest_run() / "summary.csv")["solved_from_step"].tolist()
        print_row(
            "examples/search.py",
            f"{result.elapsed_s:.0f} s",
            f"medians {steps}",
            *result.stdout.splitlines()[-9:-3],
        )


def benchmark_statistics() -> None:
    """Time the statistics and tables of large comparisons."""
    rng = np.random.default_rng(0)
    for success_probability, size in (
        (1.0, (1_000, 10)),
        (0.4, (1_000, 10)),
        (np.linspace(0, 1, 50)[:, None], (50, 40)),
    ):
        runs = make_equal_variants(success_probability, size, rng)

        def build_outputs(runs: pd.DataFrame = runs) -> None:
            statistics = compute_statistics(runs)
            build_verdict(statistics)
            build_notes(statistics)
            build_summary_frame(statistics)
            build_median_table(statistics.get_best_variants(500))

        print_row(
            f"The statistics for {size[0]:,} settings x {size[1]} seeds",
            f"{np.mean(success_probability):.0%} holding",
            f"{time_call(build_outputs):.1f} s",
        )


def benchmark_private_apis() -> None:
    """Time the script with and without each use of a private API."""
    for name, code in DISABLE_PRIVATE_API_CODE.items():
        with create_temporary_lab() as lab:
            (lab.root / "without.py").write_text(
                f"{code}\nimport runpy; runpy.run_path('Pole_cart.py', run_name='__main__')"
            )
            times = []
            for script in ("Pole_cart.py", "without.py"):
                if name == "Optimizing each kernel once":  # affects only the compilation
                    result = measure_process(lab, script, env={"NUMBA_CACHE_DIR": str(lab.root / f"cache-{script}")})
                else:
                    result = measure_median_process(lab, script)
                times.append(result.elapsed_s)
        print_row(name, f"{times[0]:.2f} s", f"{times[1]:.2f} s", f"saves {1 - times[0] / times[1]:.0%}")


def benchmark_commands() -> None:
    """Time the `polelab` commands, on normal and on very large inputs."""
    with create_temporary_lab() as lab:
        measure_process(lab, "Pole_cart.py")

        def measure_command(*arguments: object) -> ProcessResult:
            return measure_median_process(lab, "-m", "polelab", *arguments)

        plot_s = measure_command("plot").elapsed_s
        baseline_s = measure_median_process(lab, "-c", SINGLE_FIGURE_CODE).elapsed_s
        print_row(
            "plot, against one bare figure",
            f"{plot_s:.2f} s",
            f"{baseline_s:.2f} s",
            f"{plot_s / baseline_s:.2f}x the cost",
        )
        log = pd.read_csv(lab.get_newest_run() / "test.csv").dropna(subset="action")
        log = log.iloc[np.arange(1_000_000) % len(log)].reset_index(drop=True)
        for label, length, options in (
            ("one episode", 10**6, {}),
            ("2,000 episodes, semicolons and decimal commas", 500, dict(sep=";", decimal=",")),
        ):
            log["episode"] = log.index // length + 1
            log["step"] = log.index % length
            log.assign(t=log["step"] * 0.02).to_csv(lab.root / "long.csv", index=False, **options)
            result = measure_command("plot", "long.csv")
            print_row(f"plot, a million rows: {label}", f"{result.elapsed_s:.2f} s", f"{result.peak_mb:.0f} MB")
        hardware_log = pd.DataFrame({"millis": log.index * 5, "angle": np.degrees(log["theta"]).round(2)})
        for row_count in (500, 10**6):
            hardware_log[:row_count].to_csv(lab.root / "rig.csv", index=False)
            result = measure_command("plot", "rig.csv", "--rename=millis=t_ms", "--rename=angle=theta_deg")
            print_row(f"plot, a rig's {row_count:,} rows, with --rename", f"{result.elapsed_s:.2f} s")
        print_row("examples/my_plot.py", f"{measure_median_process(lab, 'examples/my_plot.py').elapsed_s:.2f} s")
        (lab.root / "class").mkdir()
        for index in range(100):
            shutil.copy(lab.get_newest_run() / "report.html", lab.root / "class" / f"{index}.html")
        print_row("evaluate, one run", f"{measure_command('evaluate').elapsed_s:.2f} s")
        print_row("evaluate, 100 reports", f"{measure_command('evaluate', 'class').elapsed_s:.2f} s")
        print_row("stress, one run and LQR", f"{measure_command('stress').elapsed_s:.2f} s")
        print_row("export", f"{measure_command('export').elapsed_s:.2f} s")
        print_row("report", f"{measure_command('report').elapsed_s:.2f} s")
        print_row("watch --gif, 10 s", f"{measure_command('watch', '--gif', 'a.gif').elapsed_s:.2f} s")


def benchmark_list() -> None:
    """Time `list` on 50 and on 500 copies of an edited run."""
    with create_temporary_lab({"TOTAL_STEPS": 2_000, "gamma": 0.9}, {"half_length_m": 0.4}) as lab:
        measure_process(lab, "Pole_cart.py")
        original = lab.get_newest_run()
        for run_count, target_s in LIST_TARGETS_S.items():
            for index in range(len(lab.list_runs()), run_count):
                shutil.copytree(original, f"{original}-{index}", copy_function=os.link)
            result = measure_median_process(lab, "-m", "polelab", "list")
            row_count = len(result.stdout.splitlines()) - 1
            print_row(f"list, {row_count} runs", f"{result.elapsed_s:.2f} s", f"target: under {target_s} s")


def benchmark_assignment() -> None:
    """Time the report of the lecture's eight tasks, and the grading of 100 copies."""
    with create_temporary_lab() as lab:
        for name, edits in list(parse_exercises().values())[:8]:
            shutil.copy(STANDARD_SCRIPTS / name, lab.root)
            measure_process(lab.edit_script(*edits), name)
        embeds = (f"![](logs/{directory.name})" for directory in lab.list_runs())
        (lab.root / "hand_in.md").write_text("\n\nMy answer, with $\\theta$.\n\n".join(embeds))
        result = measure_median_process(lab, "-m", "polelab", "report", "hand_in.md")
        report_path = lab.root / "hand_in.html"
        print_row("report hand_in.md", f"{result.elapsed_s:.1f} s", f"{report_path.stat().st_size / 1e6:.1f} MB")
        (lab.root / "class").mkdir()
        for index in range(100):
            shutil.copy(report_path, lab.root / "class" / f"{index}.html")
        result = measure_process(lab, "-m", "polelab", "evaluate", "class", "--like", lab.list_runs()[5])
        row_count = len(result.stdout.splitlines()) - 2
        print_row(f"evaluate, {row_count:,} runs", f"{result.elapsed_s:.1f} s", f"{result.peak_mb:.0f} MB")


def benchmark_interrupt() -> None:
    """Time from Ctrl-C until the model is saved, and until the process exits."""
    large_network_edits = {"net_arch": "[512, 512]"}, {"batch_size": 512}
    for label, edits in (("default", ()), ("[512, 512], batch_size=512", large_network_edits)):
        with create_temporary_lab({"TOTAL_STEPS": 1e9}, *edits) as lab, lab.start_python("Pole_cart.py") as process:
            next(line for line in process.stdout if line.startswith("Training on"))
            time.sleep(3)
            start = time.perf_counter()
            process.send_signal(signal.SIGINT)
            next(line for line in process.stdout if "Saved in" in line)
            save_time_s = time.perf_counter() - start
            process.communicate()
            print_row(
                f"Ctrl-C, {label}",
                f"saved in {save_time_s:.2f} s",
                f"exited in {time.perf_counter() - start:.2f} s",
            )


def benchmark_window() -> None:
    """Measure the frame rate of the viewer on a virtual display."""
    if not shutil.which("Xvfb"):
        print_row("Skipped: install Xvfb")
        return
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"]
    with create_temporary_lab() as lab, subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            display = {"DISPLAY": f":{int(server.stdout.readline())}"}
            measure_process(lab, "Pole_cart.py")
            rate = float(measure_process(lab, "-c", WINDOW_CODE, env=display).stdout.split()[-1])
        finally:
            server.terminate()
    print_row("The window, over 20 s", f"{rate:.1f} frames/s")
