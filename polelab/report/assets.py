"""Build the assets that a page embeds: images as data URIs, and the episode data for replay.js."""

import base64
import io
import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from polelab.errors import LabError
from polelab.evaluation.metrics import EpisodeMetrics
from polelab.evaluation.plan import TestPlan
from polelab.file_io import retry_on_permission_error
from polelab.plant.parameters import Plant
from polelab.redaction import redact_paths
from polelab.report.images import reencode_image, sanitize_svg
from polelab.runs.archives import read_with_limit
from polelab.runs.reader import MAX_JSON_BYTES, SavedRun
from polelab.runs.settings import Json
from polelab.runs.writer import CHECKPOINTS_FILE

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".heic", ".heif", ".webp", ".avif", ".bmp", ".gif", ".svg")
MAX_IMAGE_BYTES = 100_000_000  # the total for one run directory, or for one hand_in.md
MAX_REPLAY_EPISODES = 10
MAX_REPLAY_FRAMES = 3_000  # per episode
_PANEL_GAP_PX = 14  # a taller blank band separates two panels; a panel and its title are closer


class EmbeddedImage(NamedTuple):
    """An image file, ready for the `render_image` macro."""

    name: str
    caption: str
    sources: list[str]  # data URIs: the entire image, or its horizontal strips from top to bottom
    error: str = ""  # why the image cannot be shown; `sources` is then empty


def is_image(path: Path) -> bool:
    """Return True if `path` has a suffix in IMAGE_SUFFIXES."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def validate_total_size(paths: list[Path], description: str) -> None:
    """Raise LabError if the files in `paths` exceed MAX_IMAGE_BYTES. The message starts with `description`."""
    total_bytes = sum(path.stat().st_size for path in paths)
    if total_bytes > MAX_IMAGE_BYTES:
        raise LabError(
            f"{description} are over {MAX_IMAGE_BYTES // 10**6} MB. Remove some.",
            code="images_too_large",
            value=total_bytes,
        )


def encode_data_uri(media_type: str, content: bytes) -> str:
    """Return `content` as a base64 data URI."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def embed_image(path: Path, caption: str, split_rows: bool = False) -> EmbeddedImage:
    """Read the image at `path`. If it cannot be decoded, the result's `error` and `caption` give the reason.

    With `split_rows`, split it between its rows of panels, to allow page breaks.
    """
    content = retry_on_permission_error(path.read_bytes)
    try:
        image = sanitize_svg(content) if path.suffix.lower() == ".svg" else reencode_image(content)
    except LabError as error:
        reason = redact_paths(str(error))
        return EmbeddedImage(path.name, f"Left out, {path.name}: {reason}.", [], reason)
    parts = _split_into_strips(image.content) if split_rows and image.media_type == "image/png" else [image.content]
    return EmbeddedImage(path.name, caption, [encode_data_uri(image.media_type, part) for part in parts])


def _split_into_strips(png: bytes) -> list[bytes]:
    """Split a PNG in the middle of each blank band that is taller than _PANEL_GAP_PX."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    non_blank_rows = np.flatnonzero(np.asarray(image.convert("L")).min(axis=1) < 250).tolist()
    split_rows = [
        (upper + lower) // 2 for upper, lower in itertools.pairwise(non_blank_rows) if lower - upper > _PANEL_GAP_PX
    ]
    strips = []
    for top, bottom in itertools.pairwise([0, *split_rows, image.height]):
        buffer = io.BytesIO()
        image.crop((0, top, image.width, bottom)).save(buffer, "png")
        strips.append(buffer.getvalue())
    return strips


def sort_failures_first(episodes: list[EpisodeMetrics]) -> list[EpisodeMetrics]:
    """Return `episodes` with the failed ones first, and otherwise in their original order."""
    return sorted(episodes, key=lambda episode: not episode.failed)


def build_replay_data(run: SavedRun, log: pd.DataFrame) -> Json | None:
    """Return the JSON that replay.js reads, or None if the test log `log` lacks the episodes or the columns."""
    logs_by_episode = dict(list(log.groupby("episode")))
    episodes = [episode for episode in sort_failures_first(run.episodes) if episode.episode in logs_by_episode]
    if not episodes or not {"x", "action", "end"} <= set(log):
        return None
    plant, test_plan = run.conditions
    serialized_episodes = [
        _serialize_episode(logs_by_episode[episode.episode], episode, plant, test_plan)
        for episode in episodes[:MAX_REPLAY_EPISODES]
    ]
    notes = []
    if len(episodes) > MAX_REPLAY_EPISODES:
        notes.append(f"It has {MAX_REPLAY_EPISODES} of the test's {len(episodes):,} episodes, failures first.")
    if any(len(logs_by_episode[episode["number"]]) > MAX_REPLAY_FRAMES for episode in serialized_episodes):
        notes.append("A long episode skips rows, but keeps the peaks of theta and the push.")
    return {
        "episodes": serialized_episodes,
        "checkpoints": _serialize_checkpoints(run),
        "plant": vars(plant),
        "target": test_plan.target_x_m,
        "limits": notes,
    }


def _serialize_checkpoints(run: SavedRun) -> list[Json]:
    """Return the episodes in the run's CHECKPOINTS_FILE, or [] if it has none. Raise LabError if it is damaged."""
    path = run.folder / CHECKPOINTS_FILE
    if not path.is_file():
        return []
    plant, test_plan = run.conditions
    content = read_with_limit(path, MAX_JSON_BYTES)
    episodes = []
    try:
        best_steps = (run.summary.get("best_checkpoint") or {}).get("steps")
        for checkpoint in json.loads(content)["checkpoints"]:
            metrics = EpisodeMetrics.from_json(checkpoint["metrics"], plant.swings_freely)
            episode = _serialize_episode(pd.DataFrame(checkpoint["log"], dtype=float), metrics, plant, test_plan)
            steps = int(checkpoint["steps"])
            episodes.append({**episode, "steps": steps, "best": steps == best_steps})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LabError(
            f"{CHECKPOINTS_FILE} of {run.name} is damaged: {error!r}. Delete it for a replay of the test alone.",
            code="damaged_run_file",
        ) from None
    return episodes


def _serialize_episode(log: pd.DataFrame, episode: EpisodeMetrics, plant: Plant, test_plan: TestPlan) -> Json:
    disturbance = vars(test_plan.disturbance) | episode.drawn
    dt = plant.time_step_s
    push_start_step = round(disturbance["push_at_s"] / dt)
    push_step_count = round(disturbance["push_for_s"] / dt)
    push_start_s = round(push_start_step * dt, 5)
    push_end_s = round((push_start_step + push_step_count) * dt, 5)
    log = log.iloc[_downsample_rows(log, [push_start_s, push_end_s] if disturbance["push_n"] else [])]
    force = log["force"] if "force" in log else log["action"].map(dict(enumerate(plant.forces)))
    return {
        "number": episode.episode,
        "end": episode.outcome,
        "failed": episode.failed,
        "push": {"force": round(disturbance["push_n"], 2), "from": push_start_s, "until": push_end_s},
        "t": log["t"].round(5).tolist(),
        "x": log["x"].round(3).tolist(),
        "theta": np.degrees(log["theta"]).round(3).tolist(),
        "force": force.fillna(0).astype(float).round(3).tolist(),
        "reference": log["x_ref"].round(3).tolist() if "x_ref" in log else None,
    }


def _downsample_rows(log: pd.DataFrame, required_times_s: list[float]) -> list[int]:
    """Return the indices of about MAX_REPLAY_FRAMES rows at most.

    They are each bin's first row and extremes of theta, the rows at `required_times_s`, and the last row.
    """
    if len(log) <= MAX_REPLAY_FRAMES:
        return list(range(len(log)))
    theta = log["theta"].reset_index(drop=True)
    bin_size = math.ceil(3 * len(log) / MAX_REPLAY_FRAMES)
    bins = theta.groupby(theta.index // bin_size)
    last_index = len(log) - 1
    required_indices = np.minimum(np.searchsorted(log["t"], np.array(required_times_s) - 1e-9), last_index)
    return sorted({*range(0, last_index, bin_size), *bins.idxmin(), *bins.idxmax(), *required_indices, last_index})
