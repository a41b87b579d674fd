"""What a backend provides. `Model` checks the inputs and adds everything about photos."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.backends.dlpack import DeviceArray
from rpnkit.spec import ModelSpec

Feeds = Mapping[str, NDArray[Any] | DeviceArray]
Outputs = dict[str, NDArray[Any]]
Timings = dict[str, float]


class Runner(Protocol):
    backend: str
    spec: ModelSpec
    input_types: dict[str, np.dtype[Any]]
    gpu: int | None  # None on the CPU
    stream: int  # the CUDA stream on which device inputs must be ready, as DLPack numbers streams
    lowering: str | None
    max_batch: int | None

    def run(self, feeds: Feeds, timings: Timings | None) -> Outputs:
        """New host arrays from contiguous inputs of the right types. Several threads may call this at once."""

    def close(self) -> None:
        """Release the model and its memory."""


@contextmanager
def timed(timings: Timings | None, part: str) -> Iterator[None]:
    """Add the block's seconds to `timings[part]`."""
    start = perf_counter()
    yield
    if timings is not None:
        timings[part] += perf_counter() - start
