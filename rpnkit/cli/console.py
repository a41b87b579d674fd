"""Progress, on stderr. Results are printed with `print`, so users' text is never wrapped or read as markup."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar, which only a terminal shows."""
    from rich import progress
    from rich.console import Console
    from rich.markup import escape

    console = Console(stderr=True)
    yield from progress.track(
        items, escape(description), total, console=console, transient=True, disable=not console.is_terminal
    )
