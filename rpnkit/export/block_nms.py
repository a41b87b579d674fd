"""Exact greedy NMS without the NonMaxSuppression operator, for the `plain` lowering.

It takes a block of the best remaining boxes at a time, so memory is linear in their number and there is no capacity.
"""

import torch
from torch import Tensor, nn

from rpnkit.export.operators import divide, gather_boxes
from rpnkit.export.ranking import ABSENT, distinct_slots, pad_absent, top_k_on_gpu
from rpnkit.export.tracing import repeat
from rpnkit.reference.boxes import pairwise_iou

_BLOCK = 1024
_USUAL_COUNT = 50_000  # of a row whose length is not known while tracing


def block_nms(boxes: Tensor, scores: Tensor, threshold: float, cap: int, classes: int = 1) -> Tensor:
    """`scores` [B, n], absent where `boxes` [B, n, 4] lose to NMS or come after `cap` winners in their row.

    Box i is of class `i % classes`, and only boxes of one class suppress each other.
    """
    rows, count = scores.shape
    usual_count = count if isinstance(count, int) else _USUAL_COUNT
    step = _Block(min(usual_count, _BLOCK), usual_count, threshold, cap, classes)
    waiting = pad_absent(scores, step.size)
    # The slots from `cap` on take the writes of the losers. Empty slots are empty boxes, which overlap nothing.
    kept = boxes.new_zeros(rows, cap + step.size, 5)
    state = [waiting, torch.full_like(waiting, ABSENT), kept, scores.new_zeros(rows, 1)]
    _, won, *_ = step(*state, boxes)[1:] if usual_count <= _BLOCK else repeat(step, state, [boxes])
    return won[:, :count]


class _Block(nn.Module):
    def __init__(self, size: int, usual_count: int, threshold: float, cap: int, classes: int) -> None:
        super().__init__()
        self.size, self.usual_count = size, usual_count
        self.threshold, self.cap, self.classes = threshold, cap, classes

    def forward(self, waiting: Tensor, won: Tensor, kept: Tensor, count: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
        """`waiting` and `won` are scores by position, and padding; `kept` holds `count` rows of (box, class)."""
        # 1. Take the best boxes that are still waiting.
        scores, indices = top_k_on_gpu(waiting[:, : boxes.shape[1]], self.size, self.usual_count)
        label = indices - divide(indices, self.classes) * self.classes
        block = torch.cat([gather_boxes(boxes, indices), label.float().unsqueeze(2)], 2)

        # 2. Drop those that a kept box overlaps, and settle the rest among themselves.
        free = (scores > ABSENT) & (self._overlaps(kept[:, : self.cap], block).sum(1) < 0.5)
        rank = torch.arange(self.size)
        is_before = (rank.unsqueeze(1) < rank).float()
        (alive,) = repeat(_settle, [free.float()], [free.float(), self._overlaps(block, block) * is_before])

        # 3. Keep the winners. The product counts those before each: TensorRT up to 10.7 makes a loop of CumSum.
        slot = count + alive @ is_before
        wins = (alive > 0.5) & (slot < self.cap)
        slot = torch.where(wins, slot.long(), rank + self.cap)
        kept = kept.scatter(1, slot.unsqueeze(2).expand(-1, -1, 5), block)
        count = count + wins.float().sum(1, keepdim=True)

        # 4. Note the result, and go on while a row has both boxes and room.
        positions = distinct_slots(waiting, scores, indices)
        won = won.scatter(1, positions, torch.where(wins, scores, ABSENT))
        waiting = waiting.scatter(1, positions, torch.full_like(scores, ABSENT))
        unfinished = ((waiting > ABSENT).float().sum(1, keepdim=True) > 0.5) & (count < self.cap)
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
