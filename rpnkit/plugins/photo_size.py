"""Fixing an end-to-end graph to one size of photo, so that TensorRT gets its resize as constants.

The graph works out sizes and interpolation weights in 64-bit integers. TensorRT would evaluate that either as shape
arithmetic, which it does not promise to keep exact, or again on every call.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from rpnkit.runtime.preprocessing import Size

_Known = dict[ir.Value | None, NDArray[Any]]


def fix_photo_size(model: ir.Model, size: Size) -> None:
    """Replace all that follows from the photos' height and width by its value. The nodes left unused stay."""
    [photos] = model.graph.inputs
    assert photos.shape is not None
    photos.shape = ir.Shape(["batch", *size, photos.shape[3]])
    known: _Known = {}
    from_size: set[ir.Value] = set()
    for node in model.graph:
        if (sides := _sides_read(node, photos, size, known)) is not None:
            known[node.outputs[0]] = sides
            from_size.add(node.outputs[0])
        elif node.domain == "" and all(value in known for value in node.inputs):
            known.update(zip(node.outputs, _evaluate(node, known, model.opset_imports), strict=True))
            if from_size.intersection(node.inputs):
                from_size.update(node.outputs)
    for value, array in known.items():
        if value in from_size:
            _replace_by_constant(model.graph, value, array)


def _sides_read(node: ir.Node, photos: ir.Value, size: Size, known: _Known) -> NDArray[np.int64] | None:
    """What `node` gives, if it picks the height or the width out of the photos' shape."""
    if node.op_type != "Gather" or node.inputs[1] not in known:
        return None
    source, axes = _before(_before(node.inputs[0], "Shape"), "Cast"), known[node.inputs[1]]
    return np.array(size, np.int64)[axes - 1] if source is photos and np.isin(axes, (1, 2)).all() else None


def _before(value: ir.Value | None, op_type: str) -> ir.Value | None:
    node = value.producer() if value else None
    return node.inputs[0] if node is not None and node.op_type == op_type else None


def _evaluate(node: ir.Node, known: _Known, opsets: dict[str, int]) -> Any:
    feeds = {str(value.name): known[value] for value in node.inputs if value}
    return ReferenceEvaluator(ir.to_proto(node), opsets=dict(opsets)).run(None, feeds)


def _replace_by_constant(graph: ir.Graph, value: ir.Value, array: NDArray[Any]) -> None:
    constant = ir.node("Constant", [], {"value": ir.tensor(np.asarray(array))})
    constant.outputs[0].name, value.name = value.name, f"{value.name}_computed"
    producer = value.producer()
    assert producer is not None
    graph.insert_before(producer, constant)
    value.replace_all_uses_with(constant.outputs[0])
