"""An annotated object's outline and keypoints, in a form that the evaluator's native code can safely take."""

import re
from typing import Any

import numpy as np

from rpnkit.errors import InputError
from rpnkit.spec import limits


def has_shape(segmentation: Any) -> bool:
    """Tools write an object that has only a box in all of these ways."""
    if isinstance(segmentation, dict):
        return segmentation.get("counts") not in (None, "", [])
    return segmentation not in (None, [], [[]], "")


def coco_mask(segmentation: Any, height: int, width: int) -> Any:
    """Flat polygons or an RLE, or None if there is no shape."""
    if not has_shape(segmentation):
        return None
    if isinstance(segmentation, dict):
        return _rle(segmentation.get("size"), segmentation["counts"], height, width)
    try:
        polygons = [[float(value) for value in polygon] for polygon in _flat_polygons(segmentation)]
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError("its segmentation is neither lists of x, y, x, y..., lists of [x, y], nor an RLE.") from error
    if not all(len(p) % 2 == 0 and all(abs(value) <= 4 * limits.MAX_SIDE for value in p) for p in polygons):
        raise InputError("a polygon has an odd count of numbers, or one far outside the photo.")
    return [polygon for polygon in polygons if len(polygon) >= 6] or None  # fewer than three points enclose nothing


def coco_keypoints(keypoints: Any) -> list[float]:
    """x, y and a visibility for each, from that flat form or from triples. Empty if there are none."""
    try:
        values = np.array(keypoints or [], np.float64)
    except (TypeError, ValueError, OverflowError):
        values = np.array([np.nan])
    if not np.isfinite(values).all() or values.shape[1:] not in ((), (3,)):
        raise InputError(
            f"The annotated keypoints {keypoints!r:.60} are not x, y and a visibility for each, as numbers."
        )
    return values.ravel().tolist()


def labelled_count(keypoints: list[float]) -> int:
    return sum(visibility > 0 for visibility in keypoints[2::3])


def _flat_polygons(segmentation: Any) -> list[list[Any]]:
    """From one polygon or a list of them, each as x, y, x, y... or as pairs."""
    if not isinstance(segmentation, list):
        raise TypeError
    is_one = not isinstance(segmentation[0], list) or _is_pairs(segmentation)
    polygons = [segmentation] if is_one else segmentation
    if not all(isinstance(polygon, list) for polygon in polygons):
        raise TypeError
    return [[value for pair in p for value in pair] if _is_pairs(p) else p for p in polygons]


def _is_pairs(polygon: list[Any]) -> bool:
    return all(isinstance(point, list) and len(point) == 2 and not isinstance(point[0], list) for point in polygon)


def _rle(size: Any, counts: Any, height: int, width: int) -> dict[str, Any]:
    if size != [height, width]:
        raise InputError(f"its mask has the size {size!r:.40}, but the photo has {[height, width]}.")
    if isinstance(counts, list):
        is_valid = all(type(run) is int and run >= 0 for run in counts) and sum(counts) == height * width
    else:
        is_valid = isinstance(counts, str) and re.fullmatch("[0-o]+", counts) is not None
    if not is_valid:
        raise InputError("its mask's counts are neither runs that add up to the photo, nor their compressed text.")
    return {"size": [height, width], "counts": counts}
