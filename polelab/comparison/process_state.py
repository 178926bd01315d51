"""Give each run in a worker the process state that a new process would have."""

import contextlib
import importlib
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

from polelab.comparison.isolation import UserModuleFinder
from polelab.comparison.job import Job
from polelab.runs import hooks
from polelab.runs.hooks import RunHooks

_STREAM_MODES = frozendict(stdin="r", stdout="w", stderr="w")  # in the order of their file descriptors


def patch_interop_setter() -> None:
    """Make torch.set_num_interop_threads() accept the current count again. torch allows one call per process.

    After a call with another count, LibrarySnapshot has the worker replaced.
    """
    original_setter = torch.set_num_interop_threads

    def set_num_interop_threads(count: int, /) -> None:
        if count != torch.get_num_interop_threads():
            original_setter(count)

    vars(torch)["set_num_interop_threads"] = set_num_interop_threads


def reset_streams(null_descriptor: int) -> None:
    """Open new standard streams on `null_descriptor`, because an earlier run may have wrapped or closed them."""
    for descriptor, (name, mode) in enumerate(_STREAM_MODES.items()):
        os.dup2(null_descriptor, descriptor)
        stream = os.fdopen(descriptor, mode, encoding="utf-8", errors="replace", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    """Set the environment `variables`, and delete those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


@contextlib.contextmanager
def _restore_logging() -> Iterator[None]:
    """On exit, remove the root logger's new handlers, and close the new file handlers of all loggers."""
    original_level = logging.root.level
    original_handlers = logging.root.handlers[:]
    try:
        yield
    finally:
        logging.root.setLevel(original_level)
        loggers: list[Any] = [logging.root, *logging.root.manager.loggerDict.values()]
        for logger in loggers:
            for handler in list(getattr(logger, "handlers", ())):  # a placeholder has none
                is_from_script = logger is logging.root or isinstance(handler, logging.FileHandler)
                if is_from_script and handler not in original_handlers:
                    logger.removeHandler(handler)
                    handler.close()


@contextlib.contextmanager
def isolate_process_state(
    main_module: ModuleType, job: Job, finder: UserModuleFinder, run_hooks: RunHooks
) -> Iterator[None]:
    """Set up the global state that a new process would have for `job`, and restore the original state on exit."""
    original_sys_attributes = {name: getattr(sys, name) for name in ("path", "argv", "excepthook", *_STREAM_MODES)}
    original_main_module = sys.modules["__main__"]
    original_directory = os.getcwd()
    original_environment = dict(os.environ)
    original_thread_count = torch.get_num_threads()
    original_hooks = hooks.current

    sys.path = [str(job.path.parent), *sys.path]
    sys.argv = [str(job.path), *job.start_state.arguments]
    sys.meta_path = [finder, *sys.meta_path]
    sys.modules["__main__"] = main_module
    hooks.current = run_hooks
    if os.path.isdir(job.start_state.working_directory):  # a cluster node may lack it
        os.chdir(job.start_state.working_directory)
    _update_environment(job.start_state.original_variables)
    importlib.invalidate_caches()
    for rng in (random, np.random, torch.default_generator):
        rng.seed()
    try:
        with warnings.catch_warnings(), _restore_logging():
            yield
    finally:
        vars(sys).update(original_sys_attributes)
        sys.meta_path = [entry for entry in sys.meta_path if entry is not finder]  # keep those that a library added
        sys.modules["__main__"] = original_main_module
        hooks.current = original_hooks
        finder.unload_modules()
        os.chdir(original_directory)
        _update_environment(dict.fromkeys(os.environ) | original_environment)
        torch.set_num_threads(original_thread_count)
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
