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
        return "from {}x{} to {}x{}".format(*self.smallest, *self.largest)

    def admits(self, height: int, width: int) -> bool:
        return self.smallest[0] <= height <= self.largest[0] and self.smallest[1] <= width <= self.largest[1]

    def check(self, height: int, width: int) -> None:
        if not self.admits(height, width):
            raise InputError(f"The padded image is {height}x{width}, but this model is right only for sizes {self}.")
