"""Running a traced model's networks in float16, while its stages stay in float32.

This edits the graph rather than tracing a halved model, so that the norms' statistics are folded in float32 first.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rpnkit.errors import InputError
from rpnkit.export.tracing import OPSET

_SINGLE, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def narrow_networks(model: ir.Model) -> None:
    """Halve the operators that work on the images' values. Arithmetic on shapes keeps its precision."""
    graph = model.graph
    activations, halves = {graph.inputs[0]}, dict[ir.Value, ir.Value]()
    for node in list(graph):
        if node.op_type in ("Shape", "Size") or not activations.intersection(node.inputs):
            continue
        activations.update(node.outputs)
        slots = _float16_slots(node)
        if not activations.intersection(node.inputs[slot] for slot in slots):
            continue
        for slot in slots:
            value = node.inputs[slot]
            assert value is not None
            if value not in halves:
                halves[value] = _halved(graph, value, before=node)
            node.replace_input_with(slot, halves[value])
        # Each result is cast back under its old name. Only the casts that feed a stage or an output stay in use.
        for half in (value for value in node.outputs if value.dtype == _SINGLE):
            single = ir.val(half.name, _SINGLE, half.shape)
            half.replace_all_uses_with(single, replace_graph_outputs=True)
            half.name, half.type = f"{single.name}_fp16", ir.TensorType(_HALF)
            graph.insert_after(node, ir.node("Cast", [half], {"to": int(_SINGLE)}, outputs=[single]))
            activations.add(single)
            halves[single] = half
    RemoveUnusedNodesPass()(model)


def _float16_slots(node: ir.Node) -> list[int]:
    """The positions of the float32 inputs that this operator also takes as float16."""
    if node.domain or node.op_type in ("Cast", "If", "Loop", "Scan"):
        return []
    formal = onnx.defs.get_schema(node.op_type, OPSET).inputs
    return [
        slot
        for slot, value in enumerate(node.inputs)
        if value is not None
        and value.dtype == _SINGLE
        and "tensor(float16)" in formal[min(slot, len(formal) - 1)].types
    ]


def _halved(graph: ir.Graph, value: ir.Value, before: ir.Node) -> ir.Value:
    half = ir.val(f"{value.name}_fp16", _HALF, value.shape)
    if value.const_value is None:
        graph.insert_before(before, ir.node("Cast", [value], {"to": int(_HALF)}, outputs=[half]))
        return half
    weights = value.const_value.numpy()
    largest = np.abs(weights[np.isfinite(weights)]).max(initial=0)
    if largest > np.finfo(np.float16).max:
        raise InputError(f"{value.name} holds {largest:.3g}, which float16 cannot. Export with --precision fp32.")
    half.const_value = ir.tensor(weights.astype(np.float16))
    graph.register_initializer(half)
    return half
