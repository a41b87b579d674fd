"""Rewrites that make two operators of ONNX Runtime's CUDA provider give what ONNX specifies.

Its TopK fills spare sort slots with the lowest finite float and an unset index, which outranks -inf, and it breaks
ties in the order of its threads. Its ReduceMax of nothing but -inf is the lowest finite float.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from rpnkit.runtime.formats.new_nodes import NewNodes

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
            added = NewNodes(f"{node.outputs[0].name}_fixed")
            outputs = fix(node, added)
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], added.nodes, node.outputs, outputs)


def _fix_for(node: ir.Node) -> Callable[[ir.Node, NewNodes], list[ir.Value]] | None:
    source = node.inputs[0] if node.domain == "" and node.op_type in ("TopK", "ReduceMax") else None
    if source is None or source.dtype != ir.DataType.FLOAT:
        return None
    return _rank_by_distinct_keys if node.op_type == "TopK" else _restore_infinity


def _rank_by_distinct_keys(node: ir.Node, new: NewNodes) -> list[ir.Value]:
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
    _, indices = new.again(node, [keys, *node.inputs[1:]])
    return [new.add("GatherElements", scores, indices, axis=-1), indices]


def _restore_infinity(node: ir.Node, new: NewNodes) -> list[ir.Value]:
    (largest,) = new.again(node, node.inputs)
    is_lowest = new.add("Equal", largest, new.constant(np.finfo(np.float32).min))
    return [new.add("Where", is_lowest, new.constant(np.float32(-np.inf)), largest)]
