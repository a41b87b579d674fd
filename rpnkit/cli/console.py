"""Progress, on stderr. Results are printed with `print`, so users' text is never wrapped or read as markup."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def say(text: str) -> None:
    """A result, at once, since slow work may follow."""
    print(text, flush=True)


@contextmanager
def working(description: str) -> Iterator[None]:
    """Name the work on a terminal while it lasts. Nothing is animated, since that would disturb a timing."""
    shown = sys.stderr.isatty()
    print(f"{description}..." * shown, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(f"\r{' ' * (len(description) + 3)}\r" * shown, end="", file=sys.stderr, flush=True)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar, which only a terminal shows."""
    from rich import progress
    from rich.console import Console
    from rich.markup import escape

    console = Console(stderr=True)
    yield from progress.track(
        items, escape(description), total, console=console, transient=True, disable=not console.is_terminal
    )
