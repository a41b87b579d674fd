"""COCO's metrics, computed by faster-coco-eval."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from rpnkit.errors import InputError
from rpnkit.evaluate.accuracy_data import Annotations, coco_mask
from rpnkit.runtime.results import Row

Metrics = dict[str, float | None]  # None where the annotations have no object of that size
PhotoRows = tuple[tuple[int, int], list[Row]]  # a photo's height and width, and what was found in it

_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR@1", "AR@10", "AR@100", "ARs", "ARm", "ARl")
_PROPOSAL_COUNTS = [100, 300, 1000]
_PHOTOS_AT_ONCE = 50  # at a thousand proposals each


def unmasked_objects(found: Annotations) -> int:
    return sum(entry.segmentation in (None, [], [[]], {}, "") for entry in found.annotations)


def detection_scores(
    found: Annotations, photos: Iterable[PhotoRows], categories: Iterable[int], masks: bool
) -> dict[str, Metrics]:
    """Box AP, and mask AP if asked, over `categories`. `photos` follow `found.images`."""
    images, truth, rows = _gather(_by_image(found, photos, masks))
    scores = {}
    for task in ("bbox", "segm") if masks else ("bbox",):
        evaluation = _evaluate(images, truth, rows, sorted(set(categories)), task)
        evaluation.summarize()
        scores[task] = {n: float(v) if v >= 0 else None for n, v in zip(_NAMES, evaluation.stats, strict=False)}
    return scores


def proposal_scores(found: Annotations, photos: Iterable[PhotoRows]) -> dict[str, Metrics]:
    """Average recall over IoU 0.5 to 0.95, whatever the class. It adds up over photos, so few are held at once."""
    remaining, recalled, total = _by_image(found, photos, masks=False), np.zeros(len(_PROPOSAL_COUNTS)), 0
    while chunk := list(islice(remaining, _PHOTOS_AT_ONCE)):
        images, *parts = _gather(chunk)
        truth, rows = ([entry | {"category_id": 1} for entry in part] for part in parts)
        if objects := sum(not entry["iscrowd"] for entry in truth):
            recall = _evaluate(images, truth, rows, [1], "bbox", _PROPOSAL_COUNTS).eval["recall"]
            recalled, total = recalled + objects * recall[:, 0, 0].mean(0), total + objects
    return {"proposals": {f"AR@{n}": float(r / total) for n, r in zip(_PROPOSAL_COUNTS, recalled, strict=True)}}


def _by_image(found: Annotations, photos: Iterable[PhotoRows], masks: bool) -> Iterator[tuple[Row, list, list]]:
    """Each image, its objects and its rows, under new ids: the evaluator needs whole numbers, and mishandles 0."""
    objects = defaultdict(list)
    for number, entry in enumerate(found.annotations):
        objects[entry.image_id].append((number, entry))
    for key, (image, ((height, width), rows)) in enumerate(zip(found.images, photos, strict=True), 1):
        truth = []
        for number, entry in objects[image.id]:
            area = entry.area if entry.area and entry.area > 0 else entry.bbox[2] * entry.bbox[3]
            row = {"id": number + 1, "image_id": key, "category_id": entry.category_id, "bbox": list(entry.bbox)}
            truth.append(row | {"area": area, "iscrowd": int(bool(entry.iscrowd))})
            if masks:
                try:
                    shape = coco_mask(entry.segmentation, height, width)
                except InputError as error:
                    raise InputError(f"annotations.{number}, of {image.file_name}, is wrong: {error}") from error
                truth[-1]["segmentation"] = shape or {"size": [height, width], "counts": [height * width]}
        yield {"id": key, "height": height, "width": width}, truth, [row | {"image_id": key} for row in rows]


def _gather(per_image: Iterable[tuple[Row, list, list]]) -> tuple[list[Row], list[Row], list[Row]]:
    images, truth, rows = zip(*per_image, strict=True)
    return list(images), [entry for part in truth for entry in part], [row for part in rows for row in part]


def _evaluate(
    images: list[Row], truth: list[Row], rows: list[Row], ids: list[int], task: str, counts: list[int] | None = None
) -> Any:
    dataset = COCO({"images": images, "annotations": truth, "categories": [{"id": key} for key in ids]})
    # A result's size is its box's if it has one, so each task gets only its own shape.
    other = "segmentation" if task == "bbox" else "bbox"
    results = dataset.loadRes([{key: value for key, value in row.items() if key != other} for row in rows])
    evaluation = COCOeval_faster(dataset, results, task)
    evaluation.params.maxDets = counts or evaluation.params.maxDets
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation
