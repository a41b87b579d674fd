"""NMS that reads no further than it must, and on a CPU compares only near boxes.

An IoU above t needs an IoU above t along each axis alone, which puts the centres within (1 / t - 1) / 2 of either side.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rpnkit.reference import suppression

_FIRST_READ = 1.5  # candidates for each box wanted. NMS is quadratic, so the rest are read only as needed
# A crowded group goes to the ordinary operator, which is quick when it keeps few boxes. Tuned on real proposals.
_CROWDED_SHARE = 1 / 4  # a group is crowded if its average box has this share of it as neighbours along x
_MOST_NEIGHBOURS = 256  # or has this many neighbours, which bounds the memory
_FEW_PAIRS = 4096  # comparing this many pairs costs less than one call of the operator
_MARGIN = 1e-3  # on the threshold, far above what rounding does to an IoU

Indices = NDArray[np.intp]


def suppress(boxes: Tensor, groups: Tensor, threshold: float | None, group_cap: int, cap: int) -> Tensor:
    """As `reference.suppression.suppress`, for finite boxes that are not inverted."""
    kept, read = groups.new_empty(0), 0
    until = int(cap * _FIRST_READ) + 1
    while read < len(boxes) and len(kept) < cap:
        # A box's fate depends only on the kept boxes before it, so the suppressed ones need no second look.
        contenders = torch.cat([kept, torch.arange(read, min(until, len(boxes)), device=boxes.device)])
        kept_before = len(kept)
        kept = survivors(boxes.detach(), groups, contenders, threshold, group_cap)
        survival_rate = max(len(kept) - kept_before, 1) / (until - read)
        likely_enough = int(_FIRST_READ * (cap - len(kept)) / survival_rate) + 64
        read, until = until, until + min(likely_enough, 3 * until)
    return kept[:cap]


def plain_survivors(
    boxes: Tensor, groups: Tensor, contenders: Tensor, threshold: float | None, group_cap: int
) -> Tensor:
    """Those of `contenders`, ascending positions in `boxes`, that survive NMS among themselves."""
    return contenders[suppression.suppress(boxes[contenders], groups[contenders], threshold, group_cap, len(boxes))]


def survivors(boxes: Tensor, groups: Tensor, contenders: Tensor, threshold: float | None, group_cap: int) -> Tensor:
    """As `plain_survivors`, by comparing only near boxes."""
    if threshold is None or threshold <= 2 * _MARGIN or not boxes.is_cpu:
        return plain_survivors(boxes, groups, contenders, threshold, group_cap)
    places = contenders.numpy()
    corners, members = boxes.numpy().take(places, 0), groups.numpy()[places]
    spread = (1 / (threshold - _MARGIN) - 1) / 2
    # 1. In the order of group and then x, a box's neighbours are the few that follow it.
    centres = members * (4 * (1 + spread) * float(np.abs(corners).max()) + 1) + corners[:, 0] / 2 + corners[:, 2] / 2
    order = np.argsort(centres)
    centres, corners = centres[order], np.ascontiguousarray(corners.take(order, 0).T)
    reach = np.searchsorted(centres, centres + spread * (corners[2] - corners[0]), "right")
    reach -= np.arange(1, len(order) + 1)
    sizes, pairs = np.bincount(members), np.bincount(members[order], reach)
    crowded = (pairs > sizes * np.minimum(sizes * _CROWDED_SHARE, _MOST_NEIGHBOURS) + _FEW_PAIRS)[members]
    reach[crowded[order]] = 0
    # 2. Compare only those.
    a, b = (order[side] for side in _overlapping(corners, reach, spread, threshold))
    alive = _resolve(np.minimum(a, b), np.maximum(a, b), ~crowded)
    for group in np.flatnonzero(sizes > group_cap):
        alive[np.flatnonzero(alive & (members == group))[group_cap:]] = False
    if not crowded.any():
        return torch.from_numpy(places[alive])
    others = plain_survivors(boxes, groups, torch.from_numpy(places[crowded]), threshold, group_cap)
    return torch.from_numpy(np.sort(np.concatenate([places[alive], others.numpy()])))


def _overlapping(
    corners: NDArray[np.float32], reach: Indices, spread: float, threshold: float
) -> tuple[Indices, Indices]:
    """Among each of `corners` [4, n] and the `reach` boxes after it, the pairs with an IoU above `threshold`."""
    x1, y1, x2, y2 = corners
    a = np.repeat(np.arange(len(reach)), reach)
    b = np.arange(len(a)) + np.repeat(np.arange(1, len(reach) + 1) + reach - reach.cumsum(), reach)
    centres, height = (y1 + y2) / 2, y2 - y1
    within = spread * height + 1e-6 * np.abs(centres)  # a centre is rounded
    near = np.flatnonzero(np.abs(centres.take(b) - np.repeat(centres, reach)) <= np.repeat(within, reach))
    a, b = a.take(near), b.take(near)
    # In float32, and in the order of torchvision's operator.
    across, down = (np.minimum(hi[a], hi[b]) - np.maximum(lo[a], lo[b]) for lo, hi in ((x1, x2), (y1, y2)))
    shared, area = np.maximum(across, 0) * np.maximum(down, 0), (x2 - x1) * height
    with np.errstate(invalid="ignore"):  # two empty boxes give NaN, which is above no threshold
        above = np.flatnonzero(shared / (area[a] + area[b] - shared) > threshold)
    return a[above], b[above]


def _resolve(earlier: Indices, later: Indices, alive: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Greedy NMS on the overlapping pairs. Each round, boxes with no live earlier partner suppress their later ones."""
    while len(earlier):
        safe = alive.copy()
        safe[later] = False
        alive[later.compress(safe[earlier])] = False
        undecided = np.flatnonzero(alive[earlier] & alive[later])
        earlier, later = earlier[undecided], later[undecided]
    return alive
