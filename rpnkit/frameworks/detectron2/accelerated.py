"""`accelerate` for detectron2."""

from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import nn

from rpnkit.frameworks.acceleration.inference import find, paste_masks
from rpnkit.frameworks.detectron2.adapter import Layout, examine, input_settings, wire
from rpnkit.frameworks.live import refuse, view_of

_MASK_THRESHOLD = 0.5


class AcceleratedRCNN(GeneralizedRCNN):
    """The same modules and state dict. Training, and masks for boxes that the caller gives, are detectron2's own."""

    layout: Layout

    @torch.no_grad()
    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        if self.training or detected_instances is not None:
            return super().inference(batched_inputs, detected_instances, do_postprocess)
        images = self.preprocess_image(batched_inputs)
        detector = wire(self, self.layout)  # on every call, since people change thresholds between calls
        assert detector.spec.detections
        results = []
        found_per_image = find(detector, images.tensor, images.image_sizes)
        for given, size, found in zip(batched_inputs, images.image_sizes, found_per_image, strict=True):
            result = Instances(
                size, pred_boxes=Boxes(found["boxes"]), scores=found["scores"], pred_classes=found["labels"]
            )
            if "masks" in found:  # under another name, they are filtered with the boxes but not pasted
                result.set("box_masks" if do_postprocess else "pred_masks", found["masks"][:, None])
            if do_postprocess:
                result = detector_postprocess(result, given.get("height", size[0]), given.get("width", size[1]))
                if (masks := result.get_fields().pop("box_masks", None)) is not None:
                    rule, boxes = detector.spec.detections.rules.mask_paste, result.pred_boxes.tensor
                    result.pred_masks = paste_masks(rule, masks[:, 0], boxes, result.image_size, _MASK_THRESHOLD)
            results.append({"instances": result} if do_postprocess else result)
        return results


def accelerate(model: nn.Module) -> AcceleratedRCNN:
    if not isinstance(model, GeneralizedRCNN):
        refuse(f"{type(model).__name__} under accelerate", "It needs a GeneralizedRCNN.")
    fast = view_of(model)
    fast.layout = examine(fast, proposals_only=False, inputs=input_settings(model))
    wire(fast, fast.layout)  # a setting that we cannot take is refused now
    fast.__class__ = AcceleratedRCNN
    return fast
