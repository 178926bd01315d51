"""User code keeps its normal Python semantics, and the logs record what was actually applied to the plant."""

import base64
import io
import re
import sys
import zipfile

import numpy as np
import pytest
import torch
from support import (
    LEARN_CALL,
    REWARD_LINE,
    ReportPage,
    get_weights,
    insert_after_training,
    insert_before_model,
    insert_in_create_env,
    insert_top_level_code,
    make_lab_env,
    make_model,
    needs_numba,
    wrap_env,
)

from polelab import Controller, LabError, Plant, Run, Settings, TestPlan, jit, load_run
from polelab.bootstrap.error_hints import explain_error
from polelab.commands.stress import stress_runs
from polelab.redaction import redact_paths

MINIMAL_RUN_EDITS = {"TOTAL_STEPS": 1_200, "TEST.steps": 100}
parametrize_engines = pytest.mark.parametrize("fast", [True, False])


def run_script(lab, *edits):
    """Run Pole_cart.py with MINIMAL_RUN_EDITS and `edits`. Return the SavedRun and the script's globals."""
    script_globals = lab.edit_script(MINIMAL_RUN_EDITS, *edits).run_in_process()
    return load_run(lab.get_newest_run()), script_globals


def estimate_net_forces(test_log):
    """Return each step's force in N, from the cart's acceleration. Valid while the pole is nearly upright."""
    return test_log.groupby("episode")["x_dot"].diff().shift(-1) / 0.02 * 1.025


@parametrize_engines
def test_reward_reads_current_model_state_through_function(lab, fast):
    _, script_globals = run_script(
        lab,
        {"FAST": fast},
        insert_top_level_code("TIMESTEPS = []\ndef get_timestep(): return model.num_timesteps"),
        (REWARD_LINE, f"TIMESTEPS.append(get_timestep())\n    {REWARD_LINE}"),
        insert_after_training("TRAINING_TIMESTEPS = TIMESTEPS[:]"),
    )
    assert script_globals["TRAINING_TIMESTEPS"] == list(range(1_200))


STATEFUL_WRAPPER_CODE = """
import functools, itertools, counters
LOG_FILE = open(LAB / "steps.csv", "w")
STEP_COUNTER = itertools.count()
PENALTIES = (step % 7 / 100 for step in itertools.count())
get_weight = functools.lru_cache(None)(lambda step: step / 1_000)

class StatefulWrapper(gym.Wrapper):
    def step(self, action):
        counters.step_count += 1
        LOG_FILE.write("step\\n")
        observation, reward, *rest = self.env.step(action)
        return observation, reward - abs(observation[0]) * get_weight(next(STEP_COUNTER)) - next(PENALTIES), *rest
"""
READ_COUNTS_CODE = """
LOG_FILE.flush()
COUNTS = counters.step_count, len([*open(LOG_FILE.name)]), get_weight.cache_info().misses"""


def test_evaluation_does_not_affect_stateful_wrapper_during_training(lab, monkeypatch, capsys):
    (lab.root / "counters.py").write_text("step_count = 0")
    lab.edit_script(
        MINIMAL_RUN_EDITS,
        insert_top_level_code(STATEFUL_WRAPPER_CODE),
        wrap_env("StatefulWrapper({})"),
        insert_after_training(READ_COUNTS_CODE),
    )
    trained_weights = []
    for test_step_count in (100, 7):
        monkeypatch.delitem(sys.modules, "counters", raising=False)
        script_globals = lab.edit_script({"TEST.steps": test_step_count}).run_in_process()
        script_globals["LOG_FILE"].close()
        assert script_globals["COUNTS"] == (1_200, 1_200, 1_200)
        trained_weights.append(get_weights(script_globals["model"]))
    np.testing.assert_array_equal(*trained_weights)
    assert load_run(lab.get_newest_run()).progress["steps"].tolist() == [0, 16, 32, 48, *range(60, 1_201, 60)]
    stdout = capsys.readouterr().out
    assert stdout.count(" later ") == 40
    assert stdout.count("made now in your env: 7 7") == 1


def test_controller_shares_outer_variables_and_copies_attributes(tmp_path):
    gains = {}
    call_counts = []

    class ControlLaw:
        call_count = 0

        def __call__(self, x, x_dot, theta, theta_dot):
            self.call_count += 1
            call_counts.append(self.call_count)
            return gains["kp"] * theta + gains["kd"] * theta_dot

    controller = Controller(ControlLaw())
    max_lengths = []
    for kp, kd in ((120.0, 15.0), (0.0, 0.0)):
        gains.update(kp=kp, kd=kd)
        run = Run(Settings(test=TestPlan(episodes=2, steps=50)), tmp_path)
        run.save(controller)
        max_lengths.append(run.test()["step"].max())
    assert max_lengths[0] == 50
    assert max_lengths[1] < 50
    assert call_counts[:100] == [*range(1, 51)] * 2

    controller.law.file = sys.__stdout__  # cannot be copied
    with pytest.raises(LabError, match="copy of ControlLaw.*top-level variable") as exc_info:
        run.test()
    assert exc_info.value.code == "controller_not_copyable"


def test_script_keeps_default_garbage_collection_and_shutdown(lab):
    code = """
    import atexit, gc
    assert gc.get_threshold()[0] < 10_000
    assert gc.get_freeze_count() < 1_000
    class Finalizer:
        def __del__(self): print("deleted")
    finalizer = Finalizer()
    finalizer.cycle = finalizer
    atexit.register(lambda: print("NAME is", repr(NAME)))
    """
    process = lab.edit_script(MINIMAL_RUN_EDITS, insert_top_level_code(code)).run_python("Pole_cart.py")
    assert process.stderr == ""
    assert process.stdout.endswith("NAME is ''\ndeleted\n")


FORCE_WRAPPER_TEMPLATE = """
class ForceWrapper(gym.ActionWrapper):
    FORCES = [-10.0, -2.0, 0.0, 2.0, 10.0]

    def __init__(self, env):
        super().__init__(env)
        self.action_space = {action_space}

    def action(self, action):
        force = {force}
        self.unwrapped.force_mag = abs(force)
        return int(force > 0)
"""


@pytest.mark.parametrize(
    "action_space, force, edits",
    [
        ("gym.spaces.Discrete(5)", "self.FORCES[action]", []),
        ("gym.spaces.Discrete(1)", "0.0", []),
        (
            "gym.spaces.Box(-1.0, 1.0, (1,))",
            "3.0 + float(action[0])",
            [{"model": "sb3.A2C('MlpPolicy', train_env, seed=0)"}],
        ),
    ],
)
def test_log_records_force_set_by_wrapper(lab, action_space, force, edits):
    code = FORCE_WRAPPER_TEMPLATE.format(action_space=action_space, force=force)
    run, _ = run_script(lab, insert_top_level_code(code), wrap_env("ForceWrapper({})"), *edits)
    rows = run.test.assign(estimated_force=estimate_net_forces(run.test)).dropna(subset="action")
    np.testing.assert_allclose(rows["force"], rows["estimated_force"], atol=0.35)
    mean_squares = (rows["force"] ** 2).groupby(rows["episode"]).mean()
    assert run.summary["rms_force_n"] == pytest.approx((mean_squares**0.5).mean())
    assert run.plant == Plant()
    assert "force_n" in run.settings["varying"]


def test_log_records_delayed_force_when_applied(lab):
    run, _ = run_script(lab, {"TEST.delay_steps": 2})
    rows = run.test.query("episode == 1").dropna()
    assert rows["force"].tolist() == [0, 0, *(20 * rows["action"][:-2] - 10)]


RESET_WRAPPER_CODE = """
class ResetWrapper(gym.Wrapper):
    def reset(self, **options):
        self.env.disturbance = Disturbance(push_n=self.np_random.uniform(1, 3), push_at_s=0.1)
        _, info = self.env.reset(**options)
        self.unwrapped.state = np.array([0.0, 0.0, 0.01, 0.0])
        return self.unwrapped.state.astype(np.float32), info
"""


def test_headings_show_push_and_start_set_by_wrapper(lab, capsys):
    test_plan_edits = {"TEST.disturbance": "Disturbance(push_n=60, push_at_s=1)", "TEST.starts": "StartAt(x_m=1)"}
    run, _ = run_script(lab, test_plan_edits, insert_top_level_code(RESET_WRAPPER_CODE), wrap_env("ResetWrapper({})"))
    # The edits show what the script requested. Only the text after them states what acted.
    report_text = ReportPage(run.folder / "report.html").text.partition("The env had")[2].partition("To reproduce")[0]
    for text in (capsys.readouterr().out.partition("\n  agent ")[2], report_text):
        assert not re.search(r"push_n\W+60|x_m\W+1\.", text)
        assert len(re.findall(r"its own starts, push_n between [\d.]+ and [23]", text)) == 2
    pushes_n = (estimate_net_forces(run.test) - run.test["force"])[run.test["step"] == 6]
    assert [pushes_n.min(), pushes_n.max()] == pytest.approx(run.settings["varying_in_test"]["push_n"], abs=0.25)
    _, test_plan = run.conditions
    assert test_plan.disturbance.push_at_s == 0.1


def test_heading_omits_push_scheduled_after_termination(lab, capsys):
    run_script(lab, {"TOTAL_STEPS": 1_001, "TEST.disturbance": "Disturbance(push_n=9, push_at_s=1.9)"})
    stdout = capsys.readouterr().out.partition("\n  agent ")[2]  # after the edits
    assert "push_n" not in stdout
    assert "ended before the push was due" in stdout


RANDOM_LENGTH_CODE = """
LENGTHS = []
class RandomLength(gym.Wrapper):
    def reset(self, **options):
        self.unwrapped.length = self.np_random.uniform(0.2, 1.5)
        return self.env.reset(**options)

    def step(self, action):
        LENGTHS.append(self.unwrapped.length)
        return self.env.step(action)
"""
PER_ENV_LENGTH_CODE = """
LENGTHS = [0.3, 1.1, 0.7]
for env, length in zip(train_env.envs, LENGTHS): env.unwrapped.length = length"""


@needs_numba
@pytest.mark.parametrize(
    "edits",
    [
        (insert_top_level_code(RANDOM_LENGTH_CODE), wrap_env("RandomLength({})")),
        ({"n_envs": 3}, insert_before_model(PER_ENV_LENGTH_CODE)),
    ],
)
def test_metadata_records_range_of_varying_plant_parameter(lab, capsys, monkeypatch, edits):
    run, script_globals = run_script(lab, *edits, insert_after_training("RANGE = min(LENGTHS), max(LENGTHS)"))
    low, high = script_globals["RANGE"]
    assert run.settings["varying"] == {"half_length_m": [low, high]}
    assert run.plant == Plant()
    expected_text = f"half_length_m between {low:.3g} and {high:.3g}"
    assert expected_text in capsys.readouterr().out
    assert expected_text in ReportPage(run.folder / "report.html").text

    monkeypatch.setattr("polelab.evaluation.stress.TRIAL_SECONDS", 0.1)
    stress_runs([run.folder], None)
    assert "a varying half_length_m" in capsys.readouterr().out


def test_start_from_warns_about_missing_parent_wrapper(lab):
    unwrapped, wrapped = wrap_env("gym.wrappers.TransformObservation({}, lambda observation: 57 * observation, None)")
    parent, _ = run_script(lab, (unwrapped, wrapped))
    child_with_wrapper, _ = run_script(lab, {"START_FROM": repr(parent.name)})
    child_without_wrapper, _ = run_script(lab, (wrapped, unwrapped))
    expected_warning = "trained in an env with TransformObservation, which this script's env lacks"
    assert expected_warning in str(child_without_wrapper.summary["diagnoses"])
    assert "lacks" not in str(child_with_wrapper.summary)


@parametrize_engines
def test_function_callback_can_stop_training(lab, capsys, fast):
    code = "CALLS = []\ndef on_step(_locals, _globals):\n    CALLS.append(1)\n    return len(CALLS) < 1_100"
    callback_edit = LEARN_CALL, LEARN_CALL.replace("log", "[log, on_step]")
    _, script_globals = run_script(lab, {"FAST": fast}, insert_top_level_code(code), callback_edit)
    assert len(script_globals["CALLS"]) == 1_100
    assert "did not return True" in capsys.readouterr().out


@pytest.mark.parametrize(
    "edit, hint_pattern",
    [
        ((REWARD_LINE, "return math.cos(theta)"), r"line \d+: return math.cos.*you forget to import 'math'"),
        ((REWARD_LINE, "return thetta"), "Did you mean: 'theta'"),
        ((REWARD_LINE, "return theta.reel"), "Did you mean.*real"),
        ((REWARD_LINE, "return x.y"), "Correct that line.$"),
        ((REWARD_LINE, "SEED += 1"), "write `global`"),
        (insert_in_create_env("import onnxscriptx"), r"line \d+: import onnx.*-m pip install onnxscriptx$"),
        (insert_in_create_env("import pandass"), "Did you mean: 'pandas'"),
        (insert_top_level_code("from gym import envs"), "import gymnasium as gym"),
        (insert_in_create_env("import torch.nnn"), "torch has no such part"),
        (insert_in_create_env("from torch import Relu"), "Check the spelling of that name"),
        (insert_in_create_env("TOTAL_STEP"), r"Did you mean: 'TOTAL_STEPS'.*line \d+: TOTAL_STEP"),
        ((LEARN_CALL, "sb3.A2C('MlpPolicy', train_env).learn(5, [log, print])"), r"ConvertCallback\(my_function\)"),
    ],
)
def test_explain_error_gives_hint_for_missing_module_or_name(lab, edit, hint_pattern):
    with pytest.raises(Exception) as exc_info:
        lab.edit_script(MINIMAL_RUN_EDITS, edit).run_in_process()
    explanation = explain_error(exc_info.value)
    assert re.search(hint_pattern, explanation, re.DOTALL)
    assert "doctor" not in explanation


def test_controller_error_includes_python_suggestion(tmp_path):
    def compute_force(x, x_dot, theta, theta_dot):
        return 100 * thetta  # noqa: F821

    run = Run(Settings(test=TestPlan(episodes=1, steps=5)), tmp_path)
    with pytest.raises(LabError, match="Did you mean: 'theta'"):
        run.save(Controller(compute_force))
        run.test()


def test_comparison_worker_error_includes_python_suggestion(lab):
    lab.edit_script(MINIMAL_RUN_EDITS, insert_in_create_env("TOTAL_STEP"))
    with pytest.raises(LabError, match="Did you mean: 'TOTAL_STEPS'"):
        lab.compare({"gamma": [0.9]})


def test_report_contains_no_local_paths(lab, monkeypatch, tmp_path):
    parent, _ = run_script(lab)
    monkeypatch.setattr(jit, "get_numba", lambda: None)  # the note about missing Numba has Python's path
    monkeypatch.chdir(tmp_path.anchor)
    run, _ = run_script(lab, {"START_FROM": repr(str(parent.folder)), "TOTAL_STEPS": 8})
    html = (run.folder / "report.html").read_text()
    zip_bytes = base64.b64decode(re.search('zip;base64,(.*?)"', html)[1])
    with zipfile.ZipFile(io.BytesIO(zip_bytes)) as archive:
        member_texts = [archive.read(name).decode() for name in archive.namelist() if "npz" not in name]
    assert f"'logs/{parent.name}'" in str(member_texts).replace("\\'", "'")
    assert "pip install" in member_texts[0]
    for text in (html, *member_texts):
        assert tmp_path.name not in text
        assert sys.prefix.replace("\\", "\\\\") not in text


def test_redact_paths_removes_existing_directory(tmp_path):
    directory = tmp_path / "Li Ming" / "data"
    directory.mkdir(parents=True)
    assert redact_paths(f"No file: '{directory / 'a.csv'}'") == "No file: '.../a.csv'"


@pytest.mark.parametrize("text", ["1 /2/ x", "https://example.org/usr/bin/", "N/m/s", "base + '/logs/a'"])
def test_redact_paths_keeps_other_text_with_slashes(text):
    assert redact_paths(text) == text


@needs_numba
@pytest.mark.parametrize(
    "module, attribute",
    [
        (sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks"),
        (torch.nn.modules.module, "_global_backward_pre_hooks"),
    ],
)
def test_select_engine_falls_back_to_sb3_without_private_torch_attribute(monkeypatch, module, attribute):
    model = make_model(env=make_lab_env())
    monkeypatch.delattr(module, attribute)
    engine_plan = model.select_engine()
    assert engine_plan.engine == "stock"
    assert engine_plan.reason == f"torch {torch.__version__} is too new for the fast engine."


@needs_numba
def test_unsupported_numba_version_falls_back_to_sb3_with_one_notice(lab, monkeypatch, capsys):
    monkeypatch.setattr("numba.__version__", "9.0.0")
    monkeypatch.setattr(jit, "get_numba", jit.get_numba.__wrapped__)
    lab.edit_script({"TOTAL_STEPS": 1_100}).run_in_process()
    (notice,) = [line for line in capsys.readouterr().out.splitlines() if "Numba" in line]
    assert "SB3's own loop" in notice
    assert "too new" in notice
    assert (lab.get_newest_run() / "report.html").exists()
