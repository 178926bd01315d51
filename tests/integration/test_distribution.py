"""The zip for the class, and the standard script under adverse conditions on students' computers."""

import os
import shutil
import sys
import zipfile
from unittest import mock

import pytest
from support import ROOT, SHORT_RUN_EDITS, insert_before_training, posix_only

from polelab import LabError, load_run
from polelab.bootstrap import distribution, vendored

HIDE_OPTIONAL_PACKAGES = """
import sys
for name in "numba llvmlite scipy control joblib tqdm pygame".split():
    sys.modules[name] = None
"""


def test_build_zip_is_reproducible_complete_and_rejects_edited_library(tmp_path):
    for name in ("a.zip", "b.zip"):
        distribution.build_zip(ROOT, tmp_path / name)
    content = (tmp_path / "a.zip").read_bytes()
    assert content == (tmp_path / "b.zip").read_bytes()
    assert len(content) < 5e6
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        names = archive.namelist()
        archive.extractall(tmp_path)
    expected_entries = (
        "Pole_cart.py gymnasium stable_baselines3 requirements.txt README.md tests logs polelab hand_in.md"
    )
    assert {*expected_entries.split(), "examples", "docs"} <= set(os.listdir(tmp_path / "class5"))
    assert not os.listdir(tmp_path / "class5" / "logs")
    excluded_names = "__pycache__ rl_env answers.md architecture.md benchmarks instructors.md".split()
    assert not [name for name in names if any(word in name for word in excluded_names)]
    for library in ("gymnasium", "stable_baselines3"):
        assert "MIT" in (tmp_path / "class5" / library / "LICENSE").read_text()
        assert vendored.find_library_edits(tmp_path / "class5" / library) == []

    (tmp_path / "class5" / "stable_baselines3" / "dqn" / "dqn.py").write_text("edited")
    with pytest.raises(LabError, match="an edited stable_baselines3/dqn/dqn.py") as raised:
        distribution.build_zip(tmp_path / "class5", tmp_path / "a.zip")
    assert raised.value.code == "modified_library"
    assert (tmp_path / "a.zip").read_bytes() == content


def test_new_and_selftest_use_original_scripts(lab, tmp_path):
    distribution.build_zip(lab.root, tmp_path / "class5.zip")
    shutil.unpack_archive(tmp_path / "class5.zip", tmp_path)
    options = dict(cwd=tmp_path / "class5", env={"PYTHONPATH": ""})
    for name in ("Pole_cart.py", "examples/lqr.py"):
        (options["cwd"] / name).write_text("an exercise, half done")
    assert lab.run_command("new", "my lab", **options).returncode == 0
    for name in ("Pole_cart.py", "examples/lqr.py", "polelab/template/Pole_cart.py"):
        content = (options["cwd"] / "my lab" / name).read_bytes()
        assert content == (lab.root / name.removeprefix("polelab/template/")).read_bytes()
    result = lab.run_command(
        "selftest", "-n0", "tests/integration/test_distribution.py", "-k", "logs_is_unwritable", **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def test_new_rejects_non_empty_directory(lab):
    (lab.root / "examples" / "lqr.py").write_text("user code")
    assert "not empty" in lab.run_command("new", "examples").stderr
    assert (lab.root / "examples" / "lqr.py").read_text() == "user code"


def test_script_runs_with_non_ascii_path_gbk_console_and_other_gymnasium(lab, tmp_path):
    lab.root = lab.root.rename(tmp_path / "\u5fae\u4fe1 \u6587\u4ef6")
    lab.edit_script(SHORT_RUN_EDITS, {"NAME": '"\u5b9e\u9a8c \U0001f600"'})
    (tmp_path / "other" / "gymnasium").mkdir(parents=True)
    (tmp_path / "other" / "gymnasium" / "__init__.py").write_text("raise SystemExit('wrong one')")
    paths = os.pathsep.join(map(str, [tmp_path / "other", ROOT]))
    environment = {"PYTHONIOENCODING": "gbk", "PYTHONPATH": paths}
    result = lab.run_python(lab.root / "Pole_cart.py", cwd=tmp_path / "other", env=environment)
    assert result.returncode == 0, result.stderr
    assert load_run(lab.get_newest_run()).settings["name"] == "\u5b9e\u9a8c \U0001f600"


def test_script_runs_without_optional_packages(lab):
    lab.edit_script(SHORT_RUN_EDITS, ("prepare(LAB)", "prepare(LAB)" + HIDE_OPTIONAL_PACKAGES + "#"))
    result = lab.run_python("Pole_cart.py")
    assert result.stdout.count("-m pip install -r") == 1, result.stderr
    assert load_run(lab.get_newest_run()).settings["engine"] == "stock"
    assert (lab.get_newest_run() / "report.html").exists()
    with mock.patch.dict(sys.modules, scipy=None):
        with pytest.raises(LabError) as raised:
            lab.compare({"gamma": [0.9]})
    assert raised.value.code == "missing_package"
    assert raised.value.value == "scipy"


@posix_only
def test_script_reports_full_disk_and_keeps_earlier_run(lab, default_run):
    earlier_run = shutil.copytree(default_run[0], lab.root / "logs" / "20200101-000000")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    result = lab.edit_script(SHORT_RUN_EDITS, insert_before_training(limit)).run_python("Pole_cart.py")
    assert "The disk is full" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (lab.get_newest_run() / "model.zip").exists()
    assert (earlier_run / "model.zip").read_bytes() == (default_run[0] / "model.zip").read_bytes()


def test_script_exits_before_training_if_logs_is_unwritable(lab):
    if os.name == "posix" and os.geteuid():
        (lab.root / "logs").mkdir(mode=0o555)
    else:  # neither root nor Windows enforces that mode
        (lab.root / "logs").touch()
    result = lab.run_python("Pole_cart.py")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "logs" in result.stderr
    assert "Training on" not in result.stdout


def test_doctor_and_script_give_same_hint_for_broken_torch(lab, tmp_path):
    (tmp_path / "broken" / "torch").mkdir(parents=True)
    failing_source = "raise OSError('[WinError 1114] A dynamic link library initialization failed')"
    (tmp_path / "broken" / "torch" / "__init__.py").write_text(failing_source)
    environment = {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "broken", ROOT]))}
    doctor_result = lab.run_command("doctor", env=environment)
    script_result = lab.run_python("Pole_cart.py", env=environment)
    assert doctor_result.returncode == script_result.returncode == 1
    assert "Traceback" not in script_result.stderr
    assert "Visual C++" in doctor_result.stdout
    assert "Visual C++" in script_result.stderr
    assert "2.9.2, as pinned" in doctor_result.stdout
