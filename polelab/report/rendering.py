"""Render a run, a comparison or a hand-in as one offline HTML page, with the files for grading embedded."""

import base64
import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from polelab.file_io import retry_on_permission_error, write_text
from polelab.plant.parameters import describe_parameter_differences
from polelab.report.assets import encode_data_uri
from polelab.report.result import ReportSection
from polelab.runs.archives import create_zip

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
STYLESHEET_NAMES = ("report.css", "hand_in.css")


@functools.cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["describe_parameter_differences"] = describe_parameter_differences
    return environment


def get_template_macros(template_name: str) -> Any:
    """Return the macros of a template, as attributes. Each returns an HTML fragment."""
    return _get_jinja_environment().get_template(template_name).module


def render_page(
    sections: Sequence[ReportSection], attachments: Mapping[str, bytes], title: str, **context: object
) -> str:
    """Return the HTML of a page.

    Args:
        sections: The runs and comparisons on the page.
        attachments: The content of the embedded run.zip, by file name. The grader reads it.
        title: The page's title.
        **context: Template variables. `text` is a hand-in's HTML; without it, the page reports `sections[0]`.
            `diagnostics` are a hand-in's notes. `downloads` maps file names to data URIs.
    """
    replay_script = (TEMPLATE_DIRECTORY / "replay.js").read_text()
    context["replay_script"] = replay_script if any(section.replay_data for section in sections) else ""
    context["replay_script_digest"] = base64.b64encode(hashlib.sha256(replay_script.encode()).digest()).decode()
    context["stylesheet"] = "".join((TEMPLATE_DIRECTORY / name).read_text() for name in STYLESHEET_NAMES)
    context["zip_uri"] = encode_data_uri("application/zip", create_zip(attachments))
    template = _get_jinja_environment().get_template("report.html.jinja")
    return template.render(sections=sections, title=title, **context)


def write_report(directory: Path, log: pd.DataFrame | None = None) -> ReportSection:
    """Write report.html in `directory`, and return its section. Without the test log `log`, it has no replay."""
    section = ReportSection(directory, log)
    downloads = {
        path.name: encode_data_uri("text/csv", retry_on_permission_error(path.read_bytes)) for path in section.csv_paths
    }
    title = section.settings["name"] or section.name
    write_text(directory / "report.html", render_page([section], section.attachments, title, downloads=downloads))
    return section
