"""Isolate the runs in a worker process: reimport user modules for each run, and detect patched libraries."""

import importlib.util
import linecache
import sys
import weakref
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import numpy as np
import torch

from polelab.user_code import is_user_file

# A patch to any other library is detected only if it references user code: see has_referenced_modules().
_WATCHED_PACKAGES = ("gymnasium", "stable_baselines3", "polelab", "torch.nn", "torch.optim", "math", "random")
_WATCHED_MODULES = ("builtins", "time", "numpy", "numpy.linalg", "numpy.random", "torch")  # without their submodules
_PACKAGES_WITH_CACHES = ("polelab.jit", "polelab.comparison", "polelab.fastdqn.kernels.struct_pointer")


class _SnapshotLoader(SourceFileLoader):
    """Compiles `source` instead of the current content of the file."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self.source = source

    def get_code(self, fullname: str | None) -> CodeType:
        lines = importlib.util.decode_source(self.source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self.source), None, lines, self.path  # for tracebacks
        return compile(self.source, self.path, "exec", dont_inherit=True)


class UserModuleFinder:
    """A `sys.meta_path` finder that loads user modules from source snapshots.

    Attributes:
        cached_sources: By file path, the sources that earlier runs read. They take precedence over the files.
        loaded_sources: By file path, the sources of the modules that this finder found.
    """

    def __init__(self, cached_sources: dict[str, bytes]) -> None:
        self.cached_sources = cached_sources
        self.loaded_sources: dict[str, bytes] = {}
        self._module_names: list[str] = []
        self._loaders = weakref.WeakSet[_SnapshotLoader]()

    def create_loader(self, name: str, path: str, source: bytes) -> _SnapshotLoader:
        """Return a loader for `source`, and track it for has_referenced_modules()."""
        loader = _SnapshotLoader(name, path, source)
        self._loaders.add(loader)
        return loader

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of the user module `name`, or None to leave the import to the other finders."""
        package = name.partition(".")[0]
        if name in sys.builtin_module_names or (name != package and package not in self._module_names):
            return None
        spec = PathFinder.find_spec(name, path)
        if not spec:
            return None
        file = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if name == package and not is_user_file(package, file):
            return None
        if type(spec.loader) is SourceFileLoader:
            source = self.cached_sources[file] if file in self.cached_sources else spec.loader.get_data(file)
            source = self.loaded_sources.setdefault(file, source)
            spec.loader = self.create_loader(name, file, source)
        elif spec.origin:  # an extension module cannot be imported twice
            return None
        self._module_names.append(name)
        return spec

    def unload_modules(self) -> None:
        """Remove the modules that this finder loaded from `sys.modules`."""
        for name in self._module_names:
            sys.modules.pop(name, None)

    def has_referenced_modules(self) -> bool:
        """Return True if a user module is still referenced, for example by a monkey patch.

        Call `gc.collect()` first. A function references its module's globals, and those reference the loader.
        """
        return bool(self._loaders)


class LibrarySnapshot:
    """The globals of the watched packages, and the classes, functions and objects reachable from them."""

    def __init__(self) -> None:
        self._global_flags = _get_global_flags()
        self._containers: list[tuple[Any, dict[Any, Any]]] = []  # each with a copy of its bindings
        self._functions: list[tuple[FunctionType, CodeType, object, object]] = []  # each with its code and defaults
        pending: list[Any] = [vars(module) for name, module in list(sys.modules.items()) if _is_watched_module(name)]
        for name in _WATCHED_MODULES:
            namespace = vars(sys.modules[name])
            self._containers.append((namespace, _copy_bindings(namespace)))
        visited_ids = set()
        while pending:
            value = pending.pop()
            if id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            if isinstance(value, FunctionType):
                self._functions.append((value, value.__code__, value.__defaults__, value.__kwdefaults__))
                pending += [value.__kwdefaults__, *(value.__defaults__ or ()), getattr(value, "__wrapped__", None)]
                continue
            if isinstance(value, staticmethod | classmethod):
                pending.append(value.__func__)
                continue
            if isinstance(value, dict | list | set):
                container = value
            elif _is_watched_module((value if isinstance(value, type) else type(value)).__module__):
                container = getattr(value, "__dict__", {})
            else:
                continue
            bindings = _copy_bindings(container)
            self._containers.append((container, bindings))
            pending += bindings.values()

    def has_changed(self) -> bool:
        """Return True if a binding, a function's code or defaults, or a global flag differs from the snapshot."""
        for function, code, defaults, keyword_defaults in self._functions:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return True
            if function.__kwdefaults__ is not keyword_defaults:
                return True
        for container, original in self._containers:
            bindings = _copy_bindings(container)
            if bindings.keys() - original.keys():
                return True
            current = container if isinstance(container, Mapping) else bindings  # a lazy import may now be a module
            if not all(name in current and _is_same_binding(value, current[name]) for name, value in original.items()):
                return True
        return _get_global_flags() != self._global_flags


def _is_watched_module(module_name: object) -> bool:
    name = f"{module_name}."
    prefixes = tuple(f"{package}." for package in _WATCHED_PACKAGES)
    return name.startswith(prefixes) and not name.startswith(_PACKAGES_WITH_CACHES)


def _copy_bindings(container: Any) -> dict[Any, Any]:
    """Return the items of `container`, except those that Python or torch sets on first use."""
    if not isinstance(container, Mapping):
        return dict(enumerate(container))
    bindings = {
        name: value
        for name, value in container.items()
        if not isinstance(value, ModuleType) and not (str(name).startswith("__") and not callable(value))
    }
    if container is vars(torch):
        del bindings["manual_seed"]  # importing torch._dynamo wraps it
    elif str(container.get("__module__")).startswith("torch.optim."):
        bindings.pop("step", None)  # the first instance of an optimizer class wraps it
    elif container.get("__name__") == "torch.optim.optimizer":
        bindings.pop("_foreach_supported_types", None)  # importing torch.distributed appends to it
    return bindings


def _is_same_binding(original: Any, current: Any) -> bool:
    """Return True if a name is still bound to the same object, or to the target of its lazy import."""
    return current is original or (type(original) is LazyImportType and current is original.resolve())


def _get_global_flags() -> object:
    return (
        np.geterr(),
        sys.getrecursionlimit(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_interop_threads(),
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
