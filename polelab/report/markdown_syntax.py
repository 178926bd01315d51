"""The hand-in's Markdown dialect, as a markdown-it parser: CommonMark with tables, and pandoc's rules for formulas.

Besides the standard tokens, the parser emits these inline ones:
    formula: `content` is the LaTeX, `markup` is the opening delimiter, and meta["is_display"] is a bool.
    embed: `content` is the path, `info` is the caption, and `children` are the caption's tokens.
    unmatched: `content` is an opening delimiter that has no valid end.
"""

import re
import unicodedata
from typing import Literal

from markdown_it import MarkdownIt, rules_block
from markdown_it.parser_inline import ParserInline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline.state_inline import Scanned, StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType
from mdit_py_plugins.dollarmath.index import math_inline_dollar

from polelab.report.formulas import MAX_FORMULA_LENGTH

MAX_FORMULA_LINES = 100
EMBED_START_PATTERN = re.compile(r"[!\uff01]\[|<img\s", re.IGNORECASE)

# CommonMark's image rule rejects spaces and backslashes in a path, and the full-width brackets of Chinese input.
# The caption and the path may each contain one level of brackets, which keeps the search linear.
_EMBED_PATTERN = re.compile(
    r"""[!\uff01]\[ (?P<caption> (?: [^\[\]\n] | \[ [^\[\]\n]*+ \] )*+ ) \] [ ]?
    [(\uff08] (?P<path> (?: [^()\uff08\uff09\n] | [(\uff08] [^()\uff08\uff09\n]*+ [)\uff09] )*+ ) [)\uff09]""",
    re.VERBOSE,
)
_OPENER_PATTERN = re.compile(r"\$\$|\\[(\[]|\\begin\{[A-Za-z]+\*?\}")
_CLOSERS = frozendict({"$$": "$$", r"\(": r"\)", r"\[": r"\]"})
# What block rules must skip in a line, since they run before the inline rules.
_SPAN_PATTERN = re.compile(
    r"""\\[\\$`] | (?P<code> (?<!`) `++ [^`\n]++ `++ )
    | \$\$ [^$\n]++ \$\$
    | (?! (?<=\d) \$\| ) \$ [^\s$)] [^$\n]*+ (?<=\S) \$ (?!\d)
    | \\\( (?: [^\\\n] | \\[^()\n] )*+ \\\)""",
    re.VERBOSE,
)
_HEADING_OR_FENCE_PATTERN = re.compile(r"#{1,6}\s|```|~~~")
_PIPE_MASK = "\0"  # markdown-it has already removed this character from the source
_DOLLAR_RULES = frozendict({"$": math_inline_dollar(allow_space=False), "$$": math_inline_dollar(allow_double=True)})


def create_parser() -> MarkdownIt:
    """Return a parser. Its caller must sanitize the `html_inline` tokens."""
    parser = MarkdownIt("commonmark", {"breaks": True})
    parser.inline = _InlineParser()
    parser.enable(["table", "strikethrough"])
    # A link definition would hide a bibliography entry, "[1]: Sutton". An HTML block would hide its Markdown.
    parser.disable(["reference", "html_block", "linkify"])
    parser.core.ruler.before("block", "normalize_markers", _normalize_markers)
    parser.core.ruler.before("block", "mask_pipes", _mask_pipes)
    parser.core.ruler.after("block", "unmask_pipes", _unmask_pipes)
    parser.block.ruler.at("table", _parse_table, {"alt": ["paragraph"]})
    parser.block.ruler.before("table", "limit_nesting", _limit_nesting)
    parser.block.ruler.before("lheading", "join_formula_lines", _join_formula_lines)
    parser.inline.ruler.before("escape", "dollar_formula", _parse_dollar_formula)
    parser.inline.ruler.before("escape", "backslash_formula", _parse_backslash_formula)
    parser.inline.ruler.at("image", _parse_embed)
    parser.inline.add_terminator_char("\uff01")
    return parser


class _InlineState(StateInline):
    def push(self, ttype: str, tag: str, nesting: Literal[-1, 0, 1]) -> Token:
        """Add a token, with its offset in the block's text as meta["offset"]."""
        token = super().push(ttype, tag, nesting)
        token.meta["offset"] = self.pos
        return token

    def scanDelims(self, start: int, canSplitWord: bool) -> Scanned:
        """Classify the run of emphasis markers at `start`, with exceptions for arithmetic and for Chinese."""
        scanned = super().scanDelims(start, canSplitWord)
        if self.src[start] != "*":
            return scanned
        end = start + scanned.length
        previous = self.src[start - 1] if start else " "
        following = self.src[end] if end < self.posMax else " "
        if _is_operator(previous, following, scanned.length):
            precedes_parenthesis = scanned.length == 2 and following == "("  # as in **DQN**(a deep Q-network)
            return Scanned(False, precedes_parenthesis, scanned.length)
        if _is_wide(previous) or _is_wide(following) or previous == ":":  # no space follows Chinese punctuation
            return Scanned(not following.isspace(), not previous.isspace(), scanned.length)
        return scanned


class _InlineParser(ParserInline):
    def parse(self, src: str, md: MarkdownIt, env: EnvType, tokens: list[Token]) -> list[Token]:
        """Tokenize `src` as the base class does, but with an _InlineState."""
        state = _InlineState(src, md, env, tokens)
        self.tokenize(state)
        for rule in self.ruler2.getRules(""):
            rule(state)
        return state.tokens


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in ("W", "F")


def _is_operator(previous: str, following: str, asterisk_count: int) -> bool:
    """Return True if asterisks between the characters `previous` and `following` are part of typed arithmetic."""
    if previous == "^":  # as in Q^*
        return True
    if asterisk_count == 1 and previous.isalpha() and following.isdigit():
        return True
    ends_operand = previous in ")]}|'" or (previous.isalnum() and not _is_wide(previous))
    starts_operand = following in "([{|" or (following.isalnum() and not _is_wide(following))
    is_signed_operand = previous in ")]" and following in "-+"  # after a letter, CommonMark cannot open there
    return asterisk_count <= 2 and ((ends_operand and starts_operand) or is_signed_operand)


def _normalize_markers(state: StateCore) -> None:
    """Accept a non-ASCII space after the marker of a heading or a list item."""
    state.src = re.sub(r"(?m)^(#+|[-*]|\d+\.)[\xa0\u3000]", r"\1 ", state.src)


def _mask_pipes(state: StateCore) -> None:
    """Hide the pipes in formulas and code spans from the table rule, which would split $|x|$ into cells."""

    def mask_span(span: re.Match[str]) -> str:
        return re.sub(r"(?<!\\)\|" if span["code"] else r"\|", _PIPE_MASK, span[0])

    state.src = _SPAN_PATTERN.sub(mask_span, state.src)


def _unmask_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content = token.content.replace(_PIPE_MASK, "|")
        token.info = token.info.replace(_PIPE_MASK, "|")


def _parse_table(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Run the table rule. Keep the cells that it drops from a long row in the row's meta["extra_cells"]."""
    first_index = len(state.tokens)
    if not rules_block.table(state, start_line, end_line, silent):
        return False
    tokens = state.tokens[first_index:]
    column_count = sum(token.type == "th_open" for token in tokens)
    for token in tokens:
        if token.type == "tr_open" and token.map:
            cells = escapedSplit(getLine(state, token.map[0]).strip().removeprefix("|"))
            token.meta["extra_cells"] = "|".join(cells[column_count:]).strip("| ").replace(_PIPE_MASK, "|")
    return True


def _limit_nesting(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a block as a paragraph just below the nesting limit, at which markdown-it drops the remaining text."""
    is_near_limit = state.level + 2 >= state.md.options.maxNesting  # a list and its item add two levels
    return is_near_limit and rules_block.paragraph(state, start_line, end_line, silent)


def _get_closer(opener: str) -> str:
    return _CLOSERS.get(opener) or opener.replace("begin", "end", 1)


def _join_formula_lines(state: StateBlock, start_line: int, end_line: int, _silent: bool) -> bool:
    """Keep each multi-line formula of the paragraph at `start_line` in that paragraph. Never consume a line.

    A formula's lines are marked as indented, so that one such as "=" or "+ x" cannot start a heading or a list.
    """
    terminators = state.md.block.ruler.getRules("paragraph")
    line = start_line
    text = getLine(state, line)
    while True:
        closing_line, remainder = _find_formula_end(state, text, line, end_line)
        if closing_line > line:
            for formula_line in range(line + 1, closing_line + 1):
                state.sCount[formula_line] = state.blkIndent + 4
            line = closing_line
            text = remainder
            continue
        line += 1
        if line >= end_line or state.isEmpty(line):
            return False
        text = getLine(state, line)
        is_heading_underline = not text.strip("=- ")
        if is_heading_underline or any(rule(state, line, end_line, True) for rule in terminators):
            return False


def _find_formula_end(state: StateBlock, text: str, line: int, end_line: int) -> tuple[int, str]:
    """Return the line that closes the formula that `text` leaves open, and the text after it; else `line` and ""."""
    closer = ""
    text = _SPAN_PATTERN.sub("", text)
    position = 0
    while position >= 0 and (opener := _OPENER_PATTERN.search(text, position)):
        closer = _get_closer(opener[0])
        position = text.find(closer, opener.end())
        if position >= 0:
            position += len(closer)
    if position < 0:
        for next_line in range(line + 1, min(end_line, line + MAX_FORMULA_LINES)):
            next_text = getLine(state, next_line)
            latex, found_closer, remainder = next_text.partition(closer)
            if not next_text or _HEADING_OR_FENCE_PATTERN.match(next_text) or EMBED_START_PATTERN.search(latex):
                break
            if found_closer:
                return next_line, remainder
    return line, ""


def _push_formula(state: StateInline, opener: str, latex: str) -> None:
    token = state.push("formula", "math", 0)
    token.markup = opener
    token.content = latex
    token.meta["is_display"] = opener not in ("$", r"\(")


def _consume_unmatched(state: StateInline, opener: str, silent: bool) -> bool:
    if not silent:
        state.push("unmatched", "", 0).content = opener
    state.pos += len(opener)
    return True


def _parse_dollar_formula(state: StateInline, silent: bool) -> bool:
    """Parse $...$ or $$...$$ with the dollarmath plugin, and correct its result to pandoc's rules.

    The plugin's `allow_digits=False` would also reject a digit before the formula, as in 12$^\\circ$.
    """
    start = state.pos
    if state.src[start] != "$":
        return False
    opener = "$$" if state.src.startswith("$$", start) else "$"
    end = state.pos if _DOLLAR_RULES[opener](state, True) else start
    state.pos = start
    latex = state.src[start + len(opener) : max(start, end - len(opener))]
    is_price = opener == "$" and (state.src[end : end + 1].isdigit() or latex.startswith(")"))
    if latex.strip() and end <= state.posMax and not is_price and not EMBED_START_PATTERN.search(latex):
        if not silent:
            _push_formula(state, opener, latex)
        state.pos = end
        return True
    following = state.src[start + 1 : start + 2]
    follows_number = state.src[start - 1 : start].isdigit() and following not in ("\\", "^", "_")
    if opener == "$" and (following.isdigit() or following == ")" or follows_number):
        return False  # a price, which is ordinary text
    return _consume_unmatched(state, opener, silent)


def _parse_backslash_formula(state: StateInline, silent: bool) -> bool:
    r"""Parse \(...\), \[...\] or \begin{name}...\end{name}."""
    opener = _OPENER_PATTERN.match(state.src, state.pos, state.posMax)
    if not opener:
        return False
    closer = _get_closer(opener[0])
    closer_start = state.src.find(closer, opener.end(), min(state.posMax, opener.end() + MAX_FORMULA_LENGTH))
    if closer_start < 0 or EMBED_START_PATTERN.search(state.src, opener.end(), closer_start):
        return _consume_unmatched(state, opener[0], silent)
    latex = state.src[opener.end() : closer_start]
    if not silent:
        _push_formula(state, opener[0], latex if opener[0] in _CLOSERS else opener[0] + latex + closer)
    state.pos = closer_start + len(closer)
    return True


def _parse_embed(state: StateInline, silent: bool) -> bool:
    """Parse `![caption](path "title")`. The optional title is appended to the caption."""
    if not state.src.startswith(("![", "\uff01["), state.pos):
        return False
    match = _EMBED_PATTERN.match(state.src, state.pos, state.posMax)
    if not match:
        return state.src[state.pos] == "!" and _consume_unmatched(state, "![", silent)
    if not silent:
        path = match["path"].strip()
        title = ""
        if path.endswith('"') and ' "' in path:
            path, _, title = path[:-1].rpartition(' "')
        token = state.push("embed", "", 0)
        token.info = f"{match['caption']} {title}".strip()
        token.content = path.strip("<>\"'\u201c\u201d ")
        token.children = state.md.inline.parse(token.info, state.md, state.env, [])
    state.pos = match.end()
    return True
