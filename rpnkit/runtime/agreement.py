"""How many of a float32 model's confident objects a lossy model keeps. Exporting and verifying both measure this."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rpnkit.spec.quantization import AgreementRule, QuantizationSpec

_DEVIATIONS = 2  # of sampling error: a sound model falls further short on one set of photos in forty


class Objects(Protocol):
    """One photo's boxes [n, 4], scores [n] and labels [n], with no padding."""

    @property
    def boxes(self) -> NDArray[Any]: ...
    @property
    def scores(self) -> NDArray[Any]: ...
    @property
    def labels(self) -> NDArray[Any]: ...


class Agreement(NamedTuple):
    kept: int
    objects: int


def measure_agreement(pairs: Iterable[tuple[Objects, Objects]], rule: AgreementRule) -> Agreement:
    """The totals over photos, each given as (the float32 model's objects, the lossy model's)."""
    kept = objects = 0
    for expected, found in pairs:
        confident = int((expected.scores > rule.min_score).sum())
        objects += confident
        kept += confident - len(lost_objects(expected, found, rule))
    return Agreement(kept, objects)


def lost_objects(expected: Objects, found: Objects, rule: AgreementRule) -> list[int]:
    """The confident rows of `expected` that `found` lacks. A found row stands for at most one, the best first."""
    lost = []
    free = np.ones(len(found.scores), bool)
    for row in np.argsort(-expected.scores, kind="stable"):
        if expected.scores[row] <= rule.min_score:
            break
        ious = box_ious(expected.boxes[row], found.boxes)
        similar_score = np.abs(found.scores - expected.scores[row]) <= rule.max_score_change
        candidates = free & similar_score & (found.labels == expected.labels[row]) & (ious >= rule.min_iou)
        if candidates.any():
            free[np.where(candidates, ious, -1).argmax()] = False
        else:
            lost.append(int(row))
    return lost


def least_agreement(record: QuantizationSpec, objects: int) -> float:
    """The share of `objects` confident objects that the model must keep to be as good as its `record` says.

    It is what export reached, less the sampling error of two sets of photos, which shrinks as they grow.
    """
    if not record.objects or not objects:
        return record.min_agreement
    share = (record.kept + 1) / (record.objects + 2)  # so that a perfect score on a few objects still has an error
    error = math.sqrt(share * (1 - share) * (1 / record.objects + 1 / objects))
    return max(record.kept / record.objects - _DEVIATIONS * error, 0.0)


def box_ious(box: NDArray[Any], others: NDArray[Any]) -> NDArray[np.float64]:
    """The IoU of `box` [4] with each of `others` [n, 4]. Equal boxes give 1, even if they have no area."""
    box, others = box.astype(np.float64), others.astype(np.float64)
    common = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(min=0).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - common
    return np.where((others == box).all(axis=1), 1.0, common / np.maximum(union, 1e-12))
