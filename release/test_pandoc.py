"""Compares the hand-in's Markdown parser with pandoc, which must be on the PATH (from Debian or conda-forge).

rl_env/bin/python -m pytest release/test_pandoc.py
"""

import json
import re
import subprocess
from pathlib import Path

import pytest

from polelab.report.markdown import MarkdownDocument

CORPUS = Path(__file__).with_name("formulas.md").read_text()
PANDOC_FORMAT = "markdown+tex_math_single_backslash-implicit_figures"


def iter_nodes(value):
    """Yield the type and the content of each node in pandoc's JSON tree `value`, in document order."""
    if isinstance(value, dict):
        yield value["t"], value.get("c")
        yield from iter_nodes(value.get("c"))
    elif isinstance(value, list):
        for item in value:
            yield from iter_nodes(item)


def parse_with_pandoc(source):
    """Return the formulas in `source`, as (LaTeX, is_display), and the paths of its images."""
    output = subprocess.check_output(["pandoc", "--from", PANDOC_FORMAT, "--to", "json"], input=source, text=True)
    formulas = []
    image_paths = []
    for node_type, content in iter_nodes(json.loads(output)["blocks"]):
        match node_type, content:
            case "Math", [style, latex]:
                formulas.append((latex.split(), style["t"] == "DisplayMath"))
            case "RawBlock" | "RawInline", ["tex", latex] if latex.startswith(r"\begin"):
                formulas.append((latex.split(), True))
            case "RawBlock" | "RawInline", ["html", markup]:
                image_paths += re.findall('<img src="(.*?)"', markup)
            case "Image", [_, _, [path, _]]:
                image_paths.append(path)
    return formulas, image_paths


def test_corpus_has_40_formulas_and_no_diagnostic():
    document = MarkdownDocument(CORPUS)
    assert len(document.formulas) == 40
    assert document.warnings + document.errors == []


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(CORPUS, id="corpus"),
        "From $20,000 to $30,000, and $x$.",
        "$ a $ and $b $ and $ c$",
        r"2$\times$ and 3$\times$4",
        r"\$a\$ and $b\$c$",
        "$a\nb$ and $c\n\nd$",
        "Cheap, $5:\n![](a.png)\nGood, $20:",
    ],
)
def test_formulas_and_images_equal_those_of_pandoc(source):
    expected_formulas, expected_paths = parse_with_pandoc(source)
    document = MarkdownDocument(source)
    assert [(formula.latex.split(), formula.is_display) for formula in document.formulas] == expected_formulas
    assert [embed.path for embed in document.embeds] == expected_paths
