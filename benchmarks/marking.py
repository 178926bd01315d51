"""Measures the time and peak memory of `evaluate --students --answers` on a class's hand-ins.

rl_env/bin/python benchmarks/marking.py [--hand-ins N] [--quick]

The eight tasks are run once. Each hand-in is a copy with its own text and its own final policy, so that no test result
is reused. Every tenth is a hand-in of version 3.0. Run it on an idle Linux machine.
"""

from harness import ROOT, create_temporary_lab, measure_process, print_row  # first, since it adds the lab to sys.path

# isort: split

import argparse
import base64
import io
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from support import STANDARD_SCRIPTS, LabCopy, parse_exercises

from polelab.runs.archives import create_zip, open_report_zip

TARGET_S = 60
TARGET_MB = 500
RELEASED_HAND_IN = ROOT / "tests" / "data" / "format-3" / "hand_in.html"
QUICK_EDITS = dict(TOTAL_STEPS=2_000, COMPARE_SEEDS=1)
ANSWER = r"""STUDENT found that $\theta$ stays within $1^\circ$, and that **the cart drifts** when $\gamma < 0.95$.
The smallest network fails on most seeds, although a linear controller can balance the pole. 奖励函数很重要。

$$ y = r + \gamma \max_{a'} Q(s', a'), \qquad r = \frac{1}{1 + 2|x| + w|\theta|} $$

| Setting | Solved | Drift |
| --- | --- | --- |
| $10^{-3}$ | 10 of 10 | 0.05 m |
| $10^{-1}$ | 0 of 10 | 1.20 m |
"""


def build_first_hand_in(lab: LabCopy, is_quick: bool) -> bytes:
    """Run the eight tasks and a final run in `lab`, and return the page of a hand-in that shows them."""
    tasks = [*list(parse_exercises().values())[:8], ("Pole_cart.py", [{"SEED": 1}])]
    preamble, *sections = re.split(r"(?m)^(?=## )", (ROOT / "hand_in.md").read_text())
    markdown = preamble.replace("Name:", "Name: STUDENT").replace("Student number:", "Student number: NUMBER")
    for section, (script_name, edits) in zip(sections, tasks, strict=True):
        shutil.copy(STANDARD_SCRIPTS / script_name, lab.root)
        measure_process(lab.edit_script(*edits, QUICK_EDITS if is_quick else {}), script_name)
        markdown += f"{section}\n{ANSWER}\n{ANSWER}\n![](logs/{lab.get_newest_run().name})\n\n"
    (lab.root / "hand_in.md").write_text(markdown)
    measure_process(lab, "-m", "polelab", "report", "hand_in.md")
    return (lab.root / "hand_in.html").read_bytes()


def personalize_hand_in(page: bytes, student_index: int) -> bytes:
    """Return `page` with the name, the number and the final policy in its run.zip made unique to `student_index`."""
    archive = open_report_zip(page).archive
    files = {name: archive.read(name) for name in archive.namelist()}
    markdown = files["hand_in.md"].decode().replace("STUDENT", f"学生 {student_index}")
    files["hand_in.md"] = markdown.replace("NUMBER", f"{student_index:08}").encode()
    (policy_name,) = (name for name in files if name.startswith("A9-") and name.endswith("/policy.npz"))
    arrays = dict(np.load(io.BytesIO(files[policy_name])))
    arrays["weight_0"] *= 1 + 1e-5 * student_index
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    files[policy_name] = buffer.getvalue()
    before, link_prefix, after = page.rpartition(b'"data:application/zip;base64,')
    return before + link_prefix + base64.b64encode(create_zip(files)) + after[after.index(b'"') :]


def write_hand_ins(directory: Path, page: bytes, hand_in_count: int) -> None:
    directory.mkdir()
    for index in range(hand_in_count):
        content = RELEASED_HAND_IN.read_bytes() if index % 10 == 0 else personalize_hand_in(page, index)
        (directory / f"{index}.html").write_bytes(content)


def main() -> int:
    """Print the measurement. Return 1 if it misses a target, or if a hand-in has no marks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hand-ins", type=int, default=120, metavar="N", help="default: 120")
    parser.add_argument("--quick", action="store_true", help="use short trainings and one seed, to check this script")
    options = parser.parse_args()
    with create_temporary_lab() as lab:
        page = build_first_hand_in(lab, options.quick)
        write_hand_ins(lab.root / "class", page, options.hand_ins)
        shutil.copy(STANDARD_SCRIPTS / "Pole_cart.py", lab.root)
        measure_process(lab.edit_script(QUICK_EDITS if options.quick else {}), "Pole_cart.py")
        outputs = "--students", "students.csv", "--answers", "answers.html"
        result = measure_process(lab, "-m", "polelab", "evaluate", "class", "--like", lab.get_newest_run(), *outputs)
        marked_count = pd.read_csv(lab.root / "students.csv")["score"].count()
        print_row(
            f"evaluate --students --answers, {options.hand_ins} hand-ins of {len(page) / 1e6:.1f} MB",
            f"{result.elapsed_s:.1f} s (target {TARGET_S})",
            f"{result.peak_mb:.0f} MB (target {TARGET_MB})",
            f"{marked_count} marked; the page has {(lab.root / 'answers.html').stat().st_size / 1e6:.1f} MB",
        )
    return int(result.elapsed_s >= TARGET_S or result.peak_mb >= TARGET_MB or marked_count != options.hand_ins)


if __name__ == "__main__":
    sys.exit(main())
