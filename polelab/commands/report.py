"""`report hand_in.md`: render an assignment, with its runs and images, as one HTML page."""

import difflib
import html
import json
import re
from pathlib import Path
from urllib.parse import unquote
lazy from urllib.request import url2pathname

from polelab.bootstrap.cures import need
from polelab.bootstrap.paths import format_shell_path, get_original_path
from polelab.display.tables import escape_control_characters
from polelab.errors import LabError
from polelab.file_io import retry_on_permission_error, write_text
from polelab.lab.reporting import save_missing_figures
from polelab.redaction import redact_paths
from polelab.report import assets, rendering
from polelab.report.result import ReportSection, read_text
lazy from polelab.report.answers import AnswerSheet, Assignment
lazy from polelab.report.markdown import Diagnostic, EmbedReference, MarkdownDocument

MAX_EMBEDS = 200
MAX_URL_LENGTH = 200  # in a message. A data URL holds an entire image.
_INSTRUCTIONS_MARKER = "delete this paragraph"


def write_hand_in(source: Path) -> None:
    """Render the Markdown file `source` to an .html file beside it, and print what was included.

    Raises:
        LabError: An embed is missing or unreadable, a mistake would hide an answer, or the embeds exceed a limit.
    """
    for package in ("markdown_it", "mdit_py_plugins", "math_core", "nh3"):
        need(package, "A hand-in")
    source_text = read_text(source)
    redacted_text = redact_paths(source_text)
    document = MarkdownDocument(redacted_text)
    if len(document.embeds) > MAX_EMBEDS:
        raise LabError(
            f"{source.name} shows over {MAX_EMBEDS} runs and images. Remove some.",
            code="too_many_embeds",
            value=len(document.embeds),
        )
    unredacted_document = document if redacted_text == source_text else MarkdownDocument(source_text)
    paths, errors = _resolve_embeds(source.parent, unredacted_document.embeds)
    _raise_errors(source, document.errors + errors)
    assets.validate_total_size([path for path in paths if path and path.is_file()], "The images")

    content = _EmbeddedContent()
    for embed, path in zip(document.embeds, paths, strict=True):
        content.add_embed(embed, path)
    _raise_errors(source, content.errors)
    sheet = _load_assignment().parse_answers(redacted_text, content.runs)
    sheet_warnings = [Diagnostic(line, code, f"{summary}. {hint}") for line, code, summary, hint in sheet.warnings]
    diagnostics = sorted([*document.warnings, *content.warnings, *sheet_warnings, *_check_instructions(redacted_text)])
    attachments = content.attachments | {
        "hand_in.md": redacted_text.encode(),
        "hand_in.json": json.dumps({"embeds": content.index_entries}, indent=1).encode(),
    }
    page = rendering.render_page(
        list(content.sections.values()),
        attachments,
        document.title or source.stem,
        text=document.render_html(content.fragments),
        diagnostics=diagnostics,
        source_name=source.name,
    )
    output_path = source.with_suffix(".html")
    write_text(output_path, page)

    for message in content.messages:
        print(escape_control_characters(message))
    for diagnostic in diagnostics:
        label = "Left out" if diagnostic.code == "omitted_file" else "Note"
        print(escape_control_characters(f"{label}, line {diagnostic.line}: {diagnostic.message}"))
    _print_marking_summary(sheet, content.runs)
    size_mb = output_path.stat().st_size / 1e6
    print(f"Wrote {format_shell_path(output_path)} ({size_mb:.1f} MB). Open it, and then hand it in.")


def _load_assignment() -> Assignment:
    """Return the questions of the handed-out template. There are none if a clone's hand_in.md was renamed."""
    template_path = get_original_path("hand_in.md")
    return Assignment(read_text(template_path) if template_path.is_file() else "")


def _print_marking_summary(sheet: AnswerSheet, runs: list[tuple[int, str]]) -> None:
    """Print the name, the student number and the final run that `evaluate --students` will read."""
    identity = f"Name: {sheet.name or '(none)'}. Student number: {sheet.student_number or '(none)'}."
    print(escape_control_characters(identity))
    if runs:
        line, zip_directory = runs[-1]
        print(escape_control_characters(f"Final run, which is marked: {zip_directory.partition('-')[2]}, line {line}."))
    else:
        print("It shows no single run yet, so it has no final run to mark. Add a line: ![](logs/RUN)")


class _EmbeddedContent:
    """Collects what the embeds of a hand-in add to its page, its run.zip and the terminal.

    Attributes:
        fragments: The HTML of each embed.
        index_entries: The entry of each embed in hand_in.json.
        sections: The runs and comparisons, by directory, in the order of the appendix.
        runs: The line of each embed of a single run, and its directory in run.zip.
        attachments: Their files, by path in run.zip.
        messages: A line for each included embed.
    """

    def __init__(self) -> None:
        self.fragments: list[str] = []
        self.index_entries: list[dict[str, object]] = []
        self.sections: dict[Path, ReportSection] = {}
        self.runs: list[tuple[int, str]] = []
        self.attachments: dict[str, bytes] = {}
        self.messages: list[str] = []
        self.warnings: list[Diagnostic] = []
        self.errors: list[Diagnostic] = []

    def add_embed(self, embed: EmbedReference, path: Path | None) -> None:
        """Add `embed`, which names the file or directory `path`, or a URL if `path` is None."""
        if path is None:
            self._add_url(embed)
        elif path.is_dir():
            self._add_section(embed, path)
        elif assets.is_image(path):
            self._add_image(embed, path)
        else:
            self._add_script(embed, path)

    def _add_fragment(self, embed: EmbedReference, fragment: str, embed_type: str, directory: str | None) -> None:
        self.fragments.append(fragment)
        self.index_entries.append({"line": embed.line, "type": embed_type, "directory": directory})

    def _add_url(self, embed: EmbedReference) -> None:
        url = embed.path[:MAX_URL_LENGTH]
        self._add_fragment(embed, f"<p>{embed.caption} <code>[{html.escape(url)}: left out]</code></p>", "url", None)
        message = f"{url} is not a file on this computer. Save it as one."
        self.warnings.append(Diagnostic(embed.line, "omitted_file", message))

    def _add_image(self, embed: EmbedReference, path: Path) -> None:
        image = assets.embed_image(path, embed.caption)
        if image.error:
            self.errors.append(Diagnostic(embed.line, "invalid_image", f"{path.name}: {image.error}."))
        figure = rendering.get_template_macros("common.html.jinja").render_image(image)
        self._add_fragment(embed, f'<div class="user-image">{figure}</div>', "image", None)
        self.messages.append(f"Included, line {embed.line}: {path.name}, a picture")

    def _add_script(self, embed: EmbedReference, path: Path) -> None:
        try:
            code = html.escape(redact_paths(read_text(path)))
        except LabError as error:
            self.errors.append(Diagnostic(embed.line, "invalid_embed", str(error)))
            return
        caption = f"<figcaption><code>{html.escape(path.name)}</code> {embed.caption}</figcaption>"
        self._add_fragment(embed, f'<figure class="script">{caption}<pre>{code}</pre></figure>', "script", None)
        self.messages.append(f"Included, line {embed.line}: {path.name}, a script")

    def _add_section(self, embed: EmbedReference, directory: Path) -> None:
        is_new = directory not in self.sections
        if is_new:
            self.sections[directory] = ReportSection(directory, save_missing_figures(directory))
        section = self.sections[directory]
        number = list(self.sections).index(directory) + 1
        zip_directory = f"A{number}-{section.name}"
        fragment = rendering.get_template_macros("result.html.jinja").render_section(section, number, embed.caption)
        self._add_fragment(embed, fragment, "comparison" if "compare" in section.settings else "run", zip_directory)
        if "compare" not in section.settings:
            self.runs.append((embed.line, zip_directory))
        self.messages.append(f"Included, line {embed.line}: {directory.name}, {_describe_section(section)}")
        if not is_new:
            return
        csv_files = {path.name: retry_on_permission_error(path.read_bytes) for path in section.csv_paths}
        for name, content in (section.attachments | csv_files).items():
            self.attachments[f"{zip_directory}/{name}"] = content
        omissions = [f"{name} is not included." for name in section.omitted_files]
        omissions += [f"{figure.name}: {figure.error}." for figure in section.figures if figure.error]
        self.warnings += [Diagnostic(embed.line, "omitted_file", f"in {section.name}, {text}") for text in omissions]


def _describe_section(section: ReportSection) -> str:
    run_count = sum(name.endswith("/settings.json") for name in section.attachments)
    return f"a comparison, with {run_count} of its runs" if "compare" in section.settings else "a run"


def _check_instructions(source_text: str) -> list[Diagnostic]:
    """Return a warning if `source_text` still has the template's instructions."""
    message = "the template's instructions are still here. Delete that paragraph."
    return [
        Diagnostic(line, "template_instructions", message)
        for line, text in enumerate(re.split(r"\r\n?|\n", source_text), 1)
        if _INSTRUCTIONS_MARKER in text
    ]


def _raise_errors(source: Path, errors: list[Diagnostic]) -> None:
    """Raise one LabError that lists all of `errors` by line, unless there are none."""
    if errors:
        errors = sorted(errors)
        messages = [escape_control_characters(f"{source.name}, line {line}: {message}") for line, _, message in errors]
        raise LabError("\n".join(messages), code=errors[0].code, line=errors[0].line)


def _resolve_embeds(directory: Path, embeds: list[EmbedReference]) -> tuple[list[Path | None], list[Diagnostic]]:
    """Return the path of each valid embed, or None for a URL, and an error for each invalid embed."""
    paths = []
    errors = []
    for embed in embeds:
        try:
            paths.append(_resolve_embed(directory, embed.path))
        except LabError as error:
            errors.append(Diagnostic(embed.line, "invalid_embed", str(error)))
    return paths, errors


def _resolve_embed(directory: Path, target: str) -> Path | None:
    """Return the run directory or the file that `target` names, relative to `directory`. Return None for a URL."""
    if target.startswith("file:///"):
        target = url2pathname(target.removeprefix("file:"))
    elif re.match(r"\w\w+:|//", target):
        return None
    target = target.replace("\\", "/")
    path = directory / (target if (directory / target).exists() else unquote(target))
    if not target or not path.exists():
        raise LabError(
            f"there is no {target or 'path in the brackets'}. {_suggest_paths(directory, target)}",
            code="missing_file",
            value=target,
        )
    path = path.parent if path.name == "report.html" else path
    if (path / "summary.json").is_file() or (path.is_file() and _is_embeddable_file(path)):
        return path.resolve()
    if (path / "settings.json").is_file():
        raise LabError(
            f"{target} was stopped before its results. Run its script again.", code="untested_run", value=target
        )
    raise LabError(
        f"{target} is not a run, a comparison, a .py file or an image ({', '.join(assets.IMAGE_SUFFIXES)}).",
        code="unsupported_embed",
        value=target,
    )


def _is_embeddable_file(path: Path) -> bool:
    return assets.is_image(path) or path.suffix.lower() == ".py"


def _suggest_paths(directory: Path, target: str) -> str:
    """Return a hint that lists the runs and files with names closest to `target`, or else the newest runs."""
    run_directories = sorted((path.parent for path in directory.glob("logs/*/summary.json")), reverse=True)
    files = filter(_is_embeddable_file, {*directory.glob("*"), *(directory / target).parent.glob("*")})
    candidates = [
        path.relative_to(directory).as_posix() for path in (*run_directories, *files) if path.is_relative_to(directory)
    ]
    if matches := difflib.get_close_matches(target, candidates, 3, 0.5):
        return f"Near names: {', '.join(matches)}"
    return f"The newest runs: {', '.join(candidates[: min(3, len(run_directories))]) or 'none'}"
