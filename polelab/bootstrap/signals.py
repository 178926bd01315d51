"""Process-wide handlers for scripts: short error messages, output encoding errors and stop signals."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType

from polelab.bootstrap.error_hints import explain_known_error

GRACE_SECONDS = 3.0
# Ctrl-C; `kill` or a shutdown; a closed terminal; Ctrl-Break on Windows.
# Windows ends the process at a shutdown or a closed terminal before a Python handler can run.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def is_notebook() -> bool:
    """Return True inside IPython or Jupyter."""
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


def install_handlers() -> None:
    """Configure stdout and stderr and, outside notebooks, install the exception hook and the signal handlers."""
    # On Windows, the Fortran library in Anaconda's SciPy would end the process on Ctrl-C.
    os.environ.setdefault("FOR_DISABLE_CONSOLE_CTRL_HANDLER", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    if is_notebook():
        return
    sys.excepthook = _print_exception
    if sys.stdout is sys.__stdout__ and threading.current_thread() is threading.main_thread():
        _install_stop_handlers()


def is_closed_pipe(error: BaseException) -> bool:
    """Return True if `error` was caused by the reader of stdout closing the pipe.

    Other failures raise the same error, so this attempts a write.
    """
    try:
        if isinstance(error, OSError):
            print(flush=True)
    except OSError:
        return True
    return False


def _print_exception(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    message = explain_known_error(error)
    if isinstance(error, KeyboardInterrupt):
        print("Stopped by Ctrl-C.", file=sys.stderr)
    elif message:
        print(f"\nError: {message}", file=sys.stderr)
    elif not is_closed_pipe(error):
        sys.__excepthook__(error_type, error, traceback)


def _install_stop_handlers() -> None:
    """Make each stop signal raise KeyboardInterrupt. A repeat within GRACE_SECONDS is ignored."""
    last_interrupt_time = -math.inf

    def handle_signal(*_: object) -> None:
        nonlocal last_interrupt_time
        if time.monotonic() - last_interrupt_time > GRACE_SECONDS:
            last_interrupt_time = time.monotonic()
            raise KeyboardInterrupt

    for signal_number in STOP_SIGNALS:
        if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signal_number, handle_signal)


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Defer the stop signals until the end of a short block, such as one that saves a model."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending_signals: list[int] = []
    signal_numbers = [signal_number for signal_number in STOP_SIGNALS if signal.getsignal(signal_number) is not None]
    previous_handlers = [
        signal.signal(signal_number, lambda signal_number, _: pending_signals.append(signal_number))
        for signal_number in signal_numbers
    ]
    try:
        yield
    finally:
        for signal_number, handler in zip(signal_numbers, previous_handlers, strict=True):
            signal.signal(signal_number, handler)
        if pending_signals:
            signal.raise_signal(pending_signals[0])
