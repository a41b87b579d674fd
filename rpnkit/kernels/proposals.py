"""The launches of the proposal stage."""

from dataclasses import dataclass
from functools import cache, reduce
from operator import add

import numpy as np

from rpnkit.kernels import candidates
from rpnkit.kernels.keys import RANK_TILE
from rpnkit.kernels.launch import Dim, Geometry, Launch, Shapes, ceil_div, power_of_two
from rpnkit.kernels.merge import merge_launch
from rpnkit.kernels.suppression import Rule, suppression_chain
from rpnkit.spec import BoxCoding, ProposalSpec, head_names

_COLUMNS, _GROUP_TILE, _RANK_TILE = candidates.COLUMNS.value, candidates.GROUP_TILE.value, RANK_TILE.value
_GROUPS_PER_BOX = 4  # few groups then hold two of the top K, so about 1.2 K keys reach the bound
_GROUPS_PER_PART = 4096  # what one program bisects in its registers; also the least, so that 32 programs read a level
_MAX_SEGMENTS = 64  # more make each segment's sort shorter, and each key's search longer


@dataclass(frozen=True)
class LevelRules:
    """The part of a spec that is compiled into the candidate kernels."""

    kinds: tuple[int, ...]  # anchors a cell
    strides: tuple[int, ...]
    min_logit: float
    coding: BoxCoding


@cache
def proposal_chain(spec: ProposalSpec, has_images: bool) -> tuple[Launch, ...]:
    """From the heads and "image_sizes" to "boxes", "scores" and "counts". "images" gives the padded size."""
    rule = None if spec.iou_threshold is None else Rule(spec.iou_threshold, spec.rules.iou_offset)
    return (
        *_candidate_chain(spec, has_images and spec.rules.strides_from_grid),
        *suppression_chain(rule, spec.top_k, spec.level_cap),
        merge_launch(spec.levels, spec.level_cap, spec.output_size),
    )


@cache
def merge_chain(spec: ProposalSpec) -> tuple[Launch, ...]:
    """The same outputs, from "candidate_boxes" [N, L, K, 4] and "candidate_scores", -Inf where NMS dropped a box."""
    return (
        *suppression_chain(None, spec.top_k, spec.level_cap, has_lengths=False),
        merge_launch(spec.levels, spec.level_cap, spec.output_size),
    )


def _candidate_chain(spec: ProposalSpec, reads_images: bool) -> list[Launch]:
    levels, top_k, kinds = spec.levels, spec.top_k, spec.anchors_per_cell
    names = tuple(head_names(levels))
    objectness, deltas = names[:levels], names[levels:]
    screens = spec.rules.top_k == "after_size_test"
    logits = tuple(f"screened_{level}" for level in range(levels)) if screens else objectness
    decoder_inputs = (deltas, "cell_anchors", "image_sizes", "images" if reads_images else None)
    tables = {"cell_anchors": _cell_anchors(spec)}
    rules = {"SPEC": LevelRules(kinds, spec.strides, spec.min_logit, spec.coding)}
    groups = max(power_of_two(_GROUPS_PER_BOX * (top_k or 1)), _GROUPS_PER_PART)
    parts = groups // _GROUPS_PER_PART
    segments = min(groups // _GROUP_TILE, _MAX_SEGMENTS) if top_k else _MAX_SEGMENTS

    def read(shapes: Shapes, heads: tuple[str, ...]) -> tuple[Dim, tuple[tuple[Dim, ...], ...], list[Dim]]:
        """The batch size, (heights, widths), and each level's anchor count."""
        heights, widths = (tuple(shapes[name][axis] for name in heads) for axis in (2, 3))
        return (
            shapes[heads[0]][0],
            (heights, widths),
            [h * w * a for h, w, a in zip(heights, widths, kinds, strict=True)],
        )

    def padded(shapes: Shapes) -> tuple[Dim, ...]:
        return shapes["images"][-2:] if reads_images else tuple(n * spec.strides[0] for n in shapes[deltas[0]][2:])

    def screening(shapes: Shapes) -> Geometry:
        batch, grids, anchors = read(shapes, objectness)
        grid = (ceil_div(reduce(add, anchors), _COLUMNS), levels, batch)
        return Geometry(grid, (*grids, padded(shapes)), tuple(shapes[name] for name in objectness))

    def grouping(shapes: Shapes) -> Geometry:
        batch, grids, _ = read(shapes, logits)
        return Geometry((groups // _GROUP_TILE, levels, batch), grids, ((batch, levels, groups),))

    def bounding(shapes: Shapes) -> Geometry:
        batch = shapes["maxima"][0]
        return Geometry((parts, levels, batch), (), ((batch, levels, parts),))

    def gathering(shapes: Shapes) -> Geometry:
        batch, grids, anchors = read(shapes, logits)
        keys = (batch, reduce(add, (ceil_div(count, segments * _COLUMNS) for count in anchors)) * (segments * _COLUMNS))
        return Geometry((segments, levels, batch), grids, (keys, keys, (batch, levels, segments)))

    def ranking(shapes: Shapes) -> Geometry:
        batch, grids, anchors = read(shapes, deltas)
        depth = top_k or reduce(add, anchors)
        tiles = ceil_div(top_k + top_k // 2 if top_k else depth, _RANK_TILE)
        lists = (batch, levels)
        outputs = ((*lists, depth, 4), (*lists, depth), lists)
        return Geometry((tiles, levels, batch), (*grids, padded(shapes), depth), outputs)

    screen = Launch(
        candidates.screen_sizes,
        inputs=(objectness, *decoder_inputs),
        outputs={logits: "float32"},
        geometry=screening,
        constants=rules,
        warps=8,
        tables=tables,
    )
    maxima = Launch(
        candidates.group_maxima,
        inputs=(logits,),
        outputs={"maxima": "int64"},
        geometry=grouping,
        constants={**rules, "GROUPS": groups},
        warps=4,
    )
    bound = Launch(
        candidates.lower_bound,
        inputs=("maxima",),
        outputs={"bounds": "int64"},
        geometry=bounding,
        constants={"GROUPS": groups, "PARTS": parts, "SHARE": ceil_div(top_k or 0, parts)},
        warps=8,
    )
    gather = Launch(
        candidates.gather_anchors,
        inputs=(logits, "bounds" if top_k else None),
        outputs={"packed": "int64", "ordered": "int64", "segment_sizes": "int32"},
        geometry=gathering,
        constants={**rules, "SEGMENTS": segments, "PARTS": parts},
        warps=8,
    )
    rank = Launch(
        candidates.rank_anchors,
        inputs=("ordered", "segment_sizes", *decoder_inputs),
        outputs={"candidate_boxes": "float32", "candidate_scores": "float32", "lengths": "int32"},
        geometry=ranking,
        constants={**rules, "SEGMENTS": segments},
        warps=segments // 4,
        tables=tables,
    )
    return [*([screen] if screens else []), *([maxima, bound] if top_k else []), gather, rank]


def _cell_anchors(spec: ProposalSpec) -> np.ndarray:
    """[A, L, 4], with zeros where a level has fewer than A."""
    table = np.zeros((max(spec.anchors_per_cell), spec.levels, 4), np.float32)
    for level, count in enumerate(spec.anchors_per_cell):
        table[:count, level] = spec.cell_anchors(level)
    return table
