"""Folding frozen norms into the convolutions before them.

torchvision's `FrozenBatchNorm2d` traces as a Mul and an Add. A runtime folds those into a plain Conv as it loads,
but cannot once that Conv is rewritten or in INT8.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass


def fold_norms(model: ir.Model) -> None:
    """Merge into each float32 Conv the Muls and Adds by a constant for each channel that follow it."""
    graph = model.graph
    for conv in [node for node in graph if _has_own_weights(node)]:
        _, weights, stored_bias = (*conv.inputs, None)[:3]
        assert weights is not None
        kernels = _array(weights)
        scale = np.ones(len(kernels), np.float32)
        bias = np.zeros(len(kernels), np.float32) if stored_bias is None else _array(stored_bias)
        folded, result = [], conv.outputs[0]
        while (constant := _next_constant(result, kernels)) is not None:
            node = result.consumers()[0]
            scale, bias = (scale * constant, bias * constant) if node.op_type == "Mul" else (scale, bias + constant)
            folded.append(node)
            result = node.outputs[0]
        if not folded:
            continue
        weights.const_value = ir.tensor(kernels * scale.reshape(-1, *[1] * (kernels.ndim - 1)), name=weights.name)
        new_bias = ir.val(f"{weights.name}_bias", ir.DataType.FLOAT, bias.shape, const_value=ir.tensor(bias))
        graph.register_initializer(new_bias)
        conv.resize_inputs(3)
        conv.replace_input_with(2, new_bias)
        ir.convenience.replace_nodes_and_values(graph, conv, folded, [], [result], conv.outputs)
    RemoveUnusedNodesPass()(model)


def _has_own_weights(node: ir.Node) -> bool:
    if node.op_identifier() != ("", "Conv", ""):
        return False
    parameters = [value for value in node.inputs[1:] if value is not None]
    are_stored = all(value.is_initializer() and value.dtype == ir.DataType.FLOAT for value in parameters)
    return are_stored and len(parameters[0].uses()) == 1


def _next_constant(result: ir.Value, kernels: NDArray[Any]) -> NDArray[Any] | None:
    """The [filters] that `result` is multiplied by or added to, if nothing else reads it."""
    readers = result.consumers()
    if len(readers) != 1 or result.is_graph_output() or readers[0].domain or readers[0].op_type not in ("Mul", "Add"):
        return None
    constants = [_array(value) for value in readers[0].inputs if value is not None and value.const_value is not None]
    per_channel = (len(kernels), *[1] * (kernels.ndim - 2))
    return constants[0].ravel() if constants and constants[0].shape in (per_channel, (1, *per_channel)) else None


def _array(value: ir.Value) -> NDArray[Any]:
    assert value.const_value is not None
    return value.const_value.numpy()
