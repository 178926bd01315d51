"""Describe a run by its edits: the diff from the handed-out script to the one that ran."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
lazy import difflib
lazy from importlib.util import decode_source

from polelab.bootstrap.paths import get_handout_directory

_CODE_PATTERN = re.compile(r"""(?:"[^"]*"|'[^']*'|[^#])*""")  # a line, up to its comment
_FILE_HEADER_PATTERN = re.compile(r"^--- (a/.*|/dev/null)\n\+\+\+ b/(.*?)\t?\n(?=@@)", re.MULTILINE)


def _decode_lines(source: bytes) -> list[str]:
    """Return the lines of Python `source`, without a byte order mark or line terminators."""
    return decode_source(source).removesuffix("\n").split("\n") if source else []


@functools.cache
def _read_handouts() -> dict[str, list[str]]:
    """Return the lines of each handed-out script, by its path from the lab's root."""
    directory = get_handout_directory()
    paths = [*directory.glob("Pole_cart.py"), *sorted(directory.glob("examples/[!.]*.py"))]
    return {path.relative_to(directory).as_posix(): _decode_lines(path.read_bytes()) for path in paths}


def find_closest_handout(lines: Sequence[str]) -> str | None:
    """Return the name of the handed-out script from which the fewest changed lines lead to `lines`.

    Return None if writing `lines` from scratch changes fewer.
    """
    nonblank_lines = set(filter(str.strip, lines))
    distances: dict[str | None, int] = {None: len(nonblank_lines)}
    for name, handout_lines in _read_handouts().items():
        distances[name] = len(nonblank_lines ^ set(filter(str.strip, handout_lines)))
    return min(distances, key=distances.__getitem__)


def format_diff(name: str, old_lines: Sequence[str], new_lines: Sequence[str], context_lines: int = 3) -> str:
    """Return the unified diff of the file `name`. If `old_lines` is empty, the diff creates the file."""
    label = f"{name}\t" if " " in name else name  # without the tab, `patch` ends the name at its first space
    old_label = f"a/{label}" if old_lines else "/dev/null"
    diff_lines = difflib.unified_diff(old_lines, new_lines, old_label, f"b/{label}", n=context_lines, lineterm="")
    return "".join(f"{line}\n" for line in diff_lines)


def compute_script_diff(script_name: str, source: bytes) -> str:
    """Return the unified diff to `source` from the handed-out script that it most resembles, or "" if it is unedited.

    The diff names that script, so it applies to a fresh lab. If `source` resembles none, the diff shows it whole,
    under `script_name`.
    """
    lines = _decode_lines(source)
    handout_name = find_closest_handout(lines)
    if handout_name is None:
        return format_diff(script_name, _read_handouts().get(script_name, []), lines, context_lines=len(lines))
    return format_diff(handout_name, _read_handouts()[handout_name], lines)


def compute_modules_diff(modules: Mapping[str, bytes]) -> str:
    """Return the unified diff that creates `modules`, which maps paths from the lab's root to sources."""
    return "".join(
        format_diff(name, _read_handouts().get(name, []), _decode_lines(modules[name])) for name in sorted(modules)
    )


def _extract_code(diff_lines: Sequence[str], marker: str) -> list[str]:
    """Return the non-empty code of the `diff_lines` that start with `marker`, without comments and indentation."""
    matches = (_CODE_PATTERN.match(line, 1) for line in diff_lines if line.startswith(marker))
    return [code for match in matches if match and (code := match[0].strip().removesuffix(","))]


def _describe_hunks(hunks: str) -> Iterator[str]:
    """Yield each line of code that `hunks` add, and each line that they remove without a replacement."""
    for is_changed, group in itertools.groupby(hunks.split("\n"), key=lambda line: line.startswith(("+", "-"))):
        if not is_changed:
            continue
        diff_lines = list(group)
        old_code = _extract_code(diff_lines, "-")
        new_code = _extract_code(diff_lines, "+")
        added = [code for code in new_code if code not in old_code]
        removed = [code for code in old_code if code not in new_code]
        yield from added
        for code in removed:
            if len(removed) > len(added) and not difflib.get_close_matches(code, added):
                yield f"removed {code}"
        if new_code and not added and not removed and _has_moved_code(diff_lines):
            yield f"moved {new_code[0]}"


def _has_moved_code(diff_lines: Sequence[str]) -> bool:
    """Return True if `diff_lines`, which remove and add the same code, change its order or indentation."""
    layouts: dict[str, list[tuple[int, list[str]]]] = {"-": [], "+": []}
    for line in diff_lines:
        if code := _extract_code([line], line[0]):
            indentation = len(line[1:]) - len(line[1:].lstrip())
            layouts[line[0]].append((indentation, code))
    return layouts["-"] != layouts["+"]


def list_edits(diff: str) -> list[str]:
    """Return one short description for each new file and each changed line of code in `diff`."""
    edits: list[str] = []
    _, *fields = _FILE_HEADER_PATTERN.split(diff)
    for old_label, name, hunks in itertools.batched(fields, 3, strict=True):
        edits += [f"new file {name}"] if old_label == "/dev/null" else _describe_hunks(hunks)
    return edits


def list_differences(old_source: str, new_source: str) -> list[str]:
    """Return the descriptions of `list_edits` for the changes from `old_source` to `new_source`."""
    return list_edits(format_diff("script", old_source.splitlines() or [""], new_source.splitlines()))


def join_edits(edits: Sequence[str], max_length: int) -> str:
    """Join as many of the non-empty list `edits` as fit in `max_length` characters, and count the others."""
    edits = sorted(edits, key=lambda edit: edit.startswith(("import ", "from ")))  # imports say least about an edit
    for count in range(min(len(edits), max_length), 0, -1):
        text = "; ".join(edits[:count])
        suffix = f"; and {len(edits) - count} more" if count < len(edits) else ""
        if len(text + suffix) <= max_length:
            return text + suffix
    return f"{text[: max_length - len(suffix) - 3]}...{suffix}"


def summarize_diff(diff: str, max_length: int = 160) -> str:
    """Return one line of at most `max_length` characters that names the edits in `diff`."""
    if edits := list_edits(diff):
        return join_edits(edits, max_length)
    return "only comments or layout" if diff else "no edits"
