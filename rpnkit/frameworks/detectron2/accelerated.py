"""`accelerate` for detectron2."""

from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import nn

from rpnkit.frameworks.acceleration.inference import find, paste_masks
from rpnkit.frameworks.acceleration.subclassing import Accelerated, put_in_front, require_same_tensors
from rpnkit.frameworks.detectron2.adapter import Layout, wire
from rpnkit.frameworks.detectron2.replaced import overrides_in
from rpnkit.frameworks.detectron2.sources import read_model
from rpnkit.frameworks.live.refusals import refuse
from rpnkit.frameworks.live.views import view_of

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
        paste_rule, extra_outputs = detector.spec.detections.rules.mask_paste, detector.spec.extra_outputs

        images = self.preprocess_image(batched_inputs)
        results = []
        found_per_image = find(detector, images.tensor, images.image_sizes)
        for given, size, found in zip(batched_inputs, images.image_sizes, found_per_image, strict=True):
            rows = {"pred_boxes": Boxes(found["boxes"]), "scores": found["scores"], "pred_classes": found["labels"]}
            if not do_postprocess:
                results.append(Instances(size, **rows, **{f"pred_{n}": found[n][:, None] for n in extra_outputs}))
                continue
            # Under their own names, the maps are filtered with the boxes but not pasted.
            result = Instances(size, **rows, **{name: found[name] for name in extra_outputs})
            result = detector_postprocess(result, given.get("height", size[0]), given.get("width", size[1]))
            for name in extra_outputs:
                maps, boxes = result.get_fields().pop(name), result.pred_boxes.tensor
                result.set(f"pred_{name}", paste_masks(paste_rule, maps, boxes, result.image_size, _MASK_THRESHOLD))
            results.append({"instances": result})
        return results


def accelerate(model: nn.Module) -> nn.Module:
    if not isinstance(model, GeneralizedRCNN):
        refuse(f"{type(model).__name__} under accelerate", "It needs a GeneralizedRCNN.")
    source, layout = read_model(model, {}, proposals_only=False)
    require_same_tensors(source)
    fast = view_of(model)
    fast.layout, fast.accepted_overrides = layout, layout.overrides
    put_in_front(AcceleratedRCNN, fast)
    return fast
