"""Reading the pyramid level that a program works on. Anchor i is kind i % A of cell i // A."""

import triton
import triton.language as tl

from rpnkit.kernels.boxes import INF, decode_and_test, load_four
from rpnkit.kernels.keys import make_key
from rpnkit.kernels.tiles import load_tile


@triton.jit
def pick(values, level):
    """Item `level` of a tuple with an item for each level."""
    value = values[0]
    for index in tl.static_range(1, len(values)):
        if level == index:
            value = values[index]
    return value


@triton.jit
def level_shape(heights, widths, level, SPEC: tl.constexpr):
    """The level's rows, columns and anchors a cell. The last is a constant when all levels agree."""
    rows, columns, kinds = heights[0], widths[0], tl.full([], SPEC.kinds[0], tl.int32)
    for index in tl.static_range(1, len(heights)):
        if level == index:
            rows, columns, kinds = heights[index], widths[index], tl.full([], SPEC.kinds[index], tl.int32)
    return rows, columns, kinds


@triton.jit
def load_keys(logits, index, cells, kinds, SPEC: tl.constexpr):
    """The keys of anchors `index`, from one image's logits [A, cells]; 0 past the end, or for too low a logit."""
    cell = (index.to(tl.uint32) // kinds.to(tl.uint32)).to(tl.int32)
    logit = load_tile(logits + ((index - cell * kinds) * cells + cell), cell < cells, -INF).to(tl.float32)
    return tl.where(logit >= SPEC.min_logit, make_key(logit, index), 0)


@triton.jit
def decode_anchors(heads, heights, widths, padded, level, image, index, logit, mask, SPEC: tl.constexpr):
    """The boxes of anchors `index`, and whether each passes. `heads` is (deltas, cell anchors, image sizes)."""
    deltas, cell_anchors, image_sizes = heads
    rows, columns, kinds = level_shape(heights, widths, level, SPEC)
    cells, cell, kind = rows * columns, index // kinds, index % kinds
    mask &= cell < cells
    if SPEC.coding.dialect.strides_from_grid:
        step_y, step_x = padded[0] // rows, padded[1] // columns
    else:
        step_y = tl.full([], SPEC.strides[0], tl.int32)
        for other in tl.static_range(1, len(heights)):
            step_y = tl.where(level == other, SPEC.strides[other], step_y)
        step_x = step_y
    y, x = (cell // columns * step_y).to(tl.float32), (cell % columns * step_x).to(tl.float32)
    x1, y1, x2, y2 = load_four(cell_anchors + 4 * (kind * len(heights) + level), 1, mask)
    delta = load_four(pick(deltas, level) + image * (4 * kinds * cells) + (4 * kind * cells + cell), cells, mask)
    anchor = (x1 + x, y1 + y, x2 + x, y2 + y)
    box, passes = decode_and_test(anchor, delta, image_sizes + 2 * image, SPEC)
    if SPEC.coding.dialect.drops_non_finite:
        passes &= logit < INF
    return box, passes
