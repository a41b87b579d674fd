"""Stopping on Ctrl-C, SIGTERM and SIGHUP: always, and with no half-written file."""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
_SECONDS_BETWEEN_TRIES = 0.2
_SECONDS_TO_CLEAN_UP = 20  # after this, cleaning up is interrupted too


@dataclass
class _State:
    received: int | None = None
    deadline: float = 0.0
    held: bool = False


_state = _State()


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Each signal raises KeyboardInterrupt, which unwinds the stack, and the block exits with 128 + its number.

    PyTorch's exporter, finalizers and import hooks can swallow that exception, so it is raised until the block ends.
    """
    ended, default_hook = threading.Event(), sys.unraisablehook

    def repeat(number: int) -> None:
        while not ended.wait(_SECONDS_BETWEEN_TRIES):
            _thread.interrupt_main(signal.Signals(number))

    def handle(number: int, frame: object) -> None:
        if _state.received is None:
            _state.received, _state.deadline = number, time.monotonic() + _SECONDS_TO_CLEAN_UP
            threading.Thread(target=repeat, args=[number], daemon=True).start()
        cleaning_up = _is_unwinding() and time.monotonic() < _state.deadline
        if not (_state.held or ended.is_set() or cleaning_up):
            raise KeyboardInterrupt

    def hide_interrupts(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            default_hook(unraisable)

    with ExitStack() as undo:
        undo.callback(setattr, sys, "unraisablehook", default_hook)
        sys.unraisablehook = hide_interrupts
        for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                undo.callback(signal.signal, number, signal.signal(number, handle))
        try:
            yield
        finally:
            ended.set()
            received, _state.received = _state.received, None
            if received is not None:
                raise SystemExit(128 + received)  # whatever a library has turned the interrupt into


def raise_if_stopped() -> None:
    if _state.received is not None:
        raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For a few renames that belong together: after a signal none starts, and a signal among them waits."""
    raise_if_stopped()
    _state.held = True
    try:
        yield
    finally:
        _state.held = False


def _is_unwinding() -> bool:
    """Whether the code that runs now is cleaning up after an interrupt."""
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
