"""Hooks through which a comparison controls a script's `Run`."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from polelab.bootstrap.source_capture import recorder
from polelab.evaluation.metrics import Summary
from polelab.runs.history import TrainingHistory
from polelab.runs.metadata import RunMetadata
from polelab.runs.writer import ScriptSource, read_script


class RunHooks:
    """The default behavior, for a script that runs alone. A comparison's worker installs a subclass as `current`."""

    is_interactive = True  # False skips run.stress() and run.watch()
    saves_checkpoints = True

    def get_logs_directory(self, requested: Path) -> Path:
        """Return the parent of the run directory. `requested` is the one that the script named."""
        return requested

    def get_script(self, file: str | Path | None, lab_root: Path) -> ScriptSource:
        """Return the script source to save with the run: the one that `prepare` recorded, or else the file's."""
        return read_script(file, lab_root, recorder.scripts.get(Path(file).resolve()) if file else None)

    def get_modules(self) -> Mapping[str, bytes]:
        """Return the source of each user module imported so far, by its path from the lab's root."""
        return recorder.modules

    def on_compare(self) -> None:
        """Called when the script calls `compare()`."""

    def on_start(self, metadata: RunMetadata) -> None:
        """Called once `metadata` is known, before any training step."""

    def on_test(
        self, metadata: RunMetadata, history: TrainingHistory, summary: Summary, log: pd.DataFrame, directory: Path
    ) -> None:
        """Called after summary.json has been written to `directory`."""


current = RunHooks()
