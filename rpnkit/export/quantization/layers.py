"""The layers of a traced model that can run in INT8."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.spec import ModelSpec

WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")  # ONNX Runtime has no INT8 ConvTranspose


@dataclass(eq=False)
class Layer:
    """One set of weights. An RPN head applies each of its layers to every level."""

    name: str  # as the framework calls it
    weights_name: str
    weights: NDArray[Any]
    filter_axis: int  # of the weights
    nodes: list[ir.Node] = field(default_factory=list)
    follows_detections: bool = False  # it is in a head that reads the final boxes, such as the mask head


def find_layers(graph: ir.Graph, spec: ModelSpec) -> list[Layer]:
    """In the order that they run. The stages are functions, so nothing in them is found."""
    layers: dict[ir.Value, Layer] = {}
    after_detections: set[ir.Value] = set()
    for node in graph:
        if after_detections.intersection(node.inputs):
            after_detections.update(node.outputs)
        after_detections.update(value for value in node.outputs if value.name == spec.graph_name("boxes"))
        if not _has_stored_weights(node):
            continue
        weights = node.inputs[1]
        assert weights is not None and weights.name is not None and weights.const_value is not None
        layer = Layer(_short_name(weights.name), weights.name, weights.const_value.numpy(), _filter_axis(node))
        layer = layers.setdefault(weights, layer)
        if layer.filter_axis == _filter_axis(node):
            layer.nodes.append(node)
            layer.follows_detections |= node.outputs[0] in after_detections
    return list(layers.values())


def stored_bias(node: ir.Node) -> NDArray[Any]:
    """The bias of a layer's node, or one zero."""
    bias = (*node.inputs, None)[2]
    return np.zeros(1, np.float32) if bias is None or bias.const_value is None else bias.const_value.numpy()


def activated(node: ir.Node) -> ir.Value:
    """The node's result, after the ReLU if only that reads it. Both runtimes merge such a ReLU into the rounding."""
    result = node.outputs[0]
    readers = result.consumers()
    if len(readers) == 1 and readers[0].op_identifier() == ("", "Relu", "") and not result.is_graph_output():
        return readers[0].outputs[0]
    return result


def only_picks_values(node: ir.Node) -> bool:
    """Whether each value of its result is one of its input's."""
    is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return is_nearest or node.op_type == "MaxPool"


def tensor_name(value: ir.Value | None) -> str:
    assert value is not None and value.name is not None
    return value.name


def _has_stored_weights(node: ir.Node) -> bool:
    if node.domain or node.op_type not in WEIGHTED_OPERATORS:
        return False
    features, *parameters = (value for value in node.inputs if value is not None)
    if features.const_value is not None or any(value.const_value is None for value in parameters):
        return False
    ranks = [len(value.const_value.shape) for value in parameters if value.const_value is not None]
    weights_rank = 4 if node.op_type == "Conv" else 2
    attributes = node.attributes
    return (
        features.dtype == ir.DataType.FLOAT
        and ranks in ([weights_rank], [weights_rank, 1])
        and attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
        and not attributes.get_int("transA", 0)
    )


def _filter_axis(node: ir.Node) -> int:
    return 0 if node.op_type == "Conv" or node.attributes.get_int("transB") == 1 else 1


def _short_name(weights_name: str) -> str:
    """Without the modules that tracing wrapped the model in."""
    return (
        weights_name.removeprefix("body.").removeprefix("detector.").replace(".network.", ".").removesuffix(".weight")
    )
