"""A short cut for tracing our own bodies: the shape and the type of an elementwise result.

PyTorch finds them by breaking the operator into primitives and reasoning about symbolic strides, which takes half
of the time that it spends on shapes. An ONNX graph has no strides, so here each result is contiguous.
"""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_impls import fast_detach
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode


class PointwiseShapes(TorchDispatchMode):
    """For one trace. It is not for a user's network, whose code may depend on strides."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Hashable, Any] = {}  # by type and shape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_pointwise = torch.Tag.pointwise in func.tags and not func._schema.is_mutable and not kwargs
        shape = _broadcast([arg.shape for arg in args if isinstance(arg, Tensor)]) if is_pointwise else None
        # A result of fixed size may be a constant, whose value PyTorch must follow.
        if shape is None or all(isinstance(size, int) for size in shape):
            return func(*args, **(kwargs or {}))
        with unset_fake_temporarily():
            dtype = func(*(_miniature(arg) for arg in args)).dtype
        key = (dtype, *(_formula(size) for size in shape))
        if key not in self._results:
            self._results[key] = torch.empty(shape, dtype=dtype)
        return fast_detach(self._results[key].fake_mode, self._results[key])


def _broadcast(shapes: Sequence[Sequence[Any]]) -> list[Any] | None:
    """None if two sizes on one axis are written differently. PyTorch then decides whether they are equal."""
    result: list[Any] = []
    for sizes in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        above_one = [size for size in sizes if _formula(size) != 1]
        if len({_formula(size) for size in above_one}) > 1:
            return None
        result.insert(0, above_one[0] if above_one else 1)
    return result


def _formula(size: Any) -> Hashable:
    """What tells sizes apart. Comparing them themselves would add a condition to the trace."""
    return size if isinstance(size, int) else size.node.expr


def _miniature(argument: Any) -> Any:
    """A real value that promotes types as `argument` does."""
    if isinstance(argument, Tensor):
        return torch.ones([1] * argument.ndim, dtype=argument.dtype)
    if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool):
        return argument.node.pytype(1)
    return argument
