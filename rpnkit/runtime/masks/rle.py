"""COCO's compressed run-length text, as pycocotools reads and writes it."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.masks.pasting import Edges

_TABLED = 4096  # nearly every number is smaller, since it compares a column of the photo with the one before


def encode(masks: Sequence[Edges], pixels: int) -> list[str]:
    """The `counts` text of each mask, from the places where its runs start and stop among `pixels`."""
    if not masks:
        return []
    numbers = np.concatenate(parts := [_differences(edges, pixels) for edges in masks])
    words = _table().take(numbers + _TABLED, mode="clip")
    large = np.flatnonzero(abs(numbers) > _TABLED)
    words[large] = _spell(numbers[large])
    bounds = pairwise(accumulate(map(len, parts), initial=0))
    return [words[start:stop].tobytes().translate(None, b"\0").decode("ascii") for start, stop in bounds]


@cache
def _table() -> NDArray[np.uint64]:
    return _spell(np.arange(-_TABLED, _TABLED + 1))


def _spell(numbers: Edges) -> NDArray[np.uint64]:
    """Each number's characters, padded to eight with zero bytes.

    It is written five bits at a time, lowest first, until only its sign is left. 32 marks "more follows".
    """
    rest = numbers[:, None] >> 5 * np.arange(8)
    more = (rest < -16) | (rest > 15)
    characters = ((rest & 31) + 32 * more + ord("0")).astype(np.uint8)
    characters[:, 1:] *= more[:, :-1]
    return characters.view(np.uint64)[:, 0]


def _differences(edges: Edges, pixels: int) -> Edges:
    """The run lengths, background first; from the fourth on, each less the one two before it."""
    bounds = np.concatenate([[0], edges[:-1] if len(edges) and edges[-1] == pixels else edges, [pixels]])
    lengths = bounds[1:] - bounds[:-1]
    lengths[3:] = lengths[3:] - lengths[1:-2]
    return lengths
