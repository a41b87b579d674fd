"""What a model found in one photo."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.runtime.keypoints import KeypointRule, Keypoints, decode_in_photo
from rpnkit.runtime.masks.decoder import PastedMasks
from rpnkit.runtime.masks.pasting import paste
from rpnkit.runtime.preprocessing import resized_size
from rpnkit.spec import ModelSpec
from rpnkit.spec.pasting import PasteRule


class Decoded(Protocol):
    """An extra output, taken from the map inside each box to the photo's pixels."""

    def select(self, indices: NDArray[np.intp]) -> "Decoded":
        """Those detections' part."""

    def coco_fields(self, index: int) -> dict[str, Any]:
        """What it adds to that detection's row in COCO results."""


def _pasted_masks(found: "Detections") -> PastedMasks:
    return PastedMasks(paste(found.extras["masks"], found.boxes, found.photo_size, found.mask_paste), found.photo_size)


def _keypoints(found: "Detections") -> Keypoints:
    resized = found.resized_size or found.photo_size
    return decode_in_photo(found.extras["keypoints"], found.boxes, found.photo_size, resized, found.keypoint_rule)


_DECODERS: dict[str, Callable[["Detections"], Decoded]] = {"masks": _pasted_masks, "keypoints": _keypoints}


@dataclass(frozen=True, eq=False)
class Detections:
    """One photo's detections, best first. Masks and keypoints are decoded on first use, as the framework does it."""

    boxes: NDArray[np.float32]  # [n, 4]: x1, y1, x2, y2 in the photo's pixels
    scores: NDArray[np.float32]  # [n]
    labels: NDArray[np.int32]  # [n]: the framework's own; zeros for proposals
    photo_size: tuple[int, int]  # height, width
    extras: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)  # by name: a map inside each box
    mask_paste: PasteRule = "resize"
    names: list[str] | None = None  # [n]: each one's class name, if the model has them
    resized_size: tuple[int, int] | None = None  # of the photo as the network saw it; None is `photo_size`
    keypoint_rule: KeypointRule = "visible"
    pixel_offset: int = 0  # a side is x2 - x1 + this
    _decoded: dict[str, Decoded] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_rows(cls, spec: ModelSpec, photo_size: tuple[int, int], rows: Mapping[str, NDArray[Any]]) -> "Detections":
        """From one photo's real rows of each output, by name, with the boxes already in the photo's pixels."""
        labels = rows["labels"] if spec.detections else np.zeros(len(rows["boxes"]), np.int32)
        rules = spec.proposals.rules.second_stage
        return cls(
            boxes=rows["boxes"],
            scores=rows["scores"],
            labels=labels,
            photo_size=photo_size,
            extras={name: rows[name] for name in spec.extra_outputs},
            mask_paste=rules.mask_paste if rules else "resize",
            names=_class_names(spec, labels),
            resized_size=resized_size(spec.preprocess, photo_size) if spec.preprocess else None,
            keypoint_rule=rules.keypoint_rule if rules else "visible",
            pixel_offset=spec.proposals.rules.pixel_offset if spec.detections else 0,
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def select(self, rows: NDArray[Any] | slice) -> "Detections":
        """The detections that a boolean array, an array of indices or a slice picks."""
        indices = np.arange(len(self))[rows]
        selected = replace(
            self,
            boxes=self.boxes[indices],
            scores=self.scores[indices],
            labels=self.labels[indices],
            extras={name: maps[indices] for name, maps in self.extras.items()},
            names=None if self.names is None else [self.names[index] for index in indices],
        )
        selected._decoded.update({name: decoded.select(indices) for name, decoded in self._decoded.items()})
        return selected

    def with_decoded(self, name: str, decoded: Decoded) -> "Detections":
        """A copy whose extra output is as given in the photo's pixels, such as masks that a framework pasted itself."""
        copy = replace(self)
        copy._decoded.update(self._decoded | {name: decoded})
        return copy

    def decoded(self, name: str) -> Decoded:
        """That extra output in the photo's pixels."""
        if name in self._decoded:
            return self._decoded[name]
        if name not in self.extras:
            raise InputError(f"These detections have no {name}, since the model has no {name.removesuffix('s')} head.")
        if name not in _DECODERS:
            raise InputError(f"This rpnkit has no decoder for the output {name!r}. Upgrade rpnkit.")
        self._decoded[name] = _DECODERS[name](self)
        return self._decoded[name]

    def coco_boxes(self) -> NDArray[np.float64]:
        """[n, 4]: x, y, width and height, as in the framework's own COCO results."""
        boxes = self.boxes.astype(np.float64)
        boxes[:, 2:] += self.pixel_offset - boxes[:, :2]
        return boxes

    def coco_fields(self, index: int) -> dict[str, Any]:
        """What the extra outputs add to that detection's row in COCO results, such as `segmentation`."""
        parts = (self.decoded(name).coco_fields(index) for name in {**self.extras, **self._decoded})
        return {key: value for part in parts for key, value in part.items()}

    def has(self, name: str) -> bool:
        """Whether there is such an extra output."""
        return name in self.extras or name in self._decoded

    @property
    def keypoints(self) -> NDArray[np.float32] | None:
        """[n, K, 3]: x and y in the photo's pixels, then 1 (torchvision) or a score (detectron2)."""
        return cast(Keypoints, self.decoded("keypoints")).points if self.has("keypoints") else None

    @property
    def keypoint_scores(self) -> NDArray[np.float32] | None:
        """[n, K]: a logit (torchvision) or that score (detectron2)."""
        return cast(Keypoints, self.decoded("keypoints")).scores if self.has("keypoints") else None

    @property
    def box_masks(self) -> NDArray[np.float32] | None:
        """[n, M, M]: probabilities inside each box."""
        return self.extras.get("masks")

    def cropped_mask(self, index: int) -> tuple[NDArray[np.bool_], tuple[int, int]]:
        """The smallest rectangle that holds that mask, and the (top, left) of its place in the photo."""
        return self._masks().cropped(index)

    def full_masks(self) -> NDArray[np.bool_]:
        """[n, height, width]. Each is stored column by column, which is the order that pycocotools encodes."""
        return self._masks().full()

    def rle(self, index: int) -> dict[str, Any]:
        """That mask in COCO's compressed run-length form."""
        return self._masks().rle(index)

    def rles(self) -> list[dict[str, Any]]:
        """Every mask in that form."""
        masks = self._masks()
        return [masks.rle(index) for index in range(len(self))]

    def _masks(self) -> PastedMasks:
        return cast(PastedMasks, self.decoded("masks"))


def _class_names(spec: ModelSpec, labels: NDArray[np.int32]) -> list[str] | None:
    if spec.detections is None or spec.class_names is None:
        return None
    by_label = dict(enumerate(spec.class_names, spec.detections.first_label))
    if unknown := set(labels.tolist()) - by_label.keys():
        raise InputError(
            f"The model returned the label {min(unknown)}, but its metadata names only the labels {min(by_label)} to "
            f"{max(by_label)}. Export it again."
        )
    return [by_label[label] for label in labels.tolist()]
