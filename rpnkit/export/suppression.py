"""SuppressLevels and MergeLevels. Levels lie on the NMS batch axis, so no coordinate is ever offset."""

from typing import Literal

import torch
from torch import Tensor, nn

from rpnkit.export.block_nms import block_nms
from rpnkit.export.candidates import usual_anchors
from rpnkit.export.operators import gather_boxes, non_max_suppression, non_max_suppression_on_gpu
from rpnkit.export.ranking import ABSENT, pad_absent, top_k, top_k_on_gpu
from rpnkit.export.tracing import is_tracing, repeat
from rpnkit.reference.boxes import with_iou_offset
from rpnkit.spec import ProposalSpec

# These steer only how much work is done, never the result.
_DEEPEST_CUT = 8  # in output sizes; past it, all candidates are read
_CUTS = 128  # to choose from, for each output size of depth
_MARGIN = 1.18  # reading too little costs a whole further pass


class SuppressLevels(nn.Module):
    """Boxes [N, L, K, 4] and logits [N, L, K] to those logits, absent where suppressed or past the level's cap.

    "cut" is for a CPU, and skips what cannot reach the output. On a GPU, "native" is one NonMaxSuppression, and
    "plain" uses none.
    """

    def __init__(self, spec: ProposalSpec, method: Literal["cut", "native", "plain"] = "cut") -> None:
        super().__init__()
        self.spec, self.method = spec, method

    def forward(self, boxes: Tensor, logits: Tensor) -> Tensor:
        spec = self.spec
        if spec.iou_threshold is None:
            return logits.clone()
        boxes = with_iou_offset(boxes.flatten(0, 1), spec.rules.iou_offset)
        if self.method == "plain":
            return block_nms(boxes, logits.flatten(0, 1), spec.iou_threshold, spec.level_cap).reshape_as(logits)
        if self.method == "native" and spec.top_k:
            kept = non_max_suppression_on_gpu(boxes, logits.flatten(0, 1), spec.iou_threshold, spec.level_cap)
            return kept.reshape_as(logits)
        # With one level, the operator already stops at the cap.
        if self.method == "native" or spec.levels == 1 or not is_tracing():
            return self._suppress(boxes, logits)
        depth = min(_DEEPEST_CUT * spec.output_size, spec.levels * (spec.top_k or spec.output_size * _DEEPEST_CUT))
        step = min(-(-spec.output_size // _CUTS), depth)
        cuts = pad_absent(top_k(logits.flatten(1)[:, step // 2 :: step], depth // step)[0], 1)
        first = logits.new_full((logits.shape[0], 1), min(spec.output_size // (2 * step) + 1, depth // step))
        return repeat(self._suppress_above_cut, [first, logits], [boxes, logits, cuts])[1]

    def _suppress(self, boxes: Tensor, logits: Tensor) -> Tensor:
        spec = self.spec
        assert spec.iou_threshold is not None
        kept = non_max_suppression(boxes, logits.flatten(0, 1), spec.iou_threshold, spec.level_cap, bool(spec.top_k))
        return kept.reshape_as(logits)

    def _suppress_above_cut(
        self, read: Tensor, _: Tensor, boxes: Tensor, logits: Tensor, cuts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """NMS on each image's candidates above its cut number `read`, and the next cut if too few survive.

        No box depends on a lower one, so once the output is full the rest do not matter. NMS is quadratic, which
        makes a small first pass nearly free, and its survival rate predicts the cut.
        """
        cut = cuts.gather(1, read.long())
        kept = self._suppress(boxes, torch.where(logits > cut.unsqueeze(2), logits, ABSENT))
        survivors = (kept > ABSENT).float().flatten(1).sum(1, keepdim=True)
        short = (survivors < self.spec.output_size) & (cut > ABSENT)
        growth = _MARGIN * self.spec.output_size / survivors.clamp(min=0.01)
        read = torch.where(short, (read * growth).ceil().clamp(max=cuts.shape[1] - 1), read)
        return short.float().sum() > 0.5, read, kept


def usual_candidates(spec: ProposalSpec) -> float:
    """How many rows all levels together have in a photo of the usual size."""
    return spec.levels * (spec.top_k or max(usual_anchors(spec)))


class MergeLevels(nn.Module):
    """Boxes [N, L, K, 4] and the surviving logits [N, L, K] to the padded boxes, scores and counts."""

    def __init__(self, spec: ProposalSpec, gpu: bool = False) -> None:
        super().__init__()
        self.spec, self.gpu = spec, gpu

    def forward(self, boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, size = logits.flatten(1), self.spec.output_size
        best, indices = top_k_on_gpu(logits, size, usual_candidates(self.spec)) if self.gpu else top_k(logits, size)
        real = best > ABSENT
        boxes = torch.where(real.unsqueeze(2), gather_boxes(boxes.flatten(1, 2), indices), 0.0)
        # Written out, because ONNX Runtime's Sigmoid is an approximation that is not monotonic.
        return boxes, 1 / (1 + (-best).exp()), real.long().sum(1).int()
