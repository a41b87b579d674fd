"""Models with no framework around them. Their `preprocess` is applied by our runtime."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.frameworks.live.original import Original, Pixels
from rpnkit.frameworks.live.recording import Recording, row_counts
from rpnkit.reference import Detector
from rpnkit.reference.rows import pack_rows, unpack_rows
from rpnkit.spec import ProposalSpec


def proposals_modules(model: nn.Module) -> list[Any]:
    """Each `rpnkit.export.Proposals` in `model`, known by its attribute because `export` is a layer above."""
    return [part for part in model.modules() if isinstance(getattr(part, "proposal_spec", None), ProposalSpec)]


class _Frameworkless(Original):
    """`model` takes (images, image_sizes), and returns the spec's outputs."""

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        return runtime.preprocess(self.spec, [photo])[0].inputs

    def call(self, photo: Pixels) -> runtime.Detections:
        (batch,) = runtime.preprocess(self.spec, [photo])
        outputs = self.model(*(torch.tensor(batch.inputs[name], device=self.device) for name in self.spec.input_names))
        by_name = {name: value.cpu().numpy() for name, value in zip(self.spec.output_names, outputs, strict=True)}
        return runtime.postprocess(self.spec, batch, by_name)[0]

    def detect(self, photo: Pixels) -> runtime.Detections:
        with self.running():
            return self.call(photo)

    def _note_batch(self, photos: Sequence[Pixels], recording: Recording) -> None:
        recipe, images = self.spec.preprocess, torch.zeros(len(photos), photos[0].shape[2], *photos[0].shape[:2])
        scale, mean, std = (recipe.pixel_scale, recipe.mean, recipe.std) if recipe else (1 / 255, 0.5, 0.25)
        for image, photo in zip(images, photos, strict=True):
            values = (torch.from_numpy(photo) * scale - torch.tensor(mean)) / torch.tensor(std)
            image[:, : photo.shape[0], : photo.shape[1]] = values.permute(2, 0, 1)
        recording.note_inputs(images.to(self.device), [photo.shape[:2] for photo in photos])


class OwnNetwork(_Frameworkless):
    """The user's own network around `Proposals`."""

    def _record(self, photos: Sequence[Pixels], recording: Recording) -> None:
        def plant(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            given = signature(module.forward).bind(*arguments, **keywords).arguments
            given["objectness"], given["deltas"] = recording.swap_rpn_head(given["objectness"], given["deltas"])
            return (), given

        self._note_batch(photos, recording)
        proposals_modules(self.model)[0].register_forward_pre_hook(plant, with_kwargs=True)
        outputs = self.model(*(tensor.clone() for tensor in recording.inputs.values()))
        if not isinstance(outputs, tuple | list) or len(outputs) != len(self.spec.output_names):
            raise InputError("The model must return the (boxes, scores, counts) of its Proposals module.")
        boxes, scores, counts = outputs
        recording.note_rows({"boxes": boxes, "scores": scores}, counts)


class PlainSteps(_Frameworkless):
    """A `Detector` that no adapter made, or with no networks a post-processor. The reference is its own code."""

    model: Detector

    def _record(self, photos: Sequence[Pixels], recording: Recording) -> None:
        self._note_batch(photos, recording)
        tensors: dict[str, Any] = dict(recording.inputs)
        if self.spec.kind == "postprocessor":
            tensors |= self._blank_heads(tensors["images"])
        record_steps(self.model, tensors, recording)

    def _blank_heads(self, images: Tensor) -> dict[str, list[Tensor]]:
        spec, (batch, _, height, width) = self.spec.proposals, images.shape
        dtype = torch.float16 if self.spec.precision == "fp16" else torch.float32
        objectness = [
            torch.zeros(batch, anchors, -(-height // stride), -(-width // stride), dtype=dtype)
            for anchors, stride in zip(spec.anchors_per_cell, spec.strides, strict=True)
        ]
        return {"objectness": objectness, "deltas": [level.repeat(1, 4, 1, 1) for level in objectness]}


def record_steps(detector: Detector, inputs: dict[str, Any], recording: Recording) -> None:
    """Run the steps of `detector` on `inputs`, planting and noting what a framework's recorded call does."""
    tensors = dict(inputs)
    for step in detector.spec.steps:
        if step.operation == "propose":
            tensors["objectness"], tensors["deltas"] = recording.swap_rpn_head(tensors["objectness"], tensors["deltas"])
        outputs = detector.run_step(step, tensors)
        tensors |= outputs
        if "features" in outputs:
            recording.note_features(outputs["features"])
        for name, counts in row_counts(detector.spec).items():
            if name in outputs:
                recording.note_rows({name: outputs[name]}, tensors[counts])
        if step.outputs[0].startswith("box_deltas"):  # the second of a box head's two outputs
            (_, boxes, counts), (deltas,) = step.inputs, step.outputs
            head = deltas.replace("box_deltas", "class_logits"), deltas
            planted = recording.swap_box_head(*(pack_rows(tensors[name], tensors[counts]) for name in head))
            for name, packed in zip(head, planted, strict=True):
                tensors[name] = unpack_rows(packed, tensors[counts], tensors[boxes].shape[1])
