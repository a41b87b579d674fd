"""SelectDetections: softmax, filter, decode, NMS within each class, and the best of all classes."""

from typing import Literal

import torch
from torch import Tensor, nn

from rpnkit.export.block_nms import block_nms
from rpnkit.export.operators import divide, non_max_suppression, nonzero, take
from rpnkit.export.ranking import ABSENT, top_k, top_k_on_gpu
from rpnkit.reference.boxes import clip_limits, decode_and_test, with_iou_offset
from rpnkit.reference.detections import class_scores
from rpnkit.reference.rows import real_rows
from rpnkit.spec import DetectionSpec


class SelectDetections(nn.Module):
    """`reference.select_detections` in standard operators. A (proposal, class) pair is numbered r * C + c.

    The method "cuda" differs from "cpu" only in how it ranks. "plain" has no shape that depends on the data.
    """

    def __init__(self, spec: DetectionSpec, method: Literal["cpu", "cuda", "plain"] = "cpu") -> None:
        super().__init__()
        self.spec, self.method = spec, method

    def forward(
        self, proposals: Tensor, counts: Tensor, class_logits: Tensor, box_deltas: Tensor, image_sizes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        spec, classes = self.spec, self.spec.num_classes
        scores = class_scores(spec, class_logits)
        wanted = (scores > spec.score_thresh) & real_rows(counts, proposals.shape[1]).unsqueeze(2)
        scores = torch.where(wanted, scores, ABSENT).flatten(1)
        inputs = (proposals, box_deltas.reshape(proposals.shape[0], -1, 4), clip_limits(image_sizes, spec.coding))

        if self.method == "plain":
            scores = self._suppress_all(scores, inputs)
        else:
            scores = self._suppress_present(scores, wanted, inputs)
        if self.method == "cpu":
            scores, pairs = top_k(scores, spec.max_detections)
        else:
            scores, pairs = top_k_on_gpu(scores, spec.max_detections, scores.shape[1])
        boxes, _ = self._decode(torch.arange(scores.shape[0]), pairs, inputs)
        real = scores > ABSENT
        labels = (pairs - divide(pairs, classes) * classes + spec.first_label) * real.long()
        boxes = torch.where(real.unsqueeze(2), boxes, 0.0)
        return boxes, torch.where(real, scores, 0.0), labels.int(), real.long().sum(1).int()

    def _suppress_all(self, scores: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        spec = self.spec
        boxes, passes = self._decode(torch.arange(scores.shape[0]), torch.arange(scores.shape[1]).unsqueeze(0), inputs)
        scores = torch.where(passes, scores, ABSENT)
        boxes = with_iou_offset(boxes, spec.iou_offset)
        return block_nms(boxes, scores, spec.iou_threshold, spec.max_detections, spec.num_classes)

    def _suppress_present(self, scores: Tensor, wanted: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        """Decode only the classes that an image has, and put those on the NMS batch axis."""
        spec, classes, rows = self.spec, self.spec.num_classes, inputs[0].shape[1]
        # Class 0 always takes part, so that no tensor is empty.
        present = (wanted.float().sum(1) > 0) | (torch.arange(classes) == 0)
        found = nonzero(present)
        images, pairs = found[:, 0], found[:, 1:] + torch.arange(rows) * classes
        boxes, passes = self._decode(images, pairs, inputs)
        boxes = with_iou_offset(boxes, spec.iou_offset)
        flat, at = scores.flatten(), images.unsqueeze(1) * scores.shape[1] + pairs
        kept = non_max_suppression(
            boxes, torch.where(passes, take(flat, at), ABSENT), spec.iou_threshold, spec.max_detections
        )
        return flat.scatter(0, at.flatten(), kept.flatten()).reshape_as(scores)

    def _decode(self, images: Tensor, pairs: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The boxes [B, n, 4] of `pairs` [B or 1, n] in `images` [B], and which of them pass the filters."""
        spec, (proposals, deltas, limits) = self.spec, inputs
        row = divide(pairs, spec.num_classes)
        # With a background first, each row of deltas has one group more than there are classes.
        group = row if spec.class_agnostic_boxes else pairs + (row + 1) * spec.first_label
        anchors, moves = (
            take(values.flatten(0, 1), images.unsqueeze(1) * values.shape[1] + at).transpose(1, 2)
            for values, at in ((proposals, row), (deltas, group))
        )
        boxes, passes = decode_and_test(anchors, moves, take(limits, images).unsqueeze(2), spec.coding, -2)
        return boxes.transpose(1, 2), passes
