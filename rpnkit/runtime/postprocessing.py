"""From a network's padded outputs to each photo's detections, in that photo's own pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.runtime.detections import Detections
from rpnkit.runtime.preprocessing import Batch
from rpnkit.spec import ModelSpec


def postprocess(spec: ModelSpec, batch: Batch, outputs: Mapping[str, NDArray[Any]]) -> list[Detections]:
    """The detections of each row of `batch`, in the order of `batch.positions`. They share no memory with `outputs`."""
    for name in spec.output_names:
        if name not in outputs or len(outputs[name]) != len(batch.positions):
            raise InputError(f"The outputs need {name!r}, with a row for each of {len(batch.positions)} photo(s).")
    rules = spec.proposals.rules.second_stage
    counts = np.ravel(outputs["counts"])  # a server returns [N, 1]
    results = []
    for row, photo_size in enumerate(batch.photo_sizes):
        corner = np.array(photo_size[::-1] * 2, np.float32)
        scale = corner / np.tile(batch.inputs["image_sizes"][row, ::-1], 2).astype(np.float32)
        boxes = outputs["boxes"][row, : counts[row]] * scale
        kept = np.arange(len(boxes))
        if rules and rules.drops_empty_after_rescale:
            boxes = boxes.clip(0, corner)
            kept = kept[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]
        results.append(
            Detections(
                boxes[kept],
                outputs["scores"][row, kept],
                outputs["labels"][row, kept] if spec.detections else np.zeros(len(kept), np.int32),
                photo_size,
                outputs["masks"][row, kept] if spec.mask_pooling else None,
                rules.mask_paste if rules else "resize",
            )
        )
    return results
