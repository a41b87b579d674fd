"""COCO's metrics, computed by faster-coco-eval."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.evaluate.accuracy.annotations import AnnotatedObject, Annotations
from rpnkit.evaluate.accuracy.findings import Accuracy
from rpnkit.evaluate.accuracy.resampling import Matches, photo_weights
from rpnkit.evaluate.accuracy.shapes import coco_keypoints, coco_mask, labelled_count
from rpnkit.runtime.jobs.results import Row

PhotoRows = tuple[tuple[int, int], list[Row]]  # a photo's height and width, and what was found in it

_AREA_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR@1", "AR@10", "AR@100", "ARs", "ARm", "ARl")
_KEYPOINT_METRICS = ("AP", "AP50", "AP75", "APm", "APl", "AR", "AR50", "AR75", "ARm", "ARl")
# For each task, the key of its shape in a row, and its metrics in the evaluator's order.
_TASKS = {
    "bbox": ("bbox", _AREA_METRICS),
    "segm": ("segmentation", _AREA_METRICS),
    "keypoints": ("keypoints", _KEYPOINT_METRICS),
}
_PROPOSAL_COUNTS = [100, 300, 1000]
_PHOTOS_AT_ONCE = 50  # at a thousand proposals each


def detection_scores(
    found: Annotations, photos: Iterable[PhotoRows], categories: Iterable[int], tasks: Sequence[str]
) -> Accuracy:
    """Each task's metrics over `categories`. `photos` follow `found.images`.

    Each metric is a mean over the categories that have objects, so the evaluator, which needs ten times the memory of
    a row's text, takes one category at a time.
    """
    texts: dict[int, list[str]] = {key: [] for key in {e.category_id for e in found.annotations} & set(categories)}
    for image, truth, rows in _by_image(found, photos, tasks):
        parts: dict[int, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
        for side, entries in enumerate((truth, rows)):
            for entry in entries:
                parts[entry["category_id"]][side].append(entry)
        for key in parts.keys() & texts.keys():
            texts[key].append(json.dumps([image, *parts[key]]))
    weights = photo_weights([image.file_name for image in found.images])
    stats, resampled = defaultdict(list), defaultdict(list)
    for key in sorted(texts):
        images, truth, rows = _gather(map(json.loads, texts.pop(key)))
        for task in tasks:
            sigmas = found.sigmas_of(key) if task == "keypoints" else None
            if task == "keypoints" and sigmas is None:
                continue
            evaluation, matches = _evaluate(images, truth, rows, key, task, sigmas=sigmas)
            evaluation.summarize()
            stats[task].append(evaluation.stats[: len(_TASKS[task][1])])
            resampled[task].append(matches.average_precisions(weights))
    means = {task: np.ma.masked_less(by_category, 0).mean(0).tolist() for task, by_category in stats.items()}
    metrics = {task: dict(zip(_TASKS[task][1], values, strict=True)) for task, values in means.items()}
    moves = {f"{task} AP": _moves(np.ma.masked_invalid(values).mean(0)) for task, values in resampled.items()}
    return Accuracy.from_dict(metrics | {"resampled": moves})


def proposal_scores(found: Annotations, photos: Iterable[PhotoRows]) -> Accuracy:
    """Average recall over IoU 0.5 to 0.95, whatever the class. It adds up over photos, so few are held at once."""
    remaining, weights = _by_image(found, photos, ()), photo_weights([i.file_name for i in found.images])
    recalled, objects = np.zeros((len(_PROPOSAL_COUNTS), len(weights))), np.zeros(len(weights))
    while chunk := list(islice(remaining, _PHOTOS_AT_ONCE)):
        images, *parts = _gather(chunk)
        truth, rows = ([entry | {"category_id": 1} for entry in part] for part in parts)
        _, matches = _evaluate(images, truth, rows, 1, "bbox", counts=_PROPOSAL_COUNTS)
        recalled += [matches.recalled(weights, count) for count in _PROPOSAL_COUNTS]
        objects += matches.objects(weights)
    recalls = {f"AR@{count}": np.ma.divide(row, objects) for count, row in zip(_PROPOSAL_COUNTS, recalled, strict=True)}
    return Accuracy(
        proposals={name: float(values[0]) for name, values in recalls.items()},
        resampled={f"proposals {name}": _moves(values) for name, values in recalls.items()},
    )


def _moves(values: NDArray[Any]) -> list[float]:
    """Each resample's value less the first, which is that of all the photos. One that has no objects does not move."""
    return np.ma.filled(values[1:] - values[:1], 0).round(6).tolist()


def _by_image(
    found: Annotations, photos: Iterable[PhotoRows], tasks: Sequence[str]
) -> Iterator[tuple[Row, list, list]]:
    """Each image, its objects and its rows, under new ids: the evaluator needs whole numbers, and mishandles 0."""
    objects = defaultdict(list)
    for number, entry in enumerate(found.annotations):
        objects[entry.image_id].append((number, entry))
    for key, (image, ((height, width), rows)) in enumerate(zip(found.images, photos, strict=True), 1):
        truth = []
        for number, entry in objects[image.id]:
            truth.append(_truth(entry) | {"id": number + 1, "image_id": key})
            if "keypoints" in tasks:
                points = coco_keypoints(entry.keypoints)
                truth[-1] |= {"keypoints": points, "num_keypoints": labelled_count(points)}
            if "segm" in tasks:
                try:
                    shape = coco_mask(entry.segmentation, height, width)
                except InputError as error:
                    raise InputError(f"annotations.{number}, of {image.file_name}, is wrong: {error}") from error
                truth[-1]["segmentation"] = shape or {"size": [height, width], "counts": [height * width]}
        yield {"id": key, "height": height, "width": width}, truth, [row | {"image_id": key} for row in rows]


def _truth(entry: AnnotatedObject) -> Row:
    return {
        "category_id": entry.category_id,
        "bbox": list(entry.bbox),
        "area": entry.area if entry.area and entry.area > 0 else entry.bbox[2] * entry.bbox[3],
        "iscrowd": int(bool(entry.iscrowd)),
    }


def _gather(per_image: Iterable[tuple[Row, list, list]]) -> tuple[list[Row], list[Row], list[Row]]:
    images, truth, rows = zip(*per_image, strict=True)
    return list(images), [entry for part in truth for entry in part], [row for part in rows for row in part]


def _evaluate(
    images: list[Row],
    truth: list[Row],
    rows: list[Row],
    category: int,
    task: str,
    counts: list[int] | None = None,
    sigmas: Sequence[float] | None = None,
) -> tuple[Any, Matches]:
    truth = [entry | {"unscored": bool(entry["iscrowd"] or (sigmas and not entry["num_keypoints"]))} for entry in truth]
    if sigmas:
        truth = [entry | {"keypoints": entry["keypoints"] or [0] * 3 * len(sigmas)} for entry in truth]
        if wrong := {len(row["keypoints"]) // 3 for row in rows} - {len(sigmas)}:
            raise InputError(
                f"The model finds {wrong.pop()} keypoints, but the annotations have {len(sigmas)} for the category "
                f"{category}. Give the annotations of the keypoints that it was trained on."
            )
    dataset = COCO({"images": images, "annotations": truth, "categories": [{"id": category}]})
    # A result's size is its box's if it has one, so each task gets only its own shape.
    kept = ("image_id", "category_id", "score", _TASKS[task][0])
    results = dataset.loadRes([{key: row[key] for key in kept} for row in rows])
    evaluation = COCOeval_faster(dataset, results, task, kpt_oks_sigmas=sigmas)
    evaluation.params.maxDets = counts or evaluation.params.maxDets
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation, Matches.of(evaluation, truth, rows, category)
