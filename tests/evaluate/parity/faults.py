"""Realistic faults, planted in a right model's rows.

A fault changes the rows that a boolean array picks. Each is larger than the rounding of its precision: `size` is 1 at
fp16 and TF32, and a tenth of that at fp32.
"""

from dataclasses import replace

import numpy as np

from rpnkit.evaluate.parity.matching import Rows


def edited(name, change):
    def fault(rows, picked, size):
        arrays = {key: array.copy() for key, array in rows.arrays().items()}
        arrays[name][picked] = change(arrays[name][picked], size)
        return Rows.from_arrays(arrays)

    return fault


def sides(boxes):
    return boxes[:, 2:] - boxes[:, :2]


def moved(*corners):
    """By 1 px and 1% of the longer side."""
    return edited("boxes", lambda b, size: b + size * np.float32(corners) * (1 + 0.01 * sides(b).max(1, keepdims=True)))


def jittered(boxes, size):
    signs = np.random.default_rng(0).choice([-1, 1], boxes.shape)
    return boxes + size * signs * (1 + 0.01 * sides(boxes).max(1, keepdims=True))


def dropped(rows, picked, size):
    return rows[~picked]


def duplicated(rows, picked, size):
    return rows[np.repeat(np.arange(len(rows)), 1 + picked)[: len(rows)]]


def invented(rows, picked, size):
    """A second box beside each, far enough to pass NMS."""
    copies = np.repeat(np.arange(len(rows)), 1 + picked)
    is_copy = np.diff(copies, prepend=-1) == 0
    beside = edited("boxes", lambda boxes, _: boxes + np.tile(sides(boxes), 2) * 0.6)
    return beside(rows[copies], is_copy, size)[: len(rows)]


def another_rows_mask(rows, picked, size):
    masks = rows.extras["masks"]
    return replace(rows, extras={"masks": np.where(picked[:, None, None], masks[::-1], masks)})


def with_hole(masks, size):
    masks[:, 12:16, 12:16] = 1 - masks[:, 12:16, 12:16].round()
    return masks


FAULTS = {
    "boxes shifted right": moved(1, 0, 1, 0),
    "boxes shifted up": moved(0, -1, 0, -1),
    "boxes grown": moved(-1, -1, 1, 1),
    "far corner moved": moved(0, 0, 1, 1),
    "boxes jittered": edited("boxes", jittered),
    "boxes scaled": edited("boxes", lambda boxes, size: boxes * (1 + 0.02 * size)),
    "x and y swapped": edited("boxes", lambda boxes, _: boxes[:, [1, 0, 3, 2]]),
    "sides for corners": edited("boxes", lambda boxes, _: np.hstack([boxes[:, :2], sides(boxes)])),
    "boxes on a coarse grid": edited("boxes", lambda boxes, size: (boxes / (8 * size)).round() * 8 * size),
    "boxes zeroed": edited("boxes", lambda boxes, _: boxes * 0),
    "scores lowered": edited("scores", lambda scores, size: scores * (1 - 0.06 * size)),
    "logits raised": edited("scores", lambda s, size: s / (s + (1 - s) * np.exp(-0.4 * size))),
    "scores saturated": edited("scores", lambda scores, _: np.ones_like(scores)),
    "scores squashed twice": edited("scores", lambda scores, _: 1 / (1 + np.exp(-scores))),
    "labels rotated": edited("labels", lambda labels, _: labels % 4 + 1),
    "labels reversed": edited("labels", lambda labels, _: 5 - labels),
    "masks inverted": edited("masks", lambda masks, _: 1 - masks),
    "masks transposed": edited("masks", lambda masks, _: masks.transpose(0, 2, 1)),
    "masks mirrored": edited("masks", lambda masks, _: masks[..., ::-1]),
    "masks shifted a cell": edited("masks", lambda masks, _: np.roll(masks, 1, 2)),
    "masks emptied": edited("masks", lambda masks, _: masks * 0),
    "masks thresholded": edited("masks", lambda masks, _: masks.round()),
    "masks faded": edited("masks", lambda masks, size: masks * (1 - 0.1 * size)),
    "masks with a hole": edited("masks", with_hole),
    "another row's mask": another_rows_mask,
    "dropped": dropped,
    "duplicated": duplicated,
    "invented": invented,
}


def _longer_side(rows):
    return sides(rows.boxes).max(1)


# Which rows a fault touches, from the rows and the photo's height and width.
SCOPES = {
    "every row": lambda rows, size: np.ones(len(rows), bool),
    "one class": lambda rows, size: rows.labels == 2,
    "large objects": lambda rows, size: _longer_side(rows) > 0.5 * max(size),
    "small objects": lambda rows, size: _longer_side(rows) < 0.15 * max(size),
    "one level": lambda rows, size: np.floor(np.log2(np.sqrt(sides(rows.boxes).prod(1) + 1) / 28)) == 1,
    "portrait photos": lambda rows, size: np.full(len(rows), size[0] > size[1]),
}


def plant(fault, found, picks, size):
    """Each image's rows with the fault, still best first, so that their order gives nothing away."""
    wrong = [fault(rows, picked, size) if picked.any() else rows for rows, picked in zip(found, picks, strict=True)]
    return [rows[np.argsort(-rows.scores, kind="stable")] for rows in wrong]


def few_confident(found, picks, count, seed):
    """`picks`, cut down to `count` rows that score over a half."""
    places = [(i, row) for i, rows in enumerate(found) for row in np.flatnonzero(picks[i] & (rows.scores > 0.5))]
    few = [np.zeros(len(rows), bool) for rows in found]
    for place in np.random.default_rng(seed).permutation(len(places))[:count]:
        few[places[place][0]][places[place][1]] = True
    return few
