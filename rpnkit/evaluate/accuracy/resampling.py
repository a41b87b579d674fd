"""How much a metric owes to the choice of photos: a bootstrap, with the same resamples for every model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.jobs.results import Row

RESAMPLES = 200
Weights = NDArray[np.float32]  # [1 + RESAMPLES, photos]: how often each photo counts. The first row is all ones

_RECALLS = np.linspace(0, 1, 101)


def photo_weights(file_names: Sequence[str]) -> Weights:
    """They follow the names and not their order, and never change, so a stored report pairs with a new one."""
    count = len(file_names)
    draws = np.random.RandomState(0).randint(count, size=(RESAMPLES, count), dtype=np.int32)  # its stream is frozen
    weights = np.array([np.ones(count), *(np.bincount(draw, minlength=count) for draw in draws)], np.float32)
    return weights[:, np.argsort(np.argsort(file_names, kind="stable"))]


@dataclass(frozen=True)
class Matches:
    """One category's detections, photo by photo and best first, at each IoU threshold. Photos count from 0."""

    photos: NDArray[np.intp]  # [n]
    ranks: NDArray[np.intp]  # [n]: within the photo
    scores: NDArray[np.float64]  # [n]
    hits: NDArray[np.bool_]  # [thresholds, n]
    ignored: NDArray[np.bool_]  # [thresholds, n]: they lie on a crowd
    object_photos: NDArray[np.intp]  # of each object that counts

    @classmethod
    def of(cls, evaluation: Any, truth: list[Row], rows: list[Row], category: int) -> "Matches":
        """From the evaluator's overlaps, since it keeps its own matches to itself. `evaluate` must have run."""
        thresholds, most = evaluation.params.iouThrs, evaluation.params.maxDets[-1]
        objects, scores = defaultdict(list), defaultdict(list)
        for entry in truth:
            objects[entry["image_id"]].append(entry)
        for row in rows:
            scores[row["image_id"]].append(row["score"])
        parts = []
        for image in evaluation.params.imgIds:
            best = np.array(sorted(scores[image], reverse=True)[:most])
            overlaps = np.reshape(evaluation.ious[image, category], (len(best), len(objects[image])))
            hits, ignored = _match(overlaps, objects[image], thresholds)
            counted = np.full(sum(not entry["unscored"] for entry in objects[image]), image - 1)
            parts.append((np.full(len(best), image - 1), np.arange(len(best)), best, hits, ignored, counted))
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def objects(self, weights: Weights) -> NDArray[np.float64]:
        return weights[:, self.object_photos].sum(1, dtype=np.float64)

    def recalled(self, weights: Weights, most: int) -> NDArray[Any]:
        """How many objects each photo's best `most` find, on average over the thresholds."""
        found = self.hits.mean(0) * (self.ranks < most)
        return weights @ np.bincount(self.photos, found, minlength=weights.shape[1])

    def average_precisions(self, weights: Weights) -> NDArray[np.float64]:
        """COCO's AP under each row of `weights`, or NaN where that leaves no object."""
        order = np.argsort(-self.scores, kind="stable")
        photos, hits, ignored = self.photos[order], self.hits[:, order], self.ignored[:, order]
        places = [(np.flatnonzero(hit), np.flatnonzero(skip)) for hit, skip in zip(hits, ignored, strict=True)]
        results = np.full(len(weights), np.nan)
        for number, (row, objects) in enumerate(zip(weights, self.objects(weights), strict=True)):
            if objects:
                counts = row[photos]
                seen = counts.cumsum(dtype=np.float64)
                results[number] = np.mean([_area(counts, seen, *place, objects) for place in places])
        return results


def _match(overlaps: NDArray[Any], objects: list[Row], thresholds: NDArray[Any]) -> tuple[NDArray, NDArray]:
    """COCO's rule: best first, each detection takes the free object that it overlaps most, or else an unscored one."""
    hits, ignored = np.zeros((2, len(thresholds), len(overlaps)), bool)
    unscored, crowds = (np.array([entry[key] for entry in objects], bool) for key in ("unscored", "iscrowd"))
    free = np.ones((len(thresholds), len(objects)), bool)
    for row in np.flatnonzero((overlaps >= thresholds[0]).any(1)):
        near = free & (overlaps[row] >= thresholds[:, None])
        preference = np.where(near, overlaps[row] + ~unscored, -1)
        taken, matched = len(objects) - 1 - preference[:, ::-1].argmax(1), near.any(1)  # the last wins a tie
        hits[:, row], ignored[:, row] = matched & ~unscored[taken], matched & unscored[taken]
        free[matched, taken[matched]] = crowds[taken[matched]]
    return hits, ignored


def _area(counts: NDArray[Any], seen: NDArray[Any], hits: NDArray[Any], ignored: NDArray[Any], objects: float) -> float:
    """The mean of the best precision at or past each of COCO's recalls. `seen` is the running sum of `counts`."""
    found = counts[hits].cumsum(dtype=np.float64)
    skipped = np.append(0, counts[ignored].cumsum())[np.searchsorted(ignored, hits)]
    precision = np.append(found / np.maximum(seen[hits] - skipped, 1), 0)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_from_here[np.searchsorted(found / objects, _RECALLS)].mean())
