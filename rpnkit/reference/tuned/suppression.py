"""NMS that compares only near boxes. An IoU above t needs an overlap above t along each axis alone."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rpnkit.reference import suppression

# Past these, comparing every pair is the faster way. Real proposals have about 20 and need under 15.
_MOST_NEIGHBOURS = 128  # a box, on average
_MOST_ROUNDS = 64
_MARGIN = 1e-3  # on the threshold, far above what rounding does to an IoU

Pairs = tuple[NDArray[np.intp], NDArray[np.intp]]


def survivors(boxes: Tensor, groups: Tensor, contenders: Tensor, threshold: float | None, group_cap: int) -> Tensor:
    """As `reference.suppression.survivors`, for finite CPU boxes that are not inverted."""
    places = contenders.numpy()
    members = groups.numpy()[places]
    if threshold is not None and threshold > _MARGIN:
        pairs = _overlapping(boxes.numpy()[places], members, threshold)
        alive = None if pairs is None else _resolve(pairs, len(places))
        if alive is not None:
            return torch.from_numpy(places[_within_cap(alive, members, group_cap)])
    return suppression.survivors(boxes, groups, contenders, threshold, group_cap)


def _overlapping(boxes: NDArray[np.float32], groups: NDArray[np.int64], threshold: float) -> Pairs | None:
    """Every (earlier, later) pair of one group with an IoU above `threshold`, or None if too many are near."""
    # 1. Sort by group, then left side. A box's neighbours start within the first (1 - t) of its width.
    left = boxes[:, 0] + groups * (4 * float(np.abs(boxes).max()) + 1)  # float64
    order = np.argsort(left)
    left, (x1, y1, x2, y2) = left[order], np.ascontiguousarray(boxes[order].T)
    width, height, least = x2 - x1, y2 - y1, threshold - _MARGIN
    following = np.arange(1, len(left) + 1)
    reach = np.searchsorted(left, left + (1 - least) * width, "right") - following
    if reach.sum() > _MOST_NEIGHBOURS * len(left):
        return None
    a = np.repeat(following - 1, reach)
    b = np.arange(len(a)) + np.repeat(following + reach - reach.cumsum(), reach)
    # 2. The same bound along y, where either box may be the upper one.
    near = np.flatnonzero(np.abs(y1.take(b) - np.repeat(y1, reach)) <= np.repeat(height * (1 / least - 1), reach))
    a, b = a[near], b[near]
    # 3. The IoU itself, in float32 and in the order of torchvision's kernel.
    shared = (np.minimum(x2[a], x2[b]) - x1[b]).clip(0) * (np.minimum(y2[a], y2[b]) - np.maximum(y1[a], y1[b])).clip(0)
    area = width * height
    with np.errstate(invalid="ignore"):  # two empty boxes give NaN, which is above no threshold
        above = np.flatnonzero(shared / (area[a] + area[b] - shared) > threshold)
    a, b = order[a[above]], order[b[above]]
    return np.minimum(a, b), np.maximum(a, b)


def _resolve(pairs: Pairs, count: int) -> NDArray[np.bool_] | None:
    """Repeat "alive unless an earlier box that is alive overlaps". Its fixed point is greedy NMS."""
    (earlier, later), alive = pairs, np.ones(count, np.bool_)
    for _ in range(_MOST_ROUNDS):
        before, alive = alive, np.ones(count, np.bool_)
        alive[later[before[earlier]]] = False
        if np.array_equal(alive, before):
            return alive
    return None


def _within_cap(alive: NDArray[np.bool_], groups: NDArray[np.int64], cap: int) -> NDArray[np.bool_]:
    for group in np.flatnonzero(np.bincount(groups[alive]) > cap):
        alive[np.flatnonzero(alive & (groups == group))[cap:]] = False
    return alive
