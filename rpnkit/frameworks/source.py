"""What a SOURCE argument comes to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from rpnkit.reference import Detector
    from rpnkit.runtime import Detections

Pixels = NDArray[np.uint8]  # [H, W, 3], RGB


class Original(Protocol):
    """A model run by its framework's own code, which is what an export is compared with."""

    model: nn.Module

    def inputs(self, photo: Pixels) -> dict[str, NDArray]: ...

    def detect(self, photo: Pixels) -> Detections: ...


@dataclass(frozen=True)
class Source:
    """A post-processor's spec, or a model that takes images."""

    spec: ModelSpec
    exportable: Any  # what `export.to_onnx` takes: a ProposalSpec, a Detector, or the user's own module
    detector: Detector | None = None
    original: Original | None = None

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        """`images` [1, 3, H, W] and `image_sizes` [1, 2], as the framework resizes, normalises and pads `photo`."""
        return self._original().inputs(photo)

    def detect(self, photo: Pixels) -> Detections:
        """What the framework finds in `photo` alone, with its masks not yet pasted."""
        return self._original().detect(photo)

    def describe(self, **changes: Any) -> Source:
        """This source with `changes` to its spec, which its detector takes on too."""
        spec = self.spec.replace(**changes)
        if self.detector is not None:
            self.detector.spec = spec
        return replace(self, spec=spec)

    def _original(self) -> Original:
        if self.original is None:
            raise InputError(
                "This source is a post-processor, which takes head outputs and not photos. "
                "Give the whole model: torchvision:NAME or a detectron2 config with --weights, or FILE.py:function."
            )
        return self.original


def as_assumed(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each value as text that `--set` reads back."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for key, value in settings.items()
    }


def host_inputs(images: Tensor, image_sizes: Any) -> dict[str, NDArray]:
    return {"images": images.float().cpu().numpy(), "image_sizes": np.array(image_sizes, np.int32)}


def host_detections(
    spec: ModelSpec, photo: Pixels, boxes: Tensor, scores: Tensor, labels: Tensor | None, masks: Tensor | None
) -> Detections:
    """A framework's result for `photo`, in the form that the runtime gives. `masks` are [n, 1, M, M]."""
    from rpnkit.runtime import Detections

    return Detections(
        boxes=boxes.float().cpu().numpy(),
        scores=scores.float().cpu().numpy(),
        labels=np.zeros(len(boxes), np.int32) if labels is None else labels.int().cpu().numpy(),
        photo_size=(photo.shape[0], photo.shape[1]),
        box_masks=None if masks is None else masks[:, 0].float().cpu().numpy(),
        mask_paste=spec.detections.rules.mask_paste if spec.detections else "resize",
    )
