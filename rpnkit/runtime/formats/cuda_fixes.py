"""Rewrites that make two operators of ONNX Runtime's CUDA provider give what ONNX specifies.

Its TopK fills spare sort slots with the lowest finite float and an unset index, which outranks -inf, and it breaks
ties in the order of its threads. Its ReduceMax of nothing but -inf is the lowest finite float.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

_PAST_FLOAT32 = 1e39  # takes the place of infinity
# A key falls by this much for each position: two float64 steps, so 2^27 positions fit within one float32 step.
_RELATIVE_STEP = 2.0**-51
_STEP_AT_ZERO = 2.0**-180


def needs_fixes(graph: ir.Graph) -> bool:
    return any(_fix_for(node) for node in graph.all_nodes())


def apply_fixes(graph: ir.Graph) -> None:
    """Rewrite the body of a stage in place, with its subgraphs."""
    for node in list(graph.all_nodes()):
        if fix := _fix_for(node):
            assert node.graph is not None
            added = _NewNodes(f"{node.outputs[0].name}_fixed")
            outputs = fix(node, added)
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], added.nodes, node.outputs, outputs)


class _NewNodes:
    """Collects nodes in order. ONNX Runtime needs their values' names to be unique in the whole model."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._names = (f"{prefix}_{number}" for number in itertools.count())

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self._append(op_type, inputs, attributes, 1)[0]

    def constant(self, value: np.generic | np.ndarray[Any, Any]) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.asarray(value)))

    def again(self, node: ir.Node, first_input: ir.Value | None) -> list[ir.Value]:
        """`node` again, on another first input."""
        return self._append(node.op_type, [first_input, *node.inputs[1:]], dict(node.attributes), len(node.outputs))

    def _append(self, op_type: str, inputs: Any, attributes: dict[str, Any], count: int) -> list[ir.Value]:
        outputs = [ir.Value(name=next(self._names)) for _ in range(count)]
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=outputs, name=outputs[0].name))
        return outputs


def _fix_for(node: ir.Node) -> Callable[[ir.Node, _NewNodes], list[ir.Value]] | None:
    source = node.inputs[0] if node.domain == "" and node.op_type in ("TopK", "ReduceMax") else None
    if source is None or source.dtype != ir.DataType.FLOAT:
        return None
    return _rank_by_distinct_keys if node.op_type == "TopK" else _restore_infinity


def _rank_by_distinct_keys(node: ir.Node, new: _NewNodes) -> list[ir.Value]:
    """TopK of float64 keys that are finite and all different, and that order as (score, lower index first) does.

    Every stage takes the largest scores, along the last axis.
    """
    scores = node.inputs[0]
    limits = [new.constant(np.float64(sign * _PAST_FLOAT32)) for sign in (-1, 1)]
    finite = new.add("Clip", new.add("Cast", scores, to=ir.DataType.DOUBLE), *limits)
    step = new.add("Mul", new.add("Abs", finite), new.constant(np.float64(_RELATIVE_STEP)))
    # Not a sum: ONNX Runtime's optimiser takes a constant this small for 0, and would remove it.
    step = new.add("Max", step, new.constant(np.float64(_STEP_AT_ZERO)))

    width = new.add("Squeeze", new.add("Shape", scores, start=-1))
    positions = new.add("Range", new.constant(np.int64(0)), width, new.constant(np.int64(1)))
    keys = new.add("Sub", finite, new.add("Mul", step, new.add("Cast", positions, to=ir.DataType.DOUBLE)))
    keys.dtype = ir.DataType.DOUBLE
    _, indices = new.again(node, keys)
    return [new.add("GatherElements", scores, indices, axis=-1), indices]


def _restore_infinity(node: ir.Node, new: _NewNodes) -> list[ir.Value]:
    (largest,) = new.again(node, node.inputs[0])
    is_lowest = new.add("Equal", largest, new.constant(np.finfo(np.float32).min))
    return [new.add("Where", is_lowest, new.constant(np.float32(-np.inf)), largest)]
