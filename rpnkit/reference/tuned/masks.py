"""Pasting each mask only inside its box."""

import math
import mmap

import torch
from torch import Tensor

from rpnkit.reference.masks import axis_weights
from rpnkit.spec.pasting import PasteRule, Placement, place


def paste_masks(
    rule: PasteRule, masks: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float | None = None
) -> Tensor:
    """As `reference.masks.paste_masks`, for CPU tensors and a positive `threshold`."""
    side = masks.shape[-1]
    pasted = _zeros((len(masks), *size), torch.float32 if threshold is None else torch.bool)
    placement = place(torch, rule, boxes, side)
    along_x, along_y = (_windows(placement[:, axis], limit, side) for axis, limit in enumerate(size[::-1]))
    for canvas, mask, (top, rows), (left, columns) in zip(pasted, masks, along_y, along_x, strict=True):
        window = canvas[top : top + len(rows), left : left + len(columns)]
        if threshold is None:
            torch.mm(rows @ mask, columns.T, out=window)
        else:
            torch.ge(rows @ mask @ columns.T, threshold, out=window)
    return pasted


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On fresh pages from the system, which are zero already: those that no box reaches cost no time or memory."""
    if not (count := math.prod(shape)):
        return torch.zeros(shape, dtype=dtype)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


def _windows(along: Placement, limit: int, side: int) -> list[tuple[int, Tensor]]:
    """For each box, the first pixel that is painted along one axis, and the weights [pixels, M] from there."""
    first, stop = (bound.clamp(0, limit).long() for bound in (along.first, along.stop))
    sizes = (stop - first).clamp(min=0)
    owner = torch.repeat_interleave(sizes)
    pixels = torch.arange(len(owner)) + (first + sizes - sizes.cumsum(0))[owner]
    weights = axis_weights(along[owner], pixels, side)
    return list(zip(first.tolist(), weights.split(sizes.tolist()), strict=False))  # `split` of nothing gives one part
