"""`accelerate` for detectron2."""

from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.modeling.roi_heads.keypoint_head import keypoint_rcnn_inference
from detectron2.structures import Boxes, Instances
from torch import nn

from rpnkit.frameworks.acceleration.inference import Found, find, paste_masks
from rpnkit.frameworks.acceleration.subclassing import Accelerated, put_in_front, require_same_tensors
from rpnkit.frameworks.detectron2.adapter import Layout, wire
from rpnkit.frameworks.detectron2.deformable import make_portable
from rpnkit.frameworks.detectron2.replaced import overrides_in
from rpnkit.frameworks.detectron2.sources import read_model
from rpnkit.frameworks.live.refusals import refuse
from rpnkit.frameworks.live.views import view_of
from rpnkit.reference.masks import PasteRule

_MASK_THRESHOLD = 0.5


class AcceleratedRCNN(Accelerated):
    """The same modules and state dict. Training, and masks for boxes that the caller gives, are detectron2's own."""

    layout: Layout
    preprocess_image: Any

    @torch.no_grad()
    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        if self.training or detected_instances is not None:
            return super().inference(batched_inputs, detected_instances, do_postprocess)  # type: ignore[misc]
        # Both on every call, since people change thresholds and add hooks between calls.
        self.require_no_new(overrides_in(self, proposals_only=False))
        detector = wire(self, self.layout)
        assert detector.spec.detections
        paste_rule = detector.spec.detections.rules.mask_paste

        images = self.preprocess_image(batched_inputs)
        results = []
        found_per_image = find(detector, images.tensor, images.image_sizes)
        for given, size, found in zip(batched_inputs, images.image_sizes, found_per_image, strict=True):
            result = _instances(size, found)
            if do_postprocess:
                result = _in_photo(result, given.get("height", size[0]), given.get("width", size[1]), paste_rule)
            results.append({"instances": result} if do_postprocess else result)
        return results


def _instances(size: tuple[int, int], found: Found) -> Instances:
    """As detectron2's ROI heads return them."""
    result = Instances(size, pred_boxes=Boxes(found["boxes"]), scores=found["scores"], pred_classes=found["labels"])
    if "masks" in found:
        result.pred_masks = found["masks"][:, None]
    if "keypoints" in found:
        keypoint_rcnn_inference(found["keypoints"], [result])
    return result


def _in_photo(result: Instances, height: int, width: int, paste_rule: PasteRule) -> Instances:
    if not result.has("pred_masks"):
        return detector_postprocess(result, height, width)
    # Under another name, the maps are filtered with the boxes but not pasted.
    order = list(result.get_fields())
    result.maps = result.get_fields().pop("pred_masks")[:, 0]
    result = detector_postprocess(result, height, width)
    result.pred_masks = paste_masks(paste_rule, result.maps, result.pred_boxes.tensor, (height, width), _MASK_THRESHOLD)
    return Instances(result.image_size, **{name: result.get(name) for name in order})


def accelerate(model: nn.Module) -> nn.Module:
    if not isinstance(model, GeneralizedRCNN):
        refuse(f"{type(model).__name__} under accelerate", "It needs a GeneralizedRCNN.")
    source, layout = read_model(model, {}, proposals_only=False)
    require_same_tensors(source)
    fast = view_of(model)
    make_portable(fast)
    fast.layout, fast.accepted_overrides = layout, layout.overrides
    put_in_front(AcceleratedRCNN, fast)
    return fast
