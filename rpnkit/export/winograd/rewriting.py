"""Choosing the convolutions that Winograd's method speeds up, and calling it for them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.export.cpu_rewrites import centred_stride, is_dense_convolution, weights_of
from rpnkit.export.winograd.bodies import Convolution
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
_PREFIX = "Convolution_"


def add_winograd_bodies(model: ir.Model) -> None:
    """Replace each wide float32 3x3 convolution by a call that has a body for a CPU and one for GPUs.

    The norms must be folded already. The calls are left on the CPU's bodies. The tensors around them keep their
    names, types and layout.
    """
    graph = model.graph
    strides = _likely_strides(graph)
    by_weights: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
    for node in filter(_pays, graph):
        by_weights[node.inputs[1]].append(node)

    names: dict[Convolution, str] = {}
    for nodes in by_weights.values():
        tile = _choose_tile(nodes, strides)  # one for all the levels of an RPN head, which then share their weights
        for node in nodes:
            filters, channels = weights_of(node).shape[:2]
            relu = _following_relu(node)
            layer = [node, relu] if relu else [node]
            predictors = _predictors(layer[-1].outputs[0])
            widths = tuple(len(weights_of(predictor)) for predictor in predictors)
            kind = Convolution(channels, filters, tile, relu is not None, _fixed_sides(node) is not None, widths)
            if kind not in names:
                names[kind] = f"{_PREFIX}{len(names)}"
                kind.define(model, names[kind])
            _replace(graph, layer, predictors, names[kind], tile)


def is_winograd_call(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type.startswith(_PREFIX)


def _predictors(hidden: ir.Value) -> list[ir.Node]:
    """The two 1x1 convolutions that alone read `hidden`, as in an RPN head; otherwise none."""
    readers = hidden.consumers()
    are_predictors = len(readers) == 2 and all(map(_is_predictor, readers))
    return list(readers) if are_predictors and not hidden.is_graph_output() else []


def _is_predictor(node: ir.Node) -> bool:
    """Its parameters must be stored ones, since the call comes earlier in the graph than it did."""
    return _is_plain_convolution(node, kernel=1) and all(value.is_initializer() for value in node.inputs[1:] if value)


def _pays(node: ir.Node) -> bool:
    return _is_plain_convolution(node, kernel=3) and min(weights_of(node).shape[:2]) >= _FEWEST_CHANNELS


def _is_plain_convolution(node: ir.Node, kernel: int) -> bool:
    """Whether it is dense, keeps its map's size, and has stored float32 weights of `kernel` x `kernel`."""
    return is_dense_convolution(node, kernel) and centred_stride(node) == 1


def _choose_tile(nodes: Sequence[ir.Node], strides: dict[ir.Value, int]) -> int:
    if sides := _fixed_sides(nodes[0]):  # the tile that wastes least at the edges
        return min(TILES, key=lambda tile: (tile + 2) ** 2 * math.prod(math.ceil(side / tile) for side in sides))
    finest = min(strides.get(node.outputs[0], math.inf) for node in nodes)
    is_wide = min(weights_of(nodes[0]).shape[:2]) >= _FEWEST_CHANNELS_FOR_LARGE_TILES
    return max(TILES) if is_wide and finest <= _COARSEST_STRIDE_FOR_LARGE_TILES else min(TILES)


def _likely_strides(graph: ir.Graph) -> dict[ir.Value, int]:
    """How many of the image's pixels a step in each map spans. This only tunes: any tile is right on any map."""
    strides = {graph.inputs[0]: 1}
    for node in graph:
        known = [strides[value] for value in node.inputs if value in strides]
        if known and node.op_type not in ("Shape", "Resize", "ConvTranspose"):
            strides[node.outputs[0]] = max(known) * node.attributes.get_ints("strides", (1,))[0]
    return strides


def _fixed_sides(node: ir.Node) -> list[int] | None:
    """The map's height and width if they never vary, as in a head."""
    shape = node.outputs[0].shape
    sides = [side for side in (shape[2:] if shape is not None else ()) if isinstance(side, int)]
    return sides if len(sides) == 2 else None


def _following_relu(node: ir.Node) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    is_only_relu = len(readers) == 1 and readers[0].op_identifier() == ("", "Relu", "")
    return readers[0] if is_only_relu and not node.outputs[0].is_graph_output() else None


def _replace(graph: ir.Graph, layer: list[ir.Node], predictors: list[ir.Node], function: str, tile: int) -> None:
    """Put a call in place of `layer`, a Conv and perhaps its ReLU, and of its `predictors`."""
    convolution = layer[0]
    kernel_transform = _shared_constant(graph, f"winograd_kernel_{tile}", transforms(tile).kernel)
    inputs = [convolution.inputs[0], *_parameters(graph, convolution), kernel_transform]
    for predictor in predictors:
        inputs += _parameters(graph, predictor)
    results = [node.outputs[0] for node in predictors or layer[-1:]]
    call = ir.node(function, inputs, domain=DOMAIN, name=convolution.name, num_outputs=len(results))
    ir.convenience.replace_nodes_and_values(graph, layer[-1], layer + predictors, [call], results, call.outputs)


def _parameters(graph: ir.Graph, convolution: ir.Node) -> list[ir.Value | None]:
    _, weights, bias = (*convolution.inputs, None)[:3]
    filters = len(weights_of(convolution))
    return [weights, bias or _shared_constant(graph, f"no_bias_{filters}", np.zeros(filters, np.float32))]


def _shared_constant(graph: ir.Graph, name: str, array: NDArray[np.float32]) -> ir.Value:
    if name not in graph.initializers:
        graph.register_initializer(ir.val(name, ir.DataType.FLOAT, array.shape, const_value=ir.tensor(array)))
    return graph.initializers[name]
