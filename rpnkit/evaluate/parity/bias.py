"""Rounding errs both ways. A wrong pixel convention or scale moves the matched boxes one way, however little."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Tolerance
from rpnkit.evaluate.parity.matching import Rows, map_errors
from rpnkit.evaluate.parity.tolerances import box_limits, score_limits

# As a share of a single pair's limit. Rounded weights are the same for every box, so they leave a little bias.
_STEADY_SHARE = 0.2


@dataclass
class _Sum:
    pairs: int = 0
    error: float = 0.0
    share: float = 0.0  # of each pair's limit


@dataclass
class Bias:
    """The signed errors of the matched pairs so far, by quantity: over all pairs, and for each label."""

    sums: dict[tuple[int | None, str], _Sum] = field(default_factory=lambda: defaultdict(_Sum))

    def add(self, expected: Rows, found: Rows, tolerance: Tolerance) -> None:
        """Row i of `found` is the partner of row i of `expected`."""
        if not len(expected):
            return
        groups: dict[int | None, Array] = {None: np.ones(len(expected), bool)}
        groups |= {int(label): expected.labels == label for label in np.unique(expected.labels)}
        for quantity, (errors, limits) in _signed_errors(expected, found, tolerance).items():
            for label, members in groups.items():
                total = self.sums[label, quantity]
                total.pairs += int(members.sum())
                total.error += float(errors[members].sum())
                total.share += float((errors / limits)[members].sum())

    def fault(self) -> str | None:
        """The first quantity whose mean error is more than rounding and chance explain."""
        for (label, quantity), total in self.sums.items():
            if abs(total.share) / total.pairs > _STEADY_SHARE + total.pairs**-0.5:
                among = f"{total.pairs:,} matched boxes" + ("" if label is None else f" of label {label}")
                mean = total.error / total.pairs
                return f"The error in {quantity} is {mean:+.2g} on average over {among}, and rounding has no such bias."
        return None


def _signed_errors(expected: Rows, found: Rows, tolerance: Tolerance) -> dict[str, tuple[Array, Array | float]]:
    moves, corner_limits = found.boxes - expected.boxes, box_limits(expected.boxes, tolerance)
    errors: dict[str, tuple[Array, Array | float]] = {
        f"{corner} (px)": (moves[:, axis], corner_limits) for axis, corner in enumerate(("x1", "y1", "x2", "y2"))
    }
    errors["the score"] = (found.scores - expected.scores, score_limits(expected.scores, tolerance))
    for name, maps in expected.extras.items():
        errors[f"the {name}"] = (
            map_errors(name, maps, found.extras[name]).reshape(len(maps), -1).mean(1),
            tolerance.mask_mean,
        )
    return errors
