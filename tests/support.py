"""Test helpers: temporary copies of the lab, script edits, and small models."""

import contextlib
import ctypes
import math
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

from polelab import CartPoleLab, FastDQN, compare, jit
from polelab.comparison.script_ast import ScriptAst
from polelab.comparison.script_editor import apply_edit
from polelab.comparison.serializer import SourceExpression
from polelab.evaluation.metrics import STATE_COLUMNS
from polelab.evaluation.rollout import RolloutRunner

ROOT = Path(__file__).resolve().parent.parent
# Tests run these copies of the scripts, so that an instructor's edits cannot fail them.
STANDARD_SCRIPTS = ROOT / "tests" / "data" / "standard"
SHORT_RUN_EDITS = {"TOTAL_STEPS": 2_000}

# Source text of Pole_cart.py that edits replace.
REWARD_LINE = "return 1.0 / (1.0 + 2.0 * abs(x))"
LAB_CALL = "CartPoleLab(env, PLANT, reward, STARTS, DISTURBANCE)"
LEARN_CALL = "model.learn(total_timesteps=TOTAL_STEPS, callback=log)"

needs_numba = pytest.mark.skipif(not jit.get_numba(), reason="needs Numba")
posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals or limits")

# Windows sends Ctrl-C to every process of a console. So the child gets a new console, and PRESS_CTRL_C attaches to it.
INTERRUPTIBLE_OPTIONS = {"creationflags": getattr(subprocess, "CREATE_NEW_CONSOLE", 0)}
PRESS_CTRL_C = """
import ctypes, sys
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(int(sys.argv[1]))
kernel32.SetConsoleCtrlHandler(None, True)
assert kernel32.GenerateConsoleCtrlEvent(0, 0)
"""
if os.name == "nt":  # a test runner may ignore Ctrl-C, and its child processes would inherit that
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)


def interrupt_process(process, signal_number=signal.SIGINT):
    """Interrupt a process that was started with INTERRUPTIBLE_OPTIONS.

    On POSIX, send `signal_number` twice, because users often press Ctrl-C twice. On Windows, send one Ctrl-C.
    """
    if os.name == "nt":
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal_number)
        time.sleep(0.01)
        process.send_signal(signal_number)


def apply_edits(source, edits):
    """Return `source` with `edits` applied in order.

    An edit is either {setting name: new code}, applied as COMPARE applies it, or (old text, new text),
    which replaces the first occurrence.
    """
    for edit in edits:
        if isinstance(edit, dict):
            for name, code in edit.items():
                source = apply_edit(ScriptAst("the script", source), name, SourceExpression(str(code))).code.decode()
        else:
            old_text, new_text = edit
            assert old_text in source, f"the script does not contain {old_text!r}"
            source = source.replace(old_text, new_text, 1)
    return source


def save_nothing(figure, path, **options):
    """Create an empty file at `path`. Replaces Figure.savefig, which takes most of a short run's time."""
    Path(path).touch()


class LabCopy:
    """A lab in the directory `root`, with unedited scripts and links to the two vendored libraries.

    `polelab` is not copied, so all tests share its JIT cache.
    """

    def __init__(self, root, script_directory=STANDARD_SCRIPTS):
        self.root = root
        shutil.copytree(script_directory / "examples", root / "examples")
        shutil.copy(script_directory / "Pole_cart.py", root)
        shutil.copy(ROOT / "requirements.txt", root)
        for library in ("gymnasium", "stable_baselines3"):
            try:
                (root / library).symlink_to(ROOT / library, target_is_directory=True)
            except OSError:  # on Windows, symbolic links need a privilege
                shutil.copytree(ROOT / library, root / library)

    def edit_script(self, *edits, script="Pole_cart.py"):
        """Apply `edits` (see `apply_edits`) to `script`, and return self."""
        path = self.root / script
        path.write_text(apply_edits(path.read_text(), edits))
        return self

    def edit_library(self, relative_path, *edits):
        """Apply `edits` to a file of a vendored library, and return self. A linked library is copied first."""
        library = relative_path.partition("/")[0]
        if (self.root / library).is_symlink():
            (self.root / library).unlink()
            shutil.copytree(ROOT / library, self.root / library)
        return self.edit_script(*edits, script=relative_path)

    def start_python(self, *arguments, env=None, cwd=None, **options):
        """Start Python with piped output, and return the Popen. `env` is added to the environment variables."""
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd or self.root,
            env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            **options,
        )

    def run_python(self, *arguments, **options):
        """Run Python until it exits, and return the CompletedProcess. Takes the options of `start_python`."""
        with self.start_python(*arguments, **options) as process:
            stdout, stderr = process.communicate(timeout=600)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run_command(self, *arguments, **options):
        """Run `python -m polelab` with `arguments`, and return the CompletedProcess."""
        return self.run_python("-m", "polelab", *arguments, **options)

    def run_in_process(self, script="Pole_cart.py", figures=False, arguments=()):
        """Run `script` in this process, which avoids the import time.

        Returns its global variables, or None if it exits with status 0, as it does after a comparison.
        Figures are saved as empty files unless `figures` is True.
        """
        with (
            mock.patch("polelab.bootstrap.prepare"),
            mock.patch("sys.path", sys.path[:]),
            mock.patch("sys.argv", ["", *arguments]),
            contextlib.nullcontext() if figures else mock.patch("matplotlib.figure.Figure.savefig", save_nothing),
        ):
            try:
                return runpy.run_path(str(self.root / script), run_name="__main__")
            except SystemExit as system_exit:
                assert not system_exit.code, system_exit.code

    def compare(self, grid, seeds=2, script="Pole_cart.py", **options):
        """Call `polelab.compare` on `script`, with one worker by default. Figures are saved as empty files."""
        with mock.patch("matplotlib.figure.Figure.savefig", save_nothing), mock.patch("sys.argv", [""]):
            return compare(self.root / script, grid, seeds, **{"workers": 1, **options})

    def list_runs(self):
        """Return the run and comparison directories in logs/, oldest first."""
        return sorted((self.root / "logs").glob("2*"), key=lambda path: path.stat().st_mtime_ns)

    def get_newest_run(self):
        """Return the most recently modified run or comparison directory."""
        return self.list_runs()[-1]


def compute_centered_reward(x, x_dot, theta, theta_dot, action, fallen):
    return 1.0 - abs(x) / 2.4


def make_lab_env(max_steps=500, **options):
    """Return CartPole-v1 in a CartPoleLab wrapper, which receives `options`."""
    return CartPoleLab(gym.make("CartPole-v1", max_episode_steps=max_steps), **options)


def make_model(kind=FastDQN, env="CartPole-v1", **options):
    """Return a small seeded model of the class `kind`. `options` override its hyperparameters."""
    defaults = dict(learning_rate=1e-3, buffer_size=1_000, learning_starts=50, seed=3, target_update_interval=40)
    return kind("MlpPolicy", env, **(defaults | options))


def get_weights(model):
    """Return a copy of the parameters of the online and target networks, as one flat array."""
    return torch.cat([parameter.detach().flatten() for parameter in model.policy.parameters()]).numpy().copy()


def parse_exercises():
    """Return {title: (script, edits)} from the diff blocks of docs/exercises.md."""
    markdown = (ROOT / "docs" / "exercises.md").read_text()
    exercises = {}
    for title, script, diff in re.findall(r"(?s)## (\d+\. .*?)\n.*?```diff\n# (.*?)\n(.*?)```", markdown):
        hunks = re.findall(r"(?m)^-(.*)\n((?:\+.*\n)+)", diff)
        edits = [(removed, re.sub(r"(?m)^\+", "", added).removesuffix("\n")) for removed, added in hunks]
        exercises[title] = script, edits
    return exercises


def insert_top_level_code(code):
    """Return an edit that imports numpy and inserts `code`, dedented, at the script's top level."""
    return 'NAME = ""', f'import numpy as np\n{textwrap.dedent(code)}\nNAME = ""'


def wrap_env(template):
    """Return an edit that wraps the CartPoleLab env. `{}` in `template` is the placeholder for that env."""
    return f"return {LAB_CALL}", f"return {template.format(LAB_CALL)}"


def insert_in_create_env(line):
    """Return an edit that inserts `line` before the return statement of `create_env`."""
    return "    return CartPoleLab", f"    {line}\n    return CartPoleLab"


def insert_before_model(line):
    """Return an edit that inserts `line` before the model is created."""
    return "model = DQN(", f"{line}\nmodel = DQN("


def insert_before_training(line):
    """Return an edit that inserts `line` before the `run.training` block."""
    return "with run.training", f"{line}\nwith run.training"


def insert_after_training(line):
    """Return an edit that inserts `line` after `run.save(model)`."""
    return "run.save(model)", f"run.save(model)\n{line}"


def make_compare_edits(grid, steps=1_500, seeds=2):
    """Return an edit that makes the script run a short comparison of `grid`."""
    return {"COMPARE": grid, "COMPARE_SEEDS": seeds, "TOTAL_STEPS": steps}


def run_episode(policy, config, episode_index=0):
    """Run one test episode of `policy` under the SimulationConfig `config`, and return the Episode."""
    return RolloutRunner(policy).start_episode(config, episode_index).run_to_end()


def assert_log_matches_gymnasium(test_log):
    """Assert that each row's force, applied to Gymnasium's CartPole, produces the state in the next row."""
    env = gym.make("CartPole-v1").unwrapped
    for _, rows in test_log.groupby("episode"):
        states = rows[STATE_COLUMNS].to_numpy()
        for state, force, next_state in zip(states, rows["force"], states[1:], strict=False):
            env.state = state
            env.force_mag = force
            env.steps_beyond_terminated = None
            env.step(1)
            env.state[2] = math.remainder(env.state[2], 2 * math.pi)
            np.testing.assert_allclose(env.state, next_state, atol=1e-9)


class ReportPage(HTMLParser):
    """A parsed HTML report.

    Attributes:
        text: The concatenated text nodes.
        links: The values of all `src` and `href` attributes.
        scripts: The `type` attribute of each script element, or None where it has none.
    """

    def __init__(self, path):
        super().__init__()
        self.text = ""
        self.links = []
        self.scripts = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        if tag == "script":
            self.scripts.append(dict(attributes).get("type"))
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
