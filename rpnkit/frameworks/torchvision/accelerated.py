"""`accelerate` for torchvision."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints
from torchvision.models.detection.transform import resize_keypoints

from rpnkit.frameworks.acceleration.inference import find, paste_masks, scale_boxes
from rpnkit.frameworks.acceleration.subclassing import Accelerated, put_in_front, require_same_tensors
from rpnkit.frameworks.live.views import view_of
from rpnkit.frameworks.torchvision.adapter import Layout, wire
from rpnkit.frameworks.torchvision.replaced import overrides_in
from rpnkit.frameworks.torchvision.sources import read_model


class AcceleratedRCNN(Accelerated):
    """The same modules and state dict. Training is the model's own."""

    layout: Layout
    transform: Any

    def forward(self, images: list[Tensor], *arguments: Any, **keywords: Any) -> Any:
        return super().forward(images, *arguments, **keywords) if self.training else self._infer(images)

    @torch.no_grad()
    def _infer(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        # Both on every call, since people change thresholds and add hooks between calls.
        self.require_no_new(overrides_in(self, False, self.layout.switched_off))
        detector = wire(self, self.layout)
        assert detector.spec.detections
        paste_rule = detector.spec.detections.rules.mask_paste

        batch, _ = self.transform(images, None)
        results = []
        found_per_image = find(detector, batch.tensors, batch.image_sizes)
        for image, size, found in zip(images, batch.image_sizes, found_per_image, strict=True):
            height, width = image.shape[-2:]
            boxes = scale_boxes(found["boxes"], *np.divide((height, width), size, dtype=np.float32).tolist())
            result = {"boxes": boxes, "labels": found["labels"], "scores": found["scores"]}
            if "masks" in found:
                result["masks"] = paste_masks(paste_rule, found["masks"], boxes, (height, width))[:, None]
            if "keypoints" in found:
                points, scores = heatmaps_to_keypoints(found["keypoints"], found["boxes"])
                result |= {"keypoints": resize_keypoints(points, size, (height, width)), "keypoints_scores": scores}
            results.append(result)
        return results


def accelerate(model: GeneralizedRCNN) -> GeneralizedRCNN:
    source, layout = read_model(model, {}, proposals_only=False)
    require_same_tensors(source)
    fast = view_of(model)
    fast.layout, fast.accepted_overrides = layout, layout.overrides
    put_in_front(AcceleratedRCNN, fast)
    return fast
