"""A run records the source that was executed, and its edits to the handed-out script."""

import codecs
import random
import shutil
import subprocess

import pytest
from support import (
    REWARD_LINE,
    SHORT_RUN_EDITS,
    STANDARD_SCRIPTS,
    LabCopy,
    ReportPage,
    apply_edits,
    insert_after_training,
    parse_exercises,
)

from polelab import Plant, Settings, TestPlan, load_run
from polelab.bootstrap.paths import get_handout_directory
from polelab.commands.labels import label_paths, name_paths
from polelab.grading.changes import describe_changes
from polelab.grading.grader import GradingConfig, grade_submissions
from polelab.lab.console import describe_run
from polelab.runs import edits
from polelab.runs.edits import compute_script_diff, list_edits, summarize_diff
from polelab.runs.metadata import RunMetadata
from polelab.runs.settings import to_jsonable
from polelab.runs.writer import ScriptSource

SCRIPT = (STANDARD_SCRIPTS / "Pole_cart.py").read_text()
PATCH_COMMANDS = [["git", "apply"], ["patch", "-p1", "-i"]]


@pytest.fixture(autouse=True)
def use_standard_handouts(monkeypatch):
    """Compare with the tests' scripts, even if an instructor has handed out others."""
    monkeypatch.setattr(edits, "get_handout_directory", lambda: STANDARD_SCRIPTS)
    edits._read_handouts.cache_clear()
    yield
    edits._read_handouts.cache_clear()


def apply_diff(command, diff_path, directory):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    subprocess.run([*command, diff_path], cwd=directory, check=True, capture_output=True)


def summarize_edits(*script_edits):
    return summarize_diff(compute_script_diff("Pole_cart.py", apply_edits(SCRIPT, script_edits).encode()))


def save_run(directory, *script_edits, script="Pole_cart.py", **settings):
    """Write the sources and the settings.json of a run that never ran, and return its SavedRun."""
    source = apply_edits((STANDARD_SCRIPTS / script).read_text(), script_edits)
    ScriptSource(script, source.encode()).save(
        directory, to_jsonable({"plant": Plant(), "test": TestPlan(), **settings})
    )
    return load_run(directory)


def test_handout_directory_has_every_script():
    assert (get_handout_directory() / "Pole_cart.py").is_file()
    assert (get_handout_directory() / "examples" / "pid.py").is_file()


@pytest.mark.parametrize("path", sorted(STANDARD_SCRIPTS.rglob("*.py")), ids=lambda path: path.name)
def test_diff_ignores_file_name_line_ends_and_bom(path):
    source = codecs.BOM_UTF8 + path.read_text().rstrip("\n").replace("\n", "\r\n").encode()
    assert compute_script_diff("my_run.py", source) == ""


@pytest.mark.parametrize(
    "edit, expected_summary",
    [
        ({"TOTAL_STEPS": "6_000"}, "TOTAL_STEPS = 6_000"),
        ({"NAME": '"run #1"'}, 'NAME = "run #1"'),
        (("2.0 * abs(x))", "9.0 * abs(x))"), "return 1.0 / (1.0 + 9.0 * abs(x))"),
        (("    gamma=", "    # gamma="), "removed gamma=0.99"),
        (("the discount factor", "my note"), "only comments or layout"),
        (("\nrun.save(model)", "\n    run.save(model)"), "moved run.save(model)"),
        ({}, "no edits"),
    ],
)
def test_summary_names_only_edited_code(edit, expected_summary):
    assert summarize_edits(edit) == expected_summary


def test_summary_counts_edits_beyond_max_length():
    diff = compute_script_diff("Pole_cart.py", (SCRIPT + "".join(f"x{i} = {i}\n" for i in range(30))).encode())
    assert summarize_diff(diff, 30) == "x0 = 0; x1 = 1; and 28 more"
    assert len(summarize_edits({"NAME": repr("long " * 99)})) == 160


def test_renamed_copy_is_compared_with_closest_handout():
    source = apply_edits((STANDARD_SCRIPTS / "examples" / "pid.py").read_text(), [{"KP": 77}])
    diff = compute_script_diff("my_run.py", source.encode())
    assert diff.startswith("--- a/examples/pid.py\n")
    assert list_edits(diff) == ["KP = 77"]


@pytest.mark.parametrize("command", PATCH_COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("script_name", ["my run.py", "Pole_cart.py"])
def test_diff_creates_new_script_and_modules(lab, tmp_path, command, script_name):
    source = "import sys\n\nprint('\u89d2\u5ea6', sys.argv)\n"
    script = ScriptSource(script_name, source.encode(), frozendict({"helpers/gain.py": b"K = 1"}))
    script.save(tmp_path / "run", {})
    apply_diff(command, tmp_path / "run" / "edits.diff", lab.root)
    assert (lab.root / script_name).read_text() == source
    assert (lab.root / "helpers" / "gain.py").read_text() == "K = 1\n"
    assert all(line in script.compute_diff() for line in source.splitlines())


@pytest.mark.parametrize("seed", range(6))
def test_handout_with_diff_applied_gives_same_test_log(lab, tmp_path, seed):
    rng = random.Random(seed)
    candidate_edits = [
        {"SEED": rng.randrange(1, 99)},
        {"gamma": round(rng.uniform(0.8, 0.98), 2)},
        {"net_arch": [rng.randrange(4, 20)]},
        {"half_length_m": round(rng.uniform(0.3, 0.9), 2)},
        {"TEST.starts": f"StartAt(theta_deg={rng.randrange(1, 9)})"},
        (REWARD_LINE, f"scale = {rng.random()}  # \u89d2\u5ea6\n\n    return 1.0 - scale * abs(theta)"),
        ("    batch_size=64,  # transitions in a mini-batch\n", ""),
        ("run.save_log(", f'test_log["scaled_x"] = {rng.random()} * test_log["x"]\nrun.save_log('),
    ]
    source = apply_edits(SCRIPT, [SHORT_RUN_EDITS, *rng.sample(candidate_edits, rng.randint(2, 6))])
    script_name = rng.choice(["Pole_cart.py", "my_run.py"])
    encoding = rng.choice(["utf-8", "utf-8-sig"])
    (lab.root / script_name).write_text(source, encoding=encoding, newline=rng.choice(["\n", "\r\n"]))
    lab.run_in_process(script_name)

    fresh_lab = LabCopy(tmp_path / "fresh")
    apply_diff(PATCH_COMMANDS[seed % 2], lab.get_newest_run() / "edits.diff", fresh_lab.root)
    assert (fresh_lab.root / "Pole_cart.py").read_text() == source
    fresh_lab.run_in_process()
    assert (fresh_lab.get_newest_run() / "test.csv").read_bytes() == (lab.get_newest_run() / "test.csv").read_bytes()


def test_run_records_executed_source_when_files_change_during_run(lab):
    """The script overwrites its own files, as an editor would: while the imports load, and after training."""
    module_sources = {
        "early.py": "OFFSET = 1.0\n",
        "helpers/gain.py": f"GAIN = 2.0  # from {lab.root.parent.as_posix()}/notes.txt\n",
        "late.py": "STEP = 3\n",
    }
    (lab.root / "helpers").mkdir()
    for name, source in module_sources.items():
        (lab.root / name).write_text(source)
    overwrite_call = 'Path(LAB, "{}").write_text("overwritten = 1\\n" * 200)\n'.format
    import_code = "from helpers import gain\n" + "".join(map(overwrite_call, ["Pole_cart.py", "early.py"]))
    lab.edit_script(
        SHORT_RUN_EDITS,
        ("from polelab.bootstrap", "import early\nfrom polelab.bootstrap"),
        ("import gymnasium as gym", f"{import_code}{overwrite_call('helpers/gain.py')}import gymnasium as gym"),
        (REWARD_LINE, "return early.OFFSET / (1.0 + gain.GAIN * abs(x))"),
        insert_after_training(f"import late\n{overwrite_call('late.py')}{overwrite_call('Pole_cart.py')}"),
    )
    executed_script = (lab.root / "Pole_cart.py").read_text()
    process = lab.run_python("Pole_cart.py")
    assert process.returncode == 0, process.stderr

    run = load_run(lab.get_newest_run())
    assert run.script.splitlines() == executed_script.splitlines()
    assert {name: source.splitlines() for name, source in run.modules.items()} == {
        name: source.splitlines() for name, source in module_sources.items()
    }
    assert "gain.GAIN * abs(x)" in run.settings["reward_source"]
    assert "\n+STEP = 3\n" in run.edits_diff
    assert "\n+overwritten" not in run.edits_diff

    embedded_run = load_run(run.folder / "report.html")
    assert embedded_run.modules.keys() == module_sources.keys()
    page_text = ReportPage(run.folder / "report.html").text
    for text in (embedded_run.modules["helpers/gain.py"], embedded_run.edits_diff, page_text):
        assert "GAIN = 2.0  # from .../notes.txt" in text
    assert "Left out" not in page_text
    assert len(grade_submissions([run.folder], GradingConfig(TestPlan(episodes=1)))) == 1


def test_traceback_shows_executed_line_of_changed_module(lab):
    (lab.root / "broken.py").write_text("def fail():\n    return 1 / 0\n")
    code = 'import broken\nPath(broken.__file__).write_text("a = 1\\nb = 2\\n")\nbroken.fail()\n'
    process = lab.edit_script(("import gymnasium", f"{code}import gymnasium")).run_python("Pole_cart.py")
    assert "return 1 / 0" in process.stderr


def test_heading_and_report_show_edits_of_exercise_6(lab, capsys):
    _, exercise_edits = parse_exercises()["6. The test log"]
    lab.edit_script(SHORT_RUN_EDITS, *exercise_edits).run_in_process()
    assert capsys.readouterr().out.splitlines()[1].split(maxsplit=1)[1].startswith("TOTAL_STEPS = 2000; m, half = ")
    html = (lab.get_newest_run() / "report.html").read_text()
    printed_html = html.partition('<details class="screen-only">')[0]
    assert printed_html.count('<span class="removed">') == 1
    assert '<span class="added">+TOTAL_STEPS = 2000</span>' in printed_html
    assert "energy_j&#34;] = swing + height</span>" in printed_html


def test_heading_omits_unknown_network_facts():
    network = {"net_arch": None, "activation_fn": None, "layers": ["Linear(4, 2)", "Dropout()"]}
    heading = describe_run(RunMetadata(Settings(agent={"policy_kwargs": network, "gamma": 0.9, "batch_size": None})))
    assert heading.splitlines()[1].split(maxsplit=1) == ["agent", "a custom network (Linear, Dropout), gamma 0.9"]


def test_describe_changes_lists_conditions_first_and_cuts_nothing(tmp_path):
    reference = save_run(tmp_path / "reference", {"gamma": 0.9})
    new_lines = [f"some_long_variable_name_{index} = {index}" for index in range(30)]
    run = save_run(
        tmp_path / "run",
        insert_after_training("\n".join(new_lines)),
        plant=Plant(half_length_m=0.4),
        test=TestPlan(steps=100),
    )
    assert describe_changes(run, reference).split("; ") == [
        "plant.half_length_m=0.4 (not 0.5)",
        "test.steps=100 (not 500)",
        "gamma=0.99",
        *new_lines,
    ]
    assert describe_changes(reference, reference) == "nothing"


def test_describe_changes_names_other_handout_and_library_edit(tmp_path):
    run = save_run(tmp_path / "run", {"KP": 77}, script="examples/pid.py", env_changes=["an edited cartpole.py"])
    changes = describe_changes(run, save_run(tmp_path / "reference"))
    assert changes == "env has an edited cartpole.py; from examples/pid.py; KP = 77"


def test_label_paths_uses_names_and_distinguishing_edits(tmp_path):
    save_run(tmp_path / "a", SHORT_RUN_EDITS, {"SEED": 5}, name="mine")
    save_run(tmp_path / "b", SHORT_RUN_EDITS, {"gamma": 0.9})
    save_run(tmp_path / "c", SHORT_RUN_EDITS, {"gamma": 0.5})
    save_run(tmp_path / "d", SHORT_RUN_EDITS, {"gamma": 0.5})
    (tmp_path / "rig.csv").touch()
    paths = sorted(tmp_path.iterdir())
    labels = [label for label, _ in label_paths(paths)]
    assert labels == ["mine", "gamma=0.9", "gamma=0.5 (c)", "gamma=0.5 (d)", "rig.csv"]
    assert name_paths(paths) == ["a", "b", "c", "d", "rig.csv"]
    assert label_paths(paths[1:2]) == [("b", paths[1])]
