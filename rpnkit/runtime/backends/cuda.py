"""The few calls into the CUDA driver that running an engine takes."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import RequirementError, require


@dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: int  # 90 for sm_90
    cuda_version: int  # the newest that the driver runs: 12080 for 12.8

    @property
    def cuda_release(self) -> str:
        return f"{self.cuda_version // 1000}.{self.cuda_version % 1000 // 10}"


def find_gpu(index: int = 0) -> Gpu:
    """That GPU, or a `RequirementError` that says why there is none."""
    require("cuda", "gpu", "Using a GPU")
    try:
        call("cuInit", 0)
        device = call("cuDeviceGet", index)
    except (ImportError, RuntimeError) as error:  # cuda-bindings raises when the driver's library is missing
        raise RequirementError(
            f"There is no usable NVIDIA GPU at cuda:{index} ({str(error).rstrip('.')}). Check it with nvidia-smi."
        ) from error
    attributes = _driver().CUdevice_attribute
    major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor, call("cuDriverGetVersion"))


def call(function: str, *arguments: Any) -> Any:
    """Call the driver, raise on its error code, and return its result if it has one."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        advice = " Free some GPU memory, or rebuild the engine with a lower --max-batch or an --image-size."
        raise RequirementError(f"{function} failed with {status.name}.{advice if 'MEMORY' in status.name else ''}")
    return results[0] if results else None


@contextmanager
def on_gpu(index: int) -> Iterator[None]:
    """Make that GPU this thread's current one, for PyTorch and CuPy too, and then restore the caller's choice."""
    device = call("cuDeviceGet", index)
    context = call("cuDevicePrimaryCtxRetain", device)
    try:
        with _current(context):
            yield
    finally:
        call("cuDevicePrimaryCtxRelease", device)


@contextmanager
def _current(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


class Stream:
    """A stream in a GPU's primary context, which PyTorch and TensorRT share, and the memory used on it."""

    def __init__(self, index: int) -> None:
        self._device = call("cuDeviceGet", index)
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self._blocks: list[int] = []
        self._pinned_blocks: list[int] = []
        with self.current():
            self.handle = int(call("cuStreamCreate", int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def current(self) -> AbstractContextManager[None]:
        """Select the GPU for this thread, and then restore the caller's choice. Every other method needs this."""
        return _current(self._context)

    def allocate(self, size: int) -> int:
        """The address of a block that lasts until `close`, aligned to 256 bytes."""
        self._blocks.append(int(call("cuMemAlloc", max(size, 1))))
        return self._blocks[-1]

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that the GPU copies to and from by itself. It must not be touched after `close`."""
        self._pinned_blocks.append(int(call("cuMemHostAlloc", size, 0)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._pinned_blocks[-1]))

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], bool]) -> Any:
        """What `enqueue` puts on the stream, as a graph to launch. Nothing runs. None if it cannot be captured."""
        driver = _driver()
        # In the default, global mode another thread's allocation would end the capture.
        call("cuStreamBeginCapture", self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueued = enqueue()
        finally:
            failed, graph = driver.cuStreamEndCapture(self.handle)
        if failed:
            return None
        try:
            return call("cuGraphInstantiate", graph, 0) if enqueued else None
        finally:
            call("cuGraphDestroy", graph)

    def close(self) -> None:
        with self.current():
            for block in self._blocks:
                call("cuMemFree", block)
            for block in self._pinned_blocks:
                call("cuMemFreeHost", block)
            call("cuStreamDestroy", self.handle)
        call("cuDevicePrimaryCtxRelease", self._device)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _driver() -> Any:
    from cuda.bindings import driver

    return driver
