"""The kernels that take each level's top K anchors and decode them, best first.

One level of one image is a list, numbered image * L + level. Grids are (part, level, image) throughout. `heights` and
`widths` hold each level's grid, and SPEC is a `proposals.LevelRules`.
"""

import triton
import triton.language as tl

from rpnkit.kernels.boxes import INF, store_box
from rpnkit.kernels.keys import RANK_TILE, append_keys, rank_keys, sort_keys, split_key
from rpnkit.kernels.levels import decode_anchors, level_shape, load_keys, pick
from rpnkit.kernels.tiles import load_count

COLUMNS = tl.constexpr(256)  # consecutive anchors that a program reads together, one a thread
_ROWS = tl.constexpr(16)  # such runs in flight at a time
GROUP_TILE = tl.constexpr(128)  # groups that a program owns, one a thread
_MEMBERS = tl.constexpr(32)  # of each, in flight at a time


@triton.jit
def screen_sizes(
    objectness, deltas, cell_anchors, image_sizes, images, heights, widths, padded, screened, SPEC: tl.constexpr
):
    """For a dialect that tests sizes before the top-k: a copy of the logits, with -Inf where the box fails."""
    level, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, columns, kinds = level_shape(heights, widths, level, SPEC)
    cells = rows * columns
    if tl.program_id(0) * COLUMNS < cells * kinds:
        offset = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        inside, index = offset < cells * kinds, offset % cells * kinds + offset // cells
        logit = tl.load(pick(objectness, level) + image * (cells * kinds) + offset, mask=inside).to(tl.float32)
        heads = (deltas, cell_anchors, image_sizes)
        _, passes = decode_anchors(heads, heights, widths, padded, level, image, index, logit, inside, SPEC)
        tl.store(pick(screened, level) + image * (cells * kinds) + offset, tl.where(passes, logit, -INF), mask=inside)


@triton.jit
def group_maxima(objectness, heights, widths, maxima, SPEC: tl.constexpr, GROUPS: tl.constexpr):
    """maxima [lists, GROUPS]: the best key of each group, where anchor i is in group i % GROUPS."""
    level, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    rows, columns, kinds = level_shape(heights, widths, level, SPEC)
    cells = rows * columns
    logits = pick(objectness, level) + image * (cells * kinds)
    best = tl.full([GROUP_TILE], 0, tl.int64)
    start = tl.program_id(0) * GROUP_TILE
    while start < cells * kinds:
        index = start + tl.arange(0, _MEMBERS)[:, None] * GROUPS + tl.arange(0, GROUP_TILE)[None, :]
        best = tl.maximum(best, tl.max(load_keys(logits, index, cells, kinds, SPEC), 0))
        start += _MEMBERS * GROUPS
    group = tl.program_id(0) * GROUP_TILE + tl.arange(0, GROUP_TILE)
    tl.store(maxima + (image * len(heights) + level) * GROUPS + group, best)


@triton.jit
def lower_bound(maxima, bounds, GROUPS: tl.constexpr, PARTS: tl.constexpr, SHARE: tl.constexpr):
    """bounds [lists, PARTS]: a key that SHARE of the part's maxima reach, and few more; 0 if there is none.

    Maxima are different anchors' keys, so with PARTS * SHARE >= K the least bound admits all of the top K.
    """
    part = tl.program_id(0)
    owner = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    member = tl.arange(0, GROUPS // PARTS)
    # Interleaved with a skew, so that every part sees all regions and all kinds of anchor.
    keys = tl.load(maxima + owner * GROUPS + (member * PARTS + (member + part) % PARTS))
    bound, bit = tl.full([], 0, tl.int64), tl.full([], 1 << 62, tl.int64)
    admitted = tl.sum((keys > 0).to(tl.int32), 0)
    while (admitted > SHARE + SHARE // 16) & (bit > 0):
        reached = tl.sum((keys >= (bound | bit)).to(tl.int32), 0)
        if reached >= SHARE:
            bound, admitted = bound | bit, reached
        bit >>= 1
    tl.store(bounds + owner * PARTS + part, bound)


@triton.jit
def _segments(heights, widths, level, image, SPEC: tl.constexpr, SEGMENTS: tl.constexpr):
    """Where a list's segments start, and the capacity of each, which is every anchor that is dealt to it."""
    before, own, total = 0, 0, 0
    for index in tl.static_range(len(heights)):
        runs = (heights[index] * widths[index] * SPEC.kinds[index] + (SEGMENTS * COLUMNS - 1)) // (SEGMENTS * COLUMNS)
        before, own = tl.where(level == index, total, before), tl.where(level == index, runs, own)
        total += runs
    return (image * total + before) * (SEGMENTS * COLUMNS), own * COLUMNS


@triton.jit
def gather_anchors(
    objectness, bounds, heights, widths, packed, ordered, sizes,
    SPEC: tl.constexpr, SEGMENTS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Sort the keys that reach the bound into segments of `ordered`, with their `sizes` [lists, SEGMENTS].

    Runs of COLUMNS anchors are dealt to the segments in turn. `packed` is scratch. Without `bounds`, all keys reach.
    """
    segment, level, image = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    owner = image * len(heights) + level
    rows, columns, kinds = level_shape(heights, widths, level, SPEC)
    cells = rows * columns
    count, start = 0, segment * COLUMNS
    if start < cells * kinds:
        logits = pick(objectness, level) + image * (cells * kinds)
        first, capacity = _segments(heights, widths, level, image, SPEC, SEGMENTS)
        first += segment * capacity
        bound = 1
        if bounds is not None:
            bound = tl.maximum(tl.min(tl.load(bounds + owner * PARTS + tl.arange(0, PARTS)), 0), 1)
        while start < cells * kinds:
            index = start + tl.arange(0, _ROWS)[:, None] * (SEGMENTS * COLUMNS) + tl.arange(0, COLUMNS)[None, :]
            keys = load_keys(logits, index, cells, kinds, SPEC)
            count = append_keys(packed + first, count, keys, keys >= bound)
            start += _ROWS * SEGMENTS * COLUMNS
        sort_keys(packed + first, count, ordered + first)
    tl.store(sizes + owner * SEGMENTS + segment, count)


@triton.jit
def rank_anchors(
    ordered, sizes, deltas, cell_anchors, image_sizes, images, heights, widths, padded, depth, boxes, logits, lengths,
    SPEC: tl.constexpr, SEGMENTS: tl.constexpr,
):  # fmt: skip
    """boxes [lists, depth, 4] and logits [lists, depth], best first, with -Inf for a box that fails its tests.

    Only the first `lengths` [lists] rows are written. `images` is an input for the sake of its shape, `padded`.
    """
    level, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    owner = image * len(heights) + level
    first, capacity = _segments(heights, widths, level, image, SPEC, SEGMENTS)
    counts = load_count(sizes + owner * SEGMENTS + tl.arange(0, SEGMENTS), capacity)
    total = tl.sum(counts, 0)
    tl.store(lengths + owner, tl.minimum(total, depth), mask=tl.program_id(0) == 0)
    start = tl.program_id(0) * RANK_TILE
    while start < total:
        keys, rank = rank_keys(ordered + first, capacity, counts, start, SEGMENTS)
        logit, index = split_key(keys)
        taken = (keys > 0) & (rank < depth)
        heads = (deltas, cell_anchors, image_sizes)
        box, passes = decode_anchors(heads, heights, widths, padded, level, image, index, logit, taken, SPEC)
        store_box(boxes + 4 * (owner * depth + rank), box, taken)
        tl.store(logits + owner * depth + rank, tl.where(passes, logit, -INF), mask=taken)
        start += tl.num_programs(0) * RANK_TILE
