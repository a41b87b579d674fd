"""Greedy NMS within groups (pyramid levels, or classes), and the merge across them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import nms

Suppress = Callable[[Tensor, Tensor, float | None, int, int], Tensor]  # `suppress`, or a faster form of it


def suppress(boxes: Tensor, groups: Tensor, threshold: float | None, group_cap: int, cap: int) -> Tensor:
    """Positions of the first `cap` boxes that survive NMS within their group, at most `group_cap` a group.

    Args:
        boxes: [n, 4] float32, best first over all groups.
        groups: [n] int64.
        threshold: a kept box suppresses later ones whose IoU with it is strictly greater. None suppresses nothing.
    """
    # The operator is given ranks in place of scores, so that it never meets a tie.
    ranks = torch.arange(len(boxes), 0, -1, dtype=boxes.dtype, device=boxes.device)
    by_group, group_sizes = groups.argsort(stable=True), groups.unique(return_counts=True)[1]
    kept = [groups.new_empty(0)]
    for members in by_group.split(group_sizes.tolist()):
        if threshold is not None:
            members = members[nms(boxes[members], ranks[members], threshold)]
        kept.append(members[:group_cap])
    return torch.cat(kept).sort().values[:cap]
