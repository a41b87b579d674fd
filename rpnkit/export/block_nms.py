"""Exact greedy NMS without the NonMaxSuppression operator, for the `plain` lowering.

It takes a block of the best remaining boxes at a time, so memory is linear in their number and there is no capacity.
"""

import torch
from torch import Tensor, nn

from rpnkit.export.operators import ABSENT, divide, gather_boxes, pad_absent
from rpnkit.export.tracing import repeat
from rpnkit.reference.boxes import pairwise_iou

_BLOCK = 1024


def block_nms(boxes: Tensor, scores: Tensor, threshold: float, cap: int, classes: int = 1) -> Tensor:
    """`scores` [B, n], absent where `boxes` [B, n, 4] lose to NMS or come after `cap` winners in their row.

    Box i is of class `i % classes`, and only boxes of one class suppress each other.
    """
    rows, count = scores.shape
    single = isinstance(count, int) and count <= _BLOCK
    step = _Block(count if single else _BLOCK, threshold, cap, classes)
    if not single:
        scores = pad_absent(scores, _BLOCK)
    # Slot `cap` takes the writes of the losers. Empty slots are empty boxes, which overlap nothing.
    slots = max(cap + 1, step.size)  # TensorRT scatters no more rows than the target has
    state = [scores, torch.full_like(scores, ABSENT), boxes.new_zeros(rows, slots, 5), scores.new_zeros(rows, 1)]
    _, won, *_ = step(*state, boxes)[1:] if single else repeat(step, state, [boxes])
    return won[:, :count]


class _Block(nn.Module):
    def __init__(self, size: int, threshold: float, cap: int, classes: int) -> None:
        super().__init__()
        self.size, self.threshold, self.cap, self.classes = size, threshold, cap, classes

    def forward(self, waiting: Tensor, won: Tensor, kept: Tensor, count: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
        """`waiting` and `won` are scores by position; `kept` holds `count` rows of (box, class)."""
        scores, indices = waiting.topk(self.size)
        present = scores > ABSENT
        real = indices * present.long()
        label = real - divide(real, self.classes) * self.classes
        block = torch.cat([gather_boxes(boxes, real), label.float().unsqueeze(2)], 2)

        free = present & (self._overlaps(kept[:, : self.cap], block).sum(1) < 0.5)
        rank = torch.arange(self.size)
        earlier = self._overlaps(block, block) * (rank.unsqueeze(1) < rank).float()
        (alive,) = repeat(_settle, [free.float()], [free.float(), earlier])

        slot = count + alive.cumsum(1) - 1
        wins = (alive > 0.5) & (slot < self.cap)
        slot = torch.where(wins, slot, self.cap).long()
        kept = kept.scatter(1, slot.unsqueeze(2).expand(-1, -1, 5), block)
        count = count + wins.float().sum(1, keepdim=True)
        won = torch.maximum(won, torch.full_like(won, ABSENT).scatter(1, indices, torch.where(wins, scores, ABSENT)))
        waiting = waiting.scatter(1, indices, torch.full_like(scores, ABSENT))
        unfinished = (waiting.amax(1, keepdim=True) > ABSENT) & (count < self.cap)
        return unfinished.float().sum() > 0.5, waiting, won, kept, count

    def _overlaps(self, first: Tensor, second: Tensor) -> Tensor:
        overlaps = pairwise_iou(first[..., :4], second[..., :4]) > self.threshold
        if self.classes > 1:
            overlaps = overlaps & (first[..., 4].unsqueeze(2) == second[..., 4].unsqueeze(1))
        return overlaps.float()


def _settle(alive: Tensor, free: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """Alive unless an alive earlier box overlaps. The fixed point of this is greedy NMS."""
    updated = free * ((alive.unsqueeze(1) @ earlier).squeeze(1) < 0.5).float()
    return (updated - alive).abs().sum() > 0.5, updated
