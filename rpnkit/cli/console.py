"""Progress, on stderr. Results are printed with `print`, so users' text is never wrapped or read as markup."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def say(text: str) -> None:
    """A result, at once, since slow work may follow."""
    _show("")
    print(text, flush=True)


@contextmanager
def working(description: str) -> Iterator[Callable[[str], None]]:
    """Name the work on a terminal while it lasts. Nothing is animated, since that would disturb a timing.

    Yields a function that shows each phase of it. A log gets a line for each, but for phases that differ in a count.
    """
    logged = set()

    def show_phase(phase: str) -> None:
        _show(f"{description}: {phase}...")
        if not sys.stderr.isatty() and (kind := re.sub(r"\d+", "", phase)) not in logged:
            logged.add(kind)
            note(f"{phase}...")

    _show(f"{description}...")
    try:
        yield show_phase
    finally:
        _show("")


def _show(status: str) -> None:
    """Replace the terminal's last line."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{status}", end="", file=sys.stderr, flush=True)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar, which only a terminal shows."""
    from rich import progress
    from rich.console import Console
    from rich.markup import escape

    console = Console(stderr=True)
    yield from progress.track(
        items, escape(description), total, console=console, transient=True, disable=not console.is_terminal
    )
