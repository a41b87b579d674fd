"""GroupNorm's statistics, summed a row at a time.

PyTorch exports GroupNorm as an InstanceNormalization, for which ONNX Runtime adds up a whole group in one float32 sum.
Over a flat region, such as the padding, every term rounds the same way: one norm of a large map is then off by 3e-4.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tape import Tape


def sum_group_norms_by_row(model: ir.Model) -> None:
    """Rewrite the GroupNorms of whole feature maps. Those of the heads see few values, and stay as they are."""
    graph = model.graph
    for norm in list(graph):
        if (maps := _grouped_maps(norm)) is not None:
            tape = Tape()
            normalised = _normalise(tape, maps, norm)
            ir.convenience.replace_nodes_and_values(graph, norm, [norm], tape.nodes, norm.outputs, [normalised])
    RemoveUnusedNodesPass()(model)


def _grouped_maps(node: ir.Node) -> ir.Value | None:
    """The maps [N, C, H, W], of a width that varies, if `node` is the middle of an exported GroupNorm."""
    if node.op_identifier() != ("", "InstanceNormalization", ""):
        return None
    groups, scale, bias = node.inputs
    assert groups is not None and scale is not None and bias is not None
    grouping = groups.producer()
    if grouping is None or grouping.op_type != "Reshape" or not (_is_all(scale, 1) and _is_all(bias, 0)):
        return None
    maps = grouping.inputs[0]
    assert maps is not None
    if maps.dtype != ir.DataType.FLOAT or maps.shape is None or len(maps.shape) != 4:
        return None
    return maps if maps.shape.is_dynamic(3) and groups.shape is not None and len(groups.shape) == 3 else None


def _is_all(value: ir.Value, number: float) -> bool:
    constant = ir.convenience.get_const_tensor(value)
    return constant is not None and bool((constant.numpy() == number).all())


def _normalise(tape: Tape, maps: ir.Value, norm: ir.Node) -> ir.Value:
    """What `norm` gives: [N, groups, values]."""

    def constant(values: object, dtype: type = np.int64) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(values, dtype))})

    def mean(rows: ir.Value) -> ir.Value:
        return tape.op("ReduceMean", [tape.op("ReduceMean", [rows, constant([3])]), constant([2])])

    shape = tape.op("Concat", [constant([0, 0, -1]), tape.op("Shape", [maps], {"start": 3})], {"axis": 0})
    rows = tape.op("Reshape", [norm.inputs[0], shape])  # [N, groups, rows, W]
    centred = tape.op("Sub", [rows, mean(rows)])
    epsilon = constant(norm.attributes.get_float("epsilon", 1e-5), np.float32)
    deviation = tape.op("Sqrt", [tape.op("Add", [mean(tape.op("Mul", [centred, centred])), epsilon])])
    return tape.op("Reshape", [tape.op("Div", [centred, deviation]), constant([0, 0, -1])])
