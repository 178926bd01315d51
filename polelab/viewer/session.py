"""The window's state: episodes that advance in real time, with pushes or control from the keyboard."""

import math

from polelab.agents.policy import Observation, Policy
from polelab.evaluation.rollout import Episode, RolloutRunner
from polelab.plant.physics import SimulationConfig

PUSH_N = 12.0
PUSH_DURATION_S = 0.1
SLOW_MOTION_FACTOR = 0.25
RESTART_DELAY_S = 1.5


class KeyboardPolicy(Policy):
    """Applies the full force in `direction` (-1 is left, +1 is right). With 0, the mean force is zero."""

    kind = "keyboard"

    def __init__(self, force_levels: int) -> None:
        self.force_levels = force_levels
        self.direction = 0
        self._last_action = 0

    def act(self, state: Observation) -> int:
        """Return the action for `direction`. `state` is ignored."""
        if self.direction:
            self._last_action = self.force_levels - 1 if self.direction > 0 else 0
        else:  # the middle level; with an even count, alternate between the two middle levels
            was_left = 2 * self._last_action < self.force_levels
            self._last_action = self.force_levels // 2 if was_left else (self.force_levels - 1) // 2
        return self._last_action


class WatchSession:
    """Runs a policy in real time. Episode 1 has the same start state as the first test episode."""

    base_speed = 1.0  # simulated seconds per real second
    caption = ""

    def __init__(self, policy: Policy, config: SimulationConfig) -> None:
        self.policy = policy
        self.config = config
        self._runner = RolloutRunner(policy, use_jit=False)  # 50 steps per second need no JIT compilation
        self.is_paused = False
        self.is_slow_motion = False
        self.episode_number = 0
        self.reset()

    def reset(self) -> None:
        """Start the next episode."""
        self.simulation = self._runner.start_episode(self.config, self.episode_number)
        self._episode_config = self.simulation.config  # with this episode's sampled disturbance
        self.episode_number += 1
        self.remaining_push_steps = 0  # negative for a push to the left
        self._accumulated_s = 0.0  # simulated time that is due but not yet stepped
        self._time_since_end_s = 0.0

    @property
    def episode(self) -> Episode:
        """The current episode, up to the latest step."""
        return self.simulation.get_episode()

    @property
    def speed(self) -> float:
        """Simulated seconds per real second, including slow motion."""
        return self.base_speed * (SLOW_MOTION_FACTOR if self.is_slow_motion else 1)

    def handle_arrow_press(self, direction: int) -> None:
        """Handle an arrow key press by starting a push. `direction` is -1 for left, +1 for right."""
        self.remaining_push_steps = direction * max(1, round(PUSH_DURATION_S / self.config.time_step))

    def set_held_direction(self, direction: int) -> None:
        """Receive the direction of the arrow key that is down in this frame, or 0. Only PlaySession uses it."""

    def step(self) -> None:
        """Advance the simulation by one time step, unless the episode has ended."""
        if self.simulation.end:
            return
        config = self._episode_config
        if self.remaining_push_steps:
            step_index = self.simulation.length
            direction = int(math.copysign(1, self.remaining_push_steps))
            scheduled_push = config.push if config.push_from <= step_index < config.push_until else 0.0
            push = direction * PUSH_N + scheduled_push
            config = config._replace(push=push, push_from=step_index, push_until=step_index + 1)
            self.remaining_push_steps -= direction
        self.simulation.config = config
        self.simulation.advance(1)

    def advance_time(self, elapsed_s: float) -> None:
        """Run the steps that are due after `elapsed_s` of real time. Reset RESTART_DELAY_S after an episode ends."""
        if self.is_paused:
            return
        if self.simulation.end:
            self._time_since_end_s += elapsed_s
            if self._time_since_end_s > RESTART_DELAY_S:
                self.reset()
            return
        self._accumulated_s += elapsed_s * self.speed
        while self._accumulated_s > self.config.time_step * 0.999:
            self._accumulated_s -= self.config.time_step
            self.step()


class PlaySession(WatchSession):
    """Lets the user balance the pole. `agent`, if there is one, is scored from the same start states.

    Attributes:
        finished_episodes: The user's finished episodes.
        agent_scores: The agent's score for each of `finished_episodes`, or None without an agent.
    """

    base_speed = 0.15
    _has_pending_key_press = False

    def __init__(self, agent: Policy | None, config: SimulationConfig) -> None:
        self.agent = agent
        self.keyboard_policy = KeyboardPolicy(config.force_levels)
        self.finished_episodes: list[Episode] = []
        self.agent_scores: list[int | None] = []
        super().__init__(self.keyboard_policy, config)

    def reset(self) -> None:
        """Score the agent on the next episode. Then start that episode, paused until an arrow key is pressed."""
        self.agent_score = None
        if self.agent:
            agent_runner = RolloutRunner(self.agent, use_jit=False)
            self.agent_score = agent_runner.start_episode(self.config, self.episode_number).run_to_end().score
        super().reset()
        self.is_paused = True

    def handle_arrow_press(self, direction: int) -> None:
        """Handle an arrow key press: resume, and drive the cart in `direction`."""
        self.is_paused = False
        self.keyboard_policy.direction = direction
        self._has_pending_key_press = True

    def set_held_direction(self, direction: int) -> None:
        """Drive the cart in `direction`. A key that is released before the next step still acts for that step."""
        if direction or not self._has_pending_key_press:
            self.keyboard_policy.direction = direction

    def step(self) -> None:
        """Advance by one time step, and record the episode if it ends."""
        if self.simulation.end:
            return
        super().step()
        self._has_pending_key_press = False
        if self.simulation.end:
            self.finished_episodes.append(self.episode)
            self.agent_scores.append(self.agent_score)
