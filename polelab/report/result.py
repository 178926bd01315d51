"""Read everything that a page shows about one run or one comparison from its directory."""

import re
from pathlib import Path

import pandas as pd

from polelab.agents.policy import get_method
from polelab.display import tables
from polelab.errors import LabError
from polelab.evaluation.user_metrics import describe_summary_extras
from polelab.file_io import retry_on_permission_error
from polelab.redaction import redact_paths
from polelab.report import assets
from polelab.report.assets import EmbeddedImage, build_replay_data, sort_failures_first
from polelab.report.settings_table import build_settings_rows, find_shared_settings
from polelab.runs.archives import read_with_limit
from polelab.runs.reader import SavedRun, list_variant_runs

MAX_CSV_BYTES = 5_000_000  # a larger file is listed as omitted instead of embedded
MAX_TEXT_BYTES = 1_000_000
MAX_TABLE_EPISODES = 100
NOTES_FILE_NAMES = ("notes.txt", "notes.txt.txt", "notes.md")  # Windows hides the extension, so users double it
CAPTIONS = frozendict(
    {  # in page order. The user's images follow the first one.
        "theta_t.png": "The pole's angle in the test, with close-ups.",
        "states.png": "The state in the test, and what the controller did.",
        "policy.png": "What the controller does at each angle and angular velocity, with the cart at "
        "rest at its target. In the test the cart moves, which shifts the boundary a little. With a "
        "memory, this is its choice at the start of an episode.",
        "training.png": "Learning. Training episodes explore, so they can be shorter than evaluation episodes. "
        "Mean Q is the discounted return that the agent predicts from the start states.",
        "bode_nyquist.png": "The frequency response of the linear loop, broken at the force.",
        "table_growth.png": "What finer buckets cost: the table's size, and the episodes needed.",
        "stress.png": "Robustness beside LQR, which is dashed. The region of attraction holds the "
        "starts from which the pole is saved. The last panel shows where the push changes sides.",
    }
)
_COMPARISON_CAPTION = (
    "Top: each seed's test, with the median as a line. Below, for each setting: the median "
    "evaluation score in training, in a band that holds the middle half of the seeds; and the test episode "
    "that is most like its row of the table. Each column has one scale."
)
_COMPARISON_CAPTION_BEFORE_FORMAT_3 = (
    "Top: evaluations during training. Middle: each seed's test, with the median as a line. "
    "Bottom: the first test episode of one seed of each setting."
)


def read_text(path: Path) -> str:
    """Return the text of a user's file. Raise LabError if it is not UTF-8, or exceeds MAX_TEXT_BYTES."""
    try:
        return read_with_limit(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise LabError(
            f"{path} is not UTF-8 text. Save it again, as UTF-8.", code="invalid_encoding", parameter="path", value=path
        ) from None


class ReportSection:
    """The data of one run or comparison, as result.html.jinja reads it.

    Attributes:
        settings: The content of settings.json.
        shared_settings: The same, without the entries that differ among a comparison's variants.
        summary: The content of summary.json.
        attachments: The files that the grader needs, by their path in run.zip.
        edits_diff: The content of edits.diff with paths redacted, or None if the run has none.
        csv_paths: The CSV files that are small enough to embed.
        table: The episode table of a run, or the median table of a comparison.
        table_note: Says how many episodes `table` lists, if it does not list all.
    """

    def __init__(self, directory: Path, log: pd.DataFrame | None = None) -> None:
        """Read `directory`. Without the test log `log`, the section has no replay."""
        self.directory = directory
        self.run = SavedRun(directory, directory.resolve().name)
        self.name = self.run.name
        self.settings = self.run.settings
        self.summary = self.run.summary
        self.method_title = get_method(self.settings["method"]).title
        self.shared_settings = find_shared_settings(self.settings)
        self.settings_rows = build_settings_rows(self.settings)
        self._paths = [path for path in sorted(directory.iterdir()) if path.is_file() and not path.name.startswith(".")]
        self.replay_data = None if log is None else build_replay_data(self.run, log)
        self.attachments = _read_grading_files(self.run)
        self.script = self.attachments.get(self.run.script_file, b"").decode("utf-8-sig", "replace")
        self.edits_diff = None if self.run.edits_diff is None else redact_paths(self.run.edits_diff)
        self.csv_paths = [path for path in self._paths if path.suffix.lower() == ".csv" and _is_embeddable_csv(path)]
        self.figures = self._embed_figures()

        self.table_note = ""
        if "compare" in self.settings:
            self.headlines = self.summary["verdict"]
            self.table = self.summary["table"]
            self._attach_variant_runs()
        else:
            episodes = self.run.episodes
            if len(episodes) > MAX_TABLE_EPISODES:
                self.table_note = f"{MAX_TABLE_EPISODES} of {len(episodes):,} episodes, failures first."
                episodes = sort_failures_first(episodes)[:MAX_TABLE_EPISODES]
            self.headlines = [tables.format_headline(self.summary), *describe_summary_extras(self.summary)]
            self.table = tables.build_episode_table(episodes, *self.run.conditions)

    @property
    def note_paragraphs(self) -> list[str]:
        """The paragraphs of the user's notes, with their indentation and line breaks, and with paths redacted."""
        text = "\n\n".join(read_text(path) for path in self._paths if path.name.lower() in NOTES_FILE_NAMES)
        paragraphs = re.split(r"\n\s*\n", "\n".join(redact_paths(text).splitlines()))
        return [paragraph.strip("\n").rstrip() for paragraph in paragraphs if paragraph.strip()]

    @property
    def variant_edits(self) -> dict[str, dict[str, object]]:
        """The script edits of each variant in a comparison's `table`, keyed by the first cell of its row."""
        edits_by_label = self.settings["compare"].get("changes", {})
        labels_by_cell = {row[0]: re.sub(r"^#\d+ ", "", row[0]) for row in self.table[1:]}
        return {cell: edits_by_label[label] for cell, label in labels_by_cell.items() if label in edits_by_label}

    @property
    def stress_table(self) -> tables.TextTable:
        """The content of stress.csv, or [] if the file does not exist."""
        path = self.directory / "stress.csv"
        if not path.is_file():
            return []
        return pd.read_csv(path, header=None, dtype=str).fillna("").to_numpy().tolist()

    @property
    def omitted_files(self) -> list[str]:
        """The names of the user's files that the page does not embed, and of CSV files over MAX_CSV_BYTES."""
        names = [*NOTES_FILE_NAMES, *self.attachments]
        names += [figure.name for figure in self.figures]
        names += [path.name for path in self.csv_paths]
        embedded_names = set(map(str.lower, names))
        size_note = f" (over {MAX_CSV_BYTES // 10**6} MB)"
        return [
            path.name + size_note if path.suffix.lower() == ".csv" else path.name
            for path in self._paths
            if path.name.lower() not in embedded_names
            and (path.suffix == ".csv" or not self.run.is_output_file(path.name))
        ]

    def _attach_variant_runs(self) -> None:
        """Add the grading files and the test log of each run that the comparison saved to `attachments`."""
        for variant_run in map(SavedRun, list_variant_runs(self.directory)):
            files = _read_grading_files(variant_run)
            log_path = self.directory / variant_run.name / "test.csv"
            if log_path.is_file() and _is_embeddable_csv(log_path):
                files[log_path.name] = retry_on_permission_error(log_path.read_bytes)
            self.attachments |= {f"{variant_run.name}/{name}": content for name, content in files.items()}

    def _embed_figures(self) -> list[EmbeddedImage]:
        """Return the directory's images in page order. A user's image has its file name as the caption."""
        captions = CAPTIONS
        if "compare" in self.settings:
            caption = _COMPARISON_CAPTION_BEFORE_FORMAT_3 if self.settings["format"] < 3 else _COMPARISON_CAPTION
            captions = frozendict({"comparison.png": caption})
        image_paths = list(filter(assets.is_image, self._paths))
        assets.validate_total_size(image_paths, f"The images in {self.directory}")
        sort_keys = {name: index for index, name in enumerate(captions)}
        figures = []
        for path in sorted(image_paths, key=lambda path: sort_keys.get(path.name, 0.5)):
            caption = captions.get(path.name, path.stem.replace("_", " "))
            split_rows = path.name in captions and path.stem in ("comparison", "stress")
            figures.append(assets.embed_image(path, caption, split_rows))
        return figures


def _is_embeddable_csv(path: Path) -> bool:
    return path.stat().st_size <= MAX_CSV_BYTES


def _read_grading_files(run: SavedRun) -> dict[str, bytes]:
    """Return the content of each file of `run` that the grader reads, by name. Paths in source code are redacted."""
    run_directory = Path(str(run.folder))
    files = {}
    source_names = run.script_file, "edits.diff", *run.module_files.values()
    for name in ("settings.json", "summary.json", "stress.json", run.policy_file, *source_names):
        path = run_directory / name
        if path.is_file():
            files[name] = retry_on_permission_error(path.read_bytes)
    for name in files.keys() & source_names:  # surrogateescape preserves all other bytes, whatever the encoding
        source = redact_paths(files[name].decode("utf-8", "surrogateescape"))
        files[name] = source.encode("utf-8", "surrogateescape")
    return files
