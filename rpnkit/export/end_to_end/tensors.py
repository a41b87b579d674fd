"""Writing ONNX nodes as expressions. These graphs are mostly shape arithmetic, which tracing would do in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir


class Builder:
    """Collects new nodes in the order that they run."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._prefix = prefix
        self._constants: dict[str, Tensor] = {}

    def __call__(self, op_type: str, *inputs: "Operand", num_outputs: int = 1, **attributes: Any) -> "Tensor":
        """Add a node, and return its last output."""
        values = [self.tensor(operand).value for operand in inputs]
        name = f"{self._prefix}_{op_type}_{len(self.nodes)}"
        outputs = [ir.Value(name=f"{name}_{index}") for index in range(num_outputs)]
        self.nodes.append(ir.node(op_type, values, attributes, outputs=outputs, name=name))
        return Tensor(self, outputs[-1])

    def tensor(self, operand: "Operand") -> "Tensor":
        """Numbers become constants of at least one dimension: int64 for an int, and float32 for a float."""
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, ir.Value):
            return Tensor(self, operand)
        if repr(operand) not in self._constants:
            array = np.atleast_1d(operand)
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
            self._constants[repr(operand)] = self("Constant", value=ir.tensor(array))
        return self._constants[repr(operand)]

    def join(self, *parts: "Operand") -> "Tensor":
        """One vector, such as a shape, from several."""
        return self("Concat", *parts, axis=0)

    def arange(self, stop: "Tensor") -> "Tensor":
        start, limit, step = (self("Squeeze", bound, 0) for bound in (0, stop, 1))
        return self("Range", start, limit, step)


class Tensor:
    """A value in the graph. `//` and `%` are for int64 that is not negative, and `/` is for float32."""

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: "Operand") -> "Tensor":
        return self.builder("Add", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return self.builder("Sub", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self.builder("Mul", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return self.builder("Div", self, other)

    __floordiv__ = __truediv__

    def __mod__(self, other: "Operand") -> "Tensor":
        return self - self // other * other

    def __lt__(self, other: "Operand") -> "Tensor":
        return self.builder("Less", self, other)

    def __gt__(self, other: "Operand") -> "Tensor":
        return self.builder("Greater", self, other)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.builder("And", self, other)

    def choose(self, if_true: "Operand", if_false: "Operand") -> "Tensor":
        return self.builder("Where", self, if_true, if_false)

    def at_least(self, other: "Operand") -> "Tensor":
        return self.builder("Max", self, other)

    def at_most(self, other: "Operand") -> "Tensor":
        return self.builder("Min", self, other)

    def floor(self) -> "Tensor":
        return self.builder("Floor", self)

    def to(self, dtype: ir.DataType) -> "Tensor":
        return self.builder("Cast", self, to=int(dtype))

    def size(self, axis: int) -> "Tensor":
        """int64 [1]."""
        return self.builder("Shape", self).take(axis)

    def take(self, indices: "Operand", axis: int = 0) -> "Tensor":
        return self.builder("Gather", self, indices, axis=axis)

    def reshape(self, *sizes: "Operand") -> "Tensor":
        return self.builder("Reshape", self, self.builder.join(*sizes))

    def unsqueeze(self, *axes: int) -> "Tensor":
        return self.builder("Unsqueeze", self, axes)


Operand = Tensor | ir.Value | int | float | Sequence[int] | Sequence[float]
