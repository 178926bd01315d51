"""Consistency of the manual with the code: names, links and code samples."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT

from polelab import Disturbance, Plant, Starts, TestPlan
from polelab.bootstrap.distribution import INSTRUCTOR_ONLY_FILES
from polelab.cli import build_parser
from polelab.comparison.job import RUN_COLUMNS
from polelab.comparison.metrics import METRICS

PAGE_PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(page_name):
    return (ROOT / "docs" / f"{page_name}.md").read_text()


def find_undocumented_names(names, page_name):
    """Return the `names` that the page does not show as inline code."""
    markdown = read_page(page_name)
    return [name for name in names if f"`{name}`" not in markdown]


def test_settings_page_lists_every_setting():
    names = """learning_rate buffer_size learning_starts batch_size gamma train_freq target_update_interval
    policy_kwargs loss exploration_fraction exploration_initial_eps exploration_final_eps tau gradient_steps n_steps
    double max_grad_norm""".split()
    for config_class in (Plant, Starts, Disturbance, TestPlan):
        names += vars(config_class())
    assert find_undocumented_names(names, "settings") == []


def test_files_page_lists_every_key_and_column(default_run):
    names = []
    for file_name in ("summary.json", "settings.json"):
        names += json.loads((default_run.directory / file_name).read_text())
    for path in default_run.directory.glob("*.csv"):
        names += path.read_text().splitlines()[0].split(",")
    assert find_undocumented_names(names, "files") == []


def test_comparisons_page_lists_every_run_column():
    assert find_undocumented_names(RUN_COLUMNS, "comparisons") == []


def test_command_pages_list_every_command_and_option():
    markdown = read_page("commands") + read_page("plots")
    for command, subparser in build_parser()._subparsers._group_actions[0].choices.items():
        names = {command, *re.findall(r"--[a-z-]+", subparser.format_help())} - {"--help"}
        assert [name for name in names if name not in markdown] == []


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    markdown = re.sub(r"`[^`\n]*`", "", path.read_text())
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", markdown):
        target_path = path.parent / (relative_path or path.name)
        assert target_path.exists(), relative_path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_theory_page_names_existing_functions():
    rows = re.findall(r"\| (`.*`) \| `(.*\.py)` \|", read_page("theory"))
    assert len(rows) > 10
    for names_cell, relative_path in rows:
        source = (ROOT / "polelab" / relative_path).read_text()
        assert [name for name in re.findall(r"`(\w+)`", names_cell) if f"def {name}(" not in source] == []


def test_code_samples_run(lab, default_run):
    run_directory = shutil.copytree(default_run.directory, lab.root / "logs" / "20270101-000000")
    markdown = read_page("plots") + read_page("fastdqn")
    notebook_sample, episode_sample, fastdqn_sample = re.findall(r"(?s)```python\n(.*?)```", markdown)
    code = f"{notebook_sample}{fastdqn_sample}import os; os.chdir({str(run_directory)!r})\n{episode_sample}"
    process = lab.run_python("-c", code, env={"MPLBACKEND": "Agg"})
    assert process.returncode == 0, process.stderr
    assert int(process.stdout.split()[-2]) > 475


@pytest.mark.parametrize("script", ["examples/my_plot.py", "mine.py"])
def test_my_plot_example_draws_one_line_per_episode(lab, default_run, monkeypatch, script):
    run_directory = shutil.copytree(default_run.directory, lab.root / "logs" / "20270101-000000")
    (lab.root / "examples" / "my_plot.py").rename(lab.root / script)
    monkeypatch.chdir((lab.root / script).parent)  # as IDLE does
    plt = lab.run_in_process(script)["plt"]
    lines = plt.gca().lines
    plt.close()
    assert len(lines) == 5
    assert (lab.root / f"{Path(script).stem}.png").exists()
    plotted_theta_deg = np.concatenate([line.get_ydata() for line in lines])
    np.testing.assert_allclose(plotted_theta_deg, np.degrees(pd.read_csv(run_directory / "test.csv")["theta"]))


def test_glossary_defines_printed_terms_and_metrics(default_run):
    printed_terms = ["eval score", "seed", "epsilon", "loss", "RMS", "solved", "episode", "settled"]
    assert [term for term in printed_terms if term not in default_run.stdout] == []
    entries = "\n".join(line.split("|")[1] for line in read_page("glossary").splitlines() if "|" in line)
    expected_terms = [*printed_terms, "greedy", *(metric.name for metric in METRICS)]
    assert [term for term in expected_terms if term not in entries] == []


def test_student_pages_do_not_link_to_instructor_pages():
    for path in PAGE_PATHS:
        if f"docs/{path.name}" not in INSTRUCTOR_ONLY_FILES:
            links = re.findall(r"(\w+\.md)[#)]", path.read_text())
            assert not {f"docs/{link}" for link in links} & set(INSTRUCTOR_ONLY_FILES), path


@pytest.mark.skipif(not (ROOT / "docs/architecture.md").exists(), reason="not in the students' zip")
def test_architecture_page_lists_every_top_level_module():
    names = [path.name for path in (ROOT / "polelab").iterdir() if not path.name.startswith(("_", "."))]
    markdown = read_page("architecture")
    assert [name for name in names if f"`{name}" not in markdown] == []
