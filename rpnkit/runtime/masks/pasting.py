"""Pasting M x M masks into a photo, as runs of pixels.

Down one column of the photo, a bilinearly scaled mask is a polyline through M values. So the places where it crosses
one half are solved for, and no pixel is visited: a mask costs its width times M, whatever its height.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rpnkit.spec.coding import as_float32
from rpnkit.spec.pasting import PasteRule, place

Edges = NDArray[np.int64]

_COLUMNS_AT_ONCE = 4096  # keeps the polylines in the cache, and memory flat


def paste(
    masks: NDArray[np.float32], boxes: NDArray[np.float32], photo_size: tuple[int, int], rule: PasteRule
) -> list[Edges]:
    """For each mask [M, M] in its box, where its runs start and stop: rising values of `x * height + y`.

    A probability of exactly one half is inside when sampling, and outside when resizing.
    """
    side = masks.shape[-1]
    # Indexed by mask, column, row. The ring of zeros makes every polyline start and end outside the mask.
    ringed = np.zeros((len(masks), side + 2, side + 2), np.float32)
    ringed[:, 1:-1, 1:-1] = np.nan_to_num(masks.transpose(0, 2, 1))
    placement = place(np, rule, np.nan_to_num(boxes), side)
    cell = placement.length.astype(np.float64) / (side + 2 * placement.ring)
    origin = placement.start + cell * (placement.ring - 0.5) - 0.5  # the pixel at the ring's first knot
    first, stop = (np.clip(bound, 0, photo_size[::-1]).astype(np.int64) for bound in (placement.first, placement.stop))
    threshold = as_float32(0.5, steps=1 if rule == "resize" else -1)
    widths = np.maximum(stop[:, 0] - first[:, 0], 0)
    cuts = np.flatnonzero(np.diff(widths.cumsum() // _COLUMNS_AT_ONCE)) + 1
    height, span = photo_size[0], photo_size[0] * photo_size[1] + 1
    edges: list[Edges] = []
    for group in np.split(np.arange(len(masks)), cuts):
        owner = np.repeat(group, widths[group])
        x = np.arange(len(owner)) + np.repeat(stop[group, 0] - widths[group].cumsum(), widths[group])
        column, knot = _crossings(ringed, owner, (x - origin[owner, 0]) / cell[owner, 0], threshold)
        owner, x = owner[column], x[column]
        y = np.ceil(knot * cell[:, 1][owner] + origin[:, 1][owner]).clip(first[:, 1][owner], stop[:, 1][owner])
        places = _drop_empty_runs(owner * span + x * height + y.astype(np.int64))
        starts = [*np.searchsorted(places, group * span).tolist(), len(places)]
        edges += [places[a:b] - index * span for index, (a, b) in zip(group.tolist(), pairwise(starts), strict=True)]
    return edges


def _crossings(
    ringed: NDArray[np.float32], owner: NDArray[np.int64], across: NDArray[np.float64], threshold: float
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Read mask `owner[c]` down the fractional column `across[c]`; return each crossing's c and fractional row."""
    knots = ringed.shape[-1]
    across = across.clip(0, knots - 1)
    left = np.minimum(across.astype(np.int64), knots - 2)
    columns, index = ringed.reshape(-1, knots), owner * knots + left
    lines, rise = columns.take(index, axis=0), columns.take(index + 1, axis=0)
    rise -= lines
    rise *= (across - left).astype(np.float32)[:, None]
    lines += rise
    values = lines.ravel()
    inside = values > threshold
    before = np.flatnonzero(inside[1:] != inside[:-1])
    start, end = values[before].astype(np.float64), values[before + 1]
    column = before // knots
    return column, before - column * knots + (threshold - start) / (end - start)


def _drop_empty_runs(edges: Edges) -> Edges:
    """Remove runs that hold no pixel, and then gaps that hold none."""
    for offset in (0, 1):
        empty = 2 * np.flatnonzero(edges[offset:-1:2] == edges[offset + 1 :: 2]) + offset
        edges = np.delete(edges, np.concatenate([empty, empty + 1]))
    return edges
