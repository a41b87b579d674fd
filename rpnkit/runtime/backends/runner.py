"""What a backend provides. `Model` checks the inputs and adds everything about photos."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.backends.dlpack import DeviceArray
from rpnkit.spec import ModelSpec
from rpnkit.spec.model import Target

Feeds = Mapping[str, NDArray[Any] | DeviceArray]
Outputs = dict[str, NDArray[Any]]
Timings = dict[str, float]
Arithmetic = Literal["fp32", "tf32", "fp16", "int8"]


@dataclass(frozen=True)
class Traits:
    """What the tools that check or time a loaded model need to know about how it runs."""

    arithmetic: Arithmetic  # of the networks; box arithmetic and NMS are always float32
    keeps_tie_order: bool  # among equal scores the lower index wins, as in the reference
    can_instrument: bool  # a copy of the file can also return the tensors between the steps
    can_profile: bool  # ONNX Runtime's profiler on the CPU shows where this model's time goes


def network_arithmetic(spec: ModelSpec, *, on_gpu: bool) -> Arithmetic:
    """On a GPU, ONNX Runtime and TensorRT both run float32 convolutions as TF32, as PyTorch does."""
    if spec.precision == "fp32" and on_gpu and spec.steps_of("network"):
        return "tf32"
    return spec.precision


class Runner(Protocol):
    backend: str
    spec: ModelSpec
    traits: Traits
    input_types: dict[str, np.dtype[Any]]
    gpu: int | None  # None on the CPU
    stream: int  # the CUDA stream on which device inputs must be ready, as DLPack numbers streams
    bodies: Target | None  # the target whose bodies run; None if the stages were lowered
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
