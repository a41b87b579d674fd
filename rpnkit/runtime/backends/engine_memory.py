"""How an engine's inputs and outputs lie in memory, and how the inputs reach the GPU."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.backends import cuda
from rpnkit.runtime.backends.dlpack import DeviceArray
from rpnkit.runtime.backends.runner import Feeds, Outputs

PIECE_BYTES = 2 << 20  # the host fills one piece of pinned memory while the piece before it crosses the bus
PINNED_BYTES = 32 << 20  # pinned memory cannot be paged out, so a large batch passes through this much in turns
_ALIGNMENT = 256

Shapes = dict[str, tuple[int, ...]]
Types = Mapping[str, np.dtype[Any]]


@dataclass(frozen=True)
class Layout:
    """Tensors that lie together in one block, so that one copy moves them all."""

    shapes: Shapes
    types: Types
    offsets: dict[str, int]
    size: int  # in bytes

    @classmethod
    def of(cls, shapes: Shapes, types: Types) -> "Layout":
        offsets, size = {}, 0
        for name, dtype in types.items():
            offsets[name] = size
            size += math.prod(shapes[name]) * dtype.itemsize
            size += -size % _ALIGNMENT
        return cls(shapes, types, offsets, size)

    def addresses(self, block: int) -> dict[str, int]:
        return {name: block + offset for name, offset in self.offsets.items()}

    def arrays(self, block: NDArray[np.uint8]) -> Outputs:
        return {name: np.ndarray(self.shapes[name], self.types[name], block, at) for name, at in self.offsets.items()}


class Staging:
    """A block on the GPU that takes one call's inputs, on a stream of its own, while the call before it runs."""

    def __init__(self, stream: cuda.Stream, size: int) -> None:
        self._stream = stream
        self.address = stream.allocate(size)
        self._pinned = stream.allocate_pinned(min(size, PINNED_BYTES))

    def fill(self, feeds: Feeds, layout: Layout) -> None:
        """Copy `feeds` in, and wait until they are there."""
        filled = 0  # of the pinned memory
        try:
            for name, target in layout.addresses(self.address).items():
                if isinstance(array := feeds[name], DeviceArray):
                    cuda.call("cuMemcpyDtoDAsync", target, array.pointer, array.nbytes, self._stream.handle)
                else:
                    filled = self._send(array.reshape(-1).view(np.uint8), target, filled)
        finally:
            self._stream.wait()  # the caller's arrays on the GPU are in use until here

    def _send(self, source: NDArray[np.uint8], target: int, filled: int) -> int:
        for start in range(0, len(source), PIECE_BYTES):
            piece = source[start : start + PIECE_BYTES]
            if filled + len(piece) > len(self._pinned):
                self._stream.wait()
                filled = 0
            pinned = self._pinned[filled : filled + len(piece)]
            np.copyto(pinned, piece)
            cuda.call("cuMemcpyHtoDAsync", target + start, pinned.ctypes.data, len(piece), self._stream.handle)
            filled += len(piece)
        return filled
