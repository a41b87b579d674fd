"""SelectCandidates: rank each level, then decode only the winners, with anchors computed from their indices."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rpnkit.export.operators import divide, size_table
from rpnkit.export.ranking import ABSENT, differs_on_gpu, pad_absent, top_k, top_k_of_many, top_k_on_gpu
from rpnkit.reference.boxes import clip_limits, decode_and_test
from rpnkit.reference.proposals import anchor_steps, is_eligible
from rpnkit.spec import ProposalSpec

# These choose among exact ways to rank a level, whose size is not known while tracing.
_USUAL_PIXELS = 800 * 1344
_MANY = 32  # anchors for each one taken


def candidates_per_level(spec: ProposalSpec, objectness: Sequence[Tensor]) -> Any:
    return spec.top_k or _largest_level(objectness)


def usual_anchors(spec: ProposalSpec) -> list[float]:
    """How many each level has in a photo of the usual size."""
    return [
        count * _USUAL_PIXELS / stride**2 for count, stride in zip(spec.anchors_per_cell, spec.strides, strict=True)
    ]


def needs_gpu_body(spec: ProposalSpec) -> bool:
    """Whether some level is ranked in one way on a CPU and in another on a GPU."""
    most = max(usual_anchors(spec))
    return spec.top_k is not None and (most > _MANY * spec.top_k or differs_on_gpu(spec.top_k, most))


def _largest_level(objectness: Sequence[Tensor]) -> Any:
    sizes: list[Any] = [t.shape[1] * t.shape[2] * t.shape[3] for t in objectness]
    return reduce(torch.sym_max, sizes)


class SelectCandidates(nn.Module):
    """(objectness..., deltas..., image_sizes[, images]) to boxes [N, L, K, 4] and logits [N, L, K].

    A level's rows are best first, or in anchor order if there is no top-k. Dropped rows are absent, with a zero box.
    """

    def __init__(self, spec: ProposalSpec, gpu: bool = False) -> None:
        super().__init__()
        self.spec, self.gpu = spec, gpu

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        spec, levels = self.spec, self.spec.levels
        objectness, rest = inputs[:levels], inputs[levels:]
        per_level = [t.permute(0, 2, 3, 1).flatten(1) for t in objectness]
        per_level = [torch.where(t.isnan(), ABSENT, t) for t in per_level]

        decodes_all = spec.top_k is None or spec.rules.top_k == "after_size_test"
        if decodes_all:
            count = _largest_level(objectness)
            logits = torch.stack([pad_absent(t, count - t.shape[1]) for t in per_level], 1)
            boxes, logits = self._decode(logits, torch.arange(count) * (logits > ABSENT).long(), rest)
            per_level = list(logits.unbind(1))
        if spec.top_k is not None:
            ranked = [self._rank(level, t, spec.top_k) for level, t in enumerate(per_level)]
            logits, indices = (torch.stack(parts, 1) for parts in zip(*ranked, strict=True))
            if decodes_all:  # the levels were padded, and an absent row may point into that
                indices = indices * (logits > ABSENT).long()
            boxes, logits = self._decode(logits, indices, rest)
        return torch.where((logits > ABSENT).unsqueeze(2), boxes, 0.0).transpose(2, 3), logits

    def _rank(self, level: int, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        count = usual_anchors(self.spec)[level]
        if self.gpu:
            return top_k_on_gpu(logits, k, count)
        return top_k_of_many(logits, k) if count > _MANY * k else top_k(logits, k)

    def _decode(self, logits: Tensor, indices: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Boxes [N, L, 4, K] of the anchors at `indices` [N, L, K], and `logits` without those that fail.

        The corners lie on their own axis, so that each operator runs over long contiguous rows.
        """
        spec = self.spec
        deltas, (image_sizes, *images) = inputs[: spec.levels], inputs[spec.levels :]
        grids = [(t.shape[2], t.shape[3]) for t in deltas]
        steps = anchor_steps(spec, grids, (images[0].shape[2], images[0].shape[3]) if images else None)
        sizes = size_table([(*grid, *step) for grid, step in zip(grids, steps, strict=True)])
        rows, columns, step_y, step_x = sizes.split(1, 1)
        per_cell = torch.tensor(spec.anchors_per_cell).unsqueeze(1)

        cell = divide(indices, per_cell)
        kind, y = indices - cell * per_cell, divide(cell, columns)
        shift = torch.stack([(cell - y * columns) * step_x, y * step_y] * 2, 2).float()
        table = torch.tensor(np.concatenate([spec.cell_anchors(level) for level in range(spec.levels)]).T.tolist())
        first = torch.tensor(np.cumsum([0, *spec.anchors_per_cell[:-1]]).tolist()).unsqueeze(1)
        corners = (kind + first).unsqueeze(2) + (torch.arange(4) * table.shape[1]).unsqueeze(1)
        anchors = table.flatten().gather(0, corners.flatten()).reshape_as(shift) + shift

        plane = rows * columns
        offsets = (4 * kind * plane + cell).unsqueeze(2) + (torch.arange(4) * plane).unsqueeze(2)
        chosen = [t.flatten(1).gather(1, at) for t, at in zip(deltas, offsets.flatten(2).unbind(1), strict=True)]
        limits = clip_limits(image_sizes, spec.coding)[:, None, :, None]
        boxes, passes = decode_and_test(anchors, torch.stack(chosen, 1).reshape_as(anchors), limits, spec.coding, -2)
        return boxes, torch.where(passes & is_eligible(spec, logits), logits, ABSENT)
