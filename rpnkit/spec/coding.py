"""How deltas become boxes, and which boxes pass: the numbers that every backend is given."""

from dataclasses import dataclass

import numpy as np

from rpnkit.spec.dialects import Dialect

Quad = tuple[float, float, float, float]


@dataclass(frozen=True)
class BoxCoding:
    """A delta is used as `delta / weight + mean`. A box needs both clipped sides >= `min_side`, if that is set."""

    dialect: Dialect
    weights: Quad = (1.0, 1.0, 1.0, 1.0)
    means: Quad = (0.0, 0.0, 0.0, 0.0)
    min_side: float | None = None


def as_float32(value: float, steps: int = 0) -> float:
    """`value` rounded to float32, then moved one float32 up (1) or down (-1), which turns > into >= and back."""
    single = np.float32(value)
    if steps and single == 0:
        return steps * float(np.finfo(np.float32).tiny)  # GPUs may flush anything smaller to zero
    return float(np.nextafter(single, np.float32(steps * np.inf)) if steps else single)
