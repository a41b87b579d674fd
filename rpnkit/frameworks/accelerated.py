"""What `accelerate` runs between a framework's own pre-processing and its own output format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rpnkit.errors import InputError
from rpnkit.reference import Detector, Stages, tuned
from rpnkit.reference import masks as plain_masks
from rpnkit.reference.masks import PasteRule


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled.to(self.dtype)


class Found(NamedTuple):
    """One image's detections, in the network's pixels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor  # int64
    masks: Tensor | None  # [n, M, M]


def stages_for(device: torch.device) -> Stages:
    if device.type == "cpu":
        return tuned.TunedStages()
    if device.type != "cuda":
        raise InputError(f"An accelerated model runs on the CPU or CUDA, not on {device.type}. Move it to either.")
    from rpnkit.frameworks.kernel_stages import KernelStages  # needs triton

    return KernelStages()


def find(detector: Detector, images: Tensor, image_sizes: Sequence[Sequence[int]]) -> list[Found]:
    """Run `detector` with the fastest stages for the device. The host waits for it once, for the counts."""
    detector.stages = stages = stages_for(images.device)
    sizes = torch.tensor(image_sizes, dtype=torch.int32).to(images.device, non_blocking=True)
    features = detector.backbone(images)
    objectness, deltas = detector.rpn_head(features)
    padded_size = (images.shape[2], images.shape[3])
    proposals, _, counts = stages.propose(detector.spec.proposals, objectness, deltas, sizes, padded_size)
    if images.dtype != torch.float32:  # a model cast to half precision; pooling gives float32
        for head in ("box_head", "mask_head"):
            setattr(detector, head, nn.Sequential(_Cast(images.dtype), getattr(detector, head)))
    found = detector.detect(features, proposals, counts, sizes)
    boxes, scores, labels, counts = (found[name] for name in ("boxes", "scores", "labels", "counts"))
    per_image, masks = counts.tolist(), None
    if detector.spec.mask_pooling:
        rows = max(*per_image, 1)
        masks = detector.segment(features, boxes[:, :rows].contiguous(), labels[:, :rows], counts)["masks"]
    labels = labels.long()
    return [
        Found(boxes[n, :count], scores[n, :count], labels[n, :count], None if masks is None else masks[n, :count])
        for n, count in enumerate(per_image)
    ]


def scale_boxes(boxes: Tensor, along_y: float, along_x: float) -> Tensor:
    """By Python numbers, which need no copy to the device."""
    x, y = boxes.unflatten(1, (2, 2)).unbind(2)
    return torch.stack([x * along_x, y * along_y], 2).flatten(1)


def paste_masks(
    rule: PasteRule, masks: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float | None = None
) -> Tensor:
    """As `reference.masks.paste_masks`, which suits a GPU as it is: two batched products and no wait."""
    with torch.autocast(masks.device.type, enabled=False):
        paste = tuned.paste_masks if masks.is_cpu else plain_masks.paste_masks
        return paste(rule, masks, boxes, size, threshold)
