"""The proposal stage, one image at a time: top-k, decode, clip, filter, NMS, merge."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rpnkit.reference.boxes import clip_limits, decode_and_test, with_iou_offset
from rpnkit.reference.ranking import best_first
from rpnkit.reference.rows import pad_rows
from rpnkit.reference.suppression import Suppress, suppress
from rpnkit.spec import ProposalSpec, check_head_shapes, check_padding

Candidates = tuple[Tensor, Tensor]  # boxes [n, 4] and logits [n], best first


def propose(
    spec: ProposalSpec,
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Tensor,
    padded_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's best K = `spec.output_size` proposals. Ties go to the lower level, then the lower anchor index.

    Args:
        objectness: [N, A, H, W] logits for each level, of any float type.
        deltas: [N, 4A, H, W] for each level.
        image_sizes: [N, 2], each image's height and width before padding.
        padded_size: the network input's height and width, if not the first level's grid times its stride.

    Returns:
        boxes: [N, K, 4] float32, (x1, y1, x2, y2), best first; rows from `counts[n]` on are zero.
        scores: [N, K] float32 probabilities.
        counts: [N] int32.
    """
    per_image = [
        suppress_and_merge(spec, levels)
        for levels in candidates_per_image(spec, objectness, deltas, image_sizes, padded_size)
    ]
    boxes, counts = pad_rows([boxes for boxes, _ in per_image], spec.output_size)
    scores, _ = pad_rows([logits.sigmoid() for _, logits in per_image], spec.output_size)
    return boxes, scores, counts


def candidates_per_image(
    spec: ProposalSpec,
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Tensor,
    padded_size: tuple[int, int] | None = None,
) -> list[list[Candidates]]:
    """What goes into NMS, for each image and level."""
    image_sizes = torch.as_tensor(image_sizes)
    check_head_shapes(spec, [t.shape for t in objectness], [t.shape for t in deltas], image_sizes.shape)
    if padded_size is None:
        check_padding(spec, [t.shape for t in objectness], image_sizes.tolist())
    limits = clip_limits(image_sizes.to(objectness[0].device), spec.coding)
    grids = [(t.shape[2], t.shape[3]) for t in objectness]
    anchors = [
        grid_anchors(spec, level, grids[level][1], steps, limits.device)
        for level, steps in enumerate(anchor_steps(spec, grids, padded_size))
    ]
    return [
        [
            select_candidates(spec, objectness[level][image], deltas[level][image], anchors[level], limits[image])
            for level in range(spec.levels)
        ]
        for image in range(len(limits))
    ]


def anchor_steps(
    spec: ProposalSpec, grids: Sequence[tuple[int, int]], padded_size: tuple[int, int] | None
) -> list[tuple[int, int]]:
    """Each level's distance between neighbouring cells, as (y, x)."""
    if not spec.rules.strides_from_grid:
        return [(stride, stride) for stride in spec.strides]
    height, width = padded_size or (grids[0][0] * spec.strides[0], grids[0][1] * spec.strides[0])
    return [(height // rows, width // columns) for rows, columns in grids]


def grid_anchors(
    spec: ProposalSpec, level: int, columns: int, steps: tuple[int, int], device: torch.device
) -> Callable[[Tensor], Tensor]:
    """A function from anchor indices [n], which are (y * W + x) * A + a, to those anchors [n, 4]."""
    cell_anchors = torch.from_numpy(spec.cell_anchors(level)).to(device)

    def anchors_at(indices: Tensor) -> Tensor:
        cell, kind = indices // len(cell_anchors), indices % len(cell_anchors)
        y, x = cell // columns * steps[0], cell % columns * steps[1]
        return cell_anchors[kind] + torch.stack([x, y, x, y], -1)

    return anchors_at


def select_candidates(
    spec: ProposalSpec, objectness: Tensor, deltas: Tensor, anchors_at: Callable[[Tensor], Tensor], limits: Tensor
) -> Candidates:
    """One image's candidates on one level, from `objectness` [A, H, W], `deltas` [4A, H, W] and `limits` [4]."""
    per_cell = len(objectness)
    # 1. Rank. Only the winners are decoded, unless the dialect tests sizes first.
    logits = objectness.permute(1, 2, 0).float().reshape(-1)
    chosen = best_first(logits, spec.top_k if spec.rules.top_k == "first" else None)
    logits = logits[chosen]
    # 2. Decode and clip.
    chosen_deltas = deltas.reshape(per_cell, 4, -1)[chosen % per_cell, :, chosen // per_cell].float()
    boxes, passes = decode_and_test(anchors_at(chosen), chosen_deltas, limits, spec.coding)
    # 3. Filter. A box that fails is not replaced.
    passed = (passes & is_eligible(spec, logits)).nonzero()[: spec.top_k, 0]
    return boxes[passed], logits[passed]


def is_eligible(spec: ProposalSpec, logits: Tensor) -> Tensor:
    eligible = logits >= spec.min_logit
    return eligible & (logits < torch.inf) if spec.rules.drops_non_finite else eligible


def suppress_and_merge(spec: ProposalSpec, levels: Sequence[Candidates], suppress: Suppress = suppress) -> Candidates:
    """NMS within each level, then the best `spec.output_size` of all levels."""
    boxes, logits = (torch.cat(parts) for parts in zip(*levels, strict=True))
    level_of = torch.cat([torch.full_like(scores, i, dtype=torch.int64) for i, (_, scores) in enumerate(levels)])
    order = logits.argsort(descending=True, stable=True)
    compared = with_iou_offset(boxes[order], spec.rules.iou_offset)
    kept = order[suppress(compared, level_of[order], spec.iou_threshold, spec.level_cap, spec.output_size)]
    return boxes[kept], logits[kept]
