"""The user's own mmdetection model, called as its `inference_detector` calls it."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from torch import Tensor

from rpnkit.frameworks.live.borrowing import after_call, borrowed
from rpnkit.frameworks.live.original import Original, Pixels, ProposalsReached, host_detections, host_inputs
from rpnkit.frameworks.live.recording import Recording
from rpnkit.frameworks.mmdetection.parts import rpn_name, stages
from rpnkit.frameworks.mmdetection.pipeline import Pipeline
from rpnkit.runtime import Detections
from rpnkit.runtime.pixels import framework_pixels
from rpnkit.spec import ModelSpec

Batch = dict[str, list[Any]]  # `inputs` and `data_samples`, as a data loader gives them


class MmdetectionOriginal(Original):
    model: Any

    def __init__(self, model: Any, spec: ModelSpec, pipeline: Pipeline) -> None:
        super().__init__(model, spec)
        self.pipeline = pipeline

    @property
    def rpn(self) -> Any:
        return getattr(self.model, rpn_name(self.model))

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        with self.running():
            batch = self.model.data_preprocessor(self._batch([photo], resize=True), False)
        return host_inputs(batch["inputs"], _sizes(batch))

    def call(self, photo: Pixels) -> InstanceData:
        return self._call(self._batch([photo], resize=True))[0]

    def detect(self, photo: Pixels) -> Detections:
        with self.running():
            self._keep_unpasted()
            found = self.call(photo)
        return host_detections(self.spec, photo, self._rows(found), found.get("masks"))

    def _batch(self, photos: Sequence[Pixels], resize: bool) -> Batch:
        packed = []
        for photo in photos:
            size = photo.shape[:2]
            results = {
                "img": self._as_loaded(photo),
                "img_id": 0,
                "img_path": None,
                "img_shape": size,
                "ori_shape": size,
            }
            if resize:
                for step in (self.pipeline.resize, *self.pipeline.pads):
                    results = step(results)
            packed.append(self.pipeline.pack({"scale_factor": (1.0, 1.0)} | results))
        return {key: [entry[key] for entry in packed] for key in ("inputs", "data_samples")}

    def _as_loaded(self, photo: Pixels) -> NDArray:
        """As OpenCV reads a file: blue first."""
        recipe = self.spec.preprocess
        assert recipe is not None
        pixels = photo
        if self.pipeline.load.to_float32 or not (photo.dtype == np.uint8 or recipe.raw_values):
            pixels = framework_pixels(recipe, photo)
        return np.ascontiguousarray(pixels[..., recipe.replace(channel_order="BGR").source_channels])

    def _call(self, batch: Batch) -> list[InstanceData]:
        if self.spec.detections or not hasattr(self.model, "roi_head"):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "To copy construct")  # mmdetection's own mask head, at every call
                return [sample.pred_instances for sample in self.model.test_step(batch)]
        proposed: list[InstanceData] = []

        def stop(results: list[InstanceData]) -> None:
            proposed.extend(results)
            raise ProposalsReached

        with borrowed(self.rpn), suppress(ProposalsReached):
            _after_method(self.rpn, "predict", stop)
            self.model.test_step(batch)
        for found, sample in zip(proposed, batch["data_samples"], strict=True):
            found.bboxes = found.bboxes / found.bboxes.new_tensor(sample.scale_factor).repeat(2)
        return proposed

    def _keep_unpasted(self) -> None:
        """Have the borrowed model add `unpasted` to its results: the probabilities that it pastes."""
        if not self.spec.extra_outputs:
            return
        *_, head = stages(self.model, "mask_head").values()

        def paste(own: Callable[..., Any], mask_preds: Any, results_list: Any, **options: Any) -> Any:
            for maps, found in zip(mask_preds, results_list, strict=True):
                chosen = maps[:, 0] if head.class_agnostic else maps[torch.arange(len(maps)), found.labels]
                found.unpasted = chosen if options.get("activate_map") else chosen.sigmoid()
            return own(mask_preds=mask_preds, results_list=results_list, **options)

        head.predict_by_feat = partial(paste, head.predict_by_feat)

    def _rows(self, found: InstanceData) -> dict[str, Tensor]:
        rows = {"boxes": found.bboxes, "scores": found.scores}
        if self.spec.detections:
            rows["labels"] = found.labels
        if self.spec.extra_outputs:
            # Where nothing is found, mmdetection never runs its mask head.
            rows["masks"] = found.get("unpasted", found.scores.new_zeros(0, 1, 1))
        return rows

    def _record(self, photos: Sequence[Pixels], recording: Recording) -> None:
        self._keep_unpasted()
        after_call(self.model.data_preprocessor, lambda batch: recording.note_inputs(batch["inputs"], _sizes(batch)))
        self.rpn.register_forward_pre_hook(lambda _module, inputs: recording.note_features(inputs[0]))
        after_call(self.rpn, lambda output: recording.swap_rpn_head(*output))
        if self.spec.detections:
            _after_method(
                self.rpn, "predict", lambda found: recording.note("proposal_boxes", (f.bboxes for f in found))
            )
            for head in stages(self.model, "bbox_head").values():
                after_call(head, lambda output: recording.swap_box_head(*output))
        results = self._call(self._batch(photos, resize=False))
        per_image = [self._rows(found) for found in results]
        for name in per_image[0]:
            recording.note(name, (rows[name] for rows in per_image))
        recording.returned = {name: [found[name] for found in results] for name in sorted(results[0].keys())}


def _after_method(module: Any, name: str, observe: Callable[[Any], None]) -> None:
    """Show what a method of a borrowed `module` returns to `observe`. mmdetection's `predict` methods run no hooks."""
    own = getattr(module, name)

    def observed(*arguments: Any, **options: Any) -> Any:
        observe(result := own(*arguments, **options))
        return result

    setattr(module, name, observed)


def _sizes(batch: dict[str, Sequence[DetDataSample]]) -> list[tuple[int, int]]:
    return [sample.img_shape[:2] for sample in batch["data_samples"]]
