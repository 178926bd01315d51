"""Tests to run before a release. They download packages, require micromamba, and take about ten minutes.

rl_env/bin/python -m pip install -r requirements-dev.txt
rl_env/bin/python -m pytest release/test_release.py -s
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from polelab import Plant, QTable, Settings, TestPlan, load_run
from polelab.agents.policy import ACTIVATIONS, NetworkPolicy
from polelab.display.c_header import render_c_header
from polelab.evaluation.metrics import STATE_COLUMNS

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
PYTHON_VERSION = "3.15"
MINIMUM_MACOS_VERSION = "14.0"
PLATFORMS = ("x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-manylinux_2_28")  # uv's names
# The lecture's six packages. pygame has no build for Python 3.15, and pygame-ce provides the same module.
LECTURE_PACKAGES = ("numpy", "torch", "pygame-ce", "cloudpickle", "matplotlib", "pandas")

# The slides' imports and DQN arguments, plus the env and the learn() call that the slides omit.
LECTURE_SCRIPT = """
import gymnasium as gym
from stable_baselines3.dqn.dqn import DQN
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
train_env = make_vec_env("CartPole-v1")
model = DQN(policy="MlpPolicy", env=train_env, learning_rate=1e-3, buffer_size=100000,
    learning_starts=1000, batch_size=64, gamma=0.99, train_freq=4, target_update_interval=1000,
    verbose=1, policy_kwargs=dict(net_arch=[64, 64], activation_fn=nn.ReLU))
model.learn(2000)
print(gym.__file__)
"""

DASK_SCRIPT = """
import joblib, pandas, psutil
from dask.distributed import Client, LocalCluster
from polelab import compare

if __name__ == "__main__":
    grid = {"gamma": [0.9, 0.99], "TOTAL_STEPS": [5_000]}
    local_result = compare("Pole_cart.py", grid, 4)
    local_result.folder.rename(local_result.folder.with_name("local"))  # otherwise the next call resumes it
    options = dict(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            cluster_result = compare("Pole_cart.py", grid, 4)
        child_counts = client.run(lambda: len(psutil.Process().children()))
        assert all(child_counts.values()), child_counts
    tables = (result.runs.drop(columns="seconds") for result in (local_result, cluster_result))
    pandas.testing.assert_frame_equal(*tables, check_exact=True)
    assert set(cluster_result.runs["status"]) == {"ok"}
    assert (cluster_result.folder / "report.html").exists()
"""

FIRMWARE_SOURCE = """
#include "model_weights.h"
policy_state state;
volatile float sensors[4], motor;
void run_control_step(void)
{
    const float observation[4] = {sensors[0], sensors[1], sensors[2], sensors[3]};
    motor = POLICY_FORCES[policy_step(&state, observation)];
}
void run_firmware(void) { policy_reset(&state); for (;;) run_control_step(); }
"""

# Prints each action, the longest step and the peak RAM to the UART. simavr exits on sleep with interrupts disabled.
AVR_REPLAY_SOURCE = r"""
#include <avr/interrupt.h>
#include <avr/sleep.h>
#include <stdlib.h>
#include "model_weights.h"

static const float OBSERVATIONS[][4] PROGMEM = {
#include "observations.inc"
};
extern unsigned char __heap_start;

static void write_byte(char byte)
{
    loop_until_bit_is_set(UCSR0A, UDRE0);
    UDR0 = byte;
}

static void write_value(char tag, unsigned long value)
{
    char digits[11];
    write_byte(tag);
    write_byte('=');
    for (char *digit = ultoa(value, digits, 10); *digit; digit++) write_byte(*digit);
    write_byte('\n');
}

int main(void)
{
    static policy_state state;
    unsigned max_ticks = 0;
    volatile unsigned char *address;
    for (address = &__heap_start; (unsigned)address < SP; address++) *address = 0xa5;
    UCSR0B = _BV(TXEN0);
    TCCR1B = _BV(CS12); /* a tick is 256 cycles, or 16 us at 16 MHz */
    policy_reset(&state);
    for (unsigned row = 0; row < sizeof OBSERVATIONS / sizeof *OBSERVATIONS; row++) {
        float observation[4];
        memcpy_P(observation, OBSERVATIONS[row], sizeof observation);
        unsigned start_ticks = TCNT1;
        int action = policy_step(&state, observation);
        unsigned ticks = TCNT1 - start_ticks;
        if (ticks > max_ticks) max_ticks = ticks;
        write_value('A', action);
    }
    for (address = &__heap_start; *address == 0xa5; address++) {}
    write_value('T', 16UL * max_ticks);
    write_value('R', RAMEND + 1 - RAMSTART - (address - &__heap_start));
    cli();
    sleep_mode();
}
"""


def run_process(*command, cwd=None, **environment):
    """Run `command` with the additional variables `environment`, and return the CompletedProcess."""
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


def run_command(*command, cwd=None, **environment):
    """Like run_process, but assert that the exit status is 0, and return stdout."""
    process = run_process(*command, cwd=cwd, **environment)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    return process.stdout


def create_virtualenv(directory):
    """Create a virtual environment in `directory`, and return the path of its interpreter."""
    run_command(sys.executable, "-m", "venv", directory)
    return directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python3")


def create_lab(parent_directory):
    """Create a lab with the vendored libraries in `parent_directory`, and return its root."""
    lab_root = parent_directory / "lab"
    run_command(sys.executable, "-m", "polelab", "new", lab_root, cwd=REPOSITORY_ROOT)
    for library in ("gymnasium", "stable_baselines3"):
        shutil.copytree(REPOSITORY_ROOT / library, lab_root / library)
    return lab_root


def unpack_class_zip(parent_directory):
    """Build the class zip, extract it to a path with Chinese characters and a space, and return the lab's root."""
    zip_path = parent_directory / "class5.zip"
    run_command(sys.executable, "-m", "polelab", "package", "--out", zip_path, cwd=REPOSITORY_ROOT)
    output_directory = parent_directory / "\u684c\u9762 1"
    with zipfile.ZipFile(zip_path) as archive:
        archive.extractall(output_directory)
    return output_directory / "class5"


def assert_latest_run_solved(lab_root, expected_engine):
    run_directory = max((lab_root / "logs").iterdir())
    summary = json.loads((run_directory / "summary.json").read_text())
    settings = json.loads((run_directory / "settings.json").read_text())
    assert (run_directory / "report.html").exists()
    assert summary["solved"]
    assert settings["engine"] == expected_engine
    assert settings["steps_trained"] == 100_000


@pytest.mark.parametrize("platform", PLATFORMS)
def test_requirements_resolve_to_stable_wheels(platform):
    stdout = run_command(
        *(sys.executable, "-m", "uv", "pip", "compile", REPOSITORY_ROOT / "requirements.txt"),
        *("--only-binary", ":all:", "--python-platform", platform, "--python-version", PYTHON_VERSION),
        MACOSX_DEPLOYMENT_TARGET=MINIMUM_MACOS_VERSION,
    )
    versions = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", stdout))
    print(f"\n{platform}:", *(f"{package} {versions[package]}" for package in ("torch", "numpy", "numba")))
    prereleases = {package: version for package, version in versions.items() if re.search(r"\d(a|b|rc)\d", version)}
    assert not prereleases
    assert "pygame-ce" in versions
    assert "pygame" not in versions  # both would install into the same directory


@pytest.mark.parametrize("python_version", ["3.9", "3.14"])  # Apple's python3, and the newest unsupported version
def test_older_python_prints_version_message_and_creates_nothing(tmp_path, python_version):
    prefix = tmp_path / "python"
    run_command(
        "micromamba", "create", "--yes", "--channel", "conda-forge", "--prefix", prefix, f"python={python_version}"
    )
    python = prefix / ("python.exe" if os.name == "nt" else "bin/python")
    lab_root = unpack_class_zip(tmp_path)
    expected_paths = set(lab_root.rglob("*"))
    examples = [[path] for path in sorted(lab_root.glob("examples/*.py"))]

    for arguments in (["Pole_cart.py"], ["-m", "polelab", "selftest"], *examples):
        # Without -B, the interpreter itself creates __pycache__.
        process = run_process(python, "-B", *arguments, cwd=lab_root)
        output = process.stdout + process.stderr
        assert process.returncode == 1, (arguments, output)
        assert "Traceback" not in output, (arguments, output)
        assert len(output.splitlines()) == 2, (arguments, output)
        assert PYTHON_VERSION in output, (arguments, output)
        assert set(lab_root.rglob("*")) == expected_paths, arguments


def test_class_zip_runs_offline_with_only_lecture_packages(tmp_path):
    lab_root = unpack_class_zip(tmp_path)
    python = create_virtualenv(lab_root / "rl_env")
    run_command(python, "-m", "pip", "install", "--upgrade", "pip", "setuptools", "wheel")
    for package in LECTURE_PACKAGES:
        run_command(python, "-m", "pip", "install", package)

    # As root on Linux, use an empty network namespace. Otherwise only PIP_NO_INDEX prevents downloads.
    offline_prefix = ["unshare", "--net"] if sys.platform == "linux" and os.geteuid() == 0 else []
    stdout = run_command(*offline_prefix, python, "Pole_cart.py", cwd=lab_root, PIP_NO_INDEX="1")
    assert stdout.count("-m pip install -r requirements.txt") == 1
    assert "Setting up" not in stdout
    assert_latest_run_solved(lab_root, expected_engine="stock")

    (lab_root / "lecture.py").write_text(LECTURE_SCRIPT)
    stdout = run_command(*offline_prefix, python, "lecture.py", cwd=lab_root)
    assert "ep_len_mean" in stdout
    assert str(lab_root / "gymnasium") in stdout


def test_dask_comparison_matches_local_comparison(tmp_path):
    lab_root = create_lab(tmp_path)
    (lab_root / "cluster.py").write_text(DASK_SCRIPT)
    stdout = run_command(sys.executable, "cluster.py", cwd=lab_root, PYTHONPATH=str(lab_root))
    assert stdout.count("8/8 runs") >= 2


@pytest.mark.parametrize("script", ["Pole_cart.py", "examples/robust.py", "examples/lqr.py"])
def test_exported_header_builds_for_cortex_m4(tmp_path, script):
    """Requires Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi. Prints the flash, RAM and stack sizes."""
    lab_root = create_lab(tmp_path)
    run_command(sys.executable, script, cwd=lab_root)
    run_command(sys.executable, "-m", "polelab", "export", "--out", "model_weights.h", cwd=lab_root)
    (lab_root / "firmware.c").write_text(FIRMWARE_SOURCE)
    target_flags = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -Os -fstack-usage".split()
    warning_flags = "-std=c99 -pedantic -Wall -Wextra -Wdouble-promotion -Werror".split()
    link_arguments = "-nostartfiles -Wl,--gc-sections -e run_firmware firmware.c -o firmware -lm".split()
    run_command("arm-none-eabi-gcc", *target_flags, *warning_flags, *link_arguments, cwd=lab_root)

    size_fields = run_command("arm-none-eabi-size", "firmware", cwd=lab_root).split()
    text_size, data_size, bss_size = map(int, size_fields[6:9])
    stack_usage_lines = next(lab_root.glob("*.su")).read_text().splitlines()
    stack_size = sum(int(line.split()[-2]) for line in stack_usage_lines)
    print(f"\n{script}: flash {text_size + data_size:,} B; RAM {data_size + bss_size:,} B; stack {stack_size:,} B")
    assert text_size < 64_000
    assert "alloc" not in run_command("arm-none-eabi-nm", "firmware", cwd=lab_root)


def build_for_avr(directory, source, compiler="avr-gcc"):
    """Link `source` for an ATmega328P as `directory`/firmware, and return its flash size in bytes."""
    (directory / "firmware.c").write_text(source)
    flags = "-mmcu=atmega328p -Os -Wall -Wextra -Werror".split()
    run_command(compiler, *flags, "firmware.c", "-o", "firmware", "-lm", cwd=directory)
    text_size, data_size = map(int, run_command("avr-size", "firmware", cwd=directory).split()[6:8])
    return text_size + data_size


def replay_in_simavr(directory, observations, compiler="avr-gcc"):
    """Run model_weights.h on `observations`. Return its actions, its longest step in us, and its peak RAM in bytes."""
    rows = ("{" + ", ".join(f"{value:.8e}f" for value in row) + "}," for row in observations)
    (directory / "observations.inc").write_text("\n".join(rows))
    build_for_avr(directory, AVR_REPLAY_SOURCE, compiler)
    process = run_process("simavr", "--mcu", "atmega328p", "--freq", "16000000", "firmware", cwd=directory)
    *actions, step_us, ram_bytes = map(int, re.findall(r"[ATR]=(\d+)", process.stdout + process.stderr))
    return actions, step_us, ram_bytes


def test_default_header_repeats_logged_actions_on_atmega328p(tmp_path):
    """Requires Debian's gcc-avr, avr-libc and simavr. Prints the measured sizes below those that export prints."""
    lab_root = create_lab(tmp_path)
    run_command(sys.executable, "Pole_cart.py", cwd=lab_root)
    stdout = run_command(sys.executable, "-m", "polelab", "export", "--out", "model_weights.h", cwd=lab_root)
    size_match = re.search(r"([\d,]+) bytes of flash and ([\d,]+) bytes of RAM", stdout)
    printed_flash_bytes, printed_ram_bytes = (int(text.replace(",", "")) for text in size_match.groups())
    source = FIRMWARE_SOURCE + "int main(void) { run_firmware(); }"
    flash_bytes = max(build_for_avr(lab_root, source, compiler) for compiler in ("avr-gcc", "avr-g++"))

    rows = load_run(max((lab_root / "logs").iterdir())).test.query("episode == 1").dropna(subset="action")
    actions, step_us, ram_bytes = replay_in_simavr(lab_root, rows[list(STATE_COLUMNS)].to_numpy())
    print(f"\n{stdout}Measured: flash {flash_bytes:,} B; RAM {ram_bytes:,} B; {step_us / 1000:.1f} ms for a step")
    assert len(actions) == 500
    assert actions == rows["action"].tolist()
    assert 0.9 * printed_flash_bytes < flash_bytes <= printed_flash_bytes
    assert 0.8 * printed_ram_bytes < ram_bytes <= printed_ram_bytes
    assert 0.9 * step_us < 1000 * int(re.search(r"at least (\d+) ms", stdout)[1]) <= step_us


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_matches_python_on_atmega328p(tmp_path, activation):
    """The network's outputs are the activation's error, the tolerance and minus the error, so action 1 is a match."""
    weights = [np.eye(1, 4), np.array([[1.0], [0.0], [-1.0]])]
    biases = [np.zeros(1), np.zeros(3)]
    for index, z in enumerate([-100, -9, -2.5, -0.7, -0.01, 0, 0.3, 1.2, 4, 100]):
        observations = np.array([[z, 0, 0, 0]], float)
        expected = NetworkPolicy("dqn", weights, biases, activation).compute_values(observations)[0, 0]
        tolerance = 2e-6 * max(1, abs(expected))
        offset_biases = [np.zeros(1), np.array([-expected, tolerance, expected])]
        policy = NetworkPolicy("dqn", weights, offset_biases, activation)
        (tmp_path / "model_weights.h").write_text(render_c_header("run", policy, Plant(force_levels=3), TestPlan()))
        actions, _, _ = replay_in_simavr(tmp_path, observations, "avr-g++" if index % 2 else "avr-gcc")
        assert actions == [1], z


@pytest.mark.parametrize("compiler", ["avr-gcc", "avr-g++"])
def test_q_table_matches_python_on_atmega328p(tmp_path, compiler):
    table = QTable(Settings(method="q_table", agent={"buckets": (6, 6, 12, 12)}))  # more cells than bytes of RAM
    policy = table.learn(20_000).get_policy()
    (tmp_path / "model_weights.h").write_text(render_c_header("run", policy, Plant(), TestPlan()))
    observations = np.random.default_rng(0).normal(scale=[0.1, 0.3, 0.05, 0.4], size=(200, 4))
    actions, _, ram_bytes = replay_in_simavr(tmp_path, observations, compiler)
    assert actions == policy.compute_values(observations).argmax(axis=1).tolist()
    assert set(actions) == {0, 1}
    assert ram_bytes < 150


def test_package_installs_from_wheel_and_from_git(tmp_path):
    run_command(sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY_ROOT)
    python = create_virtualenv(tmp_path / "env")
    polelab = python.with_name("polelab")
    sources = {"from_wheel": next(tmp_path.glob("*.whl")), "from_git": f"git+{REPOSITORY_ROOT.as_uri()}"}
    for lab_name, source in sources.items():
        lab_root = tmp_path / lab_name
        run_command(python, "-m", "pip", "install", source)
        run_command(polelab, "new", lab_name, cwd=tmp_path)
        run_command(python, f"{lab_name}/Pole_cart.py", cwd=tmp_path)
        assert_latest_run_solved(lab_root, expected_engine="compiled")
        assert (lab_root / "Pole_cart.py").read_text() == (REPOSITORY_ROOT / "Pole_cart.py").read_text()
        assert "500.0" in run_command(polelab, "evaluate", cwd=lab_root)
        assert "500.0" in run_command(polelab, "evaluate", lab_name, cwd=tmp_path)
        run_command(python, "-m", "pip", "uninstall", "--yes", "polelab")
