"""Redaction of local directory paths, which often contain the user's name, from submitted reports."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from polelab.bootstrap.paths import find_lab_root

# The start of an absolute path or of a file URL. The lookbehind is ASCII because Chinese has no spaces between words.
# A diff marks a new file with /dev/null, which is kept.
_ROOT_PATTERN = re.compile(
    r"(?:file:/*(?=/)|(?<![A-Za-z0-9_./)\]]))(?:/?(?P<drive>[A-Za-z](?::|%3[Aa]))(?=[\\/])|(?=/(?!dev/null)[^/]))"
)
_COMPONENT_PATTERN = re.compile(r"(?P<name>(?:[^\\/\n]|\\(?=')){1,255}+)[\\/]+")
_SEPARATORS_PATTERN = re.compile(r"[\\/]*")
# A home directory of any computer. Its name may have a space only if a separator follows the name.
_ANY_HOME_PATTERN = re.compile(
    r"""(?:/mnt/[a-z])? [\\/]+ (?:Users|home) [\\/]+
    (?: [\w%.'-]+ (?:[ ][\w%.'-]+)? (?=[\\/]) | [A-Za-z0-9_%-]+ (?:['.][A-Za-z0-9]+)* | \w+ )""",
    re.VERBOSE | re.IGNORECASE,
)


def redact_paths(text: str) -> str:
    """Replace each absolute path of an existing directory or of a home directory in `text` with "...".

    A directory inside the lab is made relative to the lab root instead.
    """
    parts = []
    copied_end = 0
    for root in _ROOT_PATTERN.finditer(text):
        if root.start() < copied_end:
            continue
        directory, directory_end = _match_existing_directory(text, root)
        home_end = _match_home_directory(text, root.end())
        if home_end > directory_end:
            parts += [text[copied_end : root.start()], "..."]
            copied_end = _skip_separators(text, home_end)
            if copied_end > home_end:
                parts.append("/")
        elif directory:
            parts += [text[copied_end : root.start()], _format_directory(directory)]
            copied_end = directory_end
    return "".join(parts) + text[copied_end:]


def _skip_separators(text: str, start: int) -> int:
    separators = _SEPARATORS_PATTERN.match(text, start)
    return separators.end() if separators else start


def _match_existing_directory(text: str, root: re.Match[str]) -> tuple[Path | None, int]:
    """Return the deepest existing directory that `text` names from `root`, and its end offset; else None and 0."""
    directory = Path(unquote(root["drive"] or "") + "/")
    end = _skip_separators(text, root.end())
    while directory.is_absolute() and (component := _COMPONENT_PATTERN.match(text, end)):
        name = component["name"].replace("\\'", "'")  # as repr() writes an apostrophe
        child = next(filter(os.path.isdir, (directory / name, directory / unquote(name).lstrip("/\\"))), None)
        if child is None:
            break
        directory = child
        end = component.end()
    return (directory, end) if directory.name else (None, 0)


def _match_home_directory(text: str, start: int) -> int:
    """Return the end offset of the home directory that `text` names at `start`, after any drive; else 0."""
    names = Path(os.path.expanduser("~")).parts[1:]
    own_home = "".join(rf"[\\/]+(?:{re.escape(name)}|{re.escape(quote(name))})" for name in names)
    match = re.compile(own_home + r"(?![A-Za-z0-9_])", re.IGNORECASE).match(text, start) if names else None
    match = match or _ANY_HOME_PATTERN.match(text, start)
    return match.end() if match else 0


def _format_directory(directory: Path) -> str:
    lab_root = find_lab_root(directory / "file")
    if lab_root and directory.is_relative_to(lab_root):
        return "".join(f"{part}/" for part in directory.relative_to(lab_root).parts)
    return ".../"
