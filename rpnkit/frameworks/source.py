"""What a SOURCE argument comes to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.spec import ModelSpec, ProposalSpec

if TYPE_CHECKING:
    from rpnkit.frameworks.live.original import Original, Pixels
    from rpnkit.reference import Detector
    from rpnkit.runtime import Detections


@dataclass(frozen=True)
class Source:
    """A post-processor's spec, or a model that takes images."""

    spec: ModelSpec
    exportable: Any  # what is traced: a ProposalSpec, a Detector, or a view of the user's own network
    detector: Detector | None = None
    original: Original | None = None
    reference_is_ours: bool = False  # the framework cannot be installed, so `original` is rpnkit's own code
    notes: tuple[str, ...] = ()  # sentences for the user about how it was read

    @classmethod
    def of_postprocessor(cls, proposals: ProposalSpec) -> Source:
        return cls(ModelSpec.of_postprocessor(proposals), proposals)

    @classmethod
    def of_detector(cls, detector: Detector, original: Original) -> Source:
        """`detector` keeps `original`, so that exporting it alone is still checked against the model's own call."""
        vars(detector)["original"] = original
        return cls(detector.spec, detector, detector, original)

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        """`images` [1, C, H, W] and `image_sizes` [1, 2], as the framework resizes, normalises and pads `photo`."""
        return self._original().inputs(photo)

    def detect(self, photo: Pixels) -> Detections:
        """What the user's own model finds in `photo` alone. Its full masks are those that the framework pasted."""
        return self._original().detect(photo)

    def describe(self, **changes: Any) -> Source:
        """A copy of this source with `changes` to its spec."""
        spec, detector, original = self.spec.replace(**changes), copy(self.detector), copy(self.original)
        for part in (detector, original):
            if part is not None:
                part.spec = spec
        if detector is not None and original is not None:
            vars(detector)["original"] = original
        exportable = self.exportable if detector is None else detector
        return replace(self, spec=spec, exportable=exportable, detector=detector, original=original)

    def _original(self) -> Original:
        if self.original is None:
            raise InputError(
                "This source is a post-processor, which takes head outputs and not photos. "
                "Give the whole model: torchvision:NAME or a framework's config with --weights, or FILE.py:function."
            )
        return self.original


def as_assumed(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each value as text that `--set` reads back."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for key, value in settings.items()
    }
