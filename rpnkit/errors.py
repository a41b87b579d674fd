"""The errors that users are meant to read. The command prints each as one message and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class RpnkitError(Exception):
    """Names its cause, with the offending value, and then the remedy."""


class InputError(RpnkitError, ValueError):
    """A spec, shape, option or file is wrong, or past a stated limit."""


class RequirementError(RpnkitError, RuntimeError):
    """A package, driver or device is missing."""


def require(module: str, extra: str, purpose: str) -> None:
    """Raise with the install line unless `module` is installed. It is not imported."""
    if find_spec(module) is None:
        raise RequirementError(
            f"{purpose} needs {module}, which is not installed. In rpnkit's folder, run: pip install '.[{extra}]'"
        )


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """A sentence for a name that is not among `known`, with the nearest one, or else all of them."""
    known = list(known)
    nearest = get_close_matches(name, known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return f"Unknown {kind} {name!r}. {hint}"
