"""What a Cascade R-CNN does between and after its box heads. These work on padded rows, so they also trace."""

import torch
from torch import Tensor

from rpnkit.reference.boxes import clip_limits, decode_and_test
from rpnkit.reference.rows import real_rows
from rpnkit.spec import RefineSpec, ScoreSpec


def refine_boxes(
    spec: RefineSpec, boxes: Tensor, counts: Tensor, class_logits: Tensor, box_deltas: Tensor, image_sizes: Tensor
) -> Tensor:
    """Move each box by the deltas of its best real class, and clip it. The lower class wins a tie.

    Args:
        boxes: [N, R, 4], of which `counts` [N] are real.
        class_logits: [N, R, C + 1].
        box_deltas: [N, R, 4 * G], a group of four for each label, or one group for all.

    Returns:
        [N, R, 4], zero where a row is padding or its box is not a number.
    """
    if not spec.class_agnostic_boxes:
        labels = class_logits.narrow(2, spec.first_label, spec.num_classes).argmax(2, keepdim=True) + spec.first_label
        box_deltas = box_deltas.gather(2, 4 * labels + torch.arange(4, device=labels.device))
    limits = clip_limits(image_sizes.to(boxes.device), spec.coding).unsqueeze(1)
    moved, passes = decode_and_test(boxes, box_deltas, limits, spec.coding)
    return torch.where((passes & real_rows(counts, boxes.shape[1])).unsqueeze(2), moved, 0.0)


def class_probabilities(spec: ScoreSpec, *class_logits: Tensor) -> Tensor:
    """[N, R, C + 1], from the logits of that shape that each box head gave."""
    if spec.average == "logits":
        return _activate(spec, mean_of(*class_logits))
    return mean_of(*(_activate(spec, logits) for logits in class_logits))


def mean_of(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first) / (1 + len(others)) if others else first


def _activate(spec: ScoreSpec, logits: Tensor) -> Tensor:
    # The sigmoid is written out, because ONNX Runtime's is an approximation that is not monotonic.
    return logits.softmax(-1) if spec.activation == "softmax" else 1 / (1 + (-logits).exp())
