"""End-to-end tests of compare(): equality with standalone runs, isolation, resuming and cache invalidation."""

import json
import os
import random
import re
import shutil
import sys
import time
from types import SimpleNamespace

import joblib
import pandas as pd
import psutil
import pytest
from support import (
    INTERRUPTIBLE_OPTIONS,
    LEARN_CALL,
    REWARD_LINE,
    ReportPage,
    insert_after_training,
    insert_before_training,
    insert_top_level_code,
    interrupt_process,
    make_compare_edits,
    needs_numba,
    wrap_env,
)

from polelab import LabError, Run, Settings, load_run
from polelab.commands.plot import plot_logs
from polelab.comparison import pool
from polelab.comparison.store import ResultStore
from polelab.runs.reader import list_variant_runs

SHORT_EDITS = {"TOTAL_STEPS": 1_400, "TEST.steps": 60}
METRIC_COLUMNS = ["score", "rms_theta_deg", "final_abs_x_m", "switches_per_s"]
CURRICULUM_SOURCE = """
import gymnasium as gym

class Curriculum(gym.Wrapper):
    steps = 0

    def step(self, action):
        Curriculum.steps += 1
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 30 * abs(observation[2]) * (Curriculum.steps > 1_400), *rest
"""
# Side effects that could make a run in a worker differ from the same script in a new process.
SIDE_EFFECT_SOURCE = """
from random import gauss
import matplotlib.pyplot as plt
from curriculum import Curriculum

WEIGHT, model, LOG = 0.0, None, open(LAB / "steps.txt", "w")
plt.plot([0, 1]), plt.show(), print("noise" * 50_000), print("more", file=sys.stderr)

class Ramp(sb3.common.callbacks.BaseCallback):
    def _on_step(self):
        global WEIGHT
        WEIGHT = 20.0 * self.num_timesteps / TOTAL_STEPS
        return LOG.write("step") > 0

def impure_reward(x, x_dot, theta, *_):
    rare = np.random.rand() if abs(theta) < 0.002 else 0.0
    return 1 / (1 + WEIGHT * abs(x)) + model.num_timesteps / 1e3 + gauss(0, 0.1) + rare
"""
MONKEY_PATCH_SOURCE = """
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
original_step = CartPoleEnv.step
WIND = 0.0

def windy_step(self, action):
    self.state = self.state + [0, 0, 0, WIND]
    return original_step(self, action)

if WIND:
    CartPoleEnv.step = windy_step
"""


def run_standalone(lab, script, **edits):
    """Run a copy of `script` with `edits` in a new process, and return the saved run."""
    shutil.copy(script, lab.root / "alone.py")
    exit_before_plot = "\nrun.plot(", "\n__import__('os')._exit(0)\nrun.plot("
    lab.edit_script(edits, exit_before_plot, script="alone.py")
    process = lab.run_python("alone.py", env={"MPLBACKEND": "Agg"})
    assert process.returncode == 0, process.stderr
    return load_run(lab.get_newest_run())


def assert_same_metrics(run, row):
    assert [run.summary[name] for name in METRIC_COLUMNS] == row[METRIC_COLUMNS].tolist()


def test_compare_row_equals_standalone_run(lab, capfd):
    (lab.root / "curriculum.py").write_text(CURRICULUM_SOURCE)
    lab.edit_script(
        SHORT_EDITS, insert_top_level_code(SIDE_EFFECT_SOURCE), wrap_env("Curriculum({})"), ("=log)", "=[log, Ramp()])")
    )
    lab.edit_script(("run.report()", "run.report()\n(LAB / 'after.txt').touch()"))
    rng = random.Random(20)
    grid = {"reward": ["impure_reward"], "fast": [True, False], "gamma": [round(rng.uniform(0.8, 1), 3)]}
    result = lab.compare(grid, seeds=3)
    assert "noise" not in str(capfd.readouterr())
    assert not (lab.root / "after.txt").exists()
    assert set(result.runs["status"]) == {"ok"}
    assert result.runs["rms_theta_deg"].nunique() > 2
    fast_run, sb3_run = map(load_run, list_variant_runs(result.folder))
    assert (fast_run.train["shaped_return"] != fast_run.train["length"]).all()

    rows = result.runs.set_index(["fast", "seed"])
    standalone_run = run_standalone(lab, fast_run.folder / "Pole_cart.py")
    assert_same_metrics(standalone_run, rows.loc[True, fast_run.settings["seed"]])
    for name in ("train.csv", "progress.csv", "test.csv"):
        assert (standalone_run.folder / name).read_bytes() == (fast_run.folder / name).read_bytes()
    assert_same_metrics(run_standalone(lab, sb3_run.folder / "Pole_cart.py", SEED=2), rows.loc[False, 2])


@needs_numba
def test_compare_isolates_monkey_patch(lab):
    lab.edit_script(SHORT_EDITS, insert_top_level_code(MONKEY_PATCH_SOURCE))
    result = lab.compare({"WIND": [0.3, 0]}, seeds=1, report=False)
    assert result.runs["engine"].tolist() == ["hybrid", "compiled"]
    assert_same_metrics(run_standalone(lab, lab.root / "Pole_cart.py", WIND=0.3), result.runs.iloc[0])


@needs_numba
def test_pool_reuses_worker_and_isolates_failures(lab, dedicated_workers):
    code = "import os; CRASH = 0"
    lab.edit_script(
        SHORT_EDITS, insert_top_level_code(code), insert_after_training("CRASH and SEED == 1 and os._exit(7)")
    )
    lab.edit_script(
        (REWARD_LINE, "return float('nan') if fallen and FRAGILE else 1.0"), insert_top_level_code("FRAGILE = 0")
    )
    lab.edit_script({"NAME": "str(os.getpid())"})
    cases = {"fine": {}, "raises": {"FRAGILE": 1}, "diverges": {"learning_rate": 1e30}}
    result = lab.compare({"case": {**cases, "crashes": {"CRASH": 1}}})
    statuses = ["ok", "ok", "error", "error", "diverged", "diverged", "ok", "error"]
    assert result.runs["status"].tolist() == statuses
    assert result.runs["score"][2:4].isna().all()
    assert "Errors stopped #2 (2 of 2 runs) and #4 (1 of 2 runs)" in result.verdict
    assert "returned nan" in result.runs["note"][2]
    assert "status 7" in result.runs["note"][7]
    trials = map(json.loads, (result.folder / "results.jsonl").read_text().strip().splitlines())
    pids = {trial["metadata"]["name"] for trial in trials if trial["metadata"]}
    assert len(pids) == 1
    assert not any(map(psutil.pid_exists, map(int, pids)))


@needs_numba
def test_compare_varies_scripts_gains_and_test_conditions(lab, capsys):
    lab.edit_script(SHORT_EDITS).edit_script({"TOTAL_STEPS": 3_000}, script="examples/q_table.py")
    scripts = ["Pole_cart.py", *(f"examples/{name}.py" for name in ("lqr", "pid", "q_table"))]
    cases = {script: {"script": script} for script in scripts}
    cases["weak"] = {"script": scripts[2], "KP": 0}
    cases["late"] = {"script": scripts[1], "TEST.disturbance.delay_steps": 10}
    result = lab.compare({"case": cases}, seeds=1)
    methods = [load_run(directory).settings["method"] for directory in list_variant_runs(result.folder)]
    assert methods == ["dqn", "lqr", "controller", "q_table", "controller", "lqr"]
    assert result.runs["solved"][[1, 2, 4, 5]].tolist() == [True, True, False, False]
    assert lab.list_runs() == [result.folder]
    capsys.readouterr()
    plot_logs([result.folder], out=lab.root / "all.png")
    assert "examples/pid.py\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "edit, grid, code, pattern",
    [
        ({"model.seed": 0}, {}, "seed_not_used", r"seed does not reach.*line \d+: seed=0,"),
        (("seed=SEED,", ""), {}, "seed_not_used", "seed=SEED"),
        ({}, {"gamma": [0.9, 9.9]}, "dry_run_failed", "with gamma=9.9:\ngamma = 9.9"),
        (insert_before_training("1 / 0"), {}, "dry_run_failed", r"ZeroDivisionError.*Pole_cart.py, line \d+: 1 / 0"),
        (insert_before_training("sys.exit()"), {}, "dry_run_failed", "ended before its test"),
        (insert_before_training("compare(__file__, {'tau': [1]})"), {}, "dry_run_failed", "`if COMPARE:`"),
    ],
)
def test_dry_run_rejects_invalid_script(lab, edit, grid, code, pattern):
    with pytest.raises(LabError, match=f"(?s){pattern}") as error:
        lab.edit_script(edit).compare(grid or {"gamma": [0.9]})
    assert error.value.code == code
    assert lab.list_runs() == []


@needs_numba
def test_compare_resumes_after_interrupt_and_kill(lab, default_run, capsys):
    lab.edit_script(make_compare_edits('{"gamma": [0.9, 0.99]}', steps=3_000, seeds=6))
    lab.edit_script(("COMPARE_SEEDS)", "COMPARE_SEEDS, workers=2)"))
    lab.edit_script(("if COMPARE:", "if COMPARE:\n    (LAB / 'pid.txt').write_text(str(__import__('os').getpid()))"))
    wait_code = "import time\nwhile (LAB / f'block-{SEED}').exists(): time.sleep(0.1)"
    lab.edit_script(("PLANT = ", f"{wait_code}\nPLANT = "))  # so that it cannot end before it is stopped
    all_workers = []
    for stop_method, blocked_seed in (("ctrl-c", 2), ("kill", 4)):
        block_file = lab.root / f"block-{blocked_seed}"
        block_file.touch()
        with lab.start_python("Pole_cart.py", **INTERRUPTIBLE_OPTIONS) as process:
            while process.poll() is None and not any(
                path.read_text().count("\n") > 2 * blocked_seed for path in lab.root.glob("logs/*/runs.csv")
            ):
                time.sleep(0.02)
            # On Windows, `process` is only the script's launcher.
            script = psutil.Process(int((lab.root / "pid.txt").read_text()))
            workers = script.children()
            if stop_method == "ctrl-c":
                interrupt_process(process)
            else:
                os.kill(script.pid, 9)
            assert "Traceback" not in process.communicate()[1]
            assert process.returncode
        all_workers += workers
        block_file.unlink()
    results_path = lab.get_newest_run() / "results.jsonl"
    stored_lines = list(filter(None, results_path.read_text().splitlines()))
    results_path.write_text("\n".join(stored_lines) + '\n{"variant": 1, "se')  # as a kill may leave it
    lab.run_in_process()
    assert f"{len(stored_lines)} of them are already done" in capsys.readouterr().out
    assert all_workers
    assert not any(worker.is_running() and worker.status() != "zombie" for worker in all_workers)
    runs = pd.read_csv(lab.get_newest_run() / "runs.csv")
    assert len(lab.list_runs()) == 1
    assert len(runs) == results_path.read_text().count('"score"') > len(stored_lines)
    assert not runs.duplicated(["gamma", "seed"]).any()
    assert set(runs["status"]) == {"ok"}
    assert all((lab.get_newest_run() / name).exists() for name in ("comparison.png", "report.html"))


def test_compare_uses_source_snapshot_and_invalidates_cache(lab, monkeypatch):
    def add_trial_and_edit_sources(self, trial):
        original_add_trial(self, trial)
        module.write_text("GAIN = 0.0")
        (lab.root / "examples" / "pid.py").write_text("half a line (")

    def run_comparison(*arguments):
        lab.run_in_process("examples/pid.py", arguments=arguments)
        return lab.get_newest_run()

    module = lab.root / "examples" / "gains.py"
    original_add_trial = ResultStore.add_trial
    module.write_text("GAIN = 120.0")
    edits = {"COMPARE": {"KD": [14, 15, 16]}}, ("KP * (", "__import__('gains').GAIN * (")
    lab.edit_script(*edits, ("seeds=1", "seeds=1, workers=1"), script="examples/pid.py")
    text = (lab.root / "examples" / "pid.py").read_text()
    with monkeypatch.context() as patch:
        patch.setattr(ResultStore, "add_trial", add_trial_and_edit_sources)
        first = run_comparison()
    assert pd.read_csv(first / "runs.csv")["solved"].all()
    assert all(load_run(run).summary["solved"] for run in list_variant_runs(first))

    (lab.root / "examples" / "pid.py").write_text(f"{text}# only a comment")
    second = run_comparison()
    assert second != first
    assert not pd.read_csv(second / "runs.csv")["solved"].any()
    assert run_comparison("--noise", "5") not in (first, second)
    module.write_text("GAIN = 120.0  # as it was")
    run_comparison()
    assert len(lab.list_runs()) == 3


def test_compare_escapes_labels_in_report_and_csv(lab):
    names = ["=1+1", "<script>alert(1)</script>", "_$\\bad{$ \u5c0f\u7f51\u7edc"]
    grid = {"@key": {name: {"KP": 100 + index, "name": name} for index, name in enumerate(names)}}
    directory = lab.compare(grid, 1, "examples/pid.py").folder
    page = ReportPage(directory / "report.html")
    assert not page.scripts
    assert all(name in page.text for name in names)
    assert page.links
    assert all(link.startswith("data:") for link in page.links)
    for table in ("runs.csv", "summary.csv"):
        assert pd.read_csv(directory / table)["setting"].tolist() == ["'=1+1", *names[1:]]
    assert "'@key" in pd.read_csv(directory / "runs.csv")
    assert Run(Settings(name="../../x"), directory).folder.parent == directory


@needs_numba
def test_report_lists_edits_and_collapsed_runs(lab):
    reward_source = """
    def collapsing_reward(x, x_dot, theta, theta_dot, action, fallen, steps=[0]):
        steps[0] += 1
        return 1 / (1 + 2 * abs(x)) if steps[0] < 15_000 else -1.0 + 5 * fallen

    def scaled(by):
        return lambda x, *_: by / (1 + 2 * abs(x))
    """
    cases = """{"reward": {"as is": {}, "late": {"reward": "collapsing_reward", "buffer_size": 2_000},
                           "made": dict(reward=scaled(0.5))}}"""
    lab.edit_script(
        insert_top_level_code(reward_source), make_compare_edits(cases, steps=45_000), {"TEST.steps": 100}
    ).run_in_process()
    text = ReportPage(lab.get_newest_run() / "report.html").text
    runs = pd.read_csv(lab.get_newest_run() / "runs.csv")
    plotted_episodes = pd.read_csv(lab.get_newest_run() / "episodes.csv").groupby("setting").last()
    assert (plotted_episodes["end"] == "time").tolist() == [True, False, True]
    assert all(f"seed {row.seed}, episode {row.episode}" in text for row in plotted_episodes.itertuples())
    assert "def collapsing_reward(" in text
    as_is_section, late_section, made_section = re.split(r"#\d [\w ]+: Pole_cart.py, with these edits:", text)[1:]
    assert "+    return CartPoleLab(" not in as_is_section
    assert "+    return CartPoleLab(env, PLANT, collapsing_reward," in late_section
    assert "scaled(0.5)" in made_section
    assert "scaled(0.5)" not in as_is_section + late_section
    assert ["+    buffer_size=2000," in section for section in (as_is_section, late_section)] == [False, True]
    assert "failed the last one with #2 (2 of 2 seeds)" in text
    assert "#2 (late) failed on 2 of 2 seeds" in text
    assert runs["first_solved_step"].notna().all()
    assert runs["solved_from_step"][2:4].isna().all()


@needs_numba
def test_verdict_reports_identical_and_deterministic_runs(lab, default_run):
    lab.edit_script({"START_FROM": repr(str(default_run[0])), "TOTAL_STEPS": 300})
    cases = {f"{length} m": {"half_length_m": length, "TOTAL_STEPS": 0} for length in (0.5, 0.501)}
    cases |= {f"fraction {fraction}": {"exploration_fraction": fraction} for fraction in (0.1, 0.9)}
    result = lab.compare({"case": cases}, seeds=3)
    assert "#3 and #4 gave identical runs" in result.verdict
    assert result.differences.empty
    assert "#1 (0.5 m) and #2 (0.501 m) each give one result" in result.verdict
    assert "would show" not in result.verdict
    assert str(default_run[0].parent) not in (result.folder / "report.html").read_text()


def test_compare_warns_about_irreproducible_run(lab, capsys):
    lab.edit_script({"KD": "__import__('random').uniform(10, 20)"}, script="examples/pid.py")
    lab.compare({"KP": [120]}, 1, "examples/pid.py")
    assert "uses something that SEED does not fix" in capsys.readouterr().out


@needs_numba
def test_search_example_validates_winner_on_holdout_seeds(lab, monkeypatch):
    lab.edit_script({"TOTAL_STEPS": 1_100})
    edits = {"ROUNDS": 1, "TRIES": 2, "SEARCH_SEEDS": "range(1)", "FRESH_SEEDS": "range(7, 9)"}
    lab.edit_script(edits, script="examples/search.py")
    monkeypatch.chdir(lab.root)
    with monkeypatch.context() as patch, pytest.raises(LabError, match="-m pip install optuna"):
        patch.setitem(sys.modules, "optuna", None)
        lab.run_in_process("examples/search.py")
    pytest.importorskip("optuna")
    winner = lab.run_in_process("examples/search.py")["winner"]
    (directory,) = lab.list_runs()
    assert pd.read_csv(directory / "runs.csv")["seed"].tolist() == [7, 8, 7, 8]
    assert load_run(list_variant_runs(directory)[1]).settings["agent"]["n_steps"] == winner["n_steps"]
    assert [path.name for path in directory.glob("*.png")] == ["comparison.png"]
    assert "on fresh seeds" in ReportPage(directory / "report.html").text


def test_worker_count_respects_cpus_and_memory(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 10)
    counts = []
    for free_gb, buffer_gb in ((64, 0), (3.2, 0), (3.2, 1), (0.1, 0)):
        memory = SimpleNamespace(available=int(free_gb * 1e9))
        monkeypatch.setattr(psutil, "virtual_memory", lambda memory=memory: memory)
        counts.append(pool.get_worker_count(int(buffer_gb * 1e9)))
    assert counts == [10, 6, 2, 1]


SLIDE_MODEL_SOURCE = """
model = DQN(policy="MlpPolicy", env=train_env, learning_rate=1e-3, buffer_size=100000,
    learning_starts=1000, batch_size=64, gamma=0.99, train_freq=4, target_update_interval=1000,
    verbose=1, policy_kwargs=policy_kwargs)"""


@pytest.mark.parametrize(
    "edit, fast",
    [(insert_before_training(SLIDE_MODEL_SOURCE), True), (("DQN = dqn_class(FAST)", ""), False), ({"tau": 0.5}, True)],
)
def test_script_accepts_slide_model_call(lab, edit, fast):
    lab.edit_script(SHORT_EDITS, edit).run_in_process()
    assert load_run(lab.get_newest_run()).settings["fast"] == fast


def test_script_loop_saves_one_run_per_model(lab):
    loop = f"""
for rate, PLANT in ((1e-9, Plant(half_length_m=1.0)), (1e-2, Plant(force_n=5))):
    model = DQN("MlpPolicy", make_vec_env(create_env), learning_rate=rate, seed=SEED)
    with run.training(model) as log:
        {LEARN_CALL}
    run.save(model)
    run.test_and_report()"""
    lab.edit_script(SHORT_EDITS, ("run.report()", f"run.report(){loop}")).run_in_process()
    runs = list(map(load_run, lab.list_runs()))
    assert [run.settings["agent"]["learning_rate"] for run in runs] == [1e-3, 1e-9, 1e-2]
    assert [(run.plant.half_length_m, run.plant.force_n) for run in runs] == [
        (0.5, 10),
        (1, 10),
        (0.5, 5),
    ]
