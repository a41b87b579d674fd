"""The input sizes that an exported network is right for, where tracing fixed a size or a branch."""

from typing import Annotated

from pydantic import Field

from rpnkit.errors import InputError
from rpnkit.spec import limits
from rpnkit.spec.record import Integer, Record

_Side = Annotated[Integer, Field(ge=1, le=limits.MAX_SIDE)]


class ValidSizes(Record):
    """Bounds on the (height, width) of the padded `images`."""

    smallest: tuple[_Side, _Side] = (1, 1)
    largest: tuple[_Side, _Side] = (limits.MAX_SIDE, limits.MAX_SIDE)

    def __str__(self) -> str:
        smallest, largest = ("{}x{}".format(*size) for size in (self.smallest, self.largest))
        if self.largest == (limits.MAX_SIDE, limits.MAX_SIDE):
            return f"of at least {smallest}"
        return f"of exactly {smallest}" if smallest == largest else f"from {smallest} to {largest}"

    def admits(self, height: int, width: int) -> bool:
        return self.smallest[0] <= height <= self.largest[0] and self.smallest[1] <= width <= self.largest[1]

    def check(self, height: int, width: int) -> None:
        if not self.admits(height, width):
            raise InputError(
                f"The padded image is {height}x{width} (height x width), but this model is right only for sizes "
                f"{self}, because its network depends on the size in a way that tracing fixed. "
                "Crop or pad the photo to a more ordinary shape."
            )
