"""Which stage of an image model differs from its source.

Each stage of the reference is fed the deployed model's own input to that stage. Drift then cannot build up from one
stage to the next, so a stage that differs is at fault itself.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rpnkit.errors import InputError
from rpnkit.evaluate.parity.exact import compare_proposals
from rpnkit.evaluate.parity.expectations import expect_proposals, on_device_of, run_source
from rpnkit.evaluate.parity.findings import ImageParity, StageCheck, Tolerance
from rpnkit.evaluate.parity.matching import Array, Rows, malformation
from rpnkit.evaluate.parity.replay import CONTRACT
from rpnkit.evaluate.parity.tolerant import Selection, compare_detections
from rpnkit.frameworks.source import Source
from rpnkit.reference import Detector, multi_level_roi_align, select_detections
from rpnkit.runtime import Batch, postprocess
from rpnkit.spec import DetectionSpec, RoiAlignSpec, head_names
from rpnkit.spec.limits import MAX_K

_GREY_LEVELS = 0.5  # resizers round their coordinates differently, by a few hundredths of a level
_EQUAL_LOGITS, _FLAT_SHARE = 2e-6, 0.1  # about a thousandth of a photo's best anchors tie, and a fifth of a blank's
_POOLING = 1e-3  # RoIAlign is float32 at every precision
_SELECTION = Tolerance(name="exact", box_px=2e-3, score=1e-5, iou=1e-5)
_SAME = Tolerance(name="same", box_px=0.05, score=1e-4, mask=1e-3, iou=1e-5)  # two runs of one network

Measurement = tuple[float | None, float, str, str | None]  # the error, its tolerance, their unit, and any other fault


@dataclass
class Diagnosis:
    """One image. `deployed` holds an instrumented copy's inputs and outputs; `ours` gets the reference's."""

    source: Source
    photo: Array | None
    deployed: Mapping[str, Array]
    tolerance: Tolerance
    any_tie_order: bool
    ours: dict[str, Array] = field(default_factory=dict)
    reads_padded_size: bool = True  # a user's own network may leave it to be taken from the first level

    @torch.inference_mode()
    def run(self) -> list[StageCheck]:
        """The stages in the order in which they run."""
        spec, stages = self.source.spec, dict[str, Callable[[], Measurement]]()
        if self.photo is not None:
            stages["resize"] = self._resize
        if self.source.detector is not None:
            stages |= {"backbone": self._backbone, "RPN head": self._rpn_head}
        else:
            stages["network"] = self._network
        stages["proposals"] = self._proposals
        if spec.box_pooling:
            stages |= {"RoIAlign": self._box_pooling, "box head": self._box_head, "detections": self._detections}
        if spec.mask_pooling:
            stages |= {"mask RoIAlign": self._mask_pooling, "masks": self._masks}
        return [_check(name, measure) for name, measure in stages.items()]

    def is_flat(self) -> bool:
        """After a `run`: whether so many of the best anchors tie that no two programs would order them alike."""
        spec = self.source.spec.proposals
        best = [np.sort(self.ours[f"objectness_{i}"], None)[-(spec.top_k or 0) :] for i in range(spec.levels)]
        gaps = np.concatenate([np.diff(logits) for logits in best])
        return bool((gaps <= _EQUAL_LOGITS).sum() > _FLAT_SHARE * len(gaps))

    @torch.inference_mode()
    def doubt(self, expected: Rows, found: Rows | None) -> str | None:
        """After a `run` in which all agree: why that does not show the image's differences to be drift, if so.

        The stages link the copy to our reading of the source. Each of those must also give its own side's result.
        """
        if found is None or not self._equal(found, self._rows(self.deployed)):
            return "the file itself gives other boxes than its instrumented copy, which runs that image alone."
        if self.photo is not None and self.source.detector is not None and not self.is_flat():
            inputs = {name: self.ours[name] for name in self.source.spec.input_names}
            if not self._equal(expected, self._rows(inputs | run_source(self.source, inputs))):
                return "the source's own code gives other boxes than its networks and settings do. Is it customised?"
        return None

    def _rows(self, tensors: Mapping[str, Array]) -> Rows:
        if self.photo is None:
            return Rows.from_outputs(tensors, 0)
        batch = Batch({"image_sizes": tensors["image_sizes"]}, (0,), (self.photo.shape[:2],))
        return Rows.from_detections(postprocess(self.source.spec, batch, tensors)[0])

    def _equal(self, ours: Rows, theirs: Rows) -> bool:
        return not compare_detections("", Selection.of(self.source.spec), ours, theirs, _SAME).failures

    def _resize(self) -> Measurement:
        self.ours |= self.source.inputs(self.photo)  # type: ignore[arg-type]
        ours, theirs = (
            f"{tensors['image_sizes'][0].tolist()}, padded to {list(tensors['images'].shape[2:])}"
            for tensors in (self.ours, self.deployed)
        )
        if ours != theirs:
            return None, _GREY_LEVELS, "grey levels", f"The photo is resized to {theirs}, but should be {ours}."
        recipe = self.source.spec.preprocess
        assert recipe is not None
        errors = np.abs(self.ours["images"] - self.deployed["images"]).max((0, 2, 3))
        return float((errors * recipe.std).max() / recipe.pixel_scale), _GREY_LEVELS, "grey levels", None

    def _backbone(self) -> Measurement:
        features = self._detector.backbone(self._tensor("images"))
        return self._relative({f"features_{i}": f for i, f in enumerate(features)}, self.tolerance.network)

    def _rpn_head(self) -> Measurement:
        count = sum(name.startswith("features_") for name in self.deployed)
        objectness, deltas = self._detector.rpn_head(self._features(range(max(count, 1))))
        heads = dict(zip(head_names(len(objectness)), [*objectness, *deltas], strict=True))
        return self._relative(heads, self.tolerance.network)

    def _network(self) -> Measurement:
        """A user's own network is one stage: all that comes before its `Proposals`."""
        network, given = self.source.exportable, dict[str, Any]()
        module = next(part for part in network.modules() if hasattr(part, "proposal_spec"))

        def note(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            given.update(signature(module.forward).bind(*arguments, **named).arguments)

        with module.register_forward_pre_hook(note, with_kwargs=True):
            run_source(self.source, self.deployed)
        self.reads_padded_size = given.get("images") is not None
        heads = [*given["objectness"], *given["deltas"]]
        return self._relative(dict(zip(head_names(len(heads) // 2), heads, strict=True)), self.tolerance.network)

    def _proposals(self) -> Measurement:
        spec, prefix = self.source.spec.proposals, "proposal_" if self.source.spec.detections else ""
        inputs = {name: self.deployed[name] for name in (*head_names(spec.levels), "image_sizes")}
        padded_size = self.deployed["images"].shape[2:] if self.reads_padded_size else None
        (expected,), (table,) = expect_proposals(spec, inputs, padded_size)
        self.ours |= {f"{prefix}boxes": expected.boxes[None], f"{prefix}scores": expected.scores[None]}
        outputs = {name: self.deployed[prefix + name] for name in ("boxes", "scores", "counts")}
        if fault := malformation(outputs, 0):
            return None, CONTRACT.box_px, "px", f"Its output {fault}"
        found = Rows.from_outputs(outputs, 0)
        return _of_boxes(compare_proposals("", spec, table, expected, found, self.any_tie_order), CONTRACT)

    def _box_pooling(self) -> Measurement:
        return self._pooling(self.source.spec.box_pooling, "box_pooled", "proposal_")

    def _box_head(self) -> Measurement:
        assert self._detector.box_head is not None
        logits, deltas = self._detector.box_head(self._tensor("box_pooled")[: self.deployed["proposal_counts"][0]])
        return self._relative({"class_logits": logits[None], "box_deltas": deltas[None]}, self.tolerance.network, 1)

    def _detections(self) -> Measurement:
        spec = self.source.spec
        assert spec.detections is not None
        names = ("proposal_boxes", "proposal_counts", "class_logits", "box_deltas", "image_sizes")

        def select(rules: DetectionSpec) -> dict[str, Array]:
            results = select_detections(rules, *map(self._tensor, names))
            return {name: t.cpu().numpy() for name, t in zip(spec.output_names, results, strict=False)}

        self.ours |= (outputs := select(spec.detections))
        theirs = {name: self.deployed[name] for name in outputs}
        if fault := malformation(theirs, 0):
            return None, _SELECTION.box_px, "px", f"Its output {fault}"
        expected, found = Rows.from_outputs(outputs, 0), Rows.from_outputs(theirs, 0)
        image = compare_detections("", Selection.of(spec), expected, found, _SELECTION)
        if image.failures:  # the last bit of a softmax can decide which of two boxes suppresses the other
            before_nms = Rows.from_outputs(select(spec.detections.replace(nms_thresh=1, max_detections=MAX_K)), 0)
            image = compare_detections("", Selection.of(spec), expected, found, _SELECTION, before_nms)
        return _of_boxes(image, _SELECTION)

    def _mask_pooling(self) -> Measurement:
        return self._pooling(self.source.spec.mask_pooling, "mask_pooled", "")

    def _masks(self) -> Measurement:
        pooled = self._tensor("mask_pooled")[: self.deployed["counts"][0]]
        tensors = {"mask_pooled": pooled, "labels": self._tensor("labels"), "counts": self._tensor("counts")}
        for step in self.source.spec.steps[-2:]:
            tensors |= self._detector.run_step(step, tensors)
        masks = tensors["masks"]
        share, _, _, fault = self._relative({"masks": masks}, self.tolerance.mask)
        return share and share * float(masks.max()), self.tolerance.mask, "in probability", fault

    def _pooling(self, spec: RoiAlignSpec | None, name: str, prefix: str) -> Measurement:
        assert spec is not None
        boxes, counts = self._tensor(f"{prefix}boxes"), self._tensor(f"{prefix}counts")
        pooled = multi_level_roi_align(spec, self._features(spec.features), boxes, counts)
        return self._relative({name: pooled}, _POOLING, 0)

    def _relative(self, tensors: Mapping[str, Tensor], tolerance: float, row_axis: int | None = None) -> Measurement:
        """The largest error as a share of its tensor's largest value. Padding along `row_axis` is left out."""
        worst = 0.0
        for name, tensor in tensors.items():
            ours, theirs = tensor.float().cpu().numpy(), self.deployed[name]
            self.ours[name] = ours
            if row_axis is not None:
                theirs = theirs[(slice(None),) * row_axis + (slice(ours.shape[row_axis]),)]
            if ours.shape != theirs.shape:
                return None, tolerance, "relative", f"{name} is {list(theirs.shape)}, but should be {list(ours.shape)}."
            error = np.abs(ours - theirs).max(initial=0) / np.abs(ours).max(initial=1e-12)
            if not np.isfinite(error):
                return None, tolerance, "relative", f"{name} holds NaN or Inf."
            worst = max(worst, float(error))
        return worst, tolerance, "relative", None

    @property
    def _detector(self) -> Detector:
        assert self.source.detector is not None
        return self.source.detector

    def _features(self, levels: Sequence[int]) -> list[Tensor]:
        return [self._tensor(f"features_{level}") for level in levels]

    def _tensor(self, name: str) -> Any:
        tensor = on_device_of(self._detector, self.deployed[name])
        return tensor.float() if tensor.is_floating_point() else tensor


def _of_boxes(image: ImageParity, tolerance: Tolerance) -> Measurement:
    fault = None
    if image.failures:
        fault = f"{image.matched} of {image.expected} boxes match. {image.failures[0].sentence}"
    return image.box_error if image.matched else None, tolerance.box_px, "px", fault


def _check(name: str, measure: Callable[[], Measurement]) -> StageCheck:
    try:
        error, tolerance, unit, fault = measure()
    except KeyError as absent:
        return StageCheck(name=name, status="not run", detail=f"The model has no tensor named {absent}.")
    except (InputError, RuntimeError, IndexError) as refusal:  # the two are not even the same architecture
        return StageCheck(name=name, status="diverges", detail=f"The reference cannot take its input: {refusal}")
    diverges = fault is not None or (error or 0) > tolerance
    return StageCheck(
        name=name,
        status="diverges" if diverges else "agrees",
        error=error,
        tolerance=tolerance,
        unit=unit,
        detail=fault or "",
    )
