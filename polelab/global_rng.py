"""Seeding, saving and restoring of the global random generators, which SB3 and user code sample from."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class RngStates(NamedTuple):
    """The state of each global generator."""

    python: Any
    numpy: Any
    torch: Any  # None where torch has not been imported


def capture_states() -> RngStates:
    """Return the current states of the global generators."""
    torch = sys.modules.get("torch")
    return RngStates(random.getstate(), np.random.get_state(), torch and torch.get_rng_state())


def restore_states(states: RngStates) -> None:
    """Set the global generators to `states`."""
    random.setstate(states.python)
    np.random.set_state(states.numpy)
    if states.torch is not None:
        sys.modules["torch"].set_rng_state(states.torch)


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is imported, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def fork_global_rng(seed: int = 0) -> Iterator[None]:
    """Seed the global generators for the block, and restore their previous states on exit."""
    saved_states = capture_states()
    seed_generators(seed)
    try:
        yield
    finally:
        restore_states(saved_states)
