"""Render the answers of a whole class as one offline page, grouped by question."""

from collections.abc import Sequence
from typing import NamedTuple

from markupsafe import Markup

from polelab.report import rendering
from polelab.report.answers import AnswerSheet, Question
from polelab.report.markdown import MarkdownDocument


class StudentAnswers(NamedTuple):
    """One submission. If `sheet` is None, `missing_reason` says why it has no answers."""

    file: str
    sheet: AnswerSheet | None
    missing_reason: str


def _render_markdown(markdown: str) -> Markup:
    return Markup(MarkdownDocument(markdown).render_html())


def render_answers_page(questions: Sequence[Question], students: Sequence[StudentAnswers]) -> str:
    """Return the HTML of the page. Each answer is sanitized separately, so that its markup cannot affect another."""
    stylesheet = "".join((rendering.TEMPLATE_DIRECTORY / name).read_text() for name in rendering.STYLESHEET_NAMES)
    macros = rendering.get_template_macros("answers.html.jinja")
    return str(macros.render_page(questions, students, stylesheet, _render_markdown))
