"""`accelerate` for torchvision."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from rpnkit.frameworks.acceleration.inference import find, paste_masks, scale_boxes
from rpnkit.frameworks.live import view_of
from rpnkit.frameworks.torchvision.adapter import Layout, examine, wire


class AcceleratedRCNN(GeneralizedRCNN):
    """The same modules and state dict. Training is torchvision's own."""

    layout: Layout

    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]] | None = None) -> Any:
        return super().forward(images, targets) if self.training else self._infer(images)

    @torch.no_grad()
    def _infer(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        batch, _ = self.transform(images)
        detector = wire(self, self.layout)  # on every call, since people change thresholds between calls
        assert detector.spec.detections
        results = []
        found_per_image = find(detector, batch.tensors, batch.image_sizes)
        for image, size, found in zip(images, batch.image_sizes, found_per_image, strict=True):
            height, width = image.shape[-2:]
            boxes = scale_boxes(found["boxes"], *np.divide((height, width), size, dtype=np.float32).tolist())
            results.append({"boxes": boxes, "labels": found["labels"], "scores": found["scores"]})
            if "masks" in found:
                rule = detector.spec.detections.rules.mask_paste
                results[-1]["masks"] = paste_masks(rule, found["masks"], boxes, (height, width))[:, None]
        return results


def accelerate(model: GeneralizedRCNN) -> AcceleratedRCNN:
    fast, probed = view_of(model), view_of(model).eval()
    fast.layout = examine(probed, proposals_only=False)
    wire(probed, fast.layout)  # a setting that we cannot take is refused now
    fast.__class__ = AcceleratedRCNN
    return fast
