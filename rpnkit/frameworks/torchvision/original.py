"""The user's own torchvision model, called as they call it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.transform import resize_boxes

from rpnkit.frameworks.live.borrowing import after_call
from rpnkit.frameworks.live.original import Original, Pixels, ProposalsReached, host_detections, host_inputs
from rpnkit.frameworks.live.recording import Recording
from rpnkit.frameworks.torchvision.adapter import Layout, by_name
from rpnkit.frameworks.torchvision.settings import change_settings
from rpnkit.runtime import Detections
from rpnkit.spec import ModelSpec

Result = dict[str, Tensor]
_MASK_THRESHOLD = 0.5  # as in torchvision's own COCO evaluation


class TorchvisionOriginal(Original):
    model: GeneralizedRCNN

    def __init__(self, model: GeneralizedRCNN, spec: ModelSpec, overrides: Mapping[str, Any], layout: Layout) -> None:
        super().__init__(model, spec)
        self.overrides, self.layout = overrides, layout

    def _apply_settings(self) -> None:
        change_settings(self.model, self.overrides)
        for name, (scales, map_levels) in self.layout.pooler_caches.items():
            pooler = getattr(self.model.roi_heads, name)
            if pooler.scales is None:  # as after an ordinary first photo
                pooler.scales, pooler.map_levels = scales, map_levels

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        with self.running():
            images, _ = self.model.transform([self._image(photo)], None)
        return host_inputs(images.tensors, images.image_sizes)

    def call(self, photo: Pixels) -> Result:
        return self._call([photo])[0]

    def detect(self, photo: Pixels) -> Detections:
        unpasted: Result = {}
        with self.running():
            after_call(self.model.roi_heads, lambda output: unpasted.update(output[0][0]))
            found = self.call(photo)
        rows = {name: found[name] for name in ("boxes", "scores", "labels") if name in found}
        rows |= {name: unpasted[name][:, 0] for name in self.spec.extra_outputs}
        pasted = found["masks"][:, 0] > _MASK_THRESHOLD if "masks" in rows else None
        return host_detections(self.spec, photo, rows, pasted)

    def _image(self, photo: Pixels) -> Tensor:
        return (torch.from_numpy(photo.copy()).permute(2, 0, 1).contiguous() / 255).to(next(self.model.parameters()))

    def _call(self, photos: Sequence[Pixels]) -> list[Result]:
        images = [self._image(photo) for photo in photos]
        if self.spec.detections:
            return self.model(images)
        rpn, proposed = self.model.rpn, list[Result]()
        filter_proposals = rpn.filter_proposals

        def stop_with_scores(boxes: Tensor, logits: Tensor, sizes: Any, per_level: Any) -> None:
            """The RPN's `forward` would discard them."""
            kept_boxes, kept_scores = filter_proposals(boxes, logits, sizes, per_level)
            for image, size, rows, scores in zip(images, sizes, kept_boxes, kept_scores, strict=True):
                proposed.append(
                    {"boxes": resize_boxes(rows, size, image.shape[1:]), "scores": scores, "unscaled": rows}
                )
            raise ProposalsReached

        rpn.filter_proposals = stop_with_scores
        try:
            self.model(images)
        except ProposalsReached:
            pass
        finally:
            rpn.filter_proposals = filter_proposals
        return proposed

    def _record(self, photos: Sequence[Pixels], recording: Recording) -> None:
        model, size = self.model, photos[0].shape[:2]
        model.transform.min_size, model.transform.max_size = (min(size),), max(size)
        after_call(model.transform, lambda output: recording.note_inputs(output[0].tensors, output[0].image_sizes))
        after_call(model.backbone, lambda features: recording.note_features(by_name(features).values()))
        after_call(model.rpn.head, lambda output: recording.swap_rpn_head(*output))

        def note_detections(output: tuple[list[Result], Any]) -> None:
            for name in ("boxes", "scores", "labels"):
                recording.note(name, (found[name] for found in output[0]))
            for name in self.spec.extra_outputs:
                recording.note(name, (found[name][:, 0] for found in output[0]))

        if self.spec.detections:
            after_call(model.rpn, lambda output: recording.note("proposal_boxes", output[0]))
            after_call(model.roi_heads.box_predictor, lambda output: recording.swap_box_head(*output))
            after_call(model.roi_heads, note_detections)
        results = self._call(photos)
        recording.returned = {name: [found[name] for found in results] for name in results[0]}
        if not self.spec.detections:
            recording.note("boxes", recording.returned["unscaled"])
            recording.note("scores", recording.returned["scores"])
