"""The final boxes, from the box head's outputs: softmax, filter, decode, per-class NMS."""

import torch
from torch import Tensor

from rpnkit.reference.boxes import clip_limits, decode_and_test, with_iou_offset
from rpnkit.reference.rows import pad_rows
from rpnkit.reference.suppression import Suppress, suppress
from rpnkit.spec import DetectionSpec


def class_scores(spec: DetectionSpec, class_logits: Tensor) -> Tensor:
    """[..., C] probabilities of the real classes, from logits [..., C + 1] or what stands in their place."""
    probabilities = class_logits if spec.takes_probabilities else class_logits.float().softmax(-1)
    return probabilities.narrow(-1, spec.first_label, spec.num_classes)


def select_detections(
    spec: DetectionSpec,
    proposals: Tensor,
    counts: Tensor,
    class_logits: Tensor,
    box_deltas: Tensor,
    image_sizes: Tensor,
    suppress: Suppress = suppress,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each image's best D = `spec.max_detections` boxes. Ties go to the lower proposal, then the lower class.

    Args:
        proposals: [N, R, 4], of which `counts` [N] are real.
        class_logits: [N, R, C + 1], or probabilities if `spec.takes_probabilities`.
        box_deltas: [N, R, 4 * G], a group of four for each label, or one group for all.

    Returns:
        boxes [N, D, 4], scores [N, D], labels [N, D] int32 and counts [N] int32; best first, zero padded.
    """
    limits = clip_limits(image_sizes.to(proposals.device), spec.coding)
    per_image = [
        _select(spec, proposals[n, :count], class_logits[n, :count], box_deltas[n, :count], limits[n], suppress)
        for n, count in enumerate(counts.tolist())
    ]
    (boxes, found), (scores, _), (labels, _) = (
        pad_rows(parts, spec.max_detections) for parts in zip(*per_image, strict=True)
    )
    return boxes, scores, labels, found


def _select(
    spec: DetectionSpec,
    proposals: Tensor,
    class_logits: Tensor,
    box_deltas: Tensor,
    limits: Tensor,
    suppress: Suppress,
) -> tuple[Tensor, Tensor, Tensor]:
    # 1. Keep the (proposal, class) pairs that score enough, best first.
    scores = class_scores(spec, class_logits)
    row, column = (scores > spec.score_thresh).nonzero(as_tuple=True)
    scores, order = scores[row, column].sort(descending=True, stable=True)
    row, labels = row[order], column[order] + spec.first_label
    # 2. Decode, clip and filter only those.
    group = torch.zeros_like(labels) if spec.class_agnostic_boxes else labels
    deltas = box_deltas.unflatten(-1, (-1, 4))[row, group].float()
    boxes, passes = decode_and_test(proposals[row], deltas, limits, spec.coding)
    boxes, scores, labels = boxes[passes], scores[passes], labels[passes]
    # 3. NMS within each class, up to the cap.
    as_nms_sees = with_iou_offset(boxes, spec.iou_offset)
    kept = suppress(as_nms_sees, labels, spec.iou_threshold, spec.max_detections, spec.max_detections)
    return boxes[kept], scores[kept], labels[kept].int()
