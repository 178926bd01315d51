"""Logs whose units or number formats are easy to misread: each gives the right values, or a question."""

import math
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from support import ROOT, wrap_env

from polelab import Between, Disturbance, LabError, Plant, StartAt, TestPlan, load_run, read_log
from polelab.agents.lqr import design
from polelab.agents.policy import NetworkPolicy
from polelab.commands.plot import plot_logs
from polelab.csv_logs.loaders import read_curve
from polelab.evaluation.metrics import STATE_COLUMNS, build_test_log
from polelab.evaluation.rollout import run_rollouts

SAMPLE_RUN = ROOT / "tests" / "data" / "format-1"
DEGREES = 180 / math.pi
CONVERSIONS = {  # the factor of each converted column, the column in question, and the renames that answer it
    "theta in degrees": ({"theta": DEGREES}, "theta", {"theta": "theta_deg"}),
    "theta in mrad": ({"theta": 1e3}, "theta", {"theta": "theta_mrad"}),
    "theta_dot in degrees": ({"theta_dot": DEGREES}, "theta", {"theta": "theta_rad", "theta_dot": "theta_dot_deg_s"}),
    "both angles in degrees": (
        {"theta": DEGREES, "theta_dot": DEGREES},
        "theta",
        {"theta": "theta_deg", "theta_dot": "theta_dot_deg_s"},
    ),
    "t in ms": ({"t": 1e3}, "t", {"t": "t_ms"}),
    "t in ms and theta in degrees": ({"t": 1e3, "theta": DEGREES}, "t", {"t": "t_ms", "theta": "theta_deg"}),
    "x in cm": ({"x": 100}, "x", {"x": "x_cm"}),
    "x and x_dot in mm": ({"x": 1e3, "x_dot": 1e3}, "x", {"x": "x_mm", "x_dot": "x_dot_mm_s"}),
}


def simulate_log(plant, policy=None, **options):
    test_plan = TestPlan(**options)
    policy = policy or design(plant).policy(0.0)
    return build_test_log(list(run_rollouts(policy, test_plan.build_config(plant), test_plan.episodes)))


def write_log(directory, text, name="mine.csv"):
    (directory / name).write_text(text)
    return directory / name


def convert_columns(log, factors):
    return log.assign(**{name: log[name] * factor for name, factor in factors.items()})


@pytest.fixture(scope="module")
def balanced_log():
    return simulate_log(Plant(), episodes=2, steps=200, starts=StartAt(theta_deg=0.1))


@pytest.mark.parametrize("name", CONVERSIONS)
@pytest.mark.parametrize("rows", [slice(None), slice(100, 108)], ids=["full", "excerpt"])
@pytest.mark.parametrize("max_theta_rad", [None, math.inf], ids=["file", "run_with_wrapper"])
def test_read_log_asks_for_unit_of_converted_column(tmp_path, balanced_log, name, rows, max_theta_rad):
    factors, column, renames = CONVERSIONS[name]
    expected = balanced_log[rows]
    path = write_log(tmp_path, convert_columns(expected, factors).to_csv(index=False))
    with pytest.raises(LabError, match=f"--rename {column}={renames[column]}"):
        read_log(path, max_theta_rad=max_theta_rad)
    log = read_log(path, rename=renames, max_theta_rad=max_theta_rad)
    np.testing.assert_allclose(log[["t", *STATE_COLUMNS]], expected[["t", *STATE_COLUMNS]], atol=1e-9)


def test_read_log_detects_small_angles_in_degrees(tmp_path):
    log = simulate_log(Plant(force_levels=101), episodes=1, starts=StartAt(theta_deg=0.3))[:20]
    converted_log = convert_columns(log, {"theta": DEGREES, "theta_dot": DEGREES})
    assert converted_log["theta"].abs().max() < 0.5
    with pytest.raises(LabError, match="fit the cart's motion as degrees"):
        read_log(write_log(tmp_path, converted_log.round(5).to_csv(index=False)))


@pytest.mark.parametrize(
    "plant, disturbance, is_controlled",
    [
        (Plant(), Disturbance(push_n=8, push_at_s=1, length_scale=Between(0.5, 2), noise_theta_deg=0.5), True),
        (Plant(force_levels=101, time_step_s=0.002, half_length_m=0.05), Disturbance(), True),
        (Plant(force_levels=21, half_length_m=3, gravity_m_s2=1.6), Disturbance(friction_n_s_m=1), True),
        (Plant(force_levels=3, pole_mass_kg=0.01), Disturbance(), False),
    ],
)
def test_read_log_accepts_unconverted_excerpts(tmp_path, plant, disturbance, is_controlled):
    zero_force_policy = NetworkPolicy("dqn", [np.zeros((3, 4))], [np.array([0.0, 1.0, 0.0])], "ReLU")
    log = simulate_log(plant, None if is_controlled else zero_force_policy, steps=150, disturbance=disturbance)
    for excerpt in (log, log.round(3), log.round(4)[10:18], log[:4], log[::7], log[-12:]):
        result = read_log(write_log(tmp_path, excerpt.to_csv(index=False)))
        np.testing.assert_allclose(result[["t", *STATE_COLUMNS]], excerpt[["t", *STATE_COLUMNS]], atol=1e-12)


def test_plot_asks_for_unit_in_run_with_wrapper(lab):
    wrapper_edit = wrap_env("gym.wrappers.TransformReward({}, lambda reward: 2 * reward)")
    lab.edit_script({"TOTAL_STEPS": 1_100}, wrapper_edit).run_in_process("Pole_cart.py")
    run_directory = lab.get_newest_run()
    expected = load_run(run_directory).test
    convert_columns(expected, {"theta": DEGREES}).to_csv(run_directory / "test.csv", index=False)
    with pytest.raises(LabError, match="--rename theta=theta_deg"):
        plot_logs([run_directory], out=lab.root / "a.png")
    np.testing.assert_allclose(load_run(run_directory).read_test({"theta": "theta_deg"})["theta"], expected["theta"])


def test_plot_asks_for_unit_of_time_in_run(tmp_path):
    run_directory = shutil.copytree(SAMPLE_RUN, tmp_path / "run")
    convert_columns(pd.read_csv(SAMPLE_RUN / "test.csv"), {"t": 1e3})[::5].to_csv(run_directory / "test.csv")
    with pytest.raises(LabError, match="(?s)t grows by 20 in a step, not by 0.02 s.*--rename t=t_ms"):
        plot_logs([run_directory], out=tmp_path / "a.png")


@pytest.mark.parametrize(
    "text, row",
    [
        ('t_ms,theta_deg\n"2,000",1\n"2,020",3\n', 2),
        ('t_ms,theta_deg\n980,0.5\n"1,000",1\n"1,020",3\n', 3),
        ("t_ms\ttheta_deg\n980\t1\n1,000\t1\n1,020\t3\n", 3),
        ("t_ms;theta_deg\n1.000;1\n1.020;1,5\n", 2),
    ],
)
def test_read_log_asks_about_thousands_separator(tmp_path, text, row):
    with pytest.raises(LabError, match="thousands separator, or a decimal mark") as exc_info:
        read_log(write_log(tmp_path, text))
    assert exc_info.value.line == row


def test_read_log_accepts_three_decimals_after_proven_decimal_comma(tmp_path):
    log = read_log(write_log(tmp_path, "t_s;theta_rad\n0,000;0\n1,020;1,125\n"))
    assert log[["t", "theta"]].to_numpy().tolist() == [[0, 0], [1.02, 1.125]]


def test_read_log_converts_milliradians_and_names_unknown_unit(tmp_path):
    path = write_log(tmp_path, "t_ms,tilt\n0,25\n10,-50\n")
    assert read_log(path, rename={"2": "theta_mrad"})["theta"].tolist() == [0.025, -0.05]
    assert "2,865 deg" in read_log(path, rename={"2": "theta_rad"}).attrs["notes"][0]
    with pytest.raises(LabError, match="'turns' is not a unit of theta. Its units are rad, deg, mrad"):
        read_log(path, rename={"2": "theta_turns"})


@pytest.mark.parametrize("hint_index", [0, 1])
def test_read_log_accepts_hint_for_batched_times(tmp_path, hint_index):
    path = write_log(tmp_path, "host,counter,theta_deg\n7.1,12,3\n7.1,13,2\n7.1,14,0\n7.2,15,-1\n")
    with pytest.raises(LabError, match="--time-step") as exc_info:
        read_log(path, rename={"host": "t_s"})
    old_name = re.findall(r"--rename (\w+)=step", str(exc_info.value))[hint_index].replace("N", "2")
    for renames in ({old_name: "step"}, {"host": "t_s", old_name: "step"}):
        log = read_log(path, 0.025, renames)
        np.testing.assert_allclose(log["t"], [0, 0.025, 0.05, 0.075])
        np.testing.assert_allclose(np.degrees(log["theta"]), [3, 2, 0, -1])


def test_read_curve_sums_episode_lengths(tmp_path):
    path = write_log(tmp_path, "Episode,Length\n2,40\n1,15\n3,200\n")
    assert read_curve(path).to_numpy().tolist() == [[15, 15], [55, 40], [255, 200]]
    plot_logs([path], out=tmp_path / "a.svg")
    assert "mine.csv: training episodes" in (tmp_path / "a.svg").read_text()
    assert read_curve(write_log(tmp_path, "episode,t_s,theta_deg,length\n1,0,1,0.5\n1,1,2,0.5\n")) is None
    with pytest.raises(LabError, match="episode 19 is missing"):
        read_curve(write_log(tmp_path, "episode,length\n10,15\n20,40\n"))
