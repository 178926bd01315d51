"""Tests of the viewer's sessions and event loop, and of the real window under Xvfb if that is installed."""

import os
import shutil
import subprocess
import time
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from support import ROOT, SHORT_RUN_EDITS

from polelab import Plant, StepReference, TestPlan, load_run
from polelab.lab import watch
from polelab.viewer.session import PUSH_N, PlaySession, WatchSession

pygame = pytest.importorskip("pygame")
SAMPLE_RUN = ROOT / "tests" / "data" / "format-1"
NO_DISPLAY_ENV = {"SDL_VIDEODRIVER": "dummy"}


def make_watch_session():
    return WatchSession(load_run(SAMPLE_RUN).policy, TestPlan().build_config(Plant()))


def test_watch_session_replays_test_episode_at_selected_speed():
    session = make_watch_session()
    for _ in range(50):
        session.advance_time(0.01)
    np.testing.assert_allclose(session.episode.states[:, 2], load_run(SAMPLE_RUN).test["theta"][:26], atol=1e-12)
    session.is_slow_motion = True
    session.advance_time(0.4)
    session.is_paused = True
    session.advance_time(9)
    assert session.episode.length == 30


def test_watch_session_applies_push_for_100_ms():
    baseline_session = make_watch_session()
    pushed_session = make_watch_session()
    pushed_session.handle_arrow_press(+1)
    baseline_session.step()
    pushed_session.step()
    x_dot_difference = pushed_session.episode.states[1, 1] - baseline_session.episode.states[1, 1]
    assert x_dot_difference == pytest.approx(0.02 * PUSH_N * 4 / 4.1, rel=1e-3)
    pushed_session.advance_time(0.08)
    assert pushed_session.remaining_push_steps == 0


def test_play_session_waits_for_key_and_scores_agent_from_same_start():
    session = PlaySession(load_run(SAMPLE_RUN).policy, TestPlan(steps=50).build_config(Plant()))
    session.advance_time(5)
    assert session.episode.length == 0
    session.handle_arrow_press(-1)
    for _ in range(2):
        session.set_held_direction(0)
        session.step()
    assert session.episode.actions.tolist() == [0, 1]  # a released key acts for one step; then actions alternate
    session.set_held_direction(+1)
    session.advance_time(60)
    assert session.finished_episodes[0].end == "angle"
    assert session.agent_scores == [50]


def test_show_window_stops_text_input_on_focus_and_exits_on_quit(monkeypatch):
    session = make_watch_session()
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")
    stop_text_input_steps = []
    monkeypatch.setattr(pygame.key, "stop_text_input", lambda: stop_text_input_steps.append(session.episode.length))
    events = iter([[], [pygame.event.Event(pygame.WINDOWFOCUSGAINED)], [pygame.event.Event(pygame.QUIT)]])
    monkeypatch.setattr(pygame.event, "get", lambda: next(events))
    watch.import_window().show_window(session, Plant(), "test")
    assert session.episode.length == 2
    assert not pygame.display.get_init()
    assert stop_text_input_steps == [1]


def test_gif_plays_in_real_time(tmp_path):
    watch.watch_run(load_run(SAMPLE_RUN), tmp_path / "a.gif", 1.0)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 25
        assert gif.info["duration"] == 40


def test_watch_without_display_suggests_gif_and_keeps_run(lab, capsys):
    with mock.patch.dict(os.environ, NO_DISPLAY_ENV):
        lab.edit_script(SHORT_RUN_EDITS, {"WATCH": True}).run_in_process()
    assert "watch --gif" in capsys.readouterr().out
    assert (lab.get_newest_run() / "report.html").exists()
    process = lab.run_command("play", env=NO_DISPLAY_ENV)
    assert process.returncode == 1
    assert "watch --gif" in process.stderr


@pytest.mark.skipif(not all(map(shutil.which, ("Xvfb", "xdotool"))), reason="needs Xvfb, xdotool")
def test_play_command_handles_key_events_under_xvfb(lab):
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "900x600x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        display_env = {"DISPLAY": f":{int(server.stdout.readline())}", "SDL_VIDEODRIVER": "x11"}

        def run_xdotool(*arguments):
            subprocess.run(["xdotool", *arguments], env={**os.environ, **display_env}, timeout=60, check=True)

        process = lab.start_python("-m", "polelab", "play", SAMPLE_RUN, env=display_env)
        try:
            run_xdotool("search", "--sync", "--onlyvisible", "--class", ".")
            time.sleep(1)
            run_xdotool("keydown", "Right", "sleep", "0.3", "key", *["n"] * 15, "keyup", "Right", "key", "Escape")
            stdout, _ = process.communicate(timeout=60)
        finally:
            process.kill()
            server.terminate()
    log = load_run(lab.get_newest_run()).test
    assert process.returncode == 0
    assert "you  agent" in stdout
    assert set(log["action"].dropna()) == {1}
    assert log["end"].iloc[-1] == "angle"


def test_frame_marks_reference_below_track():
    config = TestPlan(reference=StepReference(x_m=1.2, at_s=0.1)).build_config(Plant())
    session = WatchSession(load_run(SAMPLE_RUN).policy, config)
    window = watch.import_window()
    renderer = window.FrameRenderer(Plant(), pygame.Surface(window.WINDOW_SIZE))
    for expected_x_px in (300, 450):  # the track is 600 pixels for 4.8 m
        renderer.draw_frame(session)
        marker_pixels = [x for x in range(600) if renderer.surface.get_at((x, 322)) == pygame.Color("#d55e00")]
        assert np.mean(marker_pixels) == pytest.approx(expected_x_px, abs=1)
        session.advance_time(0.1)
