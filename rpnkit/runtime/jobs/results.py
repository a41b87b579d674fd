"""Detections as COCO results."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from rpnkit.errors import InputError
from rpnkit.files import StrPath, atomic_output
from rpnkit.runtime.detections import Detections
from rpnkit.spec import ModelSpec

Row = dict[str, Any]


def image_ids(file_names: Sequence[str]) -> list[int | str]:
    """A different id for each: the stem as a number, where it is one that no other has, and otherwise the name."""
    stems = (PurePosixPath(name).stem for name in file_names)
    numbers = [int(stem) if stem.isascii() and stem.isdigit() else None for stem in stems]
    uses = Counter(numbers)
    return [
        name if number is None or uses[number] > 1 else number for name, number in zip(file_names, numbers, strict=True)
    ]


def coco_rows(spec: ModelSpec, detections: Detections, file_name: str, image_id: int | str | None = None) -> list[Row]:
    """A row for each detection; `bbox` is x, y, width and height in the photo's pixels."""
    if not all(
        np.isfinite(array).all() for array in (detections.boxes, detections.scores, *detections.extras.values())
    ):
        raise InputError(f"The model returned NaN or Inf for {file_name}. If it is fp16, export it as fp32.")
    categories = detections.labels.tolist()
    if spec.detections and spec.category_ids:
        categories = [spec.category_ids[label - spec.detections.first_label] for label in categories]
    boxes = detections.coco_boxes()
    photo = {"image_id": image_ids([file_name])[0] if image_id is None else image_id, "file_name": file_name}
    rows = []
    for index, (box, score) in enumerate(zip(boxes.round(4).tolist(), detections.scores.tolist(), strict=True)):
        row = photo | {"category_id": categories[index]}
        if detections.names is not None:
            row["category_name"] = detections.names[index]
        rows.append(row | {"bbox": box, "score": score} | detections.coco_fields(index))
    return rows


def write_results(path: StrPath, rows_by_photo: Iterable[list[Row]]) -> int:
    """Stream the rows into one JSON list, a photo a line, and return how many there were."""
    count = 0
    with atomic_output(path) as scratch, scratch.open("w", encoding="ascii") as file:
        file.write("[")
        for rows in filter(None, rows_by_photo):
            file.write((",\n" if count else "\n") + json.dumps(rows, separators=(",", ":"))[1:-1])
            count += len(rows)
        file.write("\n]\n")
    return count
