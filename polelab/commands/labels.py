"""Label the runs that a command receives."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from polelab.display import tables
from polelab.errors import LabError
from polelab.runs.edits import join_edits, list_edits
from polelab.runs.reader import SavedRun, is_comparison, list_variant_runs

MAX_EDITS_LABEL_LENGTH = 48


def name_paths(paths: Sequence[Path]) -> list[str]:
    """Return the last components of each of `paths`: as few as distinguish them all. These are easy to type."""
    path_parts = [path.resolve().parts for path in paths]
    distinct_count = len(set(path_parts))
    depth = 1
    while len({parts[-depth:] for parts in path_parts}) < distinct_count:
        depth += 1
    return ["/".join(parts[-depth:]) for parts in path_parts]


def _describe_runs(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the NAME of each run directory in `paths` or, if it has none, the edits that distinguish it."""
    descriptions = {}
    edits_by_path = {}
    for path in paths:
        with contextlib.suppress(LabError):  # a file, or a damaged run, which the command reports
            run = SavedRun(path)
            if run.settings.get("name"):
                descriptions[path] = str(run.settings["name"])
            if run.edits_diff is not None:
                edits_by_path[path] = list_edits(run.edits_diff)
    edit_counts = Counter(edit for edits in edits_by_path.values() for edit in set(edits))
    for path, edits in edits_by_path.items():
        own_edits = [edit for edit in edits if edit_counts[edit] < len(edits_by_path)]
        fallback = "no edits" if not edits else join_edits(edits, MAX_EDITS_LABEL_LENGTH)
        descriptions.setdefault(path, join_edits(own_edits, MAX_EDITS_LABEL_LENGTH) if own_edits else fallback)
    return descriptions


def label_paths(paths: Sequence[Path]) -> list[tuple[str, Path]]:
    """Return (label, path) pairs, with each comparison expanded to its saved runs.

    Among several paths, a run is labelled by its NAME or its edits, followed by its directory's name if
    another run has the same label. Any other path is labelled as `name_paths` names it.

    Raises:
        LabError: `paths` holds only comparisons without saved runs.
    """
    names = name_paths(paths)
    descriptions = _describe_runs([path for path in paths if not is_comparison(path)]) if len(paths) > 1 else {}
    labels = [descriptions.get(path, name) for path, name in zip(paths, names, strict=True)]
    labeled_paths = []
    for path, name, label in zip(paths, names, labels, strict=True):
        if not is_comparison(path):
            is_ambiguous = labels.count(label) > 1 and label != name
            labeled_paths.append((f"{label} ({name})" if is_ambiguous else label, path))
        elif run_paths := list_variant_runs(path):
            prefix = f"{name}: " if len(paths) > 1 else ""
            labeled_paths += [(prefix + SavedRun(run_path).settings["name"], run_path) for run_path in run_paths]
        else:
            print(tables.escape_control_characters(f"{name} is a comparison that kept no runs, so it is left out."))
    if not labeled_paths:
        raise LabError("There is no run here. Run the comparison's script again: it keeps some.", code="no_saved_runs")
    return labeled_paths
