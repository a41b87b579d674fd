"""A torchvision model run by torchvision's own code, one photo at a time."""

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.models.detection.transform import resize_boxes

from rpnkit.frameworks.live import view_of
from rpnkit.frameworks.source import Pixels, host_detections, host_inputs
from rpnkit.frameworks.torchvision.adapter import by_name
from rpnkit.runtime import Detections
from rpnkit.spec import ModelSpec


class Original:
    def __init__(self, model: GeneralizedRCNN, spec: ModelSpec) -> None:
        self.model, self.spec = view_of(model).eval(), spec
        self.model.roi_heads.register_forward_hook(_keep_masks_unpasted)

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        images, _ = self.model.transform([self._image(photo)])
        return host_inputs(images.tensors, images.image_sizes)

    @torch.no_grad()
    def detect(self, photo: Pixels) -> Detections:
        if self.spec.kind == "proposer":
            return host_detections(self.spec, photo, *self._propose(self._image(photo)), None, None)
        (found,) = self.model([self._image(photo)])
        masks = found.get("box_masks")
        return host_detections(self.spec, photo, found["boxes"], found["scores"], found["labels"], masks)

    def _image(self, photo: Pixels) -> Tensor:
        return (torch.from_numpy(photo.copy()).permute(2, 0, 1).contiguous() / 255).to(next(self.model.parameters()))

    def _propose(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The RPN's steps one by one, because its `forward` discards the scores."""
        rpn, (images, _) = self.model.rpn, self.model.transform([image])
        features = list(by_name(self.model.backbone(images.tensors)).values())
        objectness, deltas = rpn.head(features)
        per_level = [level.numel() for level in objectness]
        logits, deltas = concat_box_prediction_layers(objectness, deltas)
        decoded = rpn.box_coder.decode(deltas, rpn.anchor_generator(images, features)).view(1, -1, 4)
        (boxes,), (scores,) = rpn.filter_proposals(decoded, logits, images.image_sizes, per_level)
        return resize_boxes(boxes, images.image_sizes[0], image.shape[1:]), scores


def _keep_masks_unpasted(_heads: nn.Module, _inputs: tuple, outputs: tuple[list[dict[str, Tensor]], dict]) -> None:
    for found in outputs[0]:
        if "masks" in found:
            found["box_masks"] = found.pop("masks")
