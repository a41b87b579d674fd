"""The one description of a launch, in the terms that a TensorRT plugin allows.

A kernel's parameters are its input pointers, its int32 scalars, its output pointers, and then its constants. It has no
workspace, finds nothing cleared, and writes to no input. Its code depends on the spec and the types, never on a shape.
TensorRT's builder may time a plugin alone, on made-up inputs, so a kernel ends and stays in bounds whatever they hold.

Kernels loop with `while`: Triton 3.6's interpreter cannot take a `range` of a run-time value under NumPy 2.4.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

INTERPRETED: bool = triton.knobs.runtime.interpret

Dim = Any  # an int, or TensorRT's symbolic dimension, which has + - * // and must stand on their left
Shape = tuple[Dim, ...]
Shapes = Mapping[str, Shape]
Names = str | tuple[str, ...] | None  # a parameter is one tensor, one for each level, or left out

_POINTERS = {
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float32": "*fp32",
    "float64": "*fp64",
    "int32": "*i32",
    "int64": "*i64",
}


class Geometry(NamedTuple):
    """The part of a launch that depends on the inputs' shapes."""

    grid: tuple[Dim, Dim, Dim]
    scalars: tuple[Any, ...]  # each a Dim, a tuple of them, or None
    shapes: tuple[Shape, ...]  # of the outputs


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel with its constants. Launches form a chain by the names of their tensors."""

    kernel: Any
    inputs: tuple[Names, ...]
    outputs: dict[Names, str]  # with their element types
    geometry: Callable[[Shapes], Geometry]
    constants: dict[str, Any]
    warps: int
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # inputs whose values come from the spec

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def input_names(self) -> list[str]:
        return flatten(self.inputs)

    @property
    def output_types(self) -> dict[str, str]:
        return {name: dtype for names, dtype in self.outputs.items() for name in flatten([names])}

    def arguments(self, tensors: Mapping[str, Any], scalars: Iterable[Any]) -> list[Any]:
        """A value for each of the kernel's parameters."""
        values = [*nested(tensors.__getitem__, self.inputs), *scalars, *nested(tensors.__getitem__, self.outputs)]
        return values + [self.constants[name] for name in self.kernel.arg_names[len(values) :]]

    def compile(
        self, types: Mapping[str, str], scalars: Iterable[Any], target: GPUTarget, ptx_version: int | None = None
    ) -> CompiledKernel:
        """Compile for inputs of these element types. Of `scalars`, only the nesting is read."""
        pointers = {name: _POINTERS[dtype] for name, dtype in {**types, **self.output_types}.items()}
        values = dict(
            zip(self.kernel.arg_names, self.arguments(pointers, nested(lambda _: "i32", scalars)), strict=True)
        )
        constants = {name: value for name, value in values.items() if name in self.constants or value is None}
        signature = {name: "constexpr" if name in constants else value for name, value in values.items()}
        # A fused multiply-add rounds once where the frameworks round twice, which could change a comparison.
        options = {"num_warps": self.warps, "enable_fp_fusion": False, "ptx_version": ptx_version}
        return triton.compile(ASTSource(self.kernel, signature, constants), target, options)


def nested(function: Callable[[Any], Any], items: Iterable[Any]) -> tuple[Any, ...]:
    """`function` of each item, inside tuples too. None stays None."""
    return tuple(
        nested(function, item) if isinstance(item, tuple) else None if item is None else function(item)
        for item in items
    )


def flatten(items: Iterable[Any]) -> list[Any]:
    """The parameters that reach the device, in order."""
    return [leaf for item in items if item is not None for leaf in (item if isinstance(item, tuple) else [item])]


def ceil_div(dim: Dim, divisor: int) -> Dim:
    return (dim + (divisor - 1)) // divisor


def power_of_two(least: int) -> int:
    """The first power of two from `least` on."""
    return 1 << (least - 1).bit_length()
