"""The `play` command: balance the pole with the keyboard, against a saved policy."""

from pathlib import Path

from polelab.bootstrap.paths import format_shell_path
from polelab.display import tables
from polelab.evaluation.evaluator import add_rewards
from polelab.evaluation.plan import TestPlan
from polelab.lab.run import Run
from polelab.lab.watch import import_window, warn_about_custom_env
from polelab.plant.parameters import Plant, StartAt, Starts
from polelab.runs.reader import SavedRun
from polelab.runs.settings import Settings
from polelab.viewer.session import PlaySession


def play_game(run: SavedRun | None, logs_directory: Path) -> None:
    """Open the game window, with the policy of `run` as the opponent if there is one.

    Finished games are saved under `logs_directory` as a run's test, so that `plot` can overlay them on the agent's.
    """
    if run:
        warn_about_custom_env(run)
    plant = run.plant if run else Plant()
    starts = StartAt(theta_deg=180) if plant.swings_freely else Starts()
    session = PlaySession(run.policy if run else None, TestPlan(starts=starts).build_config(plant))
    import_window().show_window(session, plant, "polelab: your turn")
    if not session.finished_episodes:
        print("No game was finished.")
        return
    rows = [["game", "you", "agent"]]
    for number, (episode, agent_score) in enumerate(
        zip(session.finished_episodes, session.agent_scores, strict=True), 1
    ):
        rows.append([str(number), str(episode.score), str(agent_score or "-")])
    print(tables.format_table(rows, left_aligned_columns=[]) + "\n")
    keyboard_run = Run(Settings(name="play", method="keyboard", plant=plant, total_steps=0), logs_directory)
    keyboard_run.save_settings()
    keyboard_run.save_log(
        keyboard_run.record_episodes(add_rewards(session.finished_episodes, keyboard_run.settings.reward))
    )
    print(f"Saved in {format_shell_path(keyboard_run.folder)}")
