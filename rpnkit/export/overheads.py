"""Contexts that switch off work which an export does not need."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections() -> Iterator[None]:
    """The exporter makes millions of objects, and looking through them for cycles took a sixth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give a library's attribute another value, where it has no option for that."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
