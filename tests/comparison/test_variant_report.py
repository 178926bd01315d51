"""Test that a comparison's report describes each variant by its own script and its own tested run."""

import html
import json
import re

from support import needs_numba

SCRIPTS = ["examples/lqr.py", "examples/pid.py", "examples/q_table.py"]


def read_variant_texts(directory):
    """Return the text of each variant's part of the appendix, and the text of the rest of the page's body."""
    page = (directory / "report.html").read_text().partition("<body")[2]
    page = re.sub(r'<details class="screen-only">.*?</details>', "", page, flags=re.DOTALL)  # the calling script
    pattern = re.compile(r'<div class="variant">(.*?)</div>', re.DOTALL)
    *variant_texts, other_text = (
        html.unescape(re.sub("<[^>]*>", "", part)) for part in (*pattern.findall(page), pattern.sub("", page))
    )
    return variant_texts, other_text


@needs_numba
def test_each_script_has_its_own_edits_and_facts(lab, capsys):
    lab.edit_script({"KP": 77.0, "PLANT": "Plant(half_length_m=0.6)"}, script="examples/pid.py")
    lab.edit_script({"TOTAL_STEPS": 2_000}, script="examples/q_table.py")
    result = lab.compare({"script": SCRIPTS}, seeds=2)
    (lqr_text, pid_text, table_text), other_text = read_variant_texts(result.folder)
    assert "with no edits" in lqr_text
    assert "Q = [1, 1, 1, 1], R = 1" in lqr_text
    assert "+KP = 77.0" in pid_text
    assert "KD = 15.0" in pid_text
    assert "class CascadePID" in pid_text
    assert "def reward(" in table_text
    assert "reward" not in lqr_text + pid_text
    assert result.verdict.splitlines()[0].endswith("plant.half_length_m is 0.5 in #1 and #3; 0.6 in #2.")
    assert json.loads((result.folder / "summary.json").read_text())["verdict"] == result.verdict.splitlines()
    closing_lines = capsys.readouterr().out.rpartition("\n\n")[2].splitlines()
    assert closing_lines[0].startswith("Saved in")
    assert len(closing_lines) == 3
    assert not re.search(r"varied|plus_one|\[1, 1, 1, 1\]", other_text)


@needs_numba
def test_absolute_start_from_path_is_redacted(lab, default_run):
    parent_directory = default_run[0]
    lab.edit_script({"TOTAL_STEPS": 0})
    result = lab.compare({"START_FROM": [str(parent_directory)], "TEST.episodes": [1, 2]}, seeds=1)
    for file_name in ("settings.json", "report.html"):
        text = (result.folder / file_name).read_text()
        assert parent_directory.name in text
        assert parent_directory.parent.as_posix() not in text.replace("\\\\", "/")
