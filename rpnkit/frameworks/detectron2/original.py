"""A detectron2 model run by detectron2's own code, one photo at a time, in the steps of its DefaultPredictor."""

from typing import Any

import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from numpy.typing import NDArray

from rpnkit.frameworks.live import view_of
from rpnkit.frameworks.source import Pixels, host_detections, host_inputs
from rpnkit.runtime import Detections
from rpnkit.spec import ModelSpec


class Original:
    def __init__(self, model: Any, spec: ModelSpec) -> None:
        assert spec.preprocess
        self.model, self.spec = view_of(model).eval(), spec
        self.resize = ResizeShortestEdge([spec.preprocess.min_size] * 2, spec.preprocess.max_size)
        self.channel_step = -1 if spec.preprocess.channel_order == "BGR" else 1

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        images = self._padded(photo)
        return host_inputs(images.tensor, images.image_sizes)

    @torch.no_grad()
    def detect(self, photo: Pixels) -> Detections:
        if self.spec.kind == "proposer":
            images = self._padded(photo)
            (found,), _ = self.model.proposal_generator(images, self.model.backbone(images.tensor), None)
            found = detector_postprocess(found, *photo.shape[:2])
            boxes, scores = found.proposal_boxes.tensor, found.objectness_logits.sigmoid()
            return host_detections(self.spec, photo, boxes, scores, None, None)
        (found,) = self.model.inference(self._batch(photo), do_postprocess=False)
        if found.has("pred_masks"):  # under another name they are filtered with the boxes, but not pasted
            found.box_masks = found.pred_masks
            found.remove("pred_masks")
        found = detector_postprocess(found, *photo.shape[:2])
        masks = found.get_fields().get("box_masks")
        return host_detections(self.spec, photo, found.pred_boxes.tensor, found.scores, found.pred_classes, masks)

    def _batch(self, photo: Pixels) -> list[dict[str, Any]]:
        ordered = photo[:, :, :: self.channel_step]
        resized = self.resize.get_transform(ordered).apply_image(ordered)
        return [{"image": torch.from_numpy(resized.astype(np.float32)).permute(2, 0, 1)}]

    def _padded(self, photo: Pixels) -> Any:
        # A ProposalNetwork has these same steps, but inside its `forward`.
        return GeneralizedRCNN.preprocess_image(self.model, self._batch(photo))
