"""Convert the user's Markdown to safe HTML, and list each part that cannot be shown as it was written."""

import bisect
import html
import itertools
import re
import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markdown_it.token import Token
from markupsafe import Markup

from polelab.errors import LabError
from polelab.report.formulas import FormulaConverter, has_wide_symbols, is_wider_than_page
from polelab.report.html_tags import BLOCK_TAGS, VOID_TAGS, HtmlTag, sanitize_html
from polelab.report.markdown_syntax import EMBED_START_PATTERN, create_parser

MAX_TAG_DEPTH = 50  # for each tag name. The sanitizer's time grows with the square of the depth.
_TABLE_DELIMITER_PATTERN = re.compile(r"(?m)^ *\|? *:?-+:? *\|[-:| ]*$")
# A line of a display formula whose \[ and \] have lost their backslashes, as in text copied from a chatbot.
_BARE_BRACKET_PATTERN = re.compile(r"\[|\[ (?=.*\\[A-Za-z]).* \]")


class EmbedReference(NamedTuple):
    """One `![caption](path)` or `<img>` in the source. `line` counts from 1, and `caption` is sanitized HTML."""

    line: int
    caption: Markup
    path: str


class Formula(NamedTuple):
    """One formula in the source. `latex` has no delimiters, other than those of an environment."""

    line: int
    latex: str
    is_display: bool


class Diagnostic(NamedTuple):
    """A message about the source line `line`, which counts from 1. `code` identifies its type."""

    line: int
    code: str
    message: str


class MarkdownDocument:
    """A parsed Markdown source, or any part of one. It accepts all text, and never accesses a file or the network.

    Attributes:
        title: The text of the first level-1 heading, or "".
        embeds: Each run, image or script that the source names, in source order.
        formulas: Each formula, in source order.
        warnings: Each part that is not rendered as it was probably meant.
        errors: Each mistake that can hide an answer or a run. The affected text is rendered as it was typed.
    """

    def __init__(self, source: str) -> None:
        self.embeds: list[EmbedReference] = []
        self.formulas: list[Formula] = []
        self.warnings: list[Diagnostic] = []
        self.errors: list[Diagnostic] = []
        self._parser = create_parser()
        self._converter = FormulaConverter()
        # The sanitizer sees a placeholder for each formula and embed. The source cannot predict its prefix.
        self._placeholder_prefix = secrets.token_hex()
        self._formula_fragments: list[str] = []
        self._open_tag_lines: defaultdict[str, list[int]] = defaultdict(list)

        tokens = self._parser.parse(source if source.endswith("\n") else source + "\n")
        token_pairs = itertools.pairwise(tokens)
        self.title = next((token.content for previous, token in token_pairs if previous.tag == "h1"), "")
        _preserve_list_numbers(tokens)
        for token in tokens:
            if token.map:
                self._process_block(token, token.map[0] + 1, token.map[1] - token.map[0])
        for name, lines in self._open_tag_lines.items():
            for line in lines:
                self._add_warning(line, "unclosed_tag", f"<{name}> has no </{name}>, so it affects the text after it.")
        self.warnings = sorted(set(self.warnings))
        self.errors = sorted(set(self.errors))
        self._html = self._render_tokens(tokens)

    def render_html(self, embed_fragments: Sequence[str] | None = None) -> str:
        """Return the document as HTML.

        Args:
            embed_fragments: Trusted HTML for each element of `embeds`. By default, its caption and path as text.
        """
        if embed_fragments is None:
            embed_fragments = [f"{embed.caption} <code>[{html.escape(embed.path)}]</code>" for embed in self.embeds]
        return self._fill_placeholders(self._html, "embed", embed_fragments)

    def _render_tokens(self, tokens: list[Token]) -> str:
        markup = sanitize_html(self._parser.renderer.render(tokens, self._parser.options, {}))
        markup = markup.replace("<table", '<div class="wide"><table').replace("</table>", "</table></div>")
        return self._fill_placeholders(markup, "formula", self._formula_fragments)

    def _set_placeholder(self, token: Token, category: str, index: int) -> None:
        token.type = "text"
        token.content = f"{self._placeholder_prefix}-{category}-{index};"

    def _fill_placeholders(self, markup: str, category: str, fragments: Sequence[str]) -> str:
        return re.sub(rf"{self._placeholder_prefix}-{category}-(\d+);", lambda match: fragments[int(match[1])], markup)

    def _add_warning(self, line: int, code: str, message: str) -> None:
        self.warnings.append(Diagnostic(line, code, message))

    def _process_block(self, block: Token, line: int, line_count: int) -> None:
        """Check the block token `block`, which starts at `line`, and convert its inline tokens."""
        if block.type == "inline":
            self._process_inline(block, line)
        elif block.type == "code_block":
            self._check_indented_code(block.content, line)
        elif block.type == "fence":
            self._process_fence(block, line, line_count)
        elif extra_cells := block.meta.get("extra_cells"):
            message = f'this row has more cells than the first, so "{extra_cells}" is left out. For a bar, write \\|.'
            self._add_warning(line, "extra_cells", message)

    def _process_fence(self, block: Token, line: int, line_count: int) -> None:
        """Render a `math` fence as a formula, and any other as code with its whole info string as a label."""
        if block.content.count("\n") == line_count - 1:
            message = f"this code block has no end. Write {block.markup} on a line of its own after the code."
            self.errors.append(Diagnostic(line, "unclosed_code", message))
        if block.info.strip().casefold() == "math":
            block.meta["is_display"] = True
            self._process_formula(block, line)
            return
        label = f"<small>{html.escape(block.info.strip())}</small>" if block.info.strip() else ""
        block.type = "html_block"
        block.content = f"<pre>{label}<code>{html.escape(block.content)}</code></pre>\n"

    def _check_indented_code(self, code: str, first_line: int) -> None:
        for line, text in enumerate(code.split("\n"), first_line):
            if EMBED_START_PATTERN.search(text):
                message = "this line is indented, so its run or image would be shown as code. Remove the indentation."
                self.errors.append(Diagnostic(line, "indented_embed", message))
            elif "$" in text or "\\(" in text:
                self._add_warning(line, "indented_formula", "this line is indented, so it is shown as code.")

    def _process_inline(self, block: Token, first_line: int) -> None:
        newline_offsets = [match.start() for match in re.finditer("\n", block.content)]
        tokens = block.children or []
        lines = [first_line + bisect.bisect_left(newline_offsets, token.meta.get("offset", 0)) for token in tokens]
        self._check_bare_brackets(tokens, lines, first_line)
        for token, line in zip(tokens, lines, strict=True):
            self._process_token(token, line)
        for neighbors in itertools.pairwise(tokens):
            if any(token.meta.get("is_display") for token in neighbors):  # which starts a new line by itself
                for token in neighbors:
                    if token.type == "softbreak":
                        token.type = "text"
                        token.content = "\n"
        if delimiter_row := _TABLE_DELIMITER_PATTERN.search(block.content):
            line = first_line + bisect.bisect_left(newline_offsets, delimiter_row.start())
            message = "this table stays text. Give this row as many cells as the row above it."
            self._add_warning(line, "invalid_table", message)

    def _check_bare_brackets(self, tokens: list[Token], lines: list[int], first_line: int) -> None:
        """Warn of each line of text that matches _BARE_BRACKET_PATTERN. `lines` has the line of each of `tokens`."""
        break_indices = [index for index, token in enumerate(tokens) if token.type in ("softbreak", "hardbreak")]
        for start, end in itertools.pairwise([-1, *break_indices, len(tokens)]):
            text = "".join(token.content if token.type == "text" else "?" for token in tokens[start + 1 : end])
            if _BARE_BRACKET_PATTERN.fullmatch(text.strip()):
                message = "this [ stays text. If it starts a formula, write $$ in place of the [ and of the ]."
                self._add_warning(first_line if start < 0 else lines[start] + 1, "bare_bracket", message)

    def _process_token(self, token: Token, line: int, is_in_caption: bool = False) -> None:
        """Convert the inline token `token` in place to a type that the default renderer knows."""
        if token.type == "html_inline":
            self._process_tag(token, line)
        if token.type == "embed" and is_in_caption:
            self._add_warning(line, "invalid_embed", f"{token.content} is inside a caption, so it stays text.")
            token.type = "text"
            token.content = f"{token.info} {token.content}"
        elif token.type == "embed":
            self._process_embed(token, line)
        elif token.type == "formula":
            self._process_formula(token, line)
        elif token.type == "unmatched":
            self._process_unmatched(token, line)
        elif token.type == "text_special":  # an escape in a caption, which the core rule text_join does not reach
            token.type = "text"
        elif token.type == "link_open" and not str(token.attrs["href"]).startswith(("http:", "https:", "mailto:", "#")):
            target = self._parser.normalizeLinkText(str(token.attrs["href"]))
            message = f'the link to "{target}" carries no file. To show a file, write ![ in place of [.'
            self._add_warning(line, "file_link", message)

    def _process_tag(self, token: Token, line: int) -> None:
        """Make an <img> an embed, keep a layout tag, and make any other HTML text."""
        tag = HtmlTag(token.content)
        if tag.name == "img" and (path := tag.attributes.get("src")):
            token.type = "embed"
            token.content = path
            token.info = " ".join(filter(None, map(tag.attributes.get, ("alt", "title"))))
            token.children = [Token("text", "", 0, content=token.info)]
        elif not tag.is_layout or (not tag.is_end_tag and len(self._open_tag_lines[tag.name]) >= MAX_TAG_DEPTH):
            token.type = "text"
            if not tag.is_end_tag:
                name = f"<{tag.name}>" if tag.name else "the comment"
                self._add_warning(line, "unsupported_html", f"{name} is not supported as HTML, so it stays text.")
        else:
            token.meta["is_display"] = tag.name in BLOCK_TAGS or tag.name == "br"
            if tag.is_end_tag:
                del self._open_tag_lines[tag.name][-1:]
            elif tag.name not in VOID_TAGS:
                self._open_tag_lines[tag.name].append(line)

    def _process_embed(self, token: Token, line: int) -> None:
        for child in token.children or []:
            self._process_token(child, line, is_in_caption=True)
        caption = Markup(self._render_tokens([Token("inline", "", 0, children=token.children)]))
        self.embeds.append(EmbedReference(line, caption, token.content))
        token.meta["is_display"] = True
        self._set_placeholder(token, "embed", len(self.embeds) - 1)

    def _process_formula(self, token: Token, line: int) -> None:
        formula = Formula(line, token.content.strip(), token.meta["is_display"])
        try:
            markup = self._converter.convert_formula(token.content, formula.is_display)
        except LabError as error:
            class_name = "display-latex" if formula.is_display else "inline-latex"
            markup = f'<code class="{class_name}">{html.escape(formula.latex)}</code>'
            self._add_warning(line, "invalid_formula", f"a formula is not understood, so it stays text. {error}.")
        else:
            if not formula.is_display and has_wide_symbols(markup):
                message = (
                    f'"{formula.latex}" is shown as a formula. For a dollar sign, write \\$. '
                    "For Chinese in a formula, write \\text{...}."
                )
                self._add_warning(line, "text_in_formula", message)
            elif is_wider_than_page(markup):
                message = "this formula may be too wide to print. Split it into rows with \\\\."
                self._add_warning(line, "wide_formula", message)
        self.formulas.append(formula)
        self._formula_fragments.append(markup)
        self._set_placeholder(token, "formula", len(self.formulas) - 1)

    def _process_unmatched(self, token: Token, line: int) -> None:
        token.type = "text"
        if token.content == "$$":
            message = "this $$ has no partner. End the formula with $$ before the next blank line, heading or image."
            self.errors.append(Diagnostic(line, "unclosed_formula", message))
        elif token.content == "$":
            message = (
                "a $ stays text. A formula has no space just inside its two dollar signs, and no digit just after "
                "them. For a dollar sign, write \\$."
            )
            self._add_warning(line, "unmatched_dollar", message)
        elif token.content == "![":
            self._add_warning(line, "invalid_embed", "![ stays text. Write ![caption](path), on one line.")
        else:
            message = f"{token.content} has no end before the next blank line, heading or image, so it stays text."
            self._add_warning(line, "unclosed_formula", message)


def _preserve_list_numbers(tokens: list[Token]) -> None:
    """Give each list item the number that was typed. An item that repeats the previous number counts on from it."""
    previous_numbers: dict[int, str] = {}  # by nesting level
    for token in tokens:
        if token.type == "ordered_list_open":
            previous_numbers.pop(token.level + 1, None)
        elif token.type == "list_item_open" and token.info:
            if previous_numbers.get(token.level) != token.info:
                token.attrs["value"] = token.info
            previous_numbers[token.level] = token.info
