"""Sparing Python's garbage collector."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections() -> Iterator[None]:
    """Importing and tracing make millions of objects. Searching them for cycles would be a sixth of an export."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def skip_last_collection() -> None:
    """For `atexit`. Python would spend over a second on PyTorch's cycles. A file left open may lose its end."""
    if sys.modules.get("torch"):
        gc.freeze()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton's bindings would list what is left as leaks
