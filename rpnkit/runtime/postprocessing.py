"""From a model's padded outputs to each photo's detections, in that photo's own pixels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.runtime.detections import Detections
from rpnkit.runtime.preprocessing import Batch
from rpnkit.spec import ModelSpec


def postprocess(
    spec: ModelSpec, batch: Batch, outputs: Mapping[str, NDArray[Any]], *, min_score: float | None = None
) -> list[Detections]:
    """The detections of each row of `batch`, in the order of `batch.positions`. They share no memory with `outputs`.

    With `min_score`, only those that score at least that much.
    """
    check_min_score(min_score)
    for name in spec.output_names:
        if name not in outputs or len(outputs[name]) != len(batch.positions):
            raise InputError(f"The outputs need {name!r}, with a row for each of {len(batch.positions)} photo(s).")
    counts = np.ravel(outputs["counts"])  # a server returns [N, 1]
    results = []
    for position, photo_size in enumerate(batch.photo_sizes):
        rows = {name: outputs[name][position, : counts[position]] for name in spec.output_names if name != "counts"}
        found = Detections.from_rows(spec, photo_size, rows)
        if not spec.end_to_end:
            found = _in_photo_pixels(spec, found)
        # A NaN score stays, so that a broken model is not taken for one that found nothing.
        too_low = found.scores < (-np.inf if min_score is None else np.float32(min_score))
        results.append(found.select(~too_low))
    return results


def check_min_score(min_score: float | None) -> None:
    if min_score is not None and not (isinstance(min_score, int | float | np.number) and 0 <= min_score <= 1):
        raise InputError(f"The minimum score is {min_score!r}, but must be a number from 0 to 1, as in 0.5.")


def drops_empty_boxes(spec: ModelSpec) -> bool:
    """Whether the framework clips boxes to the photo after scaling them, and drops those left with no area."""
    rules = spec.proposals.rules.second_stage
    return rules is not None and rules.drops_empty_after_rescale


def _in_photo_pixels(spec: ModelSpec, found: Detections) -> Detections:
    resized = found.resized_size or found.photo_size
    corner = np.array(found.photo_size[::-1] * 2, np.float32)
    boxes: NDArray[Any] = found.boxes * (corner / np.array(resized[::-1] * 2, np.float32))
    if not drops_empty_boxes(spec):
        return replace(found, boxes=boxes)
    boxes = boxes.clip(0, corner)
    is_empty = (boxes[:, 2] <= boxes[:, 0]) | (boxes[:, 3] <= boxes[:, 1])
    return replace(found, boxes=boxes).select(~is_empty)
