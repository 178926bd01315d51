"""File operations that survive failures and other processes: atomic writes, retries and an inter-process lock."""

import contextlib
import errno
import itertools
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

RETRY_DELAYS_S = (0.02, 0.05, 0.1, 0.3, 0.5, 1.0)


def retry_on_permission_error[Result](operation: Callable[[], Result]) -> Result:
    """Call `operation`, and retry on PermissionError after each delay in RETRY_DELAYS_S.

    On Windows, antivirus and sync programs lock each new file briefly.
    """
    for delay_s in RETRY_DELAYS_S:
        try:
            return operation()
        except PermissionError:
            time.sleep(delay_s)
    return operation()


def find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, or else the first unused numbered name: plot-2.png, plot-3.png, ..."""
    numbered_paths = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered_paths) if not candidate.exists())


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` only if the block succeeds.

    If another program locks `path`, as Excel does, the new file gets a numbered name in the same directory.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        try:
            retry_on_permission_error(lambda: os.replace(temporary_path, path))
        except PermissionError:
            if path.is_dir():
                raise
            fallback_path = shutil.copyfile(temporary_path, find_unused_path(path))
            if fallback_path != path:
                print(f"{path.name} is open in another program, so the new one is {fallback_path.name}.")
    except OSError as error:
        if error.errno:
            error.filename = str(path)
            error.filename2 = None
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, unless the file already has that content."""
    with contextlib.suppress(OSError):
        if path.stat().st_size == len(content) and path.read_bytes() == content:
            return
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def _try_lock(descriptor: int) -> bool:
    """Try to lock the file without blocking. Return False if another process holds the lock."""
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # other errors mean that the file system has no locks: continue without one
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


@contextlib.contextmanager
def acquire_lock(path: Path, waiting_message: str) -> Iterator[None]:
    """Hold an exclusive inter-process lock on `path`. If it is taken, print `waiting_message` and wait."""
    with retry_on_permission_error(lambda: path.open("ab")) as file:
        if not _try_lock(file.fileno()):
            print(waiting_message, flush=True)
            while not _try_lock(file.fileno()):
                time.sleep(0.2)
        yield
