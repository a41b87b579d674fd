"""Holding the runtime's mask pasting to the framework's own, on the same boxes and probabilities."""

from dataclasses import dataclass

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import StageCheck
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.runtime import Detections
from rpnkit.spec import ModelSpec

# A pixel whose probability is within rounding of one half may fall on either side.
_FREE_PIXELS, _AREA_SHARE = 3, 0.001


@dataclass(frozen=True)
class Outlines:
    """Pasted masks, as the places `y * (width + 1) + x` at which a run of pixels starts or stops."""

    places: Array  # of all the masks, one after another
    lengths: Array  # [n]: how many of them each mask has

    @classmethod
    def of(cls, detections: Detections) -> "Outlines":
        parts = []
        for index in range(len(detections)):
            crop, (top, left) = detections.cropped_mask(index)
            y, x = np.nonzero(np.diff(crop, axis=1, prepend=False, append=False))
            parts.append((y + top) * (detections.photo_size[1] + 1) + x + left)
        places = np.concatenate([np.zeros(0, int), *parts]).astype(np.int32)
        return cls(places, np.array([len(part) for part in parts], np.int32))

    def split(self) -> list[Array]:
        return np.split(self.places, np.cumsum(self.lengths))[:-1]


def check_pasting(model: ModelSpec, photo_size: tuple[int, int], rows: Rows, expected: Outlines) -> StageCheck:
    """Paste the reference's `rows` as `model` would paste its own."""
    unnamed = model.model_copy(update={"class_names": None})  # the reference may have labels that the model lacks
    pasted = Outlines.of(Detections.from_rows(unnamed, photo_size, rows.arrays()))
    worst, detail = 0.0, ""
    for row, (wanted, given) in enumerate(zip(expected.split(), pasted.split(), strict=True)):
        wrong, area = _covered(np.sort(np.concatenate([wanted, given]))), _covered(wanted)
        share = max(wrong - _FREE_PIXELS, 0) / max(area, 1)
        if share > max(worst, _AREA_SHARE):
            detail = f"The mask of row {row} has {area:,} pixels in the reference, and {wrong:,} are pasted otherwise."
        worst = max(worst, share)
    status = "diverges" if detail else "agrees"
    return StageCheck(
        name="pasting", status=status, error=worst, tolerance=_AREA_SHARE, unit="of the area", detail=detail
    )


def _covered(places: Array) -> int:
    """The pixels inside. For two outlines merged, those are the pixels that only one of them has."""
    return int((places[1::2] - places[::2]).sum())
