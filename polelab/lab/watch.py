"""Show a saved policy in the viewer window, or record it as a GIF."""

import os
from pathlib import Path
from types import ModuleType

from polelab.agents.policy import Policy
from polelab.bootstrap.cures import need
from polelab.bootstrap.paths import format_shell_path
from polelab.display import tables
from polelab.evaluation.plan import HOLD_STEPS
from polelab.runs.reader import SavedRun
from polelab.viewer.session import WatchSession
lazy from polelab.viewer import window


def import_window() -> ModuleType:
    """Import and return the viewer's window module. The import is lazy because nothing else needs pygame."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    need("pygame", "The window")
    return window


def warn_about_custom_env(run: SavedRun) -> None:
    """Print a note if `run` was trained in a custom env, which commands cannot reproduce."""
    if run.env_description and run.policy:
        note = (
            f"Note: {run.name} was trained with {run.env_description}. Commands run no code, so this "
            "shows its policy on the plain plant, without that."
        )
        print(tables.escape_control_characters(note))


def watch_run(run: SavedRun, gif: Path | None = None, seconds: float = 10.0, policy: Policy | None = None) -> None:
    """Simulate a policy with the plant and test conditions of `run`, for up to HOLD_STEPS steps per episode.

    Args:
        run: The saved run.
        gif: If set, write a GIF to this path instead of opening the window.
        seconds: The GIF's duration.
        policy: The policy to use instead of the saved one.
    """
    plant, test_plan = run.conditions
    warn_about_custom_env(run)
    session = WatchSession(policy or run.policy, test_plan.build_config(plant)._replace(max_steps=HOLD_STEPS))
    session.caption = "Not the env that it was trained in" if run.env_description else ""
    if gif:
        import_window().write_gif(session, plant, gif, seconds)
        print(f"Wrote {format_shell_path(gif)}")
    else:
        import_window().show_window(session, plant, f"polelab: {tables.escape_control_characters(run.name)}")
