"""Split a hand-in's Markdown into its fields and its answers, by the headings of the assignment's template."""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from markdown_it.token import Token

from polelab.report.markdown_syntax import create_parser

MAX_FIELD_BLOCK_LENGTH = 500
_FIELD_NAMES = frozendict(  # the column of each label
    {"name": "name", "姓名": "name", "student number": "student_number", "学号": "student_number"}
)
_FIELD_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(_FIELD_NAMES)})[ *_]*[:\uff1a]", re.IGNORECASE | re.ASCII)
_FIELD_PADDING = " \t\n\u3000*_-|,;\uff0c\uff1b\\"  # whitespace, Markdown markers and separators around a value
_NAME_AND_NUMBER_PATTERN = re.compile(r"(\D+?)[\s*,;/(\uff0c\uff1b\uff08]++([A-Za-z]*+\d{3}\w*+)[)\uff09]?")
_NUMBER_PATTERN = re.compile(r"\W*(?:(?:q|question|task|exercise|第)\W*)?(\d+(?:\.\d+)*[a-z]?)(?![a-z0-9])")


class Block(NamedTuple):
    """A top-level Markdown block that starts at `line`, which counts from 1.

    `heading_level` is 0 and `title` is empty unless it is a heading. `rows` is empty unless it is a table.
    """

    line: int
    source: str
    heading_level: int
    title: str
    rows: list[list[str]]


class Question(NamedTuple):
    """A heading of the template, with the Markdown below it as `prompt`."""

    title: str
    heading_level: int
    prompt: str

    @property
    def label(self) -> str:
        """The question's number, or else its title."""
        return _parse_number(self.title) or self.title


class SheetWarning(NamedTuple):
    """A reason that a hand-in may be misread. The instructor sees `summary`, and the student also sees `hint`."""

    line: int
    code: str
    summary: str
    hint: str


class AnswerSheet(NamedTuple):
    """The parts of one hand-in, without the template's own text.

    Attributes:
        preamble: The Markdown before the first question.
        answers: The Markdown of each question's answer. None if the hand-in lacks that heading.
        warnings: Each missing field, the missing headings, and an ambiguous final run.
    """

    name: str
    student_number: str
    preamble: str
    answers: list[str | None]
    warnings: list[SheetWarning]


def _split_blocks(markdown: str) -> list[Block]:
    """Return the top-level blocks of `markdown`. Each extends to the next one, so that no line is dropped."""
    lines = re.split(r"\r\n?|\n", markdown)
    tokens_by_line: dict[int, list[Token]] = {0: []}
    block_tokens: list[Token] = []
    for token in create_parser().parse(markdown + "\n"):
        if token.level == 0 and token.map:
            block_tokens = tokens_by_line[token.map[0]] = []
        block_tokens.append(token)
    blocks = []
    for start, end in itertools.pairwise([*tokens_by_line, len(lines)]):
        tokens = tokens_by_line[start]
        source = "\n".join(lines[start:end])
        if tokens and tokens[0].type == "heading_open":
            blocks.append(Block(start + 1, source, int(tokens[0].tag[1]), tokens[1].content, []))
        elif source.strip():
            blocks.append(Block(start + 1, source, 0, "", _list_table_rows(tokens)))
    return blocks


def _list_table_rows(tokens: Sequence[Token]) -> list[list[str]]:
    rows: list[list[str]] = []
    for previous, token in itertools.pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif previous.type in ("th_open", "td_open"):
            rows[-1].append(token.content)
    return rows


def _normalize_title(title: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", title).casefold())


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


def _parse_number(title: str) -> str:
    match = _NUMBER_PATTERN.match(unicodedata.normalize("NFKC", title).casefold())
    return match[1] if match else ""


def _get_field_name(cell: str) -> str | None:
    """Return the column name if the table cell `cell` is only a label."""
    return _FIELD_NAMES.get(cell.strip(_FIELD_PADDING + ":\uff1a").casefold())


def _parse_table_fields(rows: list[list[str]]) -> dict[str, str]:
    """Return the cell below each label if the first of `rows` is a header, and otherwise the cell to its right."""
    header, *body = rows
    has_header = body and not re.search(r"\d", "".join(header)) and not any(_get_field_name(row[0]) for row in body)
    if has_header:
        pairs = list(zip(header, body[0], strict=False))
    else:
        pairs = [pair for row in rows for pair in itertools.pairwise(row) if not _get_field_name(pair[1])]
    return {name: value.strip(_FIELD_PADDING) for label, value in pairs if (name := _get_field_name(label))}


def _parse_fields(block: Block) -> dict[str, str]:
    """Return the first line of each "Name:" and "Student number:" value in `block`, by column name."""
    if block.rows and (table_fields := _parse_table_fields(block.rows)):
        return table_fields
    _, *parts = _FIELD_PATTERN.split(block.source[:MAX_FIELD_BLOCK_LENGTH])
    fields: dict[str, str] = {}
    for label, text in itertools.batched(parts, 2, strict=True):
        value = text.strip(_FIELD_PADDING).partition("\n")[0].strip(_FIELD_PADDING)
        fields.setdefault(_FIELD_NAMES[label.casefold()], value)
    return fields


def _has_only_fields(block: Block) -> bool:
    """Return True if `block` has a field, and no word other than the labels and values of its fields."""
    fields = _parse_fields(block)
    remainder = _normalize_title(_FIELD_PATTERN.sub("", block.source))
    return bool(fields) and remainder == _normalize_title("".join(fields.values()))


def _read_identity(blocks: Sequence[Block]) -> tuple[str, str, list[SheetWarning]]:
    """Return the first name and the first student number in `blocks`, and a warning for each that is missing."""
    values = dict.fromkeys(_FIELD_NAMES.values(), "")
    label_lines: dict[str, int] = {}
    for block in blocks:
        for name, value in _parse_fields(block).items():
            values[name] = values[name] or value
            label_lines.setdefault(name, block.line)
    if not values["student_number"] and (match := _NAME_AND_NUMBER_PATTERN.fullmatch(values["name"])):
        values["name"], values["student_number"] = match.groups()
    warnings = []
    for name, value in values.items():
        if not value:
            label = name.replace("_", " ")
            hint = f'Write it after "{label.capitalize()}:", above the first question.'
            warnings.append(SheetWarning(label_lines.get(name, 1), "blank_field", f"no {label}", hint))
    return values["name"], values["student_number"], warnings


class Assignment:
    """The questions of a template. Each heading is one, except for the title and a heading that has subheadings."""

    def __init__(self, template: str) -> None:
        blocks = _split_blocks(template)
        self._template_blocks = {_normalize_whitespace(block.source) for block in blocks}
        self.questions: list[Question] = []
        heading_indices = [index for index, block in enumerate(blocks) if block.heading_level]
        for start, end in itertools.pairwise([*heading_indices, len(blocks)]):
            heading = blocks[start]
            is_title = start == 0 and heading.heading_level == 1 and not _parse_number(heading.title)
            has_subheading = end < len(blocks) and blocks[end].heading_level > heading.heading_level
            if not is_title and not has_subheading:
                prompt = "\n".join(block.source for block in blocks[start + 1 : end])
                self.questions.append(Question(heading.title, heading.heading_level, prompt))

    def parse_answers(self, markdown: str, runs: Sequence[tuple[int, str]] = ()) -> AnswerSheet:
        """Split `markdown`. A heading that matches no question stays in the answer that it follows.

        Args:
            markdown: The source of a hand-in.
            runs: The line and the directory of each single run that it shows, in page order.
        """
        blocks = _split_blocks(markdown)
        question_by_block = self._match_headings(blocks)
        first_index = min(question_by_block, default=len(blocks))
        answers: list[str | None] = [None] * len(self.questions)
        for start, end in itertools.pairwise([*sorted(question_by_block), len(blocks)]):
            answers[question_by_block[start]] = self._join_student_blocks(blocks[start + 1 : end])
        # In a clone, the template is the very file that is being filled in, so it also has the completed fields.
        field_blocks = [
            block for block in blocks[:first_index] if not self._is_template_block(block) or _has_only_fields(block)
        ]
        name, student_number, warnings = _read_identity(field_blocks)
        preamble = self._join_student_blocks([block for block in field_blocks if not _has_only_fields(block)])
        heading_lines = {question_index: blocks[index].line for index, question_index in question_by_block.items()}
        warnings += self._check_headings(blocks, heading_lines) + self._check_final_run(runs, heading_lines)
        return AnswerSheet(name, student_number, preamble, answers, warnings)

    def _is_template_block(self, block: Block) -> bool:
        return _normalize_whitespace(block.source) in self._template_blocks

    def _join_student_blocks(self, blocks: Sequence[Block]) -> str:
        return "\n".join(block.source for block in blocks if not self._is_template_block(block))

    def _check_headings(self, blocks: Sequence[Block], heading_lines: Mapping[int, int]) -> list[SheetWarning]:
        """Return a warning if a question's index is not in `heading_lines`, at the next heading of its level."""
        missing_indices = [index for index in range(len(self.questions)) if index not in heading_lines]
        if not missing_indices:
            return []
        previous_line = heading_lines.get(missing_indices[0] - 1, 1)
        level = self.questions[missing_indices[0]].heading_level
        lines = (block.line for block in blocks if block.heading_level == level and block.line > previous_line)
        titles = ", ".join(f'"{self.questions[index].title}"' for index in missing_indices)
        summary = f"it lacks {len(missing_indices)} of the {len(self.questions)} headings: {titles}"
        hint = "A question without its heading counts as blank. Write each heading as the template has it."
        return [SheetWarning(next(lines, previous_line), "missing_heading", summary, hint)]

    def _check_final_run(self, runs: Sequence[tuple[int, str]], heading_lines: Mapping[int, int]) -> list[SheetWarning]:
        """Return a warning unless the last of `runs` is the only run under the last question's heading."""
        start_line = heading_lines.get(len(self.questions) - 1)
        if not runs or start_line is None:
            return []
        final_line, final_directory = runs[-1]
        end_line = min((line for line in heading_lines.values() if line > start_line), default=final_line + 1)
        directories = {directory for line, directory in runs if start_line <= line < end_line}
        if directories == {final_directory}:
            return []
        if not directories:
            content = "no single run"
            hint = "Write ![](logs/RUN) under that heading, on a line of its own and without backticks."
        else:
            content = f"{len(directories)} runs" if len(directories) > 1 else "a run that is not the last"
            hint = "Move every other run above that heading."
        summary = f'"{self.questions[-1].title}" shows {content}, so the run on line {final_line} is marked'
        return [SheetWarning(start_line, "ambiguous_final_run", summary, hint)]

    def _match_headings(self, blocks: Sequence[Block]) -> dict[int, int]:
        """Return the question index for the index of each block that starts an answer.

        Titles are matched first. A question whose title is absent matches a heading with its number, unless that
        heading is deeper than the question's, as a numbered subheading is.
        """
        headings = {index: block for index, block in enumerate(blocks) if block.heading_level}
        question_by_block: dict[int, int] = {}
        for by_number in (False, True):
            make_key = _parse_number if by_number else _normalize_title
            for question_index, question in enumerate(self.questions):
                key = make_key(question.title)
                if not key or question_index in question_by_block.values():
                    continue
                for index, heading in headings.items():
                    is_too_deep = by_number and heading.heading_level > question.heading_level
                    if index not in question_by_block and not is_too_deep and make_key(heading.title) == key:
                        question_by_block[index] = question_index
                        break
        return question_by_block

    def list_blank_questions(self, sheet: AnswerSheet) -> list[str]:
        """Return the label of each question that has no answer in `sheet`."""
        return [question.label for question, answer in zip(self.questions, sheet.answers, strict=True) if not answer]
