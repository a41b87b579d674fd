"""Holding the runtime's decoding of masks and keypoints to the framework's own, on the same boxes and maps."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import StageCheck
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.runtime import Detections
from rpnkit.spec import ModelSpec

Arrays = Mapping[str, Array]

# A pixel whose probability is within rounding of one half may fall on either side.
_FREE_PIXELS, _AREA_SHARE = 3, 0.001
# Likewise either of two nearly equal cells may be a peak, and a side that is nearly whole may round up or not.
_FREE_BOXES, _POINT_SHARE, _POINT_ERROR, _CLEAR_PEAK = 1, 0.05, 0.01, 1e-3


def record_decoded(found: Detections) -> dict[str, Arrays]:
    """Each extra output in the photo's pixels, as a few arrays."""
    return {name: DECODINGS[name].record(found) for name in found.extras}


def check_decoding(
    model: ModelSpec, photo_size: tuple[int, int], rows: Rows, expected: Mapping[str, Arrays]
) -> Iterator[StageCheck]:
    """Decode the reference's `rows` as `model` would decode its own."""
    if set(model.extra_outputs) == set(expected):  # a saved reference of format 1 has none
        unnamed = model.model_copy(update={"class_names": None})  # the reference may have labels that the model lacks
        for name, given in record_decoded(Detections.from_rows(unnamed, photo_size, rows.arrays())).items():
            yield DECODINGS[name].check(expected[name], given, rows)


def _outlines(found: Detections) -> Arrays:
    """The `places` `y * (width + 1) + x` at which a run of pixels starts or stops, and how many each mask has."""
    parts = []
    for index in range(len(found)):
        crop, (top, left) = found.cropped_mask(index)
        y, x = np.nonzero(np.diff(crop, axis=1, prepend=False, append=False))
        parts.append((y + top) * (found.photo_size[1] + 1) + x + left)
    places = np.concatenate([np.zeros(0, int), *parts]).astype(np.int32)
    return {"places": places, "lengths": np.array([len(part) for part in parts], np.int32)}


def _check_outlines(expected: Arrays, found: Arrays, rows: Rows) -> StageCheck:
    sides = (np.split(side["places"], np.cumsum(side["lengths"]))[:-1] for side in (expected, found))
    worst, detail = 0.0, ""
    for row, (wanted, given) in enumerate(zip(*sides, strict=True)):
        wrong, area = _covered(np.sort(np.concatenate([wanted, given]))), _covered(wanted)
        share = max(wrong - _FREE_PIXELS, 0) / max(area, 1)
        if share > max(worst, _AREA_SHARE):
            detail = f"The mask of row {row} has {area:,} pixels in the reference, and {wrong:,} are pasted otherwise."
        worst = max(worst, share)
    return _stage("pasting", worst, _AREA_SHARE, "of the area", detail)


def _covered(places: Array) -> int:
    """The pixels inside. For two outlines merged, those are the pixels that only one of them has."""
    return int((places[1::2] - places[::2]).sum())


def _points(found: Detections) -> Arrays:
    assert found.keypoints is not None
    return {"points": found.keypoints}


def _check_points(expected: Arrays, found: Arrays, rows: Rows) -> StageCheck:
    wanted, given = expected["points"], found["points"]
    cells = np.sort(rows.extras["keypoints"].reshape(*wanted.shape[:2], -1 if len(rows) else 2))
    has_peak = cells[..., -1] - cells[..., -2] > _CLEAR_PEAK
    wrong = has_peak & (np.abs(wanted - given).max(2) > _POINT_ERROR)
    past_the_free = np.sort(wrong.sum(1))[:-_FREE_BOXES].sum()
    share, detail = float(past_the_free) / max(int(has_peak.sum()), 1), ""
    if share > _POINT_SHARE:
        row, point = np.argwhere(wrong)[0]
        right, decoded = (side[row, point].astype(float).round(3).tolist() for side in (wanted, given))
        detail = f"Keypoint {point} of row {row} is {right} in the reference, but is decoded as {decoded}."
    return _stage("peaks", share, _POINT_SHARE, "of the keypoints", detail)


def _stage(name: str, error: float, limit: float, unit: str, fault: str) -> StageCheck:
    return StageCheck(
        name=name, status="diverges" if fault else "agrees", error=error, tolerance=limit, unit=unit, detail=fault
    )


class Decoding(NamedTuple):
    arrays: tuple[str, ...]  # the names in what `record` returns
    record: Callable[[Detections], Arrays]
    check: Callable[[Arrays, Arrays, Rows], StageCheck]


DECODINGS = {
    "masks": Decoding(("places", "lengths"), _outlines, _check_outlines),
    "keypoints": Decoding(("points",), _points, _check_points),
}
