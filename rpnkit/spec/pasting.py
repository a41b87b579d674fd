"""Where each framework puts a detection's small mask in the photo. PyTorch's and NumPy's pasting both start here."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

# "resize" stretches the mask and a ring of zeros over whole pixels (torchvision, maskrcnn-benchmark).
# "sample" reads the mask at each pixel's centre, with zeros around it (detectron2, mmdetection).
PasteRule = Literal["resize", "sample"]

_ENDLESS = 2.0**30  # pixels


@dataclass(frozen=True)
class Placement:
    """The arrays are float32 [n, 2], x then y, in pixels."""

    start: Any  # the mask and its ring are stretched from here
    length: Any
    first: Any  # the first pixel that is painted
    stop: Any  # one past the last
    ring: int  # how many cells of zeros are added at each end

    def __getitem__(self, index: Any) -> "Placement":
        return Placement(self.start[index], self.length[index], self.first[index], self.stop[index], self.ring)


def place(library: ModuleType, rule: PasteRule, boxes: Any, side: int) -> Placement:
    """For masks of `side` x `side` cells in `boxes` [n, 4], which are float32 arrays of `library`: numpy or torch."""
    low, high = boxes[:, :2], boxes[:, 2:]
    if rule == "resize":
        # In torchvision's own order, since truncation magnifies the last bit to a whole pixel.
        centre, half = (high + low) * 0.5, (high - low) * 0.5 * ((side + 2) / side)
        first = library.trunc(centre - half)
        stop = library.maximum(library.trunc(centre + half), first) + 1
        return Placement(first, stop - first, first, stop, ring=1)
    # Along a side of no length, mmdetection reads the middle of the mask everywhere, as if the box had no end.
    start, length = library.where(high > low, low, -_ENDLESS / 2), library.where(high > low, high - low, _ENDLESS)
    return Placement(start, length, library.floor(low) - 1, library.ceil(high) + 1, ring=0)
