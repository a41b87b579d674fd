"""Running a backbone's 1x1 convolutions on bands of rows that fit a CPU's cache.

ONNX Runtime sweeps a whole map once for every 64 filters and every 128 channels, so on a large map it waits for
memory. It does finish one image before it starts the next. So the maps [N, C, H, W] between the 3x3 convolutions of
bottleneck blocks are cut into a batch of bands [N * n, C, H / n, W]. Each pixel's arithmetic stays the same.
On a GPU, cutting and joining do nothing.
"""

from collections.abc import Sequence

import onnx_ir as ir

from rpnkit.export.cpu_rewrites import add_bodies, centred_stride, is_dense_convolution, is_operator, weights_of
from rpnkit.spec import DOMAIN

# A band is a multiple of this many of the image's rows, and so is whole rows of every map up to this stride.
# Coarser maps fit the cache as they are.
_COARSEST_STRIDE = 16
# Of the image. A ResNet's widest maps then take 2.7 MB a band at stride 4, and 0.7 MB at stride 16.
_MOST_PIXELS_A_BAND = 48_000

# Both go through channels-last, which ONNX Runtime merges into its own changes of layout, or cancels.
_CUT = f"""
zero = Constant <value_ints = [0]> ()
one = Constant <value_int = 1> ()
unit = Constant <value_int = {_COARSEST_STRIDE}> ()
most_pixels = Constant <value_int = {_MOST_PIXELS_A_BAND}> ()
batch = Shape <end = 1> (images)
height = Shape <start = 2, end = 3> (images)
width = Shape <start = 3> (images)

# 1. Take the tallest band that divides the image and is not too large. If none does, the image is one band.
most_rows = Div (most_pixels, width)
tallest = Max (most_rows, unit)
tallest_scalar = Squeeze (tallest)
past_tallest = Add (tallest_scalar, one)
candidates = Range (unit, past_tallest, unit)
remainders = Mod (height, candidates)
divides = Equal (remainders, zero)
divisors = Where (divides, candidates, zero)
best = ReduceMax (divisors)
has_none = Equal (best, zero)
band_height = Where (has_none, height, best)
per_image = Div (height, band_height)
count = Mul (batch, per_image)
"""
_JOIN = "count = Shape <end = 1> (images)"
_REGROUP = """
rest = Constant <value_ints = [-1, 0, 0]> ()
shape = Concat <axis = 0> (count, rest)
pixels = Transpose <perm = [0, 2, 3, 1]> (x)
regrouped = Reshape (pixels, shape)
y = Transpose <perm = [0, 3, 1, 2]> (regrouped)
"""


def run_bottlenecks_in_bands(model: ir.Model) -> None:
    """Rewrite the float32 bottleneck blocks that follow from the images, which are the graph's first input.

    The norms must be folded already. A tensor that anything else reads keeps its name and layout.
    """
    graph = model.graph
    strides = _exact_strides(graph)
    nodes = _banded_nodes(graph, strides)
    if not nodes:
        return
    for name, count in (("Bands_cut", _CUT), ("Bands_join", _JOIN)):
        add_bodies(model, name, "x, images", "y", cpu=count + _REGROUP, gpu="y = Identity (x)")

    banded: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for position, maps in enumerate(_maps_read(node)):
            if maps not in banded:
                banded[maps] = _cut(graph, maps, before=node)
            node.replace_input_with(position, banded[maps])
        banded[node.outputs[0]] = node.outputs[0]

    members = set(nodes)
    channels: dict[ir.Value, int] = {}
    for node in nodes:
        result = node.outputs[0]
        if node.op_type == "Conv":
            channels[result] = len(weights_of(node))
        else:
            channels[result] = max(channels[maps] for maps in _maps_read(node))  # a sum may broadcast one channel
        _join_for_other_readers(graph, result, members)
        # ONNX Runtime merges an Add and its ReLU into the Conv, in place, only if it sees that the shapes are equal.
        stride = strides[result]
        result.type = ir.TensorType(ir.DataType.FLOAT)
        result.shape = ir.Shape(["bands", channels[result], f"band_height_{stride}", f"band_width_{stride}"])


def _exact_strides(graph: ir.Graph) -> dict[ir.Value, int]:
    """The maps whose sides are sure to be ceil(the images' / stride), and that stride."""
    strides = {graph.inputs[0]: 1}
    for node in graph:
        step = 1 if is_operator(node, "Relu", "Add") else centred_stride(node)
        if step is None:
            continue
        known = {strides.get(maps) for maps in _maps_read(node)}
        if len(known) == 1 and (stride := known.pop()):
            strides[node.outputs[0]] = stride * step
    return strides


def _banded_nodes(graph: ir.Graph, strides: dict[ir.Value, int]) -> list[ir.Node]:
    """In order, the nodes that treat each pixel alone and hang together with a residual sum of two such nodes."""
    pointwise: dict[ir.Node | None, None] = {}
    for node in graph:
        if _COARSEST_STRIDE % strides.get(node.outputs[0], 2 * _COARSEST_STRIDE):
            continue
        follows = is_operator(node, "Relu", "Add") and all(maps.producer() in pointwise for maps in _maps_read(node))
        if follows or is_dense_convolution(node, kernel=1):
            pointwise[node] = None

    waiting = [node for node in graph if node in pointwise and node.op_type == "Add"]
    reached = set(waiting)
    while waiting:
        node = waiting.pop()
        neighbours = {other for other in (*node.predecessors(), *node.successors()) if other in pointwise} - reached
        reached |= neighbours
        waiting += neighbours
    return [node for node in graph if node in reached]


def _maps_read(node: ir.Node) -> Sequence[ir.Value]:
    inputs = node.inputs if node.op_type == "Add" else node.inputs[:1]
    return [value for value in inputs if value is not None]


def _cut(graph: ir.Graph, maps: ir.Value, before: ir.Node) -> ir.Value:
    call = ir.node("Bands_cut", [maps, graph.inputs[0]], domain=DOMAIN, name=f"{maps.name}_cut")
    call.outputs[0].name = f"{maps.name}_bands"
    graph.insert_before(before, call)
    return call.outputs[0]


def _join_for_other_readers(graph: ir.Graph, bands: ir.Value, members: set[ir.Node]) -> None:
    """Give whole maps, under the tensor's old name, to the readers that are not among `members`."""
    uses = [use for use in bands.uses() if use.node not in members]
    if not uses and not bands.is_graph_output():
        return
    name, producer = bands.name, bands.producer()
    assert producer is not None
    bands.name = f"{name}_bands"
    whole = ir.Value(name=name, type=bands.type, shape=bands.shape)
    call = ir.node("Bands_join", [bands, graph.inputs[0]], domain=DOMAIN, outputs=[whole], name=f"{name}_join")
    graph.insert_after(producer, call)
    for reader, position in uses:
        reader.replace_input_with(position, whole)
    graph.outputs[:] = [whole if output is bands else output for output in graph.outputs]
