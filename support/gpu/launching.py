"""Launching the very PTX that the plugins embed, with its arguments in TensorRT's order."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from rpnkit.kernels import eager
from rpnkit.kernels.launch import Launch, flatten, nested
from rpnkit.plugins.ptx import Ptx, compile_ptx
from rpnkit.plugins.toolkit import Toolkit
from rpnkit.runtime.backends.cuda import Stream, call, find_gpu


class Gpu:
    """The first GPU, through cuda-bindings. Use it in a `with`, which frees its memory."""

    def __enter__(self) -> "Gpu":
        gpu = find_gpu()
        self.compute_capability, self.ptx_version = gpu.compute_capability, Toolkit("tensorrt", "", gpu).ptx_version
        self._stream = Stream(0)
        self._current = self._stream.current()
        self._current.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._current.__exit__(None, None, None)
        self._stream.close()

    def allocate(self, size: int) -> int:
        """Every bit is set, so that what a kernel leaves unwritten shows as NaN or -1."""
        address = self._stream.allocate(size)
        call("cuMemsetD8Async", address, 0xFF, size, self._stream.handle)
        return address

    def upload(self, address: int, values: np.ndarray) -> None:
        call("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes, self._stream.handle)
        self._stream.wait()

    def download(self, address: int, size: int) -> np.ndarray:
        values = np.empty(size, np.uint8)
        call("cuMemcpyDtoHAsync", values.ctypes.data, address, size, self._stream.handle)
        self._stream.wait()
        return values

    def launch(self, ptx: Ptx, grid: Sequence[int], arguments: Sequence[np.generic]) -> None:
        text, values = np.frombuffer(ptx.text.encode() + b"\0", np.uint8), [np.array([value]) for value in arguments]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        module = call("cuModuleLoadData", text.ctypes.data)
        function = call("cuModuleGetFunction", module, ptx.name.encode())
        block = (ptx.threads, 1, 1)
        call("cuLaunchKernel", function, *grid, *block, ptx.shared_bytes, self._stream.handle, pointers.ctypes.data, 0)
        self._stream.wait()
        call("cuModuleUnload", module)


def through_ptx(device: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """One of `rpnkit.kernels`' calls on CPU tensors, with its launches done on `device`: a Gpu or an Emulator."""
    with patch.object(eager, "run", partial(launch_chain, device)):
        return function(*arguments)


def launch_chain(device: Any, chain: Sequence[Launch], tensors: dict[str, torch.Tensor]) -> None:
    """As `eager.run`, but only the last launch's outputs come back."""
    tensors |= {name: torch.from_numpy(table) for launch in chain for name, table in launch.tables.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    types = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    addresses = {name: upload(device, _stored_bytes(tensor)) for name, tensor in tensors.items()}
    for launch in chain:
        grid, scalars, output_shapes = launch.geometry(shapes)
        ptx = plugin_ptx(launch, types, scalars, device)
        inputs = [addresses[name] for name in launch.input_names]
        for (name, dtype), shape in zip(launch.output_types.items(), output_shapes, strict=True):
            shapes[name], types[name], addresses[name] = shape, dtype, device.allocate(size_of(shape, dtype))
        launch_plugin(device, ptx, grid, inputs, flatten(scalars), [addresses[name] for name in launch.output_types])
    for name in chain[-1].output_types:
        tensors[name] = torch.from_numpy(download(device, addresses[name], shapes[name], types[name]))


def launch_plugin(
    device: Any, ptx: Ptx, grid: Sequence[int], inputs: Sequence[int], scalars: Sequence[int], outputs: Sequence[int]
) -> None:
    device.launch(ptx, grid, [*map(np.uint64, inputs), *map(np.int32, scalars), *map(np.uint64, outputs)])


def plugin_ptx(launch: Launch, types: dict[str, str], scalars: Sequence[Any], device: Any) -> Ptx:
    read = tuple((name, types[name]) for name in launch.input_names)
    return _ptx(launch, read, nested(lambda _: 0, scalars), device.compute_capability, device.ptx_version)


@cache
def _ptx(launch: Launch, types: tuple[tuple[str, str], ...], *rest: Any) -> Ptx:
    return compile_ptx(launch, dict(types), *rest)


def upload(device: Any, values: np.ndarray) -> int:
    address = device.allocate(values.nbytes)
    device.upload(address, np.ascontiguousarray(values))
    return address


def download(device: Any, address: int, shape: Sequence[int], dtype: Any) -> np.ndarray:
    return device.download(address, size_of(shape, dtype)).view(dtype).reshape(shape)


def size_of(shape: Sequence[int], dtype: Any) -> int:
    return int(np.prod(shape)) * np.dtype(dtype).itemsize


def _stored_bytes(tensor: torch.Tensor) -> np.ndarray:
    """In the order of memory, which for channels-last is not the order of the axes."""
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(axes).contiguous().flatten().view(torch.uint8).numpy()
