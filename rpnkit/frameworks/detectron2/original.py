"""The user's own detectron2 model, called as its DefaultPredictor calls it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from detectron2.data.transforms import Resize, ResizeShortestEdge
from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import ImageList, Instances
from numpy.typing import NDArray

from rpnkit.frameworks.detectron2.deformable import make_portable
from rpnkit.frameworks.detectron2.heads import predictors_of
from rpnkit.frameworks.live.borrowing import after_call
from rpnkit.frameworks.live.original import Original, Pixels, ProposalsReached, host_detections, host_inputs
from rpnkit.frameworks.live.recording import Recording
from rpnkit.runtime import Detections
from rpnkit.runtime.keypoints import Keypoints
from rpnkit.runtime.pixels import framework_pixels
from rpnkit.spec import ModelSpec

# The field of Instances that holds each extra output's maps, until masks are pasted.
MAP_FIELDS = {"masks": "pred_masks", "keypoints": "pred_keypoint_heatmaps"}


class Detectron2Original(Original):
    model: Any

    def __init__(self, model: Any, spec: ModelSpec, feature_names: Sequence[str]) -> None:
        super().__init__(model, spec)
        assert spec.preprocess
        self.feature_names, self.recipe = feature_names, spec.preprocess
        shortest_edge = ResizeShortestEdge([self.recipe.min_size] * 2, self.recipe.max_size)
        self.resize = Resize(self.recipe.fixed_size) if self.recipe.fixed_size else shortest_edge

    def _apply_settings(self) -> None:
        make_portable(self.model)

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        with self.running():
            # A ProposalNetwork has these same steps, but inside its `forward`.
            images = GeneralizedRCNN.preprocess_image(self.model, [self._entry(photo, resize=True)])
        return host_inputs(images.tensor, images.image_sizes)

    def call(self, photo: Pixels) -> Instances:
        return self._call([self._entry(photo, resize=True)])[0]

    def detect(self, photo: Pixels) -> Detections:
        with self.running():
            if self.spec.extra_outputs:
                after_call(self.model.roi_heads, self._keep_maps)
            found = self.call(photo)
        fields = found.get_fields()
        rows = self._rows(found, {name: f"kept_{name}" for name in MAP_FIELDS})
        detections = host_detections(self.spec, photo, rows, fields.get("pred_masks"))
        if "pred_keypoints" not in fields:
            return detections
        points = fields["pred_keypoints"].float().cpu().numpy()
        return detections.with_decoded("keypoints", Keypoints(points, points[..., 2], "scored"))

    def _keep_maps(self, output: tuple[list[Instances], Any]) -> None:
        """Under another name, the maps are filtered with the boxes but not pasted."""
        for found in output[0]:
            for name in self.spec.extra_outputs:
                found.set(f"kept_{name}", found.get(MAP_FIELDS[name]))

    def _rows(self, found: Instances, map_fields: Mapping[str, str]) -> dict[str, torch.Tensor]:
        if not self.spec.detections:
            return {"boxes": found.proposal_boxes.tensor, "scores": found.objectness_logits.sigmoid()}
        rows = {"boxes": found.pred_boxes.tensor, "scores": found.scores, "labels": found.pred_classes}
        maps = {name: found.get(map_fields[name]) for name in self.spec.extra_outputs}
        return rows | {name: value[:, 0] if name == "masks" else value for name, value in maps.items()}

    def _entry(self, photo: Pixels, resize: bool) -> dict[str, Any]:
        pixels = np.atleast_3d(photo)[:, :, self.recipe.source_channels]
        if pixels.dtype != np.uint8:
            pixels = framework_pixels(self.recipe, pixels)
        if resize:
            pixels = self.resize.get_transform(pixels).apply_image(pixels)
        image = torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)
        return {"image": image, "height": photo.shape[0], "width": photo.shape[1]}

    def _call(self, entries: list[dict[str, Any]]) -> list[Instances]:
        if self.spec.detections:
            return [result["instances"] for result in self.model(entries)]
        proposed: list[Instances] = []

        def stop(_module: Any, _inputs: Any, output: tuple[list[Instances], Any]) -> None:
            proposed.extend(output[0])
            raise ProposalsReached

        with self.model.proposal_generator.register_forward_hook(stop), suppress(ProposalsReached):
            self.model(entries)
        return [detector_postprocess(p, e["height"], e["width"]) for p, e in zip(proposed, entries, strict=True)]

    def _record(self, photos: Sequence[Pixels], recording: Recording) -> None:
        model, rpn = self.model, self.model.proposal_generator

        def note_inputs(_module: Any, inputs: tuple[ImageList, dict[str, torch.Tensor], Any]) -> None:
            recording.note_inputs(inputs[0].tensor, inputs[0].image_sizes)
            recording.note_features(inputs[1][name] for name in self.feature_names)

        def note_results(output: tuple[list[Instances], Any]) -> None:
            per_image = [self._rows(found, MAP_FIELDS) for found in output[0]]
            for name in per_image[0]:
                recording.note(name, (rows[name] for rows in per_image))

        rpn.register_forward_pre_hook(note_inputs)
        after_call(rpn.rpn_head, lambda output: recording.swap_rpn_head(*output))
        if self.spec.detections:
            after_call(rpn, lambda out: recording.note("proposal_boxes", (p.proposal_boxes.tensor for p in out[0])))
            for predictor in predictors_of(model.roi_heads).values():
                after_call(predictor, lambda output: recording.swap_box_head(*output))
        after_call(model.roi_heads if self.spec.detections else rpn, note_results)
        fields = [found.get_fields() for found in self._call([self._entry(photo, resize=False) for photo in photos])]
        recording.returned = {name: [getattr(f[name], "tensor", f[name]) for f in fields] for name in fields[0]}
