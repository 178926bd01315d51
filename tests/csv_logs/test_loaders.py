"""`read_log`, `read_curve` and the `plot` command, on logs saved by the lab, spreadsheets and other programs."""

import itertools
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from support import ROOT, make_model

from polelab import LabError, load_run, read_log
from polelab.commands.plot import plot_logs
from polelab.csv_logs.loaders import read_curve

SAMPLE_RUN = ROOT / "tests" / "data" / "format-1"
SAMPLE_TEXT = (SAMPLE_RUN / "test.csv").read_text()
SAMPLE_TABLE = pd.read_csv(SAMPLE_RUN / "test.csv")
RESAVED_LOGS = {
    "bom and crlf": "\ufeff" + SAMPLE_TEXT.replace("\n", "\r\n"),
    "old mac": SAMPLE_TEXT.replace("\n", "\r"),
    "semicolons": SAMPLE_TEXT.replace(",", ";").replace(".", ","),
    "tabs": SAMPLE_TEXT.replace(",", "\t"),
    "tabs and decimal commas": SAMPLE_TEXT.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": SAMPLE_TABLE.to_csv(index=False, decimal=","),
    "blank rows": SAMPLE_TEXT.replace("\n", "\n,,,,,,,,,\n\n \n"),
    "title": "Table 1: theta, by time\n,,,\n" + SAMPLE_TEXT,
    "title in gbk": "\u5b9e\u9a8c\u4e94\n".encode("gbk") + SAMPLE_TEXT.encode(),
    "upper case": SAMPLE_TEXT.upper(),
    "reordered, with extras": SAMPLE_TABLE.iloc[:, ::-1].assign(note="ok", theta_deg=7).to_csv(),
    "sorted by theta": SAMPLE_TABLE.sort_values("theta").to_csv(index=False),
    "trailing separators": SAMPLE_TEXT.replace("\n", ",\n").replace("end,", "end"),
}


def write_log(tmp_path, content):
    path = tmp_path / "mine.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", RESAVED_LOGS)
def test_read_log_accepts_resaved_log(tmp_path, name):
    log = read_log(write_log(tmp_path, RESAVED_LOGS[name]))
    numeric_columns = SAMPLE_TABLE.columns[:-1]
    np.testing.assert_allclose(log[numeric_columns], SAMPLE_TABLE[numeric_columns], atol=1e-12)
    assert log["end"].tolist() == SAMPLE_TABLE["end"].fillna("").tolist()


@pytest.mark.parametrize(
    "text, t, theta, episodes",
    [
        ("t_s,theta_rad\n0,0.1\n0.02,0.2\n", [0, 0.02], [0.1, 0.2], [1, 1]),
        ("Time (ms);Theta (\u00b0)\n0;90\n500;-4,5\n", [0, 0.5], [np.pi / 2, -np.pi / 40], [1, 1]),
        (
            "t_s,angle_rad\n0,0\n1,0\n0,0\n1,\u22120.1\n",
            [0, 1, 0, 1],
            [0, 0, 0, -0.1],
            [1, 1, 2, 2],
        ),
    ],
)
def test_read_log_converts_units_of_user_log(tmp_path, text, t, theta, episodes):
    log = read_log(write_log(tmp_path, text))
    np.testing.assert_allclose(log[["t", "theta", "episode"]].T, [t, theta, episodes])


UNIT_RENAMES = {"t": "t_s", "theta": "theta_rad"}
INVALID_LOGS = {  # content, and the error's (code, line, parameter, value)
    "formula error": ("title\n\nt,theta\n0,0.1\n\n1,#DIV/0!\n", ("invalid_number", 6, "theta", "#DIV/0!")),
    "empty cell": ("t,theta\n0,0.1\n1\n", ("invalid_number", 3, "theta", "")),
    "thousands separator": ("t;theta\n0;0,1\n1;0,1\n1.000;0,2\n", ("invalid_number", 4, "t", "1.000")),
    "wide first row": ("t,theta\n0,0,0,1\n", ("extra_cells", 2, None, None)),
    "one extra cell": ("t,theta\n0,0\n1,0,1\n", ("extra_cells", 3, None, None)),
    "two extra cells": ("t,theta\n0,0\n1,0\n0,02,0,1\n", ("extra_cells", 4, None, None)),
    "unclosed quote": ('t,theta\n0,0\n"1,0\n2,0\n', ("unclosed_quote", 3, None, None)),
    "unsorted": ("t,theta\n0,0\n2,0\n1,0\n", ("unsorted_time", 4, "t", None)),
    "descending": ("t,theta\n3,0\n2,0\n1,0\n", ("descending_time", 3, "t", None)),
    "duplicate row": ("episode,t,theta\n1,0,0\n1,0,0.1\n", ("duplicate_time", 3, "t", 0)),
    "duplicate column": ("t,theta,Theta\n0,0,1\n", ("duplicate_column", None, "theta_rad", None)),
    "no theta": ("t,x\n0,0\n", ("missing_column", None, "theta", None)),
    "text time": ("t,theta\n10:00:01,0\n10:00:02,0\n", ("invalid_number", 2, "t", "10:00:01")),
    "no header": ("ready\nt:0,theta:8\n", ("missing_header", None, None, None)),
    "no rows": ("t,theta\n", ("no_rows", None, None, None)),
    "utf-16": (SAMPLE_TEXT.encode("utf-16"), ("invalid_encoding", None, None, None)),
}


@pytest.mark.parametrize("name", INVALID_LOGS)
def test_read_log_rejects_invalid_log(tmp_path, name):
    content, expected_fields = INVALID_LOGS[name]
    with pytest.raises(LabError, match="mine.csv") as exc_info:
        read_log(write_log(tmp_path, content), rename=UNIT_RENAMES)
    error = exc_info.value
    assert (error.code, error.line, error.parameter, error.value) == expected_fields


def test_read_log_error_names_file_row_and_cell(tmp_path):
    content, _ = INVALID_LOGS["text time"]
    with pytest.raises(LabError, match="mine.csv, row 2: t is '10:00:01'.*No row has a number"):
        read_log(write_log(tmp_path, content), rename=UNIT_RENAMES)


def test_read_log_error_lists_columns_and_renames(tmp_path):
    pattern = "(?s)mine.csv: Its columns are 1: .*theta=theta_rad or .*theta=theta_deg.*t=t_s or .*t=step"
    with pytest.raises(LabError, match=pattern):
        read_log(write_log(tmp_path, "t,theta\n0,0.1\n0.5,0.2\n"))


def build_csv(header, format_row, row_count=12):
    return "\n".join([header, *(format_row(k) for k in range(row_count))]) + "\n"


def format_theta(k):
    return f"{0.01 * k:.2f}"


DEGREES_TABLE = SAMPLE_TABLE.assign(theta=np.degrees(SAMPLE_TABLE["theta"]))
EXTERNAL_LOGS = {  # each has theta = 0.01 k radians at t = 0.02 k seconds
    "camel case": build_csv("Step,CartPos,PoleAngle,PoleVelocity", lambda k: f"{k},0,{format_theta(k)},0.5"),
    "timestamp": build_csv("timestamp,x,theta", lambda k: f"{1.7e9 + 0.02 * k:.3f},0,{format_theta(k)}"),
    "long name": build_csv("frame,t_sec,pendulum_angle_deg", lambda k: f"{k},{0.02 * k},{np.degrees(0.01 * k)}"),
    "microseconds": build_csv(
        "Time (\u03bcs),Angular Position (radian),Event",
        lambda k: f"{(100 + k) * 20_000},{format_theta(k)},",
    ),
    "array cell": build_csv("observation,action", lambda k: f"[0. 0.2 {format_theta(k)} -3e-1],1"),
    "t counts steps": build_csv("t,pole_angle", lambda k: f"{k},{format_theta(k)}"),
    "cp1252": build_csv("t,theta (\u00b0)", lambda k: f"{0.02 * k},{np.degrees(0.01 * k)}").encode("cp1252"),
    "gbk": build_csv("step,t(\u6beb\u79d2),theta(\u5ea6)", lambda k: f"{3 * k},{20 * k},{np.degrees(0.01 * k)}").encode(
        "gbk"
    ),
    "utf-8": build_csv("t,theta(\u5ea6)", lambda k: f"{0.02 * k},{np.degrees(0.01 * k)}"),
}


RENAME_OPTIONS = {
    "camel case": ["step=step", "3=theta_rad"],
    "timestamp": ["1=t_s", "theta=theta_rad"],
    "long name": ["3=theta_deg"],
    "microseconds": ["1=t_us", "2=theta_rad"],
    "array cell": ["observation=x,x_dot,theta,theta_dot", "row=step", "theta=theta_rad"],
    "t counts steps": ["t=step", "pole_angle=theta_rad"],
    "cp1252": ["t=t_s", "2=theta_deg"],
    "gbk": ["2=t_ms", "3=theta_deg"],
    "utf-8": ["t=t_s", "2=theta_deg"],
}


@pytest.mark.parametrize("name", EXTERNAL_LOGS)
def test_read_log_requires_renames_for_external_log(tmp_path, name):
    with pytest.raises(LabError) as exc_info:
        read_log(write_log(tmp_path, EXTERNAL_LOGS[name]))
    assert exc_info.value.code == "ambiguous_columns"
    log = read_log(tmp_path / "mine.csv", rename=dict(option.split("=") for option in RENAME_OPTIONS[name]))
    np.testing.assert_allclose(log[["t", "theta"]], np.outer(range(12), [0.02, 0.01]), atol=1e-6)


HARDWARE_LOGS = {
    "unnamed angle": build_csv("iter,t_ms,y0_angle", lambda k: f"{k},{30 * k},{0.1 * k}"),
    "unitless rate": build_csv("t_ms,theta_deg,theta_dot", lambda k: f"{20 * k},{k},{60 - k}"),
    "text clock": build_csv("Timestamp,Step,Theta", lambda k: f"10:00:00.{5 * k:03},{3000 + 5 * k},{k}"),
    "rewards": build_csv("episode,reward,mean_q", lambda k: f"{k},{10 + k},{1.5 * k}"),
}


def get_plot_error(path, *rename, columns=()):
    """Plot `path`, and return the error message, or "" on success."""
    try:
        plot_logs([path], columns, out=path.with_suffix(".png"), rename=rename)
    except LabError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    "name, columns, expected_hint, renames, expected_output",
    [
        ("unnamed angle", [], "N=theta_rad or --rename N=theta_deg", ["3=theta_deg"], "0.649 deg"),
        ("unitless rate", ["theta_dot"], "rad_s or .*deg_s", ["3=theta_dot_deg_s"], "0.22 s"),
        ("text clock", [], "step=t_ms.*step=step", ["step=t_ms", "theta=theta_deg"], "0.06 s"),
    ],
)
def test_plot_suggests_every_unit(tmp_path, capsys, name, columns, expected_hint, renames, expected_output):
    path = write_log(tmp_path, HARDWARE_LOGS[name])
    assert re.search(expected_hint, get_plot_error(path, columns=columns))
    assert not get_plot_error(path, *renames, columns=columns)
    assert expected_output in capsys.readouterr().out


@pytest.mark.parametrize("name", [*EXTERNAL_LOGS, *HARDWARE_LOGS])
def test_plot_accepts_every_suggested_rename(tmp_path, monkeypatch, name):
    monkeypatch.setattr("polelab.commands.plot.plot_time_series", lambda *_: None)
    monkeypatch.setattr("polelab.display.style.save_figure", lambda *_: None)
    path = write_log(tmp_path, {**EXTERNAL_LOGS, **HARDWARE_LOGS}[name])
    message = get_plot_error(path, columns=["theta_dot"])
    hints = re.findall(r"Column .* has no unit. Add (.*)", message)
    choices = [shlex.split(line)[1::3] for line in hints]
    assert all(len(options) > 1 for options in choices)
    assert choices or "N=" in message
    for renames in itertools.product(*choices):
        assert "has no unit" not in get_plot_error(path, *renames, columns=["theta_dot"])


def test_plot_preserves_steps_of_filtered_log(tmp_path, capsys):
    assert not get_plot_error(write_log(tmp_path, SAMPLE_TABLE.drop(range(1, 9)).to_csv(index=False)))
    assert re.search(rf"\n +1 +{SAMPLE_TABLE['step'].max()} ", capsys.readouterr().out)


def test_plot_rejects_log_without_angle(tmp_path):
    path = write_log(tmp_path, HARDWARE_LOGS["rewards"])
    assert "If the file has none, plot cannot draw it" in get_plot_error(path)
    assert "has no column 'N'" in get_plot_error(path, "N=theta_rad", "row=step")


def test_plot_uses_row_index_for_text_time_column(tmp_path, capsys):
    path = write_log(tmp_path, build_csv("time,theta_deg", lambda k: f"14:03:00.{20 * k:03},2"))
    assert not get_plot_error(path, "row=step", columns=["theta_deg"])
    assert re.search(r"12 +0.22 s .* 2.000 deg", capsys.readouterr().out)


def test_plot_applies_rename_to_one_log(tmp_path, capsys):
    user_log = write_log(tmp_path, HARDWARE_LOGS["text clock"])
    output_path = tmp_path / "a.png"
    renames = ["2=step", "theta=theta_deg"]
    plot_logs([SAMPLE_RUN, user_log], out=output_path, rename=renames, time_step_s=1e-3)
    stdout = capsys.readouterr().out
    rms = np.sqrt(np.mean(DEGREES_TABLE["theta"] ** 2))
    assert f"{rms:.3f} deg" in stdout
    assert "0.06 s" in stdout

    other_log = tmp_path / "other.csv"
    other_log.write_text(build_csv("t_s,theta", lambda k: f"{k},{np.pi / 90}"))
    with pytest.raises(LabError) as exc_info:
        plot_logs([user_log, other_log], out=output_path, rename=renames)
    assert exc_info.value.parameter == "--rename"
    assert exc_info.value.value == "2=step"
    renames = [f"mine.csv:{option}" for option in renames]
    with pytest.raises(LabError, match="--rename other.csv:theta=theta_rad"):
        plot_logs([user_log, other_log], out=output_path, rename=renames)
    plot_logs([user_log, other_log], out=output_path, rename=[*renames, "other.csv:theta=theta_rad"])
    assert re.findall(r"(\S+) deg", capsys.readouterr().out)[-2:] == ["6.494", "2.000"]


@pytest.mark.parametrize("scale", [1, 0.1])
def test_plot_detects_degrees_in_theta_column(tmp_path, scale):
    run_directory = shutil.copytree(SAMPLE_RUN, tmp_path / "run")
    DEGREES_TABLE.assign(theta=DEGREES_TABLE["theta"] * scale, theta_dot=SAMPLE_TABLE["theta_dot"] * scale).to_csv(
        run_directory / "test.csv"
    )
    with pytest.raises(LabError, match="--rename theta=theta_deg"):
        plot_logs([run_directory], out=tmp_path / "a.png")
    log = load_run(run_directory).read_test({"theta": "theta_deg"})
    np.testing.assert_allclose(log["theta"], SAMPLE_TABLE["theta"] * scale)


def test_read_log_shifts_wall_clock_but_not_excerpt(tmp_path):
    log = read_log(write_log(tmp_path, "# a rig\n" + build_csv("time_s,angle_rad", lambda k: f"{5e4 + 0.02 * k},0")))
    assert log["t"].tolist() == pytest.approx(np.arange(12) * 0.02)
    assert "counted from" in str(log.attrs)
    assert read_log(write_log(tmp_path, SAMPLE_TABLE[20:].to_csv()))["t"][0] == 0.4


def test_read_curve_loads_training_logs(tmp_path):
    model = make_model(DQN, make_vec_env("CartPole-v1", monitor_dir=str(tmp_path)), learning_starts=999)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    lengths = model.learn(300).env.envs[0].episode_lengths
    model.logger.close()
    model.env.close()
    files = [
        tmp_path / "0.monitor.csv",
        tmp_path / "progress.csv",
        SAMPLE_RUN / "train.csv",
        SAMPLE_RUN / "progress.csv",
    ]
    monitor, sb3_progress, train, progress = map(read_curve, files)
    assert monitor["steps"].tolist() == np.cumsum(lengths).tolist()
    assert sb3_progress.iloc[0].tolist() == [sum(lengths[:4]), np.mean(lengths[:4])]
    assert train["length"].tolist() == load_run(SAMPLE_RUN).train["length"].tolist()
    assert progress["length"].tolist() == load_run(SAMPLE_RUN).progress["score"].tolist()
    plot_logs(files, out=tmp_path / "a.svg", labels=list("abcd"), title="Mine")
    svg = (tmp_path / "a.svg").read_text()
    assert "<!-- Mine" in svg
    assert "<!-- d: evaluations" in svg


@pytest.mark.parametrize("extension, magic_bytes", [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_plot_overlays_runs_and_files(tmp_path, capsys, extension, magic_bytes):
    output_path = tmp_path / f"out.{extension}"
    paths = [SAMPLE_RUN, write_log(tmp_path, RESAVED_LOGS["semicolons"])]
    plot_logs(paths, ["X", "theta", "action"], [1], (0.1, 0.5), output_path)
    rms = np.sqrt(np.mean(np.degrees(SAMPLE_TABLE["theta"]) ** 2))
    assert capsys.readouterr().out.count(f"{rms:.3f} deg") == 2
    assert output_path.read_bytes().startswith(magic_bytes)


@pytest.mark.parametrize(
    "columns, episodes, times, output_path, pattern",
    [
        (["thta"], [], None, "a.png", "Did you mean 'theta'"),
        ([], [], None, "a.csv", r"\.png"),
    ],
)
def test_plot_rejects_unknown_column_and_format(tmp_path, columns, episodes, times, output_path, pattern):
    with pytest.raises(LabError, match=pattern):
        plot_logs([SAMPLE_RUN], columns, episodes, times, tmp_path / output_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "episodes, times, code, value",
    [([9], None, "missing_episode", 9), ([], (50, 60), "empty_time_range", (50, 60))],
)
def test_plot_rejects_empty_selection(tmp_path, episodes, times, code, value):
    with pytest.raises(LabError) as exc_info:
        plot_logs([SAMPLE_RUN], [], episodes, times, tmp_path / "a.png")
    assert exc_info.value.code == code
    assert exc_info.value.value == value
    assert not any(tmp_path.iterdir())


def test_commands_default_to_newest_run_without_importing_torch(lab, default_run):
    shutil.copytree(default_run[0], lab.root / "logs" / "20270101-000000")
    (lab.root / "plot.png").touch()
    commands = ["plot", "evaluate", "stress", "report", "export", "watch --gif a.gif --seconds 1"]
    code = f"""import sys; from polelab.cli import main
for command in {commands}:
    sys.argv[1:] = command.split()
    assert main() == 0, command
    assert "torch" not in sys.modules, command"""
    result = lab.run_python("-c", code)
    assert result.returncode == 0, result.stderr
    assert {"plot.png", "plot-2.png", "a.gif"} < {path.name for path in lab.root.iterdir()}
