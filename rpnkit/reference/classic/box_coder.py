"""maskrcnn-benchmark's `BoxCoder`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from rpnkit.errors import InputError
from rpnkit.reference import boxes as arithmetic
from rpnkit.spec import DIALECTS, BoxCoding
from rpnkit.spec.dialects import SCALE_LIMIT

DIALECT = "maskrcnn-benchmark"


class BoxCoder:
    """Between boxes (x1, y1, x2, y2) and deltas (dx, dy, dw, dh), which are scaled by `weights`."""

    def __init__(self, weights: Sequence[float], bbox_xform_clip: float = SCALE_LIMIT) -> None:
        if len(weights) != 4:
            raise InputError(f"weights is {weights}, but must be four numbers: for dx, dy, dw and dh.")
        self.weights, self.bbox_xform_clip = weights, bbox_xform_clip

    def encode(self, reference_boxes: Tensor, proposals: Tensor) -> Tensor:
        """[n, 4]: the deltas that move `proposals` [n, 4] onto `reference_boxes` [n, 4]."""
        return arithmetic.encode(proposals, reference_boxes, coding_of(self))

    def decode(self, rel_codes: Tensor, boxes: Tensor) -> Tensor:
        """[n, 4C]: `boxes` [n, 4] moved by each class's deltas in `rel_codes` [n, 4C]. Not clipped."""
        deltas = rel_codes.unflatten(1, (rel_codes.shape[1] // 4, 4))
        return arithmetic.decode(boxes.to(rel_codes.dtype)[:, None], deltas, coding_of(self)).flatten(1)


def coding_of(coder: Any) -> BoxCoding:
    """The numbers of our coder, or of upstream's."""
    x, y, w, h = map(float, coder.weights)
    scale_max = float(getattr(coder, "bbox_xform_clip", SCALE_LIMIT))
    return BoxCoding(replace(DIALECTS[DIALECT], scale_max=scale_max), (x, y, w, h))
