"""Render a session with pygame, in an interactive window or to a GIF file."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pygame
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from PIL import Image

from polelab.agents.policy import get_method
from polelab.errors import LabError
from polelab.file_io import write_atomically
from polelab.plant.parameters import Plant
from polelab.plant.physics import compute_action_force, compute_reference, subtract_reference
from polelab.plant.wrapper import write_plant
from polelab.viewer.session import PUSH_N, PlaySession, WatchSession

WINDOW_SIZE = 880, 560
CHART_DURATION_S = 8.0
FRAME_INTERVAL_S = 1 / 50
GIF_FRAME_INTERVAL_S = 1 / 25
_CART_VIEWPORT = pygame.Rect(0, 30, 600, 320)  # the region of Gymnasium's frame that contains the cart
_CHART_AREA = pygame.Rect(50, 18, 540, 84)  # relative to the top of the chart's label
_BLACK = "#1a1a1a"
_GRAY = "#666666"
_LIGHT_GRAY = "#dddddd"
_RED = "#b00020"
_BLUE = "#0072b2"
_GREEN = "#009e73"
_ORANGE = "#d55e00"
_KEY_HELP = frozendict(Space="pause", N="one step", S="slow motion", R="reset", Esc="close")
_ARROW_DIRECTIONS = frozendict({pygame.K_LEFT: -1, pygame.K_RIGHT: 1})


class FrameRenderer:
    """Draws the cart, the charts of theta and x, and the side panel on `surface`."""

    def __init__(self, plant: Plant, surface: pygame.Surface, show_key_help: bool = True) -> None:
        pygame.font.init()
        self.plant = plant
        self.surface = surface
        self._show_key_help = show_key_help
        self._env = CartPoleEnv(render_mode="rgb_array")
        write_plant(self._env, plant)
        self._viewport_offset_px = 0  # downward
        if plant.swings_freely:  # Gymnasium's frame ends 100 pixels below the cart
            self._viewport_offset_px = 50
            self._env.length = min(self._env.length, 0.15 * plant.x_limit_m)
        self._env_surface = pygame.Surface((600, 400))  # without one, the env would initialize the display
        self._env.screen = self._env_surface  # type: ignore[assignment]
        self._chart_sample_count = max(2, round(CHART_DURATION_S / plant.time_step_s))
        self._fonts = {size: pygame.font.Font(None, size) for size in (20, 24, 34)}

    def draw_frame(self, session: WatchSession) -> None:
        """Draw the current state of `session`."""
        states = session.episode.states
        self._env.state = states[-1]
        self._env.render()
        self.surface.fill("white")
        self.surface.blit(self._env_surface, (0, 0), _CART_VIEWPORT.move(0, self._viewport_offset_px))
        self._draw_forces(session)
        recent_states = states[-self._chart_sample_count :]
        theta_deg = np.degrees(recent_states[:, 2])
        self._draw_chart(330, "theta (deg)", theta_deg, self.plant.theta_range_deg, _BLUE)
        self._draw_chart(445, "x (m)", recent_states[:, 0], self.plant.x_limit_m, _GREEN)
        if session.config.reference_amplitude:
            steps = range(len(states) - len(recent_states), len(states))
            self._draw_reference(445, np.array([compute_reference(session.config, step) for step in steps]))
        self._draw_side_panel(session)
        self._draw_text(session.caption, 14, 42, _RED)
        self._draw_text(_format_status(session), 14, 10, _RED if session.simulation.end else _GRAY, 34)

    def _draw_text(self, text: str, x: int, y: int, color: str = _BLACK, font_size: int = 24) -> None:
        self.surface.blit(self._fonts[font_size].render(text, True, color), (x, y))

    def _draw_arrow(self, x: float, y: int, signed_length: float, color: str) -> None:
        """Draw a horizontal arrow from (x, y). `signed_length` ranges from -1 (full left) to 1 (full right)."""
        y -= self._viewport_offset_px
        head_x = x + 22 * signed_length
        tip_x = head_x + math.copysign(12, signed_length)
        pygame.draw.line(self.surface, color, (x, y), (head_x, y), 4)
        pygame.draw.polygon(self.surface, color, [(tip_x, y), (head_x, y - 7), (head_x, y + 7)])

    def _draw_forces(self, session: WatchSession) -> None:
        cart_x = 300 * (1 + session.episode.states[-1, 0] / self.plant.x_limit_m)
        force = _compute_last_force(session)
        if force:
            self._draw_arrow(cart_x, 300, force / self.plant.force_n, _BLUE)
        if session.remaining_push_steps:
            direction = int(math.copysign(1, session.remaining_push_steps))
            self._draw_arrow(cart_x - 62 * direction, 262, direction, _RED)

    def _draw_reference(self, chart_top: int, references: np.ndarray) -> None:
        """Draw `references` (m) in the chart of x, and the latest one as a marker below the track."""
        area = _CHART_AREA.move(0, chart_top)
        self._draw_text(f"reference: {references[-1]:+.2f}", area.left + 130, chart_top, _ORANGE, 20)
        self._draw_curve(area, references / self.plant.x_limit_m, _ORANGE, 1)
        x = 300 * (1 + references[-1] / self.plant.x_limit_m)
        y = 310 - self._viewport_offset_px
        pygame.draw.polygon(self.surface, _ORANGE, [(x, y), (x - 8, y + 14), (x + 8, y + 14)])

    def _draw_chart(self, top: int, label: str, values: np.ndarray, limit: float, color: str) -> None:
        """Draw a strip chart of `values`, from -`limit` to `limit`."""
        area = _CHART_AREA.move(0, top)
        self._draw_text(f"{label}: {values[-1]:+.2f}", area.left, top, color, 20)
        self._draw_text(f"last {CHART_DURATION_S:g} s", area.right - 52, top, _GRAY, 20)
        wraps_around = limit == 180  # at 180 degrees theta wraps, and the episode continues
        limit_color = _LIGHT_GRAY if wraps_around else _RED
        for y, value in ((area.top, limit), (area.centery, 0), (area.bottom, -limit)):
            pygame.draw.line(self.surface, limit_color if value else _LIGHT_GRAY, (area.left, y), (area.right, y))
            self._draw_text(f"{value:g}", 12, y - 6, _GRAY, 20)
        self._draw_curve(area, values / limit, color, 2, wraps_around)

    def _draw_curve(
        self, area: pygame.Rect, fractions: np.ndarray, color: str, width_px: int, wraps_around: bool = False
    ) -> None:
        """Draw one curve of a strip chart. `fractions` range from -1 at the bottom of `area` to 1 at its top."""
        x_pixels = area.left + np.arange(len(fractions)) * area.width / (self._chart_sample_count - 1)
        y_pixels = area.centery - np.clip(fractions, -1.1, 1.1) * area.height / 2
        points = np.column_stack([x_pixels, y_pixels])[:: max(1, self._chart_sample_count // area.width)]
        wrap_indices = np.flatnonzero(np.abs(np.diff(points[:, 1])) > area.height / 2) + 1
        for segment in np.split(points, wrap_indices if wraps_around else []):
            if len(segment) > 1:
                pygame.draw.lines(self.surface, color, False, segment.tolist(), width_px)

    def _draw_side_panel(self, session: WatchSession) -> None:
        episode = session.episode
        pygame.draw.rect(self.surface, "#f3f3f3", (604, 0, WINDOW_SIZE[0] - 604, WINDOW_SIZE[1]))
        force = _compute_last_force(session)
        action_text = f"{abs(force):.3g} N {'right' if force > 0 else 'left'}" if force else "no push"
        lines = [
            f"episode {session.episode_number}",
            f"t = {episode.length * self.plant.time_step_s:.2f} s, step {episode.length}",
            f"action: {action_text}",
            "",
        ]
        if isinstance(session, PlaySession):
            best_score = max(
                [episode.score, *(finished_episode.score for finished_episode in session.finished_episodes)]
            )
            agent_score = "no run yet" if session.agent_score is None else session.agent_score
            lines += [f"you: {episode.score} (best {best_score})", f"agent, same start: {agent_score}"]
            arrow_help = "push the cart"
        else:
            lines += _format_action_values(session)
            arrow_help = f"push ({PUSH_N:g} N)"
        lines += ["", f"speed: {session.speed:.0%} of real time"]
        for index, line in enumerate(lines):
            self._draw_text(line, 620, 16 + 28 * index)
        if self._show_key_help:
            for index, (key, description) in enumerate({"Left, Right": arrow_help, **_KEY_HELP}.items()):
                self._draw_text(key, 620, 385 + 27 * index)
                self._draw_text(description, 730, 385 + 27 * index, _GRAY)


def _compute_last_force(session: WatchSession) -> float:
    """Return the force of the latest action in N, or 0 before the first step."""
    episode = session.episode
    if not episode.length:
        return 0.0
    return compute_action_force(episode.config.force, episode.config.force_levels, int(episode.actions[-1]))


def _format_action_values(session: WatchSession) -> list[str]:
    """Return the values of full left, zero force and full right, for the observation of the latest action."""
    policy = session.policy
    if policy.is_stateful:
        return []
    episode = session.episode
    if episode.length:
        observations = session.simulation.runner.observation[None]
    else:
        observations = np.array([subtract_reference(episode.config, episode.states[0], 0)])
    values = policy.compute_values(observations)[0]
    value_name = "Q" if get_method(policy.kind).has_q else "preference"
    zero_force_action = {"no push": policy.force_levels // 2} if policy.force_levels % 2 else {}
    actions = {"left": 0, **zero_force_action, "right": -1}
    return [f"{value_name}({label}) = {values[action]:.3f}" for label, action in actions.items()]


def _format_status(session: WatchSession) -> str:
    episode = session.episode
    if session.simulation.end:
        return f"Ended after {episode.length} steps: {episode.end.description}"
    if session.is_paused and isinstance(session, PlaySession) and not episode.length:
        return "Press Left or Right to start"
    return "Paused" if session.is_paused else ""


def _open_display(title: str) -> pygame.Surface:
    try:
        pygame.display.init()
        if pygame.display.get_driver() not in ("dummy", "offscreen"):
            pygame.display.set_caption(title)
            return pygame.display.set_mode(WINDOW_SIZE)
    except pygame.error:
        pass
    raise LabError(
        "There is no display to open a window on. A GIF needs none: python -m polelab watch --gif pole.gif",
        code="no_display",
    )


def _handle_key_press(session: WatchSession, key: int) -> None:
    if key in _ARROW_DIRECTIONS:
        session.handle_arrow_press(_ARROW_DIRECTIONS[key])
    elif key == pygame.K_SPACE:
        session.is_paused = not session.is_paused
    elif key == pygame.K_n:
        session.is_paused = True
        session.step()
    elif key == pygame.K_s:
        session.is_slow_motion = not session.is_slow_motion
    elif key == pygame.K_r:
        session.reset()


def show_window(session: WatchSession, plant: Plant, title: str) -> float:
    """Run the event loop until the window is closed, and return the mean frames per second.

    Raises:
        LabError: There is no display.
    """
    try:
        renderer = FrameRenderer(plant, _open_display(title))
        start_time = frame_deadline = time.perf_counter()
        frame_count = 0
        while True:
            for event in pygame.event.get():
                key = event.key if event.type == pygame.KEYDOWN else None
                if event.type == pygame.QUIT or key == pygame.K_ESCAPE:
                    return frame_count / max(time.perf_counter() - start_time, FRAME_INTERVAL_S)
                if event.type == pygame.WINDOWFOCUSGAINED:
                    # A Chinese input method would capture the letter keys. Before focus, this call has no effect.
                    pygame.key.stop_text_input()
                if key is not None:
                    _handle_key_press(session, key)
            pressed_keys = pygame.key.get_pressed()
            session.set_held_direction(
                sum(direction for key, direction in _ARROW_DIRECTIONS.items() if pressed_keys[key])
            )
            session.advance_time(FRAME_INTERVAL_S)
            renderer.draw_frame(session)
            pygame.display.flip()
            frame_count += 1
            # After a stall, catch up by at most five frames.
            frame_deadline = max(frame_deadline + FRAME_INTERVAL_S, time.perf_counter() - 5 * FRAME_INTERVAL_S)
            time.sleep(max(0.0, frame_deadline - time.perf_counter()))
    finally:
        pygame.quit()


def _render_gif_frames(session: WatchSession, plant: Plant, max_duration_s: float) -> Iterator[Image.Image]:
    renderer = FrameRenderer(plant, pygame.Surface(WINDOW_SIZE), show_key_help=False)
    palette = None  # shared by all frames, which keeps the file small
    for _ in range(max(1, round(max_duration_s / GIF_FRAME_INTERVAL_S))):
        has_ended = bool(session.simulation.end)
        if not has_ended:
            session.advance_time(GIF_FRAME_INTERVAL_S)
        renderer.draw_frame(session)
        image = Image.frombytes("RGB", WINDOW_SIZE, pygame.image.tobytes(renderer.surface, "RGB"))
        palette = palette or image.quantize(64, Image.Quantize.FASTOCTREE)
        yield image.quantize(palette=palette, dither=Image.Dither.NONE)
        if has_ended:
            return


def write_gif(session: WatchSession, plant: Plant, path: Path, max_duration_s: float) -> None:
    """Write up to `max_duration_s` of the session's first episode to `path`. This needs no display.

    Raises:
        LabError: The suffix of `path` is not .gif.
    """
    if path.suffix.lower() != ".gif":
        raise LabError(f"{path.name}: the name must end in .gif.", code="invalid_suffix", parameter="path", value=path)
    frames = _render_gif_frames(session, plant, max_duration_s)
    first_frame = next(frames)
    with write_atomically(path) as temporary_path:
        first_frame.save(
            temporary_path, "gif", save_all=True, append_images=frames, duration=1000 * GIF_FRAME_INTERVAL_S, loop=0
        )
