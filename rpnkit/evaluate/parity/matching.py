"""Pairing one image's boxes with the reference's, one to one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Difference, ImageParity, Tolerance
from rpnkit.runtime import Detections

_ROW_OUTPUTS = ("boxes", "scores", "labels", "masks")


@dataclass(frozen=True)
class Rows:
    """One image's boxes [n, 4], scores [n], labels [n] and masks [n, M, M], with no padding."""

    boxes: Array
    scores: Array
    labels: Array
    masks: Array | None = None

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Array], image: int) -> "Rows":
        count = int(outputs["counts"][image])
        arrays = {name: outputs[name][image, :count] for name in _ROW_OUTPUTS if name in outputs}
        return cls(**{"labels": np.zeros(count, np.int32)} | arrays)

    @classmethod
    def from_detections(cls, detections: Detections) -> "Rows":
        return cls(detections.boxes, detections.scores, detections.labels, detections.box_masks)

    def __len__(self) -> int:
        return len(self.scores)

    def arrays(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def difference(self, row: int, kind: Any, reason: str, excuse: Any = None) -> Difference:
        box, score, label = self.boxes[row].tolist(), float(self.scores[row]), int(self.labels[row])
        return Difference(kind=kind, reason=reason, excuse=excuse, row=int(row), box=box, score=score, label=label)


def malformation(outputs: Mapping[str, Array], image: int) -> str | None:
    """What is wrong with that image's outputs, whatever the right boxes are."""
    count, size = int(outputs["counts"][image]), outputs["boxes"].shape[1]
    if not 0 <= count <= size:
        return f"counts is {count}, but there are {size} rows."
    for name in _ROW_OUTPUTS:
        if name in outputs and not np.isfinite(outputs[name][image]).all():
            return f"{name} holds NaN or Inf."
        if name in outputs and outputs[name][image, count:].any():
            return f"{name} is not zero after its {count} real rows."
    return None


def match(expected: Rows, found: Rows, tolerance: Tolerance) -> Array:
    """For each expected row, the found row of its label whose box and score are within `tolerance`, or -1."""
    partners = np.full(len(expected), -1)
    shared = np.arange(min(len(expected), len(found)))
    in_place = shared[_distance(expected, shared, found, shared, tolerance) <= 1]
    partners[in_place] = in_place
    free = np.ones(len(found), bool)
    free[in_place] = False
    for row in np.flatnonzero(partners < 0):
        near = np.flatnonzero(free & (np.abs(found.scores - expected.scores[row]) <= tolerance.score))
        distances = _distance(expected, row, found, near, tolerance)
        if len(near) and distances.min() <= 1:
            partners[row] = near[distances.argmin()]
            free[partners[row]] = False
    return partners


def unpaired(partners: Array, found: Rows) -> tuple[list[int], list[int]]:
    """The expected rows and the found rows that have no partner."""
    return np.flatnonzero(partners < 0).tolist(), np.setdiff1d(np.arange(len(found)), partners).tolist()


def summarise(name: str, expected: Rows, found: Rows, partners: Array, **details: Any) -> ImageParity:
    """The counts, and the largest errors among the matched boxes."""
    rows = np.flatnonzero(partners >= 0)

    def largest(ours: Array | None, theirs: Array | None) -> float:
        if ours is None or theirs is None or not len(rows):
            return 0.0
        return float(np.abs(ours[rows] - theirs[partners[rows]]).max())

    return ImageParity(
        name=name,
        expected=len(expected),
        found=len(found),
        matched=len(rows),
        box_error=largest(expected.boxes, found.boxes),
        score_error=largest(expected.scores, found.scores),
        mask_error=largest(expected.masks, found.masks),
        **details,
    )


def overlaps(box: Array, others: Array, offset: int = 0) -> tuple[Array, Array]:
    """The IoU of `box` [4] with `others` [n, 4], in float64, and how far float32 rounding could move each."""
    box, others = box.astype(np.float64), others.astype(np.float64)
    common = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + offset).clip(min=0)
    sides, other_sides = (box[2:] - box[:2] + offset).clip(min=0), (others[:, 2:] - others[:, :2] + offset).clip(min=0)
    shared = common[:, 0] * common[:, 1]
    union = np.maximum(sides.prod() + other_sides[:, 0] * other_sides[:, 1] - shared, 1e-30)
    # Backends differ in the last bits of exp, so a side may be two float32 steps off at each end.
    step = 4 * float(np.spacing(np.float32(np.abs(box).max())))
    slack = 2e-6 + step * (common.sum(1) + shared / union * (sides.sum() + other_sides.sum(1))) / union
    return shared / union, np.where(shared > 0, slack, 0)


def _distance(expected: Rows, rows: Any, found: Rows, others: Array, tolerance: Tolerance) -> Array:
    """How far apart the pairs are, in tolerances."""
    boxes = expected.boxes[rows]
    allowed = tolerance.box_px + tolerance.box_share * (boxes[..., 2:] - boxes[..., :2]).max(-1)
    box = np.abs(boxes - found.boxes[others]).max(-1) / allowed
    score = np.abs(expected.scores[rows] - found.scores[others]) / tolerance.score
    return np.where(expected.labels[rows] == found.labels[others], np.maximum(box, score), np.inf)
