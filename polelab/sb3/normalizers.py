"""Detects user-defined wrappers that normalize observations with statistics from training.

It only reads the wrappers' attributes, and never calls user code.
"""

from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from polelab.sb3.env_inspection import NORMALIZERS, SUPPORTED_ENV_TYPES, list_all_layers

type WrapperArrays = dict[tuple[str, ...], np.ndarray]  # keyed by the wrapper's class name and the attribute path

_MAX_DEPTH = 3  # of attributes: wrapper.statistics.mean has depth 2
_MAX_SIZE = 1_000  # a longer array is a log, not one value per component of the observation
_MAX_RESET_CHANGE = 0.05  # as a fraction of the change during training


def copy_wrapper_arrays(vec_env: VecEnv) -> WrapperArrays:
    """Return a copy of the floating-point arrays that the user-defined wrappers of `vec_env` hold."""
    arrays: WrapperArrays = {}
    for layer in list_all_layers(vec_env):
        if type(layer) not in (*SUPPORTED_ENV_TYPES, *NORMALIZERS):
            arrays.update(_iter_arrays(vars(layer), (type(layer).__name__,)))
    return arrays


def _iter_arrays(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Yield (path, copy) for each array or list of floats in `value`, which may be a dict or an object."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f" and 1 < value.size <= _MAX_SIZE:
            yield path, value.astype(float)
    elif isinstance(value, list | tuple):
        if 1 < len(value) <= _MAX_SIZE and all(isinstance(item, float | np.floating) for item in value):
            yield path, np.array(value, float)
    elif len(path) <= _MAX_DEPTH and not isinstance(value, gym.Env | gym.Space | VecEnv):
        attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for name, item in attributes.items():
            yield from _iter_arrays(item, (*path, str(name)))


def find_wrappers_with_statistics(
    before_training: WrapperArrays, before_reset: WrapperArrays, after_reset: WrapperArrays
) -> frozenset[str]:
    """Return the class names of the wrappers with an array that training changed and that a reset preserves.

    A filter or a frame stack also holds arrays, but a reset overwrites those.
    """
    names = set()
    for path, trained in before_reset.items():
        initial = before_training.get(path, np.zeros_like(trained))
        if path in after_reset and initial.shape == trained.shape == after_reset[path].shape:
            with np.errstate(invalid="ignore"):  # a running minimum may start at infinity
                training_change = np.abs(trained - initial)
                reset_change = np.abs(after_reset[path] - trained)
            if training_change.any() and (reset_change <= _MAX_RESET_CHANGE * training_change).all():
                names.add(path[0])
    return frozenset(names)
