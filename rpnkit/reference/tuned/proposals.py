"""The proposal stage with few operator calls: NumPy picks each level's best, and all levels are decoded at once."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rpnkit.reference.boxes import clip_limits, decode_and_test, with_iou_offset
from rpnkit.reference.proposals import Candidates, anchor_steps, grid_anchors, is_eligible
from rpnkit.reference.rows import pad_rows
from rpnkit.reference.tuned.suppression import suppress
from rpnkit.spec import ProposalSpec, check_head_shapes, check_padding

_grid_anchors = lru_cache(maxsize=256)(grid_anchors)


def propose(
    spec: ProposalSpec,
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Tensor,
    padded_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `reference.propose`, for CPU tensors that need no gradient and a dialect that takes its top-k first."""
    check_head_shapes(spec, [t.shape for t in objectness], [t.shape for t in deltas], image_sizes.shape)
    if padded_size is None:
        check_padding(spec, [t.shape for t in objectness], image_sizes.tolist())
    grids = [(t.shape[2], t.shape[3]) for t in objectness]
    anchors = [
        _grid_anchors(spec, level, grids[level][1], steps, image_sizes.device)
        for level, steps in enumerate(anchor_steps(spec, grids, padded_size))
    ]
    per_image = [
        propose_for_image(spec, [t[n] for t in objectness], [t[n] for t in deltas], anchors, limits)
        for n, limits in enumerate(clip_limits(image_sizes, spec.coding))
    ]
    boxes, counts = pad_rows([boxes for boxes, _ in per_image], spec.output_size)
    scores, _ = pad_rows([logits.sigmoid() for _, logits in per_image], spec.output_size)
    return boxes, scores, counts


def propose_for_image(
    spec: ProposalSpec,
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors_at: Sequence[Callable[[Tensor], Tensor]],
    limits: Tensor,
) -> Candidates:
    """As `reference.proposals.select_candidates` on each level, and then `suppress_and_merge`."""
    assert spec.rules.top_k == "first"
    parts = []
    for level, (scores, moves) in enumerate(zip(objectness, deltas, strict=True)):
        per_cell = scores.shape[0]
        chosen, best = _best(scores.detach().float().flatten(1).numpy(), spec.top_k, spec.min_logit)
        cell, kind = np.divmod(chosen, per_cell)
        moved_by = moves.detach().float().numpy().reshape(per_cell, 4, -1)[kind, :, cell]
        placed = anchors_at[level](torch.from_numpy(chosen)).numpy()
        parts.append((best, np.full(len(best), level), placed.T, moved_by.T))
    joined = [np.concatenate(part, -1) for part in zip(*parts, strict=True)]
    order = np.argsort(-joined[0], kind="stable")
    # Coordinates go first, [4, n]: arithmetic along a last axis of 2 is several times slower.
    logits, levels, anchors, chosen_deltas = (torch.from_numpy(part.take(order, -1)) for part in joined)
    boxes, passes = decode_and_test(anchors, chosen_deltas, limits[:, None], spec.coding, dim=-2)
    passed = (passes & is_eligible(spec, logits)).nonzero()[:, 0]
    boxes = boxes.T.index_select(0, passed)
    compared = with_iou_offset(boxes, spec.rules.iou_offset)
    kept = suppress(compared, levels[passed], spec.iou_threshold, spec.level_cap, spec.output_size)
    return boxes[kept], logits[passed[kept]]


def _best(logits: NDArray[np.float32], k: int | None, least: float) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The anchor indices and values of the best `k` of `logits` [A, cells] that reach `least`, in the tie order."""
    flat = logits.ravel()
    if k is not None and k < len(flat):
        negated = -flat  # so that NaN, which NumPy puts last, is the worst
        negated.partition(k - 1)
        least = np.fmax(-negated[k - 1], least)
    places = np.flatnonzero(flat >= least)
    kind, cell = np.divmod(places, logits.shape[1])
    chosen, values = cell * len(logits) + kind, flat[places]
    order = np.lexsort((chosen, -values))[:k]
    return chosen[order], values[order]
