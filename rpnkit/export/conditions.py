"""What a trace took for granted about its input's size.

Wherever the traced code turns a size into a Python number or branches on it, PyTorch follows the example and notes a
condition. An ONNX file keeps none of these, so nothing would stop it from running where they do not hold.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

# The functions that commonly join two sizes. SymPy works out any other, one value at a time.
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


@dataclass(frozen=True)
class Conditions:
    traced_size: tuple[int, int]
    expressions: Sequence[Any] = ()  # of the symbols batch, height, width and rows, which a head is given
    graph: ir.Model | None = None  # as traced, before any rewrite or lower precision adds its own rounding

    def broken(self, **sizes: ArrayLike) -> list[NDArray[np.bool_]]:
        """Where each condition fails, for arrays of the four sizes that broadcast together."""
        known = {sympy.Symbol(name, integer=True): np.asarray(size, np.float64) for name, size in sizes.items()}
        shape = np.broadcast_shapes(*(size.shape for size in known.values()))
        with np.errstate(all="ignore"):  # a size may divide by zero, where the model fails too
            return [np.broadcast_to(_evaluate(condition, known) == 0, shape) for condition in self.expressions]


class SizeWatcher(nn.Module):
    """Is traced in the place of a network of (images, image_sizes, *rows), to learn the symbols of their sizes."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.traced = network
        self.seen = SimpleNamespace()  # since the exporter undoes changes to a module's own attributes

    def forward(self, images: Tensor, image_sizes: Tensor, *rows: Tensor) -> Any:
        sizes: list[tuple[str, Any]] = [("height", images.shape[2]), ("width", images.shape[3])]
        sizes += [("batch", images.shape[0]), ("batch", image_sizes.shape[0]), *(("rows", r.shape[0]) for r in rows)]
        self.seen.names = {size.node.expr: sympy.Symbol(name, integer=True) for name, size in sizes}
        self.seen.shape_env = sizes[0][1].node.shape_env
        return self.traced(images, image_sizes, *rows)

    def conditions(self, traced_size: tuple[int, int], model: ir.Model) -> Conditions:
        """After the trace. Conditions on other symbols are about values in the data, and not about sizes."""
        names, shape_env = self.seen.names, self.seen.shape_env
        noted = [guard.expr for guard in shape_env.guards]
        noted += [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
        on_sizes = [condition.xreplace(names) for condition in noted if condition.free_symbols <= names.keys()]
        return Conditions(traced_size, list(dict.fromkeys(on_sizes)), model.clone())


def _evaluate(expression: Any, known: dict[Any, Any]) -> Any:
    if expression not in known:
        arguments = [_evaluate(argument, known) for argument in expression.args]
        if not arguments:
            return np.float64(_as_number(expression))
        if function := _ON_ARRAYS.get(type(expression).__name__):
            value = reduce(function, arguments)
        else:
            value = _by_sympy(expression.func, arguments)
        if np.ndim(value) > 1 and min(value.shape) > 1:  # a whole table is too large to keep
            return value
        known[expression] = value
    return known[expression]


def _by_sympy(function: Any, arguments: Sequence[Any]) -> NDArray[np.float64]:
    columns = np.stack(np.broadcast_arrays(*arguments), -1)
    distinct, places = np.unique(columns.reshape(-1, len(arguments)), axis=0, return_inverse=True)
    values = []
    for row in distinct.tolist():
        try:
            values.append(_as_number(function(*(int(x) if float(x).is_integer() else x for x in row))))
        except (ArithmeticError, TypeError, ValueError):
            values.append(np.nan)
    return np.array(values)[places].reshape(columns.shape[:-1])


def _as_number(constant: Any) -> float:
    return float(bool(constant) if isinstance(constant, sympy.logic.boolalg.BooleanAtom) else constant)
