"""The multi-level merge: the best boxes of an image's lists, as the fixed-size outputs."""

import triton
import triton.language as tl

from rpnkit.kernels.boxes import load_four, store_box
from rpnkit.kernels.keys import RANK_TILE, rank_keys, split_key
from rpnkit.kernels.launch import Geometry, Launch, Shapes, ceil_div, power_of_two
from rpnkit.kernels.tiles import load_count


@triton.jit
def merge_levels(
    kept, kept_counts, candidates, candidate_labels, depth, boxes, scores, labels, counts,
    LEVELS: tl.constexpr, SEGMENTS: tl.constexpr, CAP: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """boxes [N, SIZE, 4], scores, labels and counts. A level's kept keys are one sorted segment.

    Program (i, image) places tile i of the kept keys by their ranks, and zeroes the padding in tile i of the outputs.
    Without labels these are proposals, whose logits become probabilities.
    """
    start, image = tl.program_id(0) * RANK_TILE, tl.program_id(1).to(tl.int64)
    level = tl.arange(0, SEGMENTS)
    sizes = load_count(kept_counts + image * LEVELS + level % LEVELS, tl.where(level < LEVELS, CAP, 0))
    total = tl.sum(sizes, 0)
    tl.store(counts + image, tl.minimum(total, SIZE), mask=start == 0)
    if start < tl.maximum(total, SIZE):
        keys, rank = rank_keys(kept + image * (LEVELS * CAP), CAP, sizes, start, SEGMENTS)
        score, index = split_key(keys)
        real = (keys > 0) & (index < LEVELS * depth)
        row = tl.where(real, rank, start + tl.arange(0, RANK_TILE))
        source, target, shown = image * LEVELS * depth + index, image * SIZE + row, row < SIZE
        store_box(boxes + 4 * target, load_four(candidates + 4 * source, 1, real & shown), shown)
        if labels is None:
            score = (1 / (1 + tl.exp(-score.to(tl.float64)))).to(tl.float32)
        else:
            tl.store(labels + target, tl.load(candidate_labels + source, mask=real & shown, other=0), mask=shown)
        tl.store(scores + target, tl.where(real, score, 0.0), mask=shown)


def merge_launch(levels: int, cap: int, size: int, *, has_labels: bool = False) -> Launch:
    """From "kept", at most `cap` a level, to "boxes", "scores", "labels" and "counts", with `size` rows an image."""

    def geometry(shapes: Shapes) -> Geometry:
        batch, _, depth, _ = shapes["candidate_boxes"]
        outputs = ((batch, size, 4), (batch, size), *([(batch, size)] if has_labels else []), (batch,))
        return Geometry((ceil_div(max(levels * cap, size), RANK_TILE.value), batch, 1), (depth,), outputs)

    return Launch(
        merge_levels,
        inputs=("kept", "kept_counts", "candidate_boxes", "candidate_labels" if has_labels else None),
        outputs={"boxes": "float32", "scores": "float32", "labels" if has_labels else None: "int32", "counts": "int32"},
        geometry=geometry,
        constants={"LEVELS": levels, "SEGMENTS": power_of_two(levels), "CAP": cap, "SIZE": size},
        warps=4,
    )
