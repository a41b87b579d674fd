"""Pasting each detection's small mask into the photo, as each framework does.

Both rules are bilinear, so a pasted mask is `rows @ mask @ columns.T`, with one matrix of weights an axis.
"""

from typing import Literal

import torch
from torch import Tensor

PasteRule = Literal["resize", "sample"]

_CHUNK_PIXELS = 1 << 28  # of float32 held at once, when the result is thresholded


def paste_masks(
    rule: PasteRule, masks: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float | None = None
) -> Tensor:
    """[n, H, W] float32 probabilities, or bool where they reach `threshold`, for a photo of `size` (H, W).

    Args:
        masks: [n, M, M] float32 probabilities inside each box.
        boxes: [n, 4] in the photo's pixels; for "sample", none is empty.
    """
    rows, columns = (
        axis_weights(rule, *span, torch.arange(length, device=masks.device), masks.shape[-1])
        for span, length in zip(spans(rule, boxes, masks.shape[-1]), size, strict=True)
    )
    upright, across = rows @ masks, columns.mT
    if threshold is None:
        return upright @ across
    step = max(_CHUNK_PIXELS // (size[0] * size[1]), 1)
    return torch.cat([a @ b >= threshold for a, b in zip(upright.split(step), across.split(step), strict=True)])


def spans(rule: PasteRule, boxes: Tensor, side: int) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Where the mask is stretched to, along y and then x, as (start, length), each [n, 1]."""
    low, high = boxes.split(2, 1)
    if rule == "resize":  # the mask gains a ring of zeros, and the box grows to match, to whole pixels
        centre, half = (high + low) * 0.5, (high - low) * 0.5 * ((side + 2) / side)
        low = (centre - half).trunc()
        high = torch.maximum((centre + half).trunc(), low) + 1
    (x, y), (width, height) = low.split(1, 1), (high - low).split(1, 1)
    return (y, height), (x, width)


def axis_weights(rule: PasteRule, start: Tensor, length: Tensor, pixels: Tensor, side: int) -> Tensor:
    """[..., M]: how much each of `pixels` takes from each of the M = `side` mask cells along one axis."""
    ring = int(rule == "resize")
    offset = pixels + 0.5 - start
    position = offset * ((side + 2 * ring) / length) - (0.5 + ring)
    if ring:
        position = position.where((offset > 0) & (offset < length), -1)
    return (position[..., None] - torch.arange(side, device=pixels.device)).abs_().neg_().add_(1).clamp_(min=0)
