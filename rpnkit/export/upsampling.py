"""An FPN's top-down path with its channels last, between the bands that feed it and the tiles that read it.

ONNX Runtime resizes only planes quickly, so it would transpose each level twice. Nearest-neighbour resizing just
picks pixels: the CPU's body resizes one plane of the pixels' numbers, and fetches each pixel with all its channels.
"""

import onnx_ir as ir

from rpnkit.export.cpu_rewrites import add_bodies, is_operator
from rpnkit.export.winograd import is_winograd_call
from rpnkit.spec import DOMAIN

_NAME = "Upsample_nearest"
# What PyTorch's `interpolate(mode="nearest")` exports as.
_SETTINGS = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
_RESIZE = "Resize <" + ", ".join(f'{name} = "{value}"' for name, value in _SETTINGS.items()) + ">"

_PLAIN = f"y = {_RESIZE} (x, , , sizes)"
_BY_GATHER = f"""
zero = Constant <value = int32 {{0}}> ()
one = Constant <value = int32 {{1}}> ()
pixels = Transpose <perm = [0, 2, 3, 1]> (x)
table = Flatten <axis = 3> (pixels)
grid = Shape <end = 3> (pixels)
long_count = ReduceProd <keepdims = 0> (grid)
count = Cast <to = 6> (long_count)
numbers = Range (zero, count, one)
planes = Reshape (numbers, grid)
all_but_channels = Constant <value_ints = [0, 2, 3]> ()
new_grid = Gather (sizes, all_but_channels)
picked = {_RESIZE} (planes, , , new_grid)
resized = Gather (table, picked)
y = Transpose <perm = [0, 3, 1, 2]> (resized)
"""


def upsample_channels_last(model: ir.Model) -> None:
    """Rewrite each nearest-neighbour Resize whose result is summed into the input of a Winograd convolution."""
    graph = model.graph
    for node in [node for node in graph if _is_nearest(node) and _feeds_tiles(node)]:
        add_bodies(model, _NAME, "x, sizes", "y", cpu=_BY_GATHER, gpu=_PLAIN)
        call = ir.node(_NAME, [node.inputs[0], node.inputs[3]], domain=DOMAIN, name=node.name)
        ir.convenience.replace_nodes_and_values(graph, node, [node], [call], node.outputs, call.outputs)


def _is_nearest(node: ir.Node) -> bool:
    return (
        is_operator(node, "Resize")
        and len(node.inputs) == 4
        and len(node.outputs[0].shape or ()) == 4
        and "axes" not in node.attributes
        and all(node.attributes.get_string(name) == value for name, value in _SETTINGS.items())
    )


def _feeds_tiles(resize: ir.Node) -> bool:
    sums = [node for node in resize.successors() if is_operator(node, "Add")]
    return any(is_winograd_call(node) for total in sums for node in total.successors())
