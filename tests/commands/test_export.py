"""The exported C header, compiled with warnings as errors, reproduces the actions in the run's test log."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from stable_baselines3 import DQN
from support import insert_top_level_code, make_lab_env, make_model, wrap_env
from torch import nn

from polelab import LabError, Plant, QTable, Run, Settings, Starts, TestPlan, load_run
from polelab.agents.lqr import design
from polelab.agents.policy import ACTIVATIONS, NetworkPolicy
from polelab.commands.export import export_header
from polelab.display.c_header import estimate_memory_usage, render_c_header
from polelab.evaluation.metrics import STATE_COLUMNS
from polelab.sb3.policy_export import export_policy

COMPILER = "cc" if shutil.which("cc") else "gcc"
COMPILER_FLAGS = "-std=c99 -pedantic -Wall -Wextra -Wconversion -Wdouble-promotion -Wshadow -Werror".split()
MAIN_SOURCE = r"""
#include <stdio.h>
#include "model_weights.h"
#include "model_weights.h"

int main(void)
{
    policy_state state;
    float observation[4];
    int step;
    policy_reset(&state);
    while (scanf("%d %f %f %f %f", &step, observation, observation + 1, observation + 2, observation + 3) == 5) {
        if (!step) policy_reset(&state);
        int action = policy_step(&state, observation);
        printf("%d %f\n", action, (double)POLICY_FORCES[action]);
    }
    return 0;
}
"""
AVR_SOURCE = """
#include "model_weights.h"
volatile float sensors[4], motor;
int main(void)
{
    static policy_state state;
    policy_reset(&state);
    for (;;) {
        const float observation[4] = {sensors[0], sensors[1], sensors[2], sensors[3]};
        motor = POLICY_FORCES[policy_step(&state, observation)];
    }
}
"""
TWO_HEADERS_SOURCE = r"""
#include <stdio.h>
#include "a.h"
#include "b.h"

int main(void)
{
    const float observation[4] = {0.0f, 0.0f, 0.1f, 0.0f};
    policy_state first;
    soft_policy_state second;
    policy_reset(&first);
    soft_policy_reset(&second);
    printf("%g ", (double)POLICY_FORCES[policy_step(&first, observation)]);
    printf("%g", (double)soft_POLICY_FORCES[soft_policy_step(&second, observation)]);
    return 0;
}
"""
FORCE_WRAPPER_SOURCE = """
class SetForce(gym.Wrapper):
    def step(self, action):
        is_test = self.env.step_recorder is not None
        self.unwrapped.force_mag = {}
        return self.env.step(action)
"""


def make_network(layer_sizes, activation="ReLU"):
    rng = np.random.default_rng(0)
    shapes = list(zip([*layer_sizes, 2], [4, *layer_sizes], strict=True))
    weights = [rng.normal(size=shape) for shape in shapes]
    return NetworkPolicy("dqn", weights, [rng.normal(size=row_count) for row_count, _ in shapes], activation)


def save_run(logs_directory, policy, plant=None, name=""):
    test_plan = TestPlan(episodes=12, steps=60, starts=Starts(x_m=1, theta_deg=4, theta_dot_deg_s=40))
    run = Run(Settings(name=name, plant=plant or Plant(), test=test_plan), logs_directory)
    run.save(policy)
    run.save_log(run.test())
    return load_run(run.folder)


def compile_source(directory, source, *command):
    """Compile and link `source` with `command`, and return the CompletedProcess. Skip without that compiler."""
    if not shutil.which(command[0]) or subprocess.run([command[0], "--version"], capture_output=True).returncode:
        pytest.skip(f"needs the compiler {command[0]}")
    (directory / "main.c").write_text(source)
    return subprocess.run([*command, "main.c", "-o", "main", "-lm"], cwd=directory, capture_output=True, text=True)


def assert_header_matches_log(run, directory):
    """Compile the header and replay the test log. Rounding can flip near-ties, so 0.5% of actions may differ."""
    export_header(run, directory / "model_weights.h")
    process = compile_source(directory, MAIN_SOURCE, COMPILER, *COMPILER_FLAGS)
    assert process.returncode == 0, process.stderr
    rows = run.test.dropna(subset="action")
    stdin = rows[["step", *STATE_COLUMNS]].to_csv(sep=" ", header=False, index=False)
    stdout = subprocess.run([directory / "main"], input=stdin, capture_output=True, text=True).stdout
    outputs = np.array(stdout.split(), float).reshape(-1, 2)
    is_match = np.isclose(outputs, rows[["action", "force"]].to_numpy(float), atol=1e-4).all(axis=1)
    assert is_match.mean() >= 0.995
    assert rows["action"].nunique() > 1


@pytest.mark.parametrize(
    "activation, layers, levels, memory",
    [
        *((name, [9, 16], 3, 0) for name in ACTIVATIONS),
        ("ReLU", [8, 4, 6], 101, 7),
        ("Tanh", [], 2, 1),
    ],
)
def test_header_matches_network_policy(tmp_path, activation, layers, levels, memory):
    plant = Plant(force_levels=levels)
    policy_kwargs = dict(net_arch=layers, activation_fn=getattr(nn, activation))
    policy = export_policy(make_model(DQN, make_lab_env(plant=plant, memory_steps=memory), policy_kwargs=policy_kwargs))
    for weights in policy.weights:
        weights *= 6  # makes the action depend on the state, and reaches each activation's nonlinear range
    policy.biases[-1] -= policy.compute_values(np.zeros((1, 4)))[0]
    assert_header_matches_log(save_run(tmp_path, policy, plant), tmp_path)


def test_export_command_writes_header_of_newest_run(lab, default_run):
    directory = shutil.copytree(default_run[0], lab.root / "logs" / "20270101-000000")
    assert "model_weights.h" in lab.run_command("export").stdout
    text = (directory / "model_weights.h").read_text()
    assert "every 0.02 s" in text
    assert "rad/s" in text
    assert "2 force levels, from -10.0 N" in text
    assert re.findall("#include <(.*)>", text) == ["math.h", "avr/pgmspace.h"]
    assert_header_matches_log(load_run(directory), lab.root)


def test_header_matches_q_table_policy(tmp_path):
    table = QTable(Settings(method="q_table", agent=dict(buckets=(2, 3, 6, 5)))).learn(20_000)
    assert_header_matches_log(save_run(tmp_path, table.get_policy()), tmp_path)


def test_header_escapes_run_name_in_comment(tmp_path):
    plant = Plant(force_levels=21)
    name = "*/ int main; /* *??/\n/ #error \\\n\u89d2\u202e"
    assert_header_matches_log(save_run(tmp_path, design(plant).policy(0.5), plant, name), tmp_path)


def test_export_header_rejects_unsupported_runs(lab):
    def capture_export_error(script="Pole_cart.py", *edits):
        lab.edit_script(*edits).run_in_process(script)
        with pytest.raises(LabError) as exc_info:
            export_header(load_run(lab.get_newest_run()), None)
        assert not (lab.get_newest_run() / "model_weights.h").exists()
        return exc_info.value

    assert capture_export_error("examples/pid.py").code == "controller_not_exportable"
    assert "diverged" in str(capture_export_error("Pole_cart.py", {"TOTAL_STEPS": 1_100, "learning_rate": 1e38}))
    flip_edit = insert_top_level_code("flip = lambda env: gym.wrappers.TransformAction(env, lambda a: 1 - a, None)")
    error = capture_export_error("Pole_cart.py", {"learning_rate": 1e-3}, flip_edit, wrap_env("flip({})"))
    assert error.code == "user_code_not_exportable"
    assert error.value == "TransformAction"
    assert "(TransformAction), which a header cannot hold" in str(error)


@pytest.mark.parametrize(
    "force_expression", ["6.0 if action else 4.0", "6.0 if is_test else 10.0", "10.0 if is_test else 6.0"]
)
def test_export_header_rejects_force_that_wrapper_varies(lab, force_expression):
    class_edit = insert_top_level_code(FORCE_WRAPPER_SOURCE.format(force_expression))
    lab.edit_script({"TOTAL_STEPS": 1_100}, class_edit, wrap_env("SetForce({})")).run_in_process("Pole_cart.py")
    with pytest.raises(LabError, match="SetForce") as exc_info:
        export_header(load_run(lab.get_newest_run()), None)
    assert exc_info.value.code == "user_code_not_exportable"


def test_export_header_writes_constant_force_and_names_omitted_wrapper(lab, capsys):
    class_edit = insert_top_level_code(FORCE_WRAPPER_SOURCE.format("6.0"))
    lab.edit_script({"TOTAL_STEPS": 1_100}, class_edit, wrap_env("SetForce({})")).run_in_process("Pole_cart.py")
    run = load_run(lab.get_newest_run())
    capsys.readouterr()
    export_header(run, None)
    assert "leaves out SetForce" in capsys.readouterr().out
    comment, _, code = (run.folder / "model_weights.h").read_text().partition("*/")
    assert "SetForce" in comment
    assert set(run.test["force"].dropna().abs()) == {6}
    assert "-6.00000000e+00f, 6.00000000e+00f" in code


def test_two_headers_compile_only_with_prefix(tmp_path):
    plants = Plant(), Plant(force_n=4)
    first_run, second_run = (save_run(tmp_path, design(plant).policy(0.0), plant) for plant in plants)
    export_header(first_run, tmp_path / "a.h")
    export_header(second_run, tmp_path / "b.h")
    process = compile_source(tmp_path, TWO_HEADERS_SOURCE.replace("soft_", ""), COMPILER)
    assert process.returncode != 0
    assert "--prefix" in process.stderr

    export_header(second_run, tmp_path / "b.h", "soft")
    process = compile_source(tmp_path, TWO_HEADERS_SOURCE, COMPILER, *COMPILER_FLAGS)
    assert process.returncode == 0, process.stderr
    assert subprocess.run([tmp_path / "main"], capture_output=True, text=True).stdout == "10 4"


def test_prefix_starts_every_name():
    header = render_c_header("run", make_network([3], "GELU"), Plant(), TestPlan(), "left_")
    names = set(re.findall(r"\w*(?:policy|POLICY)_\w+", header))
    assert {"left_POLELAB_POLICY_H", "left_policy_compute_erf", "left_POLICY_WEIGHTS_0"} <= names
    assert all(name.startswith("left_") for name in names)


@pytest.mark.parametrize("prefix", ["2nd", "my-pole", "a b", "_x", "a\n", "\u89d2"])
def test_export_header_rejects_invalid_prefix(tmp_path, default_run, prefix):
    with pytest.raises(LabError) as exc_info:
        export_header(load_run(default_run[0]), tmp_path / "a.h", prefix)
    assert exc_info.value.parameter == "--prefix"
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("compiler, standard", [("avr-gcc", "c99"), ("avr-g++", "gnu++11")])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_header_links_for_avr_within_estimated_memory(tmp_path, compiler, standard, activation):
    policy = make_network([64, 64], activation)
    (tmp_path / "model_weights.h").write_text(render_c_header("run", policy, Plant(), TestPlan()))
    flags = f"-mmcu=atmega328p -Os -std={standard} -Wall -Wextra -Werror".split()
    process = compile_source(tmp_path, AVR_SOURCE, compiler, *flags)
    assert process.returncode == 0, process.stderr
    size_fields = subprocess.check_output(["avr-size", tmp_path / "main"], text=True).split()
    text_size, data_size, bss_size = map(int, size_fields[6:9])
    assert 0.9 < (text_size + data_size) / estimate_memory_usage(policy).flash_bytes <= 1
    assert data_size + bss_size < 100


@pytest.mark.parametrize(
    "layer_sizes, expected_limit",
    [([64, 64], None), ([88, 88], "an Arduino Uno"), ([300], "an Arduino Uno"), ([128, 64], "any AVR")],
)
def test_export_header_prints_memory_and_exceeded_limit(tmp_path, capsys, layer_sizes, expected_limit):
    export_header(save_run(tmp_path, make_network(layer_sizes)), tmp_path / "a.h")
    stdout = capsys.readouterr().out
    assert re.search(r"[\d,]+ bytes of flash and [\d,]+ bytes of RAM", stdout)
    assert re.findall("does not fit (an Arduino Uno|any AVR)", stdout) == ([expected_limit] if expected_limit else [])
    assert ("too large for any AVR" in (tmp_path / "a.h").read_text()) == (expected_limit == "any AVR")


@pytest.mark.parametrize("layer_sizes, is_too_slow", [([64, 64], True), ([24, 24], False)])
def test_export_header_warns_if_avr_step_exceeds_time_step(tmp_path, capsys, layer_sizes, is_too_slow):
    export_header(save_run(tmp_path, make_network(layer_sizes)), tmp_path / "a.h")
    assert ("the time step is 20 ms" in capsys.readouterr().out) == is_too_slow
