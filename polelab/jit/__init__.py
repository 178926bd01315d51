"""Just-in-time compilation with Numba, which is optional and is imported on first use."""

import contextlib
import functools
import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from numpy.random import BitGenerator
lazy from numba import njit, typeof
lazy from numba.core import event
lazy from numba.core.compiler_lock import global_compiler_lock
lazy from numba.extending import register_jitable

from polelab.bootstrap.error_hints import get_install_command
from polelab.bootstrap.paths import PACKAGE_DIRECTORY
from polelab.bootstrap.requirements import Requirement, read_requirements
lazy from polelab.jit.callee import CalleeCompiler

type StructRow = Any  # one row of a structured array: compiled code reads its fields by name

# Kernels allocate nothing, so they can do without reference counting (_nrt), which
# would cost more than a physics step. The "numpy" error model lets divisions vectorize.
NUMBA_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# The modules that define compiled functions, or constants that those read. An edit to one of them
# invalidates the compile cache. tests/jit/test_cache.py checks that none is missing.
KERNEL_SOURCE_PATTERNS = (
    "agents/policy.py",
    "agents/q_table.py",
    "evaluation/rollout.py",
    "fastdqn/kernels/*.py",
    "jit/*.py",
    "plant/kernels.py",
    "plant/parameters.py",
    "plant/physics.py",
)

_unregistered_kernels: list[tuple[Callable[..., Any], dict[str, Any]]] = []


def _get_numba_requirement() -> Requirement:
    """Return Numba's line of requirements.txt, or a requirement without version bounds if there is none."""
    unbounded = Requirement("numba", "numba", minimum_version=(), upper_bound=(), is_essential=False, feature="")
    return read_requirements().get("numba", unbounded)


@functools.cache
def get_numba() -> ModuleType | None:
    """Return the numba module, or None if it is missing, fails to import, is disabled or has an unsupported version."""
    try:
        module = importlib.import_module("numba")
    except Exception:  # for example, Numba rejects a NumPy version that is newer than it supports
        return None
    requirement = _get_numba_requirement()
    is_unsupported = requirement.is_too_old(module.__version__) or requirement.is_too_new(module.__version__)
    return None if is_unsupported or module.config.DISABLE_JIT else module


def explain_missing_numba() -> str:
    """Return the reason why Numba is unavailable, or "" if it is available."""
    if get_numba():
        return ""
    version = getattr(sys.modules.get("numba"), "__version__", "")
    if _get_numba_requirement().is_too_new(version):
        return f"Numba {version} is too new for the fast engine."
    return f"Numba is missing or unusable. To install it: {get_install_command()}"


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Make `function` callable from compiled code, with extra Numba `options`. Return it unchanged for Python."""
    _unregistered_kernels.append((function, options))
    return function


def get_callee_options() -> dict[str, Any]:
    """Return the Numba options for a function that only compiled code calls."""
    try:
        return {**NUMBA_OPTIONS, "pipeline_class": CalleeCompiler}
    except ImportError:  # Numba has moved its classes: use its slower default pipeline
        return dict(NUMBA_OPTIONS)


def list_kernel_sources(package_directory: Path) -> list[Path]:
    """Return the sorted paths that match KERNEL_SOURCE_PATTERNS."""
    return sorted(path for pattern in KERNEL_SOURCE_PATTERNS for path in package_directory.glob(pattern))


@functools.cache
def compute_kernel_digest(package_directory: Path) -> str:
    """Return a digest of all source that goes into compiled code."""
    sources = [path.read_bytes() for path in list_kernel_sources(package_directory)]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]


@contextlib.contextmanager
def announce_compilation(message: str) -> Iterator[None]:
    """Print `message` at the first compilation inside the `with` block. A cache hit prints nothing."""
    if not get_numba():
        yield
        return

    class CompilationListener(event.Listener):
        has_printed = False

        def on_start(self, _: object) -> None:
            if not self.has_printed:
                self.has_printed = True
                print(message, flush=True)

        def on_end(self, _: object) -> None:
            pass

    with event.install_listener("numba:compile", CompilationListener()):
        yield


def get_bit_generator_address(bit_generator: BitGenerator) -> Any:
    """Return the address that compiled code takes instead of `bit_generator`, which the caller must keep alive.

    Numba's unboxing of a bit generator runs Python code, and a Ctrl-C during it is lost or causes a crash.
    """
    return bit_generator.ctypes.bit_generator.value


class CompiledFunction:
    """A function that is compiled for the argument types of its first call. Requires Numba.

    Later calls must have the same types. This skips Numba's type dispatch.
    If the function is a generator, the caller must keep its arguments alive while it runs.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._entry_point: Callable[..., Any] | None = None

    def __call__(self, *arguments: object) -> Any:
        values = [get_bit_generator_address(value) if isinstance(value, BitGenerator) else value for value in arguments]
        if self._entry_point is None:
            self._entry_point = compile_entry_point(self._function, tuple(map(typeof, values)))
        return self._entry_point(*values)


@functools.cache
def compile_entry_point(function: Callable[..., Any], argument_types: tuple[object, ...]) -> Callable[..., Any]:
    """Return `function` compiled for the Numba types `argument_types`, from the disk cache if possible."""
    with global_compiler_lock:
        dispatcher = get_dispatcher(function)
        # Numba's public cache lookup first loads the entire compiler and SciPy's BLAS.
        with contextlib.suppress(AttributeError, TypeError, OSError):
            cached = dispatcher._cache._load_overload(argument_types, dispatcher.targetctx)
            if cached:
                dispatcher.add_overload(cached)
                return cached.entry_point
        importlib.import_module("polelab.jit.generator")
        while _unregistered_kernels:
            callee, options = _unregistered_kernels.pop()
            register_jitable(**get_callee_options(), **options)(callee)
        return dispatcher.compile(argument_types)


@functools.cache
def get_dispatcher(function: FunctionType) -> Any:
    """Return the Numba dispatcher of `function`, which holds its compiled versions and caches them on disk."""
    # Numba's cache detects edits only in the file that defines the function. It names its files
    # after the function, so a digest in the name covers the callees too.
    renamed_function = FunctionType(function.__code__, function.__globals__)
    renamed_function.__qualname__ = f"{function.__name__}_{compute_kernel_digest(PACKAGE_DIRECTORY)}"
    dispatcher = njit(nogil=True, **NUMBA_OPTIONS)(renamed_function)
    with contextlib.suppress(RuntimeError):  # no cache directory is writable: compile on every run
        dispatcher.enable_caching()
    return dispatcher
