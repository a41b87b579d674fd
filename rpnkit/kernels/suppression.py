"""Greedy NMS on lists that are sorted best first, stopping at a cap.

The whole GPU marks the overlaps among a list's first rows, its head, which nearly always holds enough survivors. One
program a list then resolves them block by block. If it must read past the head, it tests each further block against
the boxes kept so far. So memory does not grow with the square of a list's length.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from rpnkit.kernels.boxes import INF, load_compared, overlaps, rounding_margin
from rpnkit.kernels.keys import make_key, split_key
from rpnkit.kernels.launch import Geometry, Launch, Shapes, ceil_div, power_of_two
from rpnkit.kernels.tiles import load_count

_TILE = tl.constexpr(128)  # boxes along each side of the squares in which IoUs are computed
_MAX_BLOCK = 512  # rows of the head that are resolved together
_HEAD_PER_BOX, _MIN_HEAD, _MAX_HEAD = 4, 1024, 8192  # the longest head has a mask of 8 MB


@dataclass(frozen=True)
class Rule:
    """A box suppresses a later one if their IoU, with `offset` added to x2 and y2, is above `threshold`."""

    threshold: float
    offset: int = 0

    @property
    def margin(self) -> float:
        return rounding_margin(self.threshold)


@triton.jit
def _overlap_words(boxes, labels, start, length, others, other_count, kept, RULE: tl.constexpr):
    """[4, _TILE] words: bit b of [w, r] is set if box `others + 32 * w + b` would suppress row `start + r`.

    Those boxes are earlier rows, or with `kept` = (keys, the index of row 0), the rows of those kept keys.
    """
    # Axes: bit, quarter of the rows, word, row. A thread meets eight boxes at a time, which fit its registers.
    row = start + 32 * tl.arange(0, 4)[None, :, None, None] + tl.arange(0, 32)[None, None, None, :]
    box = load_compared(boxes + 4 * row, row < length, RULE)
    if labels is not None:
        label = tl.load(labels + row, mask=row < length)
    words = tl.full([4, 4, 32], 0, tl.int32)
    for byte in range(4):
        bit = 8 * byte + tl.arange(0, 8)[:, None, None, None]
        other = others + 32 * tl.arange(0, 4)[None, None, :, None] + bit
        present = other < other_count
        if kept is not None:
            other = split_key(tl.load(kept[0] + other, mask=present, other=0))[1] - kept[1]
        hit = overlaps(load_compared(boxes + 4 * other, present, RULE), box, RULE)
        if labels is not None:
            hit &= tl.load(labels + other, mask=present) == label
        words |= tl.sum(tl.where(hit, 1 << bit, 0), 0)
    words = tl.reshape(tl.permute(words, 1, 0, 2), [4, _TILE])
    if kept is None:
        earlier = start + tl.arange(0, _TILE)[None, :] - (others + 32 * tl.arange(0, 4)[:, None])
        words &= tl.where(earlier < 32, (1 << tl.minimum(tl.maximum(earlier, 0), 31)) - 1, -1)
    return words


@triton.jit
def mark_overlaps(boxes, labels, lengths, depth, mask, RULE: tl.constexpr, HEAD: tl.constexpr):
    """mask [lists, HEAD / 32, HEAD]: bit b of [w, r] is set if row 32 * w + b comes before row r and overlaps it.

    Program (i, j, list) compares tile i with the earlier tile j. Nothing is written for j > i, or past the list's end.
    """
    tile, earlier_tile, owner = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    length = load_count(lengths + owner, depth)
    if (earlier_tile <= tile) & (tile * _TILE < length):
        if labels is not None:
            labels += owner * depth
        boxes += 4 * owner * depth
        words = _overlap_words(boxes, labels, tile * _TILE, length, earlier_tile * _TILE, length, None, RULE)
        word, row = 4 * earlier_tile + tl.arange(0, 4), tile * _TILE + tl.arange(0, _TILE)
        tl.store(mask + owner * (HEAD // 32 * HEAD) + (word[:, None] * HEAD + row[None, :]), words)


@triton.jit
def _pack(flags):
    return tl.sum(tl.reshape(flags.to(tl.int32), [flags.shape[0] // 32, 32]) << tl.arange(0, 32)[None, :], 1)


@triton.jit
def _no_bits(words):
    """[R]: whether a row of [W, R] words is all zero."""
    return tl.max(words.to(tl.uint32, bitcast=True), 0) == 0


@triton.jit
def _settle(words, eligible):
    """Repeat "alive unless an alive earlier row overlaps" until nothing changes, which is exactly greedy NMS.

    Each round settles one more row at least. Returns which rows are alive, as flags and as words.
    """
    alive, bits = eligible, _pack(eligible)
    rounds_left = tl.full([], eligible.shape[0], tl.int32)
    while rounds_left > 0:
        alive = eligible & _no_bits(words & bits[:, None])
        before, bits = bits, _pack(alive)
        rounds_left = (rounds_left - 1) * tl.max((bits != before).to(tl.int32), 0)
    return alive, bits


@triton.jit
def _keep(kept, count, alive, score, position, CAP: tl.constexpr):
    slot = count + tl.cumsum(alive.to(tl.int32), 0) - 1
    tl.store(kept + slot, make_key(score, position), mask=alive & (slot < CAP))
    return tl.minimum(count + tl.sum(alive.to(tl.int32), 0), CAP)


@triton.jit
def resolve_overlaps(
    boxes, scores, labels, lengths, mask, depth, kept, kept_counts,
    RULE: tl.constexpr, CAP: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, HAS_TAIL: tl.constexpr,
):  # fmt: skip
    """kept [lists, CAP]: the keys of each list's first `kept_counts` survivors, with level * depth + row as the index.

    A row whose score is -Inf neither survives nor suppresses. Program (level, image) owns one list.
    """
    first = tl.program_id(0) * depth
    owner = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    length = load_count(lengths + owner, depth)
    scores, kept, mask = scores + owner * depth, kept + owner * CAP, mask + owner * (HEAD // 32 * HEAD)
    word, block = tl.arange(0, BLOCK // 32)[:, None], tl.arange(0, HEAD // BLOCK)[:, None]
    survivors = tl.full([HEAD // BLOCK, BLOCK // 32], 0, tl.int32)
    count, start = 0, 0
    while (start < tl.minimum(length, HEAD)) & (count < CAP):
        row = start + tl.arange(0, BLOCK)
        score = tl.load(scores + row, mask=row < length, other=-INF)
        column, has_row = mask + (word * HEAD + row[None, :]), row[None, :] < length
        own = tl.load(column + start // 32 * HEAD, mask=has_row & (start + 32 * word <= row[None, :]), other=0)
        eligible = score > -INF
        earlier = 0
        while earlier * BLOCK < start:
            words = tl.load(column + earlier * (BLOCK // 32 * HEAD), mask=has_row, other=0)
            eligible &= _no_bits(words & tl.sum(tl.where(block == earlier, survivors, 0), 0)[:, None])
            earlier += 1
        alive, bits = _settle(own, eligible)
        survivors = tl.where(block == earlier, bits[None, :], survivors)
        count = _keep(kept, count, alive, score, first + row, CAP)
        start += BLOCK
    if HAS_TAIL:
        if labels is not None:
            labels += owner * depth
        count = _resolve_tail(boxes + 4 * owner * depth, scores, labels, kept, count, first, start, length, RULE, CAP)
    tl.store(kept_counts + owner, count)


@triton.jit
def _resolve_tail(boxes, scores, labels, kept, count, first, start, length, RULE: tl.constexpr, CAP: tl.constexpr):
    while (start < length) & (count < CAP):
        tl.debug_barrier()  # other threads wrote the kept keys
        row = start + tl.arange(0, _TILE)
        score = tl.load(scores + row, mask=row < length, other=-INF)
        eligible = score > -INF
        slot = 0
        while slot < count:
            eligible &= _no_bits(_overlap_words(boxes, labels, start, length, slot, count, (kept, first), RULE))
            slot += _TILE
        alive, _bits = _settle(_overlap_words(boxes, labels, start, length, start, length, None, RULE), eligible)
        count = _keep(kept, count, alive, score, first + row, CAP)
        start += _TILE
    return count


@triton.jit
def keep_scored(scores, lengths, depth, kept, kept_counts, CAP: tl.constexpr, BLOCK: tl.constexpr):
    """The outputs of `resolve_overlaps`, with no NMS. Without `lengths`, every list has `depth` rows."""
    owner = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    length = depth if lengths is None else load_count(lengths + owner, depth)
    count, start = 0, 0
    while (start < length) & (count < CAP):
        row = start + tl.arange(0, BLOCK)
        score = tl.load(scores + owner * depth + row, mask=row < length, other=-INF)
        count = _keep(kept + owner * CAP, count, score > -INF, score, tl.program_id(0) * depth + row, CAP)
        start += BLOCK
    tl.store(kept_counts + owner, count)


def suppression_chain(
    rule: Rule | None, longest: int | None, cap: int, *, has_labels: bool = False, has_lengths: bool = True
) -> list[Launch]:
    """From "candidate_boxes" [N, L, K, 4], "candidate_scores" and "lengths" to "kept" and "kept_counts".

    Args:
        longest: the most rows that a list can have, if the spec says.
        has_labels: only boxes with the same "candidate_labels" suppress each other.
    """
    labels = "candidate_labels" if has_labels else None
    wanted = min(max(_HEAD_PER_BOX * cap, _MIN_HEAD), _MAX_HEAD)
    head = power_of_two(max(min(wanted, longest or wanted), _TILE.value))
    block = min(head, _MAX_BLOCK)

    def marking(shapes: Shapes) -> Geometry:
        batch, levels, depth, _ = shapes["candidate_boxes"]
        tiles = ceil_div(min(head, longest or head), _TILE.value)
        return Geometry((tiles, tiles, batch * levels), (depth,), ((batch, levels, head // 32, head),))

    def keeping(shapes: Shapes) -> Geometry:
        batch, levels, depth = shapes["candidate_scores"]
        return Geometry((levels, batch, 1), (depth,), ((batch, levels, cap), (batch, levels)))

    if rule is None:
        inputs = ("candidate_scores", "lengths" if has_lengths else None)
        constants = {"CAP": cap, "BLOCK": 1024}
        return [Launch(keep_scored, inputs, {"kept": "int64", "kept_counts": "int32"}, keeping, constants, warps=8)]
    mark = Launch(
        mark_overlaps,
        inputs=("candidate_boxes", labels, "lengths"),
        outputs={"overlap_mask": "int32"},
        geometry=marking,
        constants={"RULE": rule, "HEAD": head},
        warps=8,
    )
    resolve = Launch(
        resolve_overlaps,
        inputs=("candidate_boxes", "candidate_scores", labels, "lengths", "overlap_mask"),
        outputs={"kept": "int64", "kept_counts": "int32"},
        geometry=keeping,
        constants={"RULE": rule, "CAP": cap, "HEAD": head, "BLOCK": block, "HAS_TAIL": not longest or longest > head},
        warps=min(block // 32, 8),
    )
    return [mark, resolve]
