"""Borrowing an array that is already on a GPU, from any library that speaks DLPack."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from rpnkit.errors import InputError
from rpnkit.runtime.backends import cuda

_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous array in a GPU's memory, which stays valid while this object lives."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    capsule: object  # never renamed to "used_dltensor", so its own destructor releases the array


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES


def borrow(name: str, array: Any, dtype: np.dtype[Any], gpu: int, stream: int) -> DeviceArray:
    """View `array`. Its library makes `stream` wait for whatever is still writing it."""
    if (found_gpu := array.__dlpack_device__()[1]) != gpu:
        raise InputError(f"{name} is on cuda:{found_gpu}, but the model is on cuda:{gpu}. Move it there.")
    with cuda.on_gpu(gpu):  # PyTorch shares only the current GPU's tensors
        try:
            capsule = array.__dlpack__(stream=stream)
        except (BufferError, RuntimeError) as error:
            raise InputError(f"{name} cannot be shared by DLPack: {error}") from error
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if (found := f"{_TYPE_NAMES.get(tensor.type_code, 'type')}{tensor.bits}") != dtype.name:
        raise InputError(f"{name} is {found}, but must be {dtype.name}. An array on the GPU is not converted: cast it.")
    shape, elements = tuple(tensor.shape[: tensor.ndim]), 1
    for axis in reversed(range(tensor.ndim)):
        if tensor.strides and shape[axis] > 1 and tensor.strides[axis] != elements:
            raise InputError(f"{name} is not contiguous (is it channels-last?). Pass a contiguous copy.")
        elements *= shape[axis]
    return DeviceArray((tensor.data or 0) + tensor.byte_offset, shape, dtype, elements * dtype.itemsize, capsule)
