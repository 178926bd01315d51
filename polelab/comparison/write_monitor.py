"""Intercept a run's writes outside its own directory, through audit events, before they happen.

While runs overlap, such a write aborts its run. In an exclusive run, the path is backed up first.
The files that the run reads are listed too.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from polelab.comparison.file_journal import FileJournal
from polelab.user_code import is_user_module

_NATIVE_WRITE_EVENT = "polelab.native_write"
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# By audit event, the indices of the arguments that are changed paths. These events follow symbolic links:
_CONTENT_EVENTS = frozendict(
    dict.fromkeys(("open", "os.truncate", "os.chmod", "os.utime", "sqlite3.connect", _NATIVE_WRITE_EVENT), (0,))
    | {"_winapi.CopyFile2": (1,)}
)
# These change the directory entry itself:
_ENTRY_EVENTS = frozendict(
    dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree"), (0,))
    | {"os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)}
)
_TEMPORARY_PATH_EVENTS = ("tempfile.mkstemp", "tempfile.mkdtemp")
_SUBPROCESS_EVENTS = ("subprocess.Popen", "os.system")
_MONITORED_EVENTS = frozenset([*_CONTENT_EVENTS, *_ENTRY_EVENTS, *_TEMPORARY_PATH_EVENTS, *_SUBPROCESS_EVENTS])
_CACHE_MODULES = ("numba.core.caching", "matplotlib.font_manager")  # their files do not affect results


class WriteBlocked(BaseException):
    """Raised instead of a write, to end the script. It is not caught by `except Exception`."""


class WriteMonitor:
    """Monitors one run, whose own files are under `private_directory`.

    Attributes:
        journal: Receives each outside path before it changes. If None, the write raises WriteBlocked.
        blocked_operation: The first operation that was blocked, such as "writes model.zip", or "".
        read_paths: The absolute paths that the run opened for reading.
    """

    def __init__(self, private_directory: Path, journal: FileJournal | None) -> None:
        self.journal = journal
        self.blocked_operation = ""
        self.read_paths: set[str] = set()
        self._private_paths = {private_directory.resolve()}
        self._temporary_root = Path(tempfile.gettempdir()).resolve()
        self._lock = threading.RLock()
        self._is_recording = False  # the journal's own writes raise audit events too

    def handle_event(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        """Block or record the operation that the audit `event` announces. `caller` is the frame that raised it."""
        with self._lock:
            if self._is_recording:
                return
            if event in _TEMPORARY_PATH_EVENTS:
                path = Path(os.fsdecode(arguments[0])).resolve()
                if path.parent == self._temporary_root:  # it has a random name, which no other run knows
                    self._private_paths.add(path)
            elif event in _SUBPROCESS_EVENTS:  # a subprocess raises no events here, so it may write anywhere
                if not self.journal and _is_called_by_user(caller):
                    self._block_operation("starts another program")
            else:
                for path in _get_changed_paths(event, arguments):
                    if not self._is_exempt(event, path, caller):
                        self._handle_write(path)

    def suspend_other_threads(self) -> None:
        """Make the next write of each other thread wait forever, and stop monitoring this thread."""
        self._lock.acquire()
        self._is_recording = True

    def _is_exempt(self, event: str, path: Path, caller: FrameType) -> bool:
        """Return True if `event` on `path` cannot affect another run or a user's file."""
        if not self._private_paths.isdisjoint([path, *path.parents]) or "__pycache__" in path.parts:
            return True
        if event in _CONTENT_EVENTS and os.path.exists(path) and not os.path.isfile(path):  # such as a device
            return True
        # SB3 creates an empty log directory in the temporary directory for each learn().
        if event == "os.mkdir" and (os.path.exists(path) or path.parent == self._temporary_root):
            return True
        modules = list(_iterate_stack_modules(caller))
        is_bytecode = modules[0] == "importlib._bootstrap_external"
        return is_bytecode or any(module in _CACHE_MODULES for module in modules)

    def _handle_write(self, path: Path) -> None:
        if not self.journal:
            self._block_operation(f"writes {path.name}")
            return
        self._is_recording = True
        try:
            self.journal.record_path(path)
        finally:
            self._is_recording = False

    def _block_operation(self, operation: str) -> None:
        self.blocked_operation = self.blocked_operation or operation
        raise WriteBlocked


current: WriteMonitor | None = None  # of the run in progress


def _get_changed_paths(event: str, arguments: tuple[Any, ...]) -> Iterator[Path]:
    """Yield the absolute paths that the audit `event` is about to change."""
    if event == "sqlite3.connect" and arguments[0] in ("", ":memory:"):
        return
    if event in ("os.remove", "os.rmdir") and arguments[1] != -1:  # relative to a descriptor, in shutil.rmtree()
        return
    for index in _CONTENT_EVENTS.get(event) or _ENTRY_EVENTS[event]:
        if isinstance(arguments[index], str | bytes | os.PathLike):  # not a descriptor or a buffer
            path = Path(os.fsdecode(arguments[index]))
            is_entry = event in _ENTRY_EVENTS and path.name != os.pardir
            yield path.parent.resolve() / path.name if is_entry else path.resolve()


def _iterate_stack_modules(frame: FrameType | None) -> Iterator[str]:
    """Yield the module name of `frame` and of each of its callers."""
    while frame:
        yield frame.f_globals.get("__name__", "")
        frame = frame.f_back


def _is_called_by_user(frame: FrameType) -> bool:
    """Return True if user code, and not a library, called the `os` or `subprocess` function in `frame`."""
    modules = (module for module in _iterate_stack_modules(frame) if module not in ("os", "subprocess"))
    return is_user_module(next(modules))


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _MONITORED_EVENTS or not current:
        return
    if event != "open" or arguments[2] & _WRITE_FLAGS:
        current.handle_event(event, arguments, sys._getframe(1))
    elif isinstance(arguments[0], str | bytes | os.PathLike):  # not a descriptor
        current.read_paths.add(os.path.abspath(os.fsdecode(arguments[0])))


def install_audit_hook() -> None:
    """Send this process's writes to `current`, including those of torch.save(), which opens its file in C++."""
    writer_class: Any = torch._C.PyTorchFileWriter
    original_initializer = writer_class.__init__

    def initialize_writer(self: object, path_or_buffer: object, *options: object) -> None:
        sys.audit(_NATIVE_WRITE_EVENT, path_or_buffer)
        original_initializer(self, path_or_buffer, *options)

    writer_class.__init__ = initialize_writer
    sys.addaudithook(_handle_audit_event)
