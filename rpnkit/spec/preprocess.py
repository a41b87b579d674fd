"""How a photo becomes a network's input."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from rpnkit.spec import limits
from rpnkit.spec.proposals import Stride
from rpnkit.spec.record import Integer, Number, Positive, Record

MAX_CHANNELS = 128  # what OpenCV can resize

# "float-bilinear" is torch's `interpolate`, with no antialiasing. The others resize the bytes, and round to bytes.
Resize = Literal["float-bilinear", "pillow-bilinear", "opencv-bilinear"]
# Whose arithmetic turns `min_size` and `max_size` into whole pixels.
SizeRule = Literal["torchvision", "detectron2", "mmdetection", "maskrcnn-benchmark"]

_USUAL_SIZE_RULES: dict[Resize, SizeRule] = {
    "float-bilinear": "torchvision",
    "pillow-bilinear": "detectron2",
    "opencv-bilinear": "mmdetection",
}
_Side = Annotated[Integer, Field(ge=1, le=limits.MAX_SIDE)]


class Canvas(Record):
    """A margin right of and below the resized photo that counts as part of it, so that boxes may reach into it."""

    size: tuple[_Side, _Side] = (1, 1)  # the least (height, width)
    divisor: Stride = 1
    colour: tuple[Number, ...] = (0,)  # before normalising, in `channel_order`; one value stands for every channel


class PreprocessSpec(Record):
    """From a photo to the network's input: resized, `(pixel * pixel_scale - mean) / std`, and padded."""

    upright: bool = True  # a file is turned as its EXIF tag says
    resize: Resize
    size_rule: SizeRule | None = None  # None is the rule of the framework that resizes in that way
    min_size: Annotated[Integer, Field(ge=0, le=limits.MAX_SIDE)]  # the shorter side; 0 leaves the photo's size
    max_size: Annotated[Integer, Field(ge=1)]
    fixed_size: tuple[_Side, _Side] | None = None  # (height, width), in place of the two above
    canvas: Canvas | None = None

    channels: Annotated[Integer, Field(ge=1, le=MAX_CHANNELS)] = 3  # left out, it is as many as `mean` or `std` has
    channel_order: Literal["RGB", "BGR"] = "RGB"  # of the first three
    pixel_scale: Positive  # for 8-bit values
    raw_values: bool = False  # the model takes 16-bit values as they are stored, and not as shares of white
    mean: tuple[Number, ...]  # in `channel_order`; one value stands for every channel
    std: tuple[Positive, ...]

    pad_size: tuple[_Side, _Side] | None = None  # the least (height, width), before `size_divisible` rounds it up
    size_divisible: Stride = 32
    pad_value: Number = 0  # after normalising

    @model_validator(mode="before")
    @classmethod
    def _give_each_channel_a_value(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        lists = {key: given[key] for key in ("mean", "std") if isinstance(given.get(key), list | tuple)}
        channels = given.get("channels", max([1, *map(len, lists.values())]))
        repeats = channels if isinstance(channels, int) and 1 <= channels <= MAX_CHANNELS else 1
        repeated = {key: tuple(values) * repeats for key, values in lists.items() if len(values) == 1}
        return {**given, "channels": channels, **repeated}

    @model_validator(mode="after")
    def _check(self) -> "PreprocessSpec":
        colour = self.canvas.colour if self.canvas else (0,)
        for key, values in (("mean", self.mean), ("std", self.std), ("canvas.colour", colour)):
            if len(values) not in (1, self.channels):
                raise ValueError(f"{key} has {len(values)} values, but there are {self.channels} channels.")
        return self

    @property
    def sizing(self) -> SizeRule:
        return self.size_rule or _USUAL_SIZE_RULES[self.resize]

    @property
    def source_channels(self) -> list[int]:
        """For each of the network's channels, the photo's. A photo's colours are always in RGB order."""
        order = list(range(self.channels))
        return [2, 1, 0, *order[3:]] if self.channel_order == "BGR" and self.channels >= 3 else order
