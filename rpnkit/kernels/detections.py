"""The second stage's selection. An image's (proposal, class) pairs are one list, in which NMS compares labels.

So the work follows the number of pairs above the score threshold, not the number of classes.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from rpnkit.kernels.boxes import INF, decode_and_test, load_four, store_box
from rpnkit.kernels.keys import RANK_TILE, append_keys, make_key, rank_keys, sort_keys, split_key
from rpnkit.kernels.launch import Dim, Geometry, Launch, Shapes, ceil_div, power_of_two
from rpnkit.kernels.merge import merge_launch
from rpnkit.kernels.suppression import Rule, suppression_chain
from rpnkit.kernels.tiles import load_count
from rpnkit.spec import BoxCoding, DetectionSpec
from rpnkit.spec.coding import as_float32

_ROWS = tl.constexpr(16)  # proposals that a program scores together
_SEGMENTS = tl.constexpr(64)


@dataclass(frozen=True)
class PairRules:
    """The part of a spec that is compiled into these kernels. Pair i is class i % classes of proposal i // classes."""

    classes: int
    first_label: int
    min_score: float
    takes_probabilities: bool
    shares_deltas: bool
    coding: BoxCoding


@triton.jit
def gather_pairs(
    class_logits, proposal_counts, rows, capacity, packed, ordered, sizes, SPEC: tl.constexpr, COLUMNS: tl.constexpr
):
    """Score the pairs, and sort the keys of those that score enough into segments of `ordered`, with their `sizes`.

    Program (segment, image) is dealt runs of _ROWS proposals in turn. `packed` is scratch.
    """
    segment, image = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first = (image * _SEGMENTS + segment) * capacity
    real_rows = tl.minimum(tl.load(proposal_counts + image), rows)
    count, start = 0, segment * _ROWS
    while start < real_rows:
        row = start + tl.arange(0, _ROWS)[:, None]
        logits, real = class_logits + (image * rows + row) * (SPEC.classes + 1), row < real_rows
        if not SPEC.takes_probabilities:
            peak, total = _softmax_terms(logits, real, SPEC, COLUMNS)
        for offset in range(0, SPEC.classes, COLUMNS):
            column = offset + tl.arange(0, COLUMNS)[None, :]
            score = _load_logits(logits, real, column + SPEC.first_label, SPEC)
            if not SPEC.takes_probabilities:
                score = tl.div_rn(tl.exp(score - peak), total)
            chosen = real & (column < SPEC.classes) & (score >= SPEC.min_score)
            count = append_keys(packed + first, count, make_key(score, row * SPEC.classes + column), chosen)
        start += _SEGMENTS * _ROWS
    sort_keys(packed + first, count, ordered + first)
    tl.store(sizes + image * _SEGMENTS + segment, count)


@triton.jit
def _softmax_terms(logits, real, SPEC: tl.constexpr, COLUMNS: tl.constexpr):
    """Each row's largest logit, which is Inf if one is NaN, and its sum of exp(logit - that)."""
    peak, total = tl.full([_ROWS, 1], -INF, tl.float32), tl.full([_ROWS, 1], 0, tl.float32)
    for offset in range(0, SPEC.classes + 1, COLUMNS):
        values = _load_logits(logits, real, offset + tl.arange(0, COLUMNS)[None, :], SPEC)
        peak = tl.maximum(peak, tl.max(tl.where(values == values, values, INF), 1, keep_dims=True))
    for offset in range(0, SPEC.classes + 1, COLUMNS):
        values = _load_logits(logits, real, offset + tl.arange(0, COLUMNS)[None, :], SPEC)
        total += tl.sum(tl.exp(values - peak), 1, keep_dims=True)
    return peak, total


@triton.jit
def _load_logits(logits, real, column, SPEC: tl.constexpr):
    return tl.load(logits + column, mask=real & (column <= SPEC.classes), other=-INF).to(tl.float32)


@triton.jit
def rank_pairs(
    ordered, sizes, proposals, box_deltas, image_sizes, rows, row_deltas, capacity, boxes, scores, labels, lengths,
    SPEC: tl.constexpr,
):  # fmt: skip
    """An image's decoded boxes, scores and labels, best first, with the score -Inf for a box that fails its tests.

    Only the first `lengths` [N] rows are written.
    """
    image = tl.program_id(1).to(tl.int64)
    first = image * _SEGMENTS * capacity
    counts = load_count(sizes + image * _SEGMENTS + tl.arange(0, _SEGMENTS), capacity)
    total = tl.sum(counts, 0)
    tl.store(lengths + image, total, mask=tl.program_id(0) == 0)
    start = tl.program_id(0) * RANK_TILE
    while start < total:
        keys, rank = rank_keys(ordered + first, capacity, counts, start, _SEGMENTS)
        score, index = split_key(keys)
        real = (keys > 0) & (index < rows * SPEC.classes) & (rank < total)
        row, label = image * rows + index // SPEC.classes, index % SPEC.classes + SPEC.first_label
        delta = load_four(box_deltas + row * row_deltas + (0 if SPEC.shares_deltas else 4 * label), 1, real)
        proposal = load_four(proposals + 4 * row, 1, real)
        box, passes = decode_and_test(proposal, delta, image_sizes + 2 * image, SPEC)
        store_box(boxes + 4 * (first + rank), box, real)
        tl.store(scores + first + rank, tl.where(passes, score, -INF), mask=real)
        tl.store(labels + first + rank, label, mask=real)
        start += tl.num_programs(0) * RANK_TILE


@cache
def detection_chain(spec: DetectionSpec) -> tuple[Launch, ...]:
    """From "proposals", "proposal_counts", "class_logits", "box_deltas" and "image_sizes" to the final detections."""
    classes, size, segments = spec.num_classes, spec.max_detections, _SEGMENTS.value
    rules = PairRules(
        classes=classes,
        first_label=spec.first_label,
        min_score=as_float32(spec.score_thresh, 1),
        takes_probabilities=spec.takes_probabilities,
        shares_deltas=spec.class_agnostic_boxes,
        coding=spec.coding,
    )
    # A softmax sums to one, give or take rounding, which bounds how many of a proposal's scores can pass.
    is_bounded = not spec.takes_probabilities and spec.score_thresh * classes > 1
    per_row = min(classes, int(1.01 / spec.score_thresh)) if is_bounded else classes

    def capacity(rows: Dim) -> Dim:
        return ceil_div(rows, segments * _ROWS.value) * (_ROWS.value * per_row)

    def gathering(shapes: Shapes) -> Geometry:
        batch, rows, _ = shapes["class_logits"]
        keys = (batch, segments, capacity(rows))
        return Geometry((segments, batch, 1), (rows, capacity(rows)), (keys, keys, (batch, segments)))

    def ranking(shapes: Shapes) -> Geometry:
        batch, rows, row_deltas = shapes["box_deltas"]
        pairs = (batch, 1, capacity(rows) * segments)
        grid = (ceil_div(rows * per_row, 4 * RANK_TILE.value), batch, 1)  # few images come near the capacity
        return Geometry(grid, (rows, row_deltas, capacity(rows)), ((*pairs, 4), pairs, pairs, (batch, 1)))

    gather = Launch(
        gather_pairs,
        inputs=("class_logits", "proposal_counts"),
        outputs={"packed": "int64", "ordered": "int64", "segment_sizes": "int32"},
        geometry=gathering,
        constants={"SPEC": rules, "COLUMNS": min(power_of_two(classes + 1), 256)},
        warps=8,
    )
    rank = Launch(
        rank_pairs,
        inputs=("ordered", "segment_sizes", "proposals", "box_deltas", "image_sizes"),
        outputs={
            "candidate_boxes": "float32",
            "candidate_scores": "float32",
            "candidate_labels": "int32",
            "lengths": "int32",
        },
        geometry=ranking,
        constants={"SPEC": rules},
        warps=16,
    )
    return (
        gather,
        rank,
        *suppression_chain(Rule(spec.iou_threshold, spec.iou_offset), None, size, has_labels=True),
        merge_launch(1, size, size, has_labels=True),
    )
