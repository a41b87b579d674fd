"""Detections as COCO results."""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from rpnkit.errors import InputError
from rpnkit.files import StrPath, atomic_output
from rpnkit.runtime.detections import Detections
from rpnkit.spec import ModelSpec

Row = dict[str, Any]


def image_id(file_name: str) -> int | str:
    """The file's stem as a number, where it is one, and otherwise its name."""
    stem = PurePosixPath(file_name).stem
    return int(stem) if stem.isascii() and stem.isdigit() else file_name


def sharing_an_id(file_names: Iterable[str]) -> tuple[str, str] | None:
    """The first two photos that get one `image_id`, such as `day/1.jpg` and `night/1.jpg`."""
    first: dict[int | str, str] = {}
    for name in file_names:
        if (other := first.setdefault(image_id(name), name)) != name:
            return other, name
    return None


def coco_rows(spec: ModelSpec, detections: Detections, file_name: str) -> list[Row]:
    """A row for each detection; `bbox` is x, y, width and height in the photo's pixels."""
    if not all(
        np.isfinite(a).all() for a in (detections.boxes, detections.scores, detections.box_masks) if a is not None
    ):
        raise InputError(f"The model returned NaN or Inf for {file_name}. If it is fp16, export it as fp32.")
    categories = detections.labels.tolist()
    if spec.detections and spec.category_ids:
        categories = [spec.category_ids[label - spec.detections.first_label] for label in categories]
    boxes = detections.boxes.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    photo = {"image_id": image_id(file_name), "file_name": file_name}
    rows = [
        {**photo, "category_id": category, "bbox": box, "score": score}
        for category, box, score in zip(categories, boxes.round(4).tolist(), detections.scores.tolist(), strict=True)
    ]
    if detections.box_masks is not None:
        for row, mask in zip(rows, detections.rles(), strict=True):
            row["segmentation"] = mask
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
