"""COCO's compressed run-length text, as pycocotools reads and writes it."""

from collections.abc import Sequence

import numpy as np

from rpnkit.runtime.pasting import Edges


def encode(masks: Sequence[Edges], pixels: int) -> list[str]:
    """The `counts` text of each mask, from the places where its runs start and stop among `pixels`."""
    if not masks:
        return []
    numbers = np.concatenate(parts := [_differences(edges, pixels) for edges in masks])
    # A number is written five bits at a time, lowest first, until only its sign is left. 32 marks "more follows".
    digits = np.searchsorted(16 << 5 * np.arange(7), numbers ^ (numbers >> 63), side="right") + 1
    ends = digits.cumsum()
    text, place = np.empty(ends[-1], np.uint8), ends - digits
    while len(numbers):
        more = digits > 1
        text[place] = (numbers & 31) + 32 * more + ord("0")
        numbers, place, digits = numbers[more] >> 5, place[more] + 1, digits[more] - 1
    cuts = ends[np.cumsum([len(part) for part in parts])[:-1] - 1]
    return [piece.tobytes().decode("ascii") for piece in np.split(text, cuts)]


def _differences(edges: Edges, pixels: int) -> Edges:
    """The run lengths, background first; from the fourth on, each less the one two before it."""
    bounds = np.concatenate([[0], edges[edges < pixels], [pixels]])
    lengths = bounds[1:] - bounds[:-1]
    lengths[3:] = lengths[3:] - lengths[1:-2]
    return lengths
