"""The user's own torchvision model, called as they call it."""

from collections.abc import Callable, Mapping, Sequence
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
from rpnkit.runtime.keypoints import Keypoints
from rpnkit.runtime.pixels import checked_photo, framework_pixels
from rpnkit.runtime.preprocessing import recipe_of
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
        maps: dict[str, list[Tensor]] = {}
        with self.running():
            self._watch_maps(maps.__setitem__)
            found = self.call(photo)
        rows: dict[str, Tensor] = {name: found[name] for name in ("boxes", "scores", "labels") if name in found}
        rows |= {name: per_image[0] for name, per_image in maps.items()}
        pasted = found["masks"][:, 0] > _MASK_THRESHOLD if "masks" in rows else None
        detections = host_detections(self.spec, photo, rows, pasted)
        if "keypoints" not in rows:
            return detections
        points, scores = (found[name].float().cpu().numpy() for name in ("keypoints", "keypoints_scores"))
        return detections.with_decoded("keypoints", Keypoints(points, scores))

    def _watch_maps(self, note: Callable[[str, list[Tensor]], None]) -> None:
        """Show `note` each extra output as a file gives it: for each image, the maps inside its boxes."""
        heads, heat_maps = self.model.roi_heads, list[Tensor]()

        def after_heads(output: tuple[list[Result], Any]) -> None:
            if "masks" in self.spec.extra_outputs:
                note("masks", [found["masks"][:, 0] for found in output[0]])
            if heat_maps:
                note("keypoints", list(heat_maps[-1].split([len(found["boxes"]) for found in output[0]])))

        if "keypoints" in self.spec.extra_outputs:
            after_call(heads.keypoint_predictor, heat_maps.append)
        after_call(heads, after_heads)

    def _image(self, photo: Pixels) -> Tensor:
        recipe = recipe_of(self.spec)
        pixels = framework_pixels(recipe, checked_photo(recipe, photo, "The photo"))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().to(next(self.model.parameters()))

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

        if self.spec.detections:
            after_call(model.rpn, lambda output: recording.note("proposal_boxes", output[0]))
            after_call(model.roi_heads.box_predictor, lambda output: recording.swap_box_head(*output))
            after_call(model.roi_heads, note_detections)
            self._watch_maps(recording.note)
        results = self._call(photos)
        recording.returned = {name: [found[name] for found in results] for name in results[0]}
        if not self.spec.detections:
            recording.note("boxes", recording.returned["unscaled"])
            recording.note("scores", recording.returned["scores"])
