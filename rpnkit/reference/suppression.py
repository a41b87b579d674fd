"""Greedy NMS within groups (pyramid levels, or classes), and the merge across them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import nms

# NMS is quadratic, so it starts on this many candidates for each box wanted, and reads on only as needed.
_FIRST_READ = 1.5


def survivors(boxes: Tensor, groups: Tensor, contenders: Tensor, threshold: float | None, group_cap: int) -> Tensor:
    """Those of `contenders`, ascending positions in `boxes`, that survive NMS among themselves."""
    sorted_groups, order = groups[contenders].sort(stable=True)
    sizes = sorted_groups.unique_consecutive(return_counts=True)[1].tolist()
    descending = torch.arange(len(contenders), 0, -1, dtype=boxes.dtype, device=boxes.device)
    kept = []
    for members in contenders[order].split(sizes):
        if threshold is not None and len(members) > 1:
            members = members[nms(boxes[members], descending[: len(members)], threshold)]
        kept.append(members[:group_cap])
    return torch.cat(kept).sort().values


def suppress(
    boxes: Tensor,
    groups: Tensor,
    threshold: float | None,
    group_cap: int,
    cap: int,
    survivors: Callable[..., Tensor] = survivors,
) -> Tensor:
    """Positions of the first `cap` boxes that survive NMS within their group, at most `group_cap` a group.

    Args:
        boxes: [n, 4] float32, best first over all groups.
        groups: [n] int64.
        threshold: a kept box suppresses later ones whose IoU with it is strictly greater. None suppresses nothing.
        survivors: the function above, or a faster form of it.
    """
    kept, read = groups.new_empty(0), 0
    until = int(cap * _FIRST_READ) + 1
    while read < len(boxes) and len(kept) < cap:
        # A box's fate depends only on the kept boxes before it, so the suppressed ones need no second look.
        contenders = torch.cat([kept, torch.arange(read, min(until, len(boxes)), device=boxes.device)])
        before, kept = len(kept), survivors(boxes, groups, contenders, threshold, group_cap)
        rate = max(len(kept) - before, 1) / (until - read)
        read, until = until, until + min(int(_FIRST_READ * (cap - len(kept)) / rate) + 64, 3 * until)
    return kept[:cap]
