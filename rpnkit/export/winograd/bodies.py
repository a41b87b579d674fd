"""The two bodies of a rewritten convolution: Winograd's for a CPU, and the plain operator for every GPU.

Both take (x [N, C, H, W], weights [K, C, 3, 3], bias [K], kernel_transform) and give [N, K, H, W]. The file holds
the weights once: ONNX Runtime transforms them as it loads, and once only for all the calls that share them.
The CPU's body works channels-last, and ONNX Runtime cancels its Transposes against those of its neighbours.
"""

from dataclasses import dataclass
from string import Template
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.export.tracing import OPSET
from rpnkit.export.winograd.transforms import transforms
from rpnkit.spec import DOMAIN

# Tiles go through in rounds, which bounds the memory at any image size and batch. With 256 channels, 240 tiles
# a round took 161 ms, 60 took 185 ms, and all 1,904 at once 170 ms.
_TILES_PER_ROUND = 256
# With fewer tiles, reading the larger transformed weights costs more than the saved arithmetic.
_FEWEST_TILES = 20

_FUNCTION = """
<domain: "$domain", opset_import: ["" : $opset]>
$name ($inputs) => (y) { $body }
"""

_PLAIN = """
convolved = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x, weights, bias)
y = $activation (convolved)
"""

_WINOGRAD = """
zero = Constant <value_int = 0> ()
one = Constant <value_int = 1> ()
two = Constant <value_int = 2> ()
tile = Constant <value_int = $tile> ()

# 1. Transform the weights, to [n * n, C, K].
by_tap = Transpose <perm = [2, 3, 1, 0]> (weights)
flat_kernels = Flatten <axis = 2> (by_tap)
flat_factors = MatMul (kernel_transform, flat_kernels)
factors_shape = Constant <value_ints = [$taps, $channels, $filters]> ()
factors = Reshape (flat_factors, factors_shape)

# 2. Count the tiles that cover one image.
pixels = Transpose <perm = [0, 2, 3, 1]> (x)
shape = Shape (pixels)
height = Gather (shape, one)
width = Gather (shape, two)
spare = Sub (tile, one)
rounded_height = Add (height, spare)
rounded_width = Add (width, spare)
down = Div (rounded_height, tile)
across = Div (rounded_width, tile)
per_image = Mul (down, across)

# The batch has no say in this choice, so that an image's result does not depend on the others.
fewest = Constant <value_int = $fewest_tiles> ()
pays = GreaterOrEqual (per_image, fewest)
result = If (pays) <
    then_branch = tiled () => (float[?, ?, ?, $filters] untiled) { $tiled },
    else_branch = direct () => (float[?, ?, ?, $filters] direct_result) {
        planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
        convolved = Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (planes, weights, bias)
        activated = $activation (convolved)
        direct_result = Transpose <perm = [0, 2, 3, 1]> (activated)
    }
>
y = Transpose <perm = [0, 3, 1, 2]> (result)
"""

_TILED = """
axis_1 = Constant <value_ints = [1]> ()
axes_1_2 = Constant <value_ints = [1, 2]> ()
batch = Gather (shape, zero)

# 3. Pad with zeros to whole tiles and a border of one. Each row of the table is a pixel.
covered_height = Mul (down, tile)
covered_width = Mul (across, tile)
extra_rows = Sub (covered_height, height)
extra_columns = Sub (covered_width, width)
at_bottom = Constant <value_ints = [0, 0, 0, 0, 0, 1, 0, 0]> ()
at_right = Constant <value_ints = [0, 0, 0, 0, 0, 0, 1, 0]> ()
border = Constant <value_ints = [0, 1, 1, 0, 0, 1, 1, 0]> ()
bottom_pads = Mul (at_bottom, extra_rows)
right_pads = Mul (at_right, extra_columns)
extra_pads = Add (bottom_pads, right_pads)
pads = Add (border, extra_pads)
padded = Pad (pixels, pads)
table = Flatten <axis = 3> (padded)

# 4. Find the table's row for each tile's first pixel [tiles], and how far from it each tap is [n * n, 1].
stride = Add (covered_width, two)
tiles = Mul (batch, per_image)
numbers = Range (zero, tiles, one)
image = Div (numbers, per_image)
tile_row = Div (numbers, across)
tile_column = Mod (numbers, across)
rows_above = Mul (tile_row, tile)
borders_above = Mul (image, two)
top = Add (rows_above, borders_above)
row_start = Mul (top, stride)
left = Mul (tile_column, tile)
corners = Add (row_start, left)
tap_rows = Constant <value = int64[$taps, 1] {$tap_rows}> ()
tap_columns = Constant <value = int64[$taps, 1] {$tap_columns}> ()
tap_starts = Mul (tap_rows, stride)
tap_offsets = Add (tap_starts, tap_columns)

# 5. Convolve them in rounds of equal size, to [rounds, m * m * size, K]. The last tile fills up the last round.
most = Constant <value_int = $tiles_per_round> ()
last = Sub (tiles, one)
full_rounds = Div (last, most)
rounds = Add (full_rounds, one)
size_less_one = Div (last, rounds)
size = Add (size_less_one, one)
slots = Range (zero, size, one)
always = Constant <value = bool {1}> ()
stacked = Loop (rounds, always) <
    body = one_round (int64 round, bool going) => (bool again, float[?, $filters] finished) {
        again = Identity (going)
        first = Mul (round, size)
        wanted = Add (first, slots)
        members = Min (wanted, last)
        member_corners = Gather (corners, members)
        tap_positions = Add (tap_offsets, member_corners)
        patches = Gather (table, tap_positions)
        flat_patches = Flatten <axis = 1> (patches)
        input_transform = Constant <value = float[$taps, $taps] {$input_transform}> ()
        flat_spectra = MatMul (input_transform, flat_patches)
        spectra_shape = Constant <value_ints = [$taps, -1, $channels]> ()
        spectra = Reshape (flat_spectra, spectra_shape)
        products = MatMul (spectra, factors)
        flat_products = Flatten <axis = 1> (products)
        output_transform = Constant <value = float[$cells, $taps] {$output_transform}> ()
        flat_outputs = MatMul (output_transform, flat_products)
        outputs_shape = Constant <value_ints = [-1, $filters]> ()
        outputs = Reshape (flat_outputs, outputs_shape)
        biased = Add (outputs, bias)
        finished = $activation (biased)
    }
>

# 6. Fetch each output pixel [N, H, W] from its round, its cell of the tile, and its tile's slot.
images = Range (zero, batch, one)
ys = Range (zero, height, one)
xs = Range (zero, width, one)
image_grid = Unsqueeze (images, axes_1_2)
y_grid = Unsqueeze (ys, axis_1)
image_tiles = Mul (image_grid, per_image)
y_tile = Div (y_grid, tile)
x_tile = Div (xs, tile)
tiles_above = Mul (y_tile, across)
tiles_before_row = Add (image_tiles, tiles_above)
owner = Add (tiles_before_row, x_tile)
y_cell = Mod (y_grid, tile)
x_cell = Mod (xs, tile)
cells_above = Mul (y_cell, tile)
cell = Add (cells_above, x_cell)
slot = Mod (owner, size)
tiles_before_round = Sub (owner, slot)
cells = Mul (tile, tile)
round_start = Mul (tiles_before_round, cells)
cell_start = Mul (cell, size)
start = Add (round_start, cell_start)
positions = Add (start, slot)
all_outputs = Flatten <axis = 2> (stacked)
untiled = Gather (all_outputs, positions)
"""

# A 1x1 convolution that reads a tiled one's result where it lies. It takes (x, weights [K, C, 1, 1], bias).
_POINTWISE = """
pixels = Transpose <perm = [0, 2, 3, 1]> (x)
matrix = Flatten <axis = 1> (weights)
factors = Transpose (matrix)
products = MatMul (pixels, factors)
biased = Add (products, bias)
y = Transpose <perm = [0, 3, 1, 2]> (biased)
"""
_PLAIN_POINTWISE = "y = Conv <kernel_shape = [1, 1]> (x, weights, bias)"


@dataclass(frozen=True)
class Convolution:
    """What the calls that share one function have in common."""

    channels: int
    filters: int
    tile: int  # the side of a tile of outputs
    relu: bool  # the function includes the ReLU that follows, which it applies while a round is in cache
    in_head: bool  # its maps are small but many, so it is always tiled

    def functions(self, name: str) -> list[ir.Function]:
        """The CPU's body, called `name`, and the GPUs'."""
        side, matrices = self.tile + 2, transforms(self.tile)
        settings = {
            "inputs": "x, weights, bias, kernel_transform",
            "activation": "Relu" if self.relu else "Identity",
            "channels": self.channels,
            "filters": self.filters,
            "tile": self.tile,
            "cells": self.tile**2,
            "taps": side**2,
            "tap_rows": ", ".join(str(tap // side) for tap in range(side**2)),
            "tap_columns": ", ".join(str(tap % side) for tap in range(side**2)),
            "input_transform": _literal(matrices.inputs),
            "output_transform": _literal(matrices.outputs),
            "tiles_per_round": _TILES_PER_ROUND,
            "fewest_tiles": 0 if self.in_head else _FEWEST_TILES,
        }
        settings["tiled"] = Template(_TILED).substitute(settings)
        return [_parse(name, _WINOGRAD, settings), _parse(f"{name}_gpu", _PLAIN, settings)]


def pointwise_functions(name: str) -> list[ir.Function]:
    """The CPU's body of a channels-last 1x1 convolution, called `name`, and the GPUs'."""
    settings = {"inputs": "x, weights, bias"}
    return [_parse(name, _POINTWISE, settings), _parse(f"{name}_gpu", _PLAIN_POINTWISE, settings)]


def _parse(name: str, body: str, settings: dict[str, Any]) -> ir.Function:
    body = Template(body).substitute(settings)
    text = Template(_FUNCTION).substitute(settings, domain=DOMAIN, opset=OPSET, name=name, body=body)
    function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
    for node in list(function):
        if node.op_type == "Identity":  # a convolution with no ReLU is then just that on a GPU
            assert node.inputs[0] is not None
            node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)
            function.remove(node, safe=True)
    return function


def _literal(matrix: NDArray[Any]) -> str:
    return ", ".join(f"{value:.9e}" for value in matrix.flat)
