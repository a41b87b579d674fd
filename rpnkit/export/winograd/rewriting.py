"""Choosing the convolutions that Winograd's method speeds up, and calling it for them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.export.norms import fold_norms
from rpnkit.export.winograd.bodies import Convolution, pointwise_functions
from rpnkit.export.winograd.transforms import TILES, transforms
from rpnkit.spec import DOMAIN

# The transforms' cost grows with the channels, and the saving with their square. One layer ran 1.9x as fast with
# 256 channels, 1.4x with 128, and 0.9x (AVX-512) to 1.1x (AVX2) with 64.
_FEWEST_CHANNELS = 128
# The largest tile saves another tenth, but its weights take 7 times the plain ones' memory rather than 4.
# That pays only on large, wide maps. It also rounds three times as much, which in a backbone's narrower layers
# changed 6 of a trained detector's 1,672 boxes; the smallest tile changed none.
_COARSEST_STRIDE_FOR_LARGE_TILES = 8
_FEWEST_CHANNELS_FOR_LARGE_TILES = 256
_POINTWISE = "Convolution_pointwise"


def add_winograd_bodies(model: ir.Model) -> None:
    """Replace each wide float32 3x3 convolution by a call that has a body for a CPU and one for GPUs.

    The calls are left on the CPU's bodies. The tensors around them keep their names, types and layout.
    """
    fold_norms(model)
    graph = model.graph
    strides = _strides(graph)
    by_weights: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
    for node in filter(_pays, graph):
        by_weights[node.inputs[1]].append(node)

    names: dict[Convolution, str] = {}
    for nodes in by_weights.values():
        tile = _choose_tile(nodes, strides)  # one for all the levels of an RPN head, which then share their weights
        for node in nodes:
            filters, channels = _weights(node).shape[:2]
            relu = _following_relu(node)
            kind = Convolution(channels, filters, tile, relu is not None, in_head=_fixed_sides(node) is not None)
            if kind not in names:
                names[kind] = f"Convolution_{len(names)}"
                model.functions.update({body.identifier(): body for body in kind.functions(names[kind])})
            kernel_transform = _shared_constant(graph, f"winograd_kernel_{tile}", transforms(tile).kernel)
            result = _replace(graph, [node, relu] if relu else [node], names[kind], [kernel_transform])
            _keep_predictors_channels_last(model, result)


def _keep_predictors_channels_last(model: ir.Model, hidden: ir.Value) -> None:
    """ONNX Runtime merges a Transpose into the one Conv that reads it. For an RPN's two it would copy the map twice."""
    readers = hidden.consumers()
    if len(readers) > 1 and all(_is_plain_convolution(node, kernel=1) for node in readers):
        model.functions.update({body.identifier(): body for body in pointwise_functions(_POINTWISE)})
        for node in readers:
            _replace(model.graph, [node], _POINTWISE, [])


def _pays(node: ir.Node) -> bool:
    return _is_plain_convolution(node, kernel=3) and min(_weights(node).shape[:2]) >= _FEWEST_CHANNELS


def _is_plain_convolution(node: ir.Node, kernel: int) -> bool:
    """Whether it is dense, keeps its map's size, and has stored float32 weights of `kernel` x `kernel`."""
    if node.op_identifier() != ("", "Conv", "") or node.inputs[1] is None or node.inputs[1].const_value is None:
        return False
    attributes = node.attributes
    return (
        _weights(node).dtype == np.float32
        and _weights(node).shape[2:] == (kernel, kernel)
        and attributes.get_int("group", 1) == 1
        and set(attributes.get_ints("pads", (0,))) == {kernel // 2}
        and set(attributes.get_ints("strides", (1,))) == {1}
        and set(attributes.get_ints("dilations", (1,))) == {1}
    )


def _choose_tile(nodes: Sequence[ir.Node], strides: dict[ir.Value, int]) -> int:
    if sides := _fixed_sides(nodes[0]):  # the tile that wastes least at the edges
        return min(TILES, key=lambda tile: (tile + 2) ** 2 * math.prod(math.ceil(side / tile) for side in sides))
    finest = min(strides.get(node.outputs[0], math.inf) for node in nodes)
    is_wide = min(_weights(nodes[0]).shape[:2]) >= _FEWEST_CHANNELS_FOR_LARGE_TILES
    return max(TILES) if is_wide and finest <= _COARSEST_STRIDE_FOR_LARGE_TILES else min(TILES)


def _strides(graph: ir.Graph) -> dict[ir.Value, int]:
    """How many of the image's pixels a step in each map spans. This only tunes: any tile is right on any map."""
    strides = {graph.inputs[0]: 1}
    for node in graph:
        known = [strides[value] for value in node.inputs if value in strides]
        if known and not node.domain and node.op_type not in ("Shape", "Resize", "ConvTranspose"):
            strides[node.outputs[0]] = max(known) * node.attributes.get_ints("strides", (1,))[0]
    return strides


def _fixed_sides(node: ir.Node) -> list[int] | None:
    """The map's height and width if they never vary, as in a head."""
    shape = node.outputs[0].shape
    sides = [side for side in (shape[2:] if shape is not None else ()) if isinstance(side, int)]
    return sides if len(sides) == 2 else None


def _weights(node: ir.Node) -> NDArray[np.float32]:
    weights = node.inputs[1]
    assert weights is not None and weights.const_value is not None
    return weights.const_value.numpy()


def _following_relu(node: ir.Node) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    is_only_relu = len(readers) == 1 and readers[0].op_identifier() == ("", "Relu", "")
    return readers[0] if is_only_relu and not node.outputs[0].is_graph_output() else None


def _replace(graph: ir.Graph, nodes: Sequence[ir.Node], function: str, more_inputs: Sequence[ir.Value]) -> ir.Value:
    """Put a call in place of `nodes`, a Conv and perhaps its ReLU. Returns its result."""
    features, weights, bias = (*nodes[0].inputs, None)[:3]
    filters = len(_weights(nodes[0]))
    bias = bias or _shared_constant(graph, f"no_bias_{filters}", np.zeros(filters, np.float32))
    call = ir.node(function, [features, weights, bias, *more_inputs], domain=DOMAIN, name=nodes[0].name)
    ir.convenience.replace_nodes_and_values(graph, nodes[-1], nodes, [call], nodes[-1].outputs, call.outputs)
    return call.outputs[0]


def _shared_constant(graph: ir.Graph, name: str, array: NDArray[np.float32]) -> ir.Value:
    if name not in graph.initializers:
        graph.register_initializer(ir.val(name, ir.DataType.FLOAT, array.shape, const_value=ir.tensor(array)))
    return graph.initializers[name]
