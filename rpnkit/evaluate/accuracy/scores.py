"""COCO's metrics, computed by faster-coco-eval."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from rpnkit.errors import InputError
from rpnkit.evaluate.accuracy.annotations import Annotations, coco_mask
from rpnkit.runtime.jobs.results import Row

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
    """Box AP, and mask AP if asked, over `categories`. `photos` follow `found.images`.

    Each metric is a mean over the categories that have objects, so the evaluator, which needs ten times the memory of
    a row's text, takes one category at a time.
    """
    texts: dict[int, list[str]] = {key: [] for key in {e.category_id for e in found.annotations} & set(categories)}
    for image, truth, rows in _by_image(found, photos, masks):
        parts: dict[int, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
        for side, entries in enumerate((truth, rows)):
            for entry in entries:
                parts[entry["category_id"]][side].append(entry)
        for key in parts.keys() & texts.keys():
            texts[key].append(json.dumps([image, *parts[key]]))
    stats: dict[str, list[Any]] = {task: [] for task in (("bbox", "segm") if masks else ("bbox",))}
    for key in sorted(texts):
        gathered = _gather(map(json.loads, texts.pop(key)))
        for task, by_category in stats.items():
            evaluation = _evaluate(*gathered, key, task)
            evaluation.summarize()
            by_category.append(evaluation.stats[: len(_NAMES)])
    means = {task: np.ma.masked_less(by_category, 0).mean(0).tolist() for task, by_category in stats.items()}
    return {task: dict(zip(_NAMES, values, strict=True)) for task, values in means.items()}


def proposal_scores(found: Annotations, photos: Iterable[PhotoRows]) -> dict[str, Metrics]:
    """Average recall over IoU 0.5 to 0.95, whatever the class. It adds up over photos, so few are held at once."""
    remaining, recalled, total = _by_image(found, photos, masks=False), np.zeros(len(_PROPOSAL_COUNTS)), 0
    while chunk := list(islice(remaining, _PHOTOS_AT_ONCE)):
        images, *parts = _gather(chunk)
        truth, rows = ([entry | {"category_id": 1} for entry in part] for part in parts)
        if objects := sum(not entry["iscrowd"] for entry in truth):
            recall = _evaluate(images, truth, rows, 1, "bbox", _PROPOSAL_COUNTS).eval["recall"]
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
    images: list[Row], truth: list[Row], rows: list[Row], category: int, task: str, counts: list[int] | None = None
) -> Any:
    dataset = COCO({"images": images, "annotations": truth, "categories": [{"id": category}]})
    # A result's size is its box's if it has one, so each task gets only its own shape.
    other = "segmentation" if task == "bbox" else "bbox"
    results = dataset.loadRes([{key: value for key, value in row.items() if key != other} for row in rows])
    evaluation = COCOeval_faster(dataset, results, task)
    evaluation.params.maxDets = counts or evaluation.params.maxDets
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation
