"""Pairing one image's boxes with the reference's, one to one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Difference, Excuse, ImageParity, Kind, Tolerance
from rpnkit.evaluate.parity.tolerances import box_limits, score_limits
from rpnkit.runtime import Detections
from rpnkit.spec import ModelSpec


@dataclass(frozen=True)
class Rows:
    """One image's boxes [n, 4], scores [n] and labels [n], with no padding. `extras` are maps such as masks."""

    boxes: Array
    scores: Array
    labels: Array
    extras: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Rows":
        extras = dict(arrays)
        boxes, scores = extras.pop("boxes"), extras.pop("scores")
        return cls(boxes, scores, extras.pop("labels", np.zeros(len(scores), np.int32)), extras)

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Array], image: int) -> "Rows":
        count = int(outputs["counts"][image])
        return cls.from_arrays({name: array[image, :count] for name, array in outputs.items() if name != "counts"})

    @classmethod
    def from_detections(cls, detections: Detections) -> "Rows":
        return cls(detections.boxes, detections.scores, detections.labels, detections.extras)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Rows":
        return Rows.from_arrays({name: array[rows] for name, array in self.arrays().items()})

    def arrays(self) -> dict[str, Array]:
        return {"boxes": self.boxes, "scores": self.scores, "labels": self.labels, **self.extras}

    def difference(self, row: int, kind: Kind, reason: str, excuse: Excuse | None = None) -> Difference:
        box, score, label = self.boxes[row].tolist(), float(self.scores[row]), int(self.labels[row])
        return Difference(kind=kind, reason=reason, excuse=excuse, row=int(row), box=box, score=score, label=label)


def malformation(spec: ModelSpec, outputs: Mapping[str, Array], image: int) -> str | None:
    """What is wrong with that image's outputs, whatever the right boxes are."""
    if short := [name for name, array in outputs.items() if len(array) <= image]:
        return f"{short[0]} has fewer rows than the batch has images."
    count, size = int(outputs["counts"][image]), outputs["boxes"].shape[1]
    if not 0 <= count <= size:
        return f"counts is {count}, but there are {size} rows."
    for name, array in outputs.items():
        if not np.isfinite(array[image]).all():
            return f"{name} holds NaN or Inf."
        if name != "counts" and array[image, count:].any():
            return f"{name} is not zero after its {count} real rows."
    if spec.detections and "labels" in outputs:
        classes = outputs["labels"][image, :count] - spec.detections.first_label
        if ((classes < 0) | (classes >= spec.detections.num_classes)).any():
            return f"labels holds one that none of the {spec.detections.num_classes} classes has."
    return None


def distances(expected: Rows, row: Any, found: Rows, others: Any, tolerance: Tolerance) -> Array:
    """How far those rows of `found` are from that row, or those rows, of `expected`. 1 is at the limit."""
    boxes, scores = expected.boxes[row], expected.scores[row]
    box = np.abs(boxes - found.boxes[others]).max(-1) / box_limits(boxes, tolerance)
    score = np.abs(scores - found.scores[others]) / score_limits(scores, tolerance)
    return np.where(expected.labels[row] == found.labels[others], np.maximum(box, score), np.inf)


def map_errors(name: str, expected: Array, found: Array) -> Array:
    """The signed errors in an extra output [n, ...]. A heat map's logits have no scale but their own largest."""
    if name == "masks":
        return found - expected
    largest = np.abs(expected).max(tuple(range(1, expected.ndim)), keepdims=True)
    return (found - expected) / np.maximum(largest / 2, 1)


def unequal_extra(expected: Rows, row: int, found: Rows, other: int, tolerance: Tolerance) -> str | None:
    """How the two rows' masks, or other maps, differ beyond the limits."""
    for name in sorted({*expected.extras, *found.extras}):
        if name not in expected.extras or name not in found.extras:
            return f"only one side has {name}"
        if expected.extras[name].shape[1:] != found.extras[name].shape[1:]:
            return f"the two sides' {name} have other sizes"
        errors = np.abs(map_errors(name, expected.extras[name][row, None], found.extras[name][other, None]))
        if errors.max() > tolerance.mask or errors.mean() > tolerance.mask_mean:
            return f"the {name} differ by up to {errors.max():.3g}, and by {errors.mean():.2g} on average"
    return None


def match(expected: Rows, found: Rows, tolerance: Tolerance) -> Array:
    """For each expected row, the found row of its label that is within `tolerance` in every output, or -1."""
    partners = np.full(len(expected), -1)
    shared = np.arange(min(len(expected), len(found)))
    in_place = shared[distances(expected, shared, found, shared, tolerance) <= 1]
    partners[in_place] = in_place
    free = np.ones(len(found), bool)
    free[in_place] = False
    limits = score_limits(expected.scores, tolerance)
    for row in np.flatnonzero(partners < 0):
        near = np.flatnonzero(free & (np.abs(found.scores - expected.scores[row]) <= limits[row]))
        apart = distances(expected, row, found, near, tolerance)
        if len(near) and apart.min() <= 1:
            partners[row] = near[apart.argmin()]
            free[partners[row]] = False
    if expected.extras or found.extras:
        for row in np.flatnonzero(partners >= 0):
            if unequal_extra(expected, int(row), found, partners[row], tolerance):
                partners[row] = -1
    return partners


def unpaired(partners: Array, found: Rows) -> tuple[list[int], list[int]]:
    """The expected rows and the found rows that have no partner."""
    return np.flatnonzero(partners < 0).tolist(), np.setdiff1d(np.arange(len(found)), partners).tolist()


def summarise(name: str, expected: Rows, found: Rows, partners: Array, **details: Any) -> ImageParity:
    """The counts, and the largest errors among the matched boxes."""
    wanted, given = expected[partners >= 0], found[partners[partners >= 0]]
    errors = {}
    if len(wanted):
        errors = {name: map_errors(name, maps, given.extras[name]) for name, maps in wanted.extras.items()}
        errors |= {"boxes": given.boxes - wanted.boxes, "scores": given.scores - wanted.scores}
    largest = {name: float(np.abs(values).max()) for name, values in errors.items()}
    return ImageParity(
        name=name,
        expected=len(expected),
        found=len(found),
        matched=len(wanted),
        box_error=largest.get("boxes", 0.0),
        score_error=largest.get("scores", 0.0),
        mask_error=max((largest.get(key, 0.0) for key in expected.extras), default=0.0),
        **details,
    )


def overlaps(box: Array, others: Array, offset: float = 0) -> tuple[Array, Array]:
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
