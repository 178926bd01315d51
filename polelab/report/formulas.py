"""Convert LaTeX formulas to MathML Core with math-core, after rewriting the common LaTeX that it lacks."""

import html
import re
import unicodedata

from math_core import LatexError, LatexToMathML

from polelab.errors import LabError

MAX_FORMULA_LENGTH = 5_000  # in characters of LaTeX
MAX_PRINTED_ROW_LENGTH = 75  # in glyphs: about the width of an A4 page

_MACROS = frozendict({"mbox": r"\text{#1}"})
_REWRITES = (  # (pattern, replacement)
    (re.compile(r"(?<!\\)%"), r"\\%"),  # a percent sign, which LaTeX would read as the start of a comment
    (re.compile(r"\\\\\[-?[\d.]+ ?[a-z]{2}\]"), r"\\\\"),  # extra row spacing, which math-core would print
    (re.compile(r"\\(begin|end)\{split\}"), r"\\\1{aligned}"),
)
_TEXT_COMMAND_PATTERN = re.compile(r"\\text[a-z]*\{[^{}]*\}")
_MATHML_TEXT_PATTERN = re.compile(r"<mtext\b.*?</mtext>", re.DOTALL)
_STRUCTURE_PATTERN = re.compile(r"\\[A-Za-z]+|\\.|[{}&]")
_GROUP_OPENERS = ("{", r"\left", r"\begin")
_GROUP_CLOSERS = ("}", r"\right", r"\end")
_ROW_BREAK = "\\\\"


class FormulaConverter:
    """Converts the formulas of one document in order. They share equation numbers, labels and macros."""

    def __init__(self) -> None:
        self._converter = LatexToMathML(
            macros=dict(_MACROS),
            allow_unreliable_rendering=True,
            global_group=True,
            fancy_error=False,
            id_prefix="equation-",
        )

    def convert_formula(self, latex: str, is_display: bool) -> str:
        """Return `latex` as a <math> element. Raise LabError, with the reason, if that would change its meaning."""
        if len(latex) > MAX_FORMULA_LENGTH:
            raise LabError(f"It has over {MAX_FORMULA_LENGTH:,} characters", code="invalid_formula")
        for pattern, replacement in _REWRITES:
            latex = pattern.sub(replacement, latex)
        latex = _TEXT_COMMAND_PATTERN.sub(lambda match: re.sub(r"(?<!\\)([_&#])", r"\\\1", match[0]), latex)
        try:
            mathml = self._converter.convert_with_global_state(_add_environment(latex), displaystyle=is_display)
        except LatexError as error:
            _offset, _, reason = str(error).partition(": ")
            raise LabError(reason.removesuffix("."), code="invalid_formula") from None
        if "??" in mathml and "ref{" in latex:
            raise LabError("No earlier formula has that label", code="invalid_formula")
        return mathml


def is_wider_than_page(mathml: str) -> bool:
    """Estimate from its glyph count whether a row of `mathml` is too wide to print."""
    rows = (html.unescape(re.sub("<[^>]*>", "", row)) for row in mathml.split("<mtr>"))
    return max(map(len, rows)) > MAX_PRINTED_ROW_LENGTH


def has_wide_symbols(mathml: str) -> bool:
    """Return True if `mathml` has a Chinese character or full-width punctuation outside its text elements."""
    symbols = _MATHML_TEXT_PATTERN.sub("", mathml)
    return any(unicodedata.east_asian_width(character) in ("W", "F") for character in symbols)


def _add_environment(latex: str) -> str:
    """Wrap `latex` in the environment that its top-level row breaks, `&` or `\\tag` require, as editors do.

    Raises:
        LabError: A row break is directly inside braces or `\\left`, where math-core would join the rows.
    """
    open_groups: list[str] = []
    top_level_commands = set()
    for command in _STRUCTURE_PATTERN.findall(latex):
        if command in _GROUP_OPENERS:
            open_groups.append(command)
        elif command in _GROUP_CLOSERS:
            del open_groups[-1:]
        elif not open_groups:
            top_level_commands.add(command)
        elif command == _ROW_BREAK and open_groups[-1] != r"\begin":
            raise LabError(r"Rows inside brackets need \begin{aligned} and \end{aligned}", code="invalid_formula")
    if r"\tag" in top_level_commands:
        environment = "align*" if "&" in top_level_commands else "gather*"
    elif _ROW_BREAK in top_level_commands:
        environment = "aligned" if "&" in top_level_commands else "gathered"
    else:
        return latex
    return rf"\begin{{{environment}}}{latex}\end{{{environment}}}"
