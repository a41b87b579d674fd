"""Refusing a part of a model that our stages would not reproduce."""

from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor

from rpnkit.errors import InputError
from rpnkit.spec.dialects import SCALE_LIMIT

PROPOSALS_ROUTE = "--proposals-only exports the model up to its proposals."


def refuse(part: str, remedy: str) -> NoReturn:
    raise InputError(f"rpnkit cannot reproduce {part}. {remedy}")


def describe_error(error: BaseException) -> str:
    """Its type and first line."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.'):.200}"


def require_scale_limit(name: str, limit: float) -> None:
    if abs(limit - SCALE_LIMIT) > 1e-6:
        refuse(f"{name} = {limit:g}", "Only the framework's default, log(1000 / 16), is supported.")


def shortest_decimals(values: Tensor) -> list[float]:
    """The shortest decimals that give these float32 values back."""
    return [float(str(value)) for value in values.flatten().float().cpu().numpy()]


def square_side(name: str, size: Sequence[int]) -> int:
    if size[0] != size[1]:
        refuse(f"the {size[0]}x{size[1]} output of {name}", f"Pooled features must be square. {PROPOSALS_ROUTE}")
    return size[0]
