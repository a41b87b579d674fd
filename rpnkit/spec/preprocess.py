"""How a photo becomes a network's input."""

from typing import Annotated, Literal

from pydantic import Field

from rpnkit.spec import limits
from rpnkit.spec.proposals import Stride
from rpnkit.spec.record import Integer, Number, Positive, Record

_Side = Annotated[Integer, Field(ge=1, le=limits.MAX_SIDE)]


class PreprocessSpec(Record):
    """From an RGB uint8 photo to the network's input: `(pixel * pixel_scale - mean) / std`, resized and padded."""

    # "float-bilinear" normalises, then resizes with no antialiasing, and truncates the size (torchvision).
    # "pillow-bilinear" resizes the bytes with antialiasing, rounds the size, then normalises (detectron2).
    resize: Literal["float-bilinear", "pillow-bilinear"]
    min_size: Annotated[Integer, Field(ge=0, le=limits.MAX_SIDE)]  # the shorter side; 0 leaves the photo's size
    max_size: Annotated[Integer, Field(ge=1)]
    fixed_size: tuple[_Side, _Side] | None = None  # (height, width), in place of the two above
    channel_order: Literal["RGB", "BGR"] = "RGB"
    pixel_scale: Positive
    mean: tuple[Number, Number, Number]  # in `channel_order`
    std: tuple[Positive, Positive, Positive]
    size_divisible: Stride = 32
