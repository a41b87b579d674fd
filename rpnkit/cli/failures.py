"""Any exception as one message."""

import os
import traceback
from pathlib import Path

from rpnkit.cli.console import note
from rpnkit.errors import RpnkitError

_DEBUG = "RPNKIT_DEBUG"


def print_failure(error: Exception) -> None:
    if os.environ.get(_DEBUG):
        traceback.print_exception(error)
    note(f"Error: {_explain(error)}")


def _explain(error: Exception) -> str:
    if isinstance(error, RpnkitError):
        return str(error)
    if isinstance(error, ImportError):  # `require` names a missing extra; this is an installation that is broken
        return f"A package does not load ({error}). In rpnkit's folder, run: pip install '.[cpu,export]'"
    if isinstance(error, OSError):
        return f"{error.strerror}: {error.filename}" if error.filename else str(error)
    if isinstance(error, MemoryError) or _is_out_of_memory(error):
        return "Out of memory. Use smaller inputs or a smaller batch, or free some memory."
    place = traceback.extract_tb(error.__traceback__)[-1]
    said = " ".join(str(error).split())[:500]
    return (
        f"rpnkit did not expect this {type(error).__name__}, from {Path(place.filename).name}, line {place.lineno}: "
        f"{said}\nSet {_DEBUG}=1 to see the calls that led there."
    )


def _is_out_of_memory(error: Exception) -> bool:
    from rpnkit.runtime.faults import is_out_of_memory

    return is_out_of_memory(error)
