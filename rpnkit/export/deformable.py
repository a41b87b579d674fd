"""Deformable convolution, v1 and v2, in operators that ONNX Runtime and TensorRT run on every device.

PyTorch writes `torchvision.ops.deform_conv2d` as DeformConv, which our opset lacks. Each becomes a function that
samples the kernel's taps, and a 1x1 convolution over those. As a function, the sampling stays in float32 in an fp16
file: half precision would round a coordinate past 256 to a quarter of a cell.
"""

import itertools
from string import Template
from typing import NamedTuple

import onnx
import onnx_ir as ir

from rpnkit.export.tracing import OPSET
from rpnkit.spec import DOMAIN

# x [N, C, H, W], offsets [N, G * K * 2, h, w] and mask [N, G * K, h, w] give taps [N, C * K, h, w], for K taps and
# G groups of channels that move together.
_TAPS = """
<domain: "$domain", opset_import: ["" : $opset]>
$name ($inputs) => (taps) {
    batch = Shape <end = 1> (x)
    sides = Shape <start = 2> (x)
    cells = Shape <start = 2> (offsets)
    down = Shape <start = 2, end = 3> (offsets)
    across = Shape <start = 3> (offsets)
    groups = Constant <value_ints = [$groups]> ()
    planes = Mul (batch, groups)

    # 1. Where each tap would be with no offset, as (x, y) [K, h, w, 2].
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    height = Gather (cells, zero)
    width = Gather (cells, one)
    rows = Range (zero, height, one)
    columns = Range (zero, width, one)
    row_axes = Constant <value_ints = [1, 2]> ()
    column_axes = Constant <value_ints = [0, 2]> ()
    row_numbers = Unsqueeze (rows, row_axes)
    column_numbers = Unsqueeze (columns, column_axes)
    row_values = Cast <to = 1> (row_numbers)
    column_values = Cast <to = 1> (column_numbers)
    row_step = Constant <value = float[2] {0, $stride_y}> ()
    column_step = Constant <value = float[2] {$stride_x, 0}> ()
    tops = Mul (row_values, row_step)
    lefts = Mul (column_values, column_step)
    corners = Add (tops, lefts)
    centres = Constant <value = float[$count, 1, 1, 2] {$centres}> ()
    regular = Add (corners, centres)

    # 2. Move them by the offsets, which come as (y, x), and scale the map to run from -1 to 1.
    pair_sizes = Constant <value_ints = [$count, 2]> ()
    pairs_shape = Concat <axis = 0> (planes, pair_sizes, cells)
    pairs = Reshape <allowzero = 1> (offsets, pairs_shape)
    swap = Constant <value_ints = [1, 0]> ()
    swapped = Gather <axis = 2> (pairs, swap)
    moves = Transpose <perm = [0, 1, 3, 4, 2]> (swapped)
    places = Add (moves, regular)
    extent = Gather (sides, swap)
    extent_values = Cast <to = 1> (extent)
    doubled = Add (places, places)
    shares = Div (doubled, extent_values)
    unit = Constant <value_float = 1.0> ()
    scaled = Sub (shares, unit)

    # 3. Sample, with the taps' maps one below another. Outside the map are zeros.
    count = Constant <value_ints = [$count]> ()
    stacked = Mul (count, down)
    two = Constant <value_ints = [2]> ()
    grid_shape = Concat <axis = 0> (planes, stacked, across, two)
    grid = Reshape <allowzero = 1> (scaled, grid_shape)
    group_width = Constant <value_ints = [$group_width]> ()
    grouped_shape = Concat <axis = 0> (planes, group_width, sides)
    grouped = Reshape <allowzero = 1> (x, grouped_shape)
    sampled = GridSample <mode = "bilinear", padding_mode = "zeros", align_corners = 0> (grouped, grid)
    $modulation
    tap_channels = Constant <value_ints = [$tap_channels]> ()
    taps_shape = Concat <axis = 0> (batch, tap_channels, cells)
    taps = Reshape <allowzero = 1> ($samples, taps_shape)
}
"""
_MODULATION = """
    single = Constant <value_ints = [1]> ()
    mask_shape = Concat <axis = 0> (planes, single, stacked, across)
    strengths = Reshape <allowzero = 1> (mask, mask_shape)
    modulated = Mul (sampled, strengths)
"""


class _Sampling(NamedTuple):
    """What the convolutions that share one function have in common. Pairs are (y, x)."""

    channels: int
    groups: int
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    dilations: tuple[int, ...]
    has_mask: bool

    def function(self, name: str) -> ir.Function:
        ys, xs = (
            [tap * dilation - pad + 0.5 for tap in range(side)]
            for side, dilation, pad in zip(self.kernel, self.dilations, self.pads, strict=True)
        )
        text = Template(_TAPS).substitute(
            domain=DOMAIN,
            opset=OPSET,
            name=name,
            inputs="x, offsets, mask" if self.has_mask else "x, offsets",
            modulation=_MODULATION if self.has_mask else "",
            samples="modulated" if self.has_mask else "sampled",
            groups=self.groups,
            group_width=self.channels // self.groups,
            count=len(ys) * len(xs),
            tap_channels=self.channels * len(ys) * len(xs),
            centres=", ".join(f"{x}, {y}" for y, x in itertools.product(ys, xs)),
            stride_y=self.strides[0],
            stride_x=self.strides[1],
        )
        return ir.serde.deserialize_function(onnx.parser.parse_function(text))


def replace_deformable_convolutions(model: ir.Model) -> None:
    graph, names = model.graph, dict[_Sampling, str]()
    for node in [node for node in graph if node.op_identifier() == ("", "DeformConv", "")]:
        features, weights, offsets, bias, mask = (*node.inputs, None, None)[:5]
        assert features is not None and weights is not None and weights.shape is not None
        filters, group_width, *kernel = weights.shape.numpy()
        attributes, group = node.attributes, node.attributes.get_int("group", 1)
        sampling = _Sampling(
            group_width * group,
            attributes.get_int("offset_group", 1),
            tuple(kernel),
            tuple(attributes.get_ints("strides", (1, 1))),
            tuple(attributes.get_ints("pads", (0, 0)))[:2],
            tuple(attributes.get_ints("dilations", (1, 1))),
            mask is not None,
        )
        if sampling not in names:
            names[sampling] = f"DeformableTaps_{len(names)}"
            function = sampling.function(names[sampling])
            model.functions[function.identifier()] = function
        taps = ir.val(f"{node.name}_taps", features.dtype)
        call = ir.node(names[sampling], [features, offsets, *filter(None, [mask])], domain=DOMAIN, outputs=[taps])
        reshaping, pointwise = _reshaped(graph, weights, [filters, -1, 1, 1], f"{node.name}_weights")
        convolution = ir.node("Conv", [taps, pointwise, *filter(None, [bias])], {"group": group}, name=node.name)
        nodes = [call, *reshaping, convolution]
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, convolution.outputs)


def _reshaped(graph: ir.Graph, weights: ir.Value, shape: list[int], name: str) -> tuple[list[ir.Node], ir.Value]:
    """Stored weights stay stored, so that a norm can be folded into them and INT8 can round them."""
    if weights.const_value is None:
        sizes = ir.node("Constant", [], {"value_ints": shape})
        reshape = ir.node("Reshape", [weights, sizes.outputs[0]], outputs=[ir.val(name, weights.dtype)])
        return [sizes, reshape], reshape.outputs[0]
    array = weights.const_value.numpy().reshape(shape)
    stored = ir.val(name, weights.dtype, array.shape, const_value=ir.tensor(array))
    graph.register_initializer(stored)
    return [], stored
