"""Pasting each detection's small mask into the photo, as each framework does.

Both rules are bilinear, so a pasted mask is `rows @ mask @ columns.T`, with one matrix of weights an axis.
"""

import torch
from torch import Tensor

from rpnkit.spec.pasting import PasteRule, Placement, place

_CHUNK_PIXELS = 1 << 28  # of float32 held at once, when the result is thresholded


def paste_masks(
    rule: PasteRule, masks: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float | None = None
) -> Tensor:
    """[n, H, W] float32 probabilities, or bool where they reach `threshold`, for a photo of `size` (H, W).

    Args:
        masks: [n, M, M] float32 probabilities inside each box.
        boxes: [n, 4] in the photo's pixels.
    """
    side = masks.shape[-1]
    placement = place(torch, rule, boxes, side)
    columns, rows = (
        axis_weights(placement[:, axis, None], torch.arange(length, device=masks.device), side)
        for axis, length in enumerate(size[::-1])
    )
    upright, across = rows @ masks, columns.mT
    if threshold is None:
        return upright @ across
    step = max(_CHUNK_PIXELS // (size[0] * size[1]), 1)
    return torch.cat([a @ b >= threshold for a, b in zip(upright.split(step), across.split(step), strict=True)])


def axis_weights(along: Placement, pixels: Tensor, side: int) -> Tensor:
    """[..., M]: how much each of `pixels` takes from each of the M = `side` mask cells along one axis."""
    position = (pixels + 0.5 - along.start) * ((side + 2 * along.ring) / along.length) - (0.5 + along.ring)
    position = position.where((pixels >= along.first) & (pixels < along.stop), -1)
    return (position[..., None] - torch.arange(side, device=pixels.device)).abs_().neg_().add_(1).clamp_(min=0)
