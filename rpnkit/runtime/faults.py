"""Telling a fault of the machine, which may pass, from a fault of the input, which will not."""

import errno
import re

# What a wrong path or a damaged file causes. Any other number, such as EIO or ESTALE, is the machine's.
_LASTING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EACCES, errno.EPERM, errno.EINVAL)
# OpenCV, ONNX Runtime, CUDA, Pillow and Python's threads have no type for it, only these words.
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|insufficient memory|failed to allocate|allocate memory|alloc_failed|bad.alloc|memory.?allocation"
    r"|smaller than requested bytes|decoder error -9|can't start new thread",
    re.IGNORECASE,
)
_DEVICE_FAILURE = re.compile(r"(CUDA|CUDNN|CUBLAS) failure")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out, in whichever library."""
    cause = _first_cause(error)
    if isinstance(cause, OSError) and cause.errno:
        return cause.errno == errno.ENOMEM
    return isinstance(cause, MemoryError) or bool(_OUT_OF_MEMORY.search(str(cause)))


def may_pass(error: BaseException) -> bool:
    """Whether the same work could succeed on another try: memory, a disk, a network or a GPU failed."""
    cause = _first_cause(error)
    if isinstance(cause, OSError) and cause.errno:
        return cause.errno not in _LASTING_ERRNOS
    return is_out_of_memory(cause) or bool(_DEVICE_FAILURE.search(str(cause)))


def _first_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error
