"""The two bodies of a rewritten convolution: Winograd's for a CPU, and the plain operator for every GPU.

Both take (x [N, C, H, W], weights [K, C, 3, 3], bias [K], kernel_transform) and give [N, K, H, W]. The file holds
the weights once: ONNX Runtime transforms them as it loads, and once only for all the calls that share them.
The CPU's body works channels-last, and ONNX Runtime cancels its Transposes against those of its neighbours.
"""

from dataclasses import dataclass
from string import Template
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.export.cpu_rewrites import add_bodies
from rpnkit.export.winograd.transforms import transforms

# Tiles go through in rounds, which bounds the memory at any image size and batch. With 256 channels, 120 tiles
# a round took 8% longer, and 500 or 1,000 no less.
_TILES_PER_ROUND = 300
# A round's patches are fetched and transformed in groups that stay in the cache, which saves 6%.
_TILES_PER_GROUP = 6
# With fewer tiles, reading the larger transformed weights costs more than the saved arithmetic.
_FEWEST_TILES = 20

_PLAIN = "Conv <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"

_WINOGRAD = """
zero = Constant <value_int = 0> ()
one = Constant <value_int = 1> ()
two = Constant <value_int = 2> ()
tile = Constant <value_int = $tile> ()

# 1. Transform the weights, to [taps, C, K].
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
    then_branch = tiled () => (float[?, ?, ?, $outputs] untiled) { $tiled },
    else_branch = direct () => (float[?, ?, ?, $outputs] direct_result) {
        planes = Transpose <perm = [0, 3, 1, 2]> (pixels)
        convolved = $plain (planes, weights, bias)
        activated = $activation (convolved)
        direct_hidden = Transpose <perm = [0, 2, 3, 1]> (activated)
        direct_result = $predict_direct
    }
>
"""

_TILED = """
axis_0 = Constant <value_ints = [0]> ()
axis_1 = Constant <value_ints = [1]> ()
axes_1_2 = Constant <value_ints = [1, 2]> ()
batch = Gather (shape, zero)

# 3. Share the tiles out to rounds of equal size, in whole groups. The last tile fills up the last round.
most = Constant <value_int = $tiles_per_round> ()
group_size = Constant <value_int = $tiles_per_group> ()
tiles = Mul (batch, per_image)
last = Sub (tiles, one)
full_rounds = Div (last, most)
rounds = Add (full_rounds, one)
size_less_one = Div (last, rounds)
full_groups = Div (size_less_one, group_size)
groups = Add (full_groups, one)
size = Mul (groups, group_size)
capacity = Mul (rounds, size)
wanted = Range (zero, capacity, one)
flat_numbers = Min (wanted, last)
rounds_list = Unsqueeze (rounds, axis_0)
within_round = Constant <value_ints = [-1, $tiles_per_group, 1, 1]> ()
by_round = Concat <axis = 0> (rounds_list, within_round)
numbers = Reshape (flat_numbers, by_round)

# 4. Find each patch's pixels [rounds, groups, tiles, n, n] in the table, and which of them are inside the image.
table = Flatten <axis = 3> (pixels)
image = Div (numbers, per_image)
in_image = Mod (numbers, per_image)
tile_row = Div (in_image, across)
tile_column = Mod (in_image, across)
top = Mul (tile_row, tile)
left = Mul (tile_column, tile)
steps_down = Constant <value = int64[$side, 1] {$steps}> ()
steps_across = Constant <value = int64[$side] {$steps}> ()
rows = Add (top, steps_down)
columns = Add (left, steps_across)
last_row = Sub (height, one)
last_column = Sub (width, one)
nearest_rows = Clip (rows, zero, last_row)
nearest_columns = Clip (columns, zero, last_column)
image_top = Mul (image, height)
table_rows = Add (image_top, nearest_rows)
row_starts = Mul (table_rows, width)
square_positions = Add (row_starts, nearest_columns)
row_inside = Equal (rows, nearest_rows)
column_inside = Equal (columns, nearest_columns)
square_inside = And (row_inside, column_inside)
square_masks = Cast <to = 1> (square_inside)
positions_shape = Constant <value_ints = [0, 0, 0, $patch]> ()
masks_shape = Constant <value_ints = [0, 0, 0, 1, $patch]> ()
patch_positions = Reshape (square_positions, positions_shape)
patch_masks = Reshape (square_masks, masks_shape)

# 5. Convolve, to [rounds, m * m * size, K]. A Scan writes each result in its place, where a Loop would copy it.
stacked = Scan (patch_positions, patch_masks) <
    num_scan_inputs = 2,
    body = one_round (int64[?, ?, ?] round_positions, float[?, ?, ?, ?] round_masks) => (float[?, $outputs] finished) {
        by_group = Scan (round_positions, round_masks) <
            num_scan_inputs = 2,
            body = one_group (int64[?, ?] group_positions, float[?, ?, ?] masks) => (float[?, ?, ?] group_spectra) {
                patches = Gather (table, group_positions)
                # Giving the pixels outside the image no weight saves a padded copy of it.
                input_transform = Constant <value = float[$taps, $patch] {$input_transform}> ()
                masked_transforms = Mul (input_transform, masks)
                group_spectra = MatMul (masked_transforms, patches)
            }
        >
        by_tile_shape = Constant <value_ints = [-1, $taps, $channels]> ()
        by_tile = Reshape (by_group, by_tile_shape)
        spectra = Transpose <perm = [1, 0, 2]> (by_tile)
        products = MatMul (spectra, factors)
        flat_products = Flatten <axis = 1> (products)
        output_transform = Constant <value = float[$cells, $taps] {$output_transform}> ()
        flat_outputs = MatMul (output_transform, flat_products)
        outputs_shape = Constant <value_ints = [-1, $filters]> ()
        outputs = Reshape (flat_outputs, outputs_shape)
        biased = Add (outputs, bias)
        round_hidden = $activation (biased)
        finished = $predict_round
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

_TO_PLANES = "y = Transpose <perm = [0, 3, 1, 2]> (result)"

# An RPN head's two 1x1 convolutions are one product in each round, so that its wide hidden map is never stored.
_PREDICTOR_INPUTS = ", weights_y, bias_y, weights_z, bias_z"
_JOIN_PREDICTORS = """
predictor_weights = Concat <axis = 0> (weights_y, weights_z)
predictor_matrix = Flatten <axis = 1> (predictor_weights)
predictors = Transpose (predictor_matrix)
"""
_SPLIT_PREDICTIONS = """
predictions = Transpose <perm = [0, 3, 1, 2]> (result)
widths = Constant <value_ints = [$widths]> ()
unbiased_y, unbiased_z = Split <axis = 1> (predictions, widths)
plane_axes = Constant <value_ints = [1, 2]> ()
plane_bias_y = Unsqueeze (bias_y, plane_axes)
plane_bias_z = Unsqueeze (bias_z, plane_axes)
y = Add (unbiased_y, plane_bias_y)
z = Add (unbiased_z, plane_bias_z)
"""
_PLAIN_PREDICTORS = """
y = Conv <kernel_shape = [1, 1]> (hidden, weights_y, bias_y)
z = Conv <kernel_shape = [1, 1]> (hidden, weights_z, bias_z)
"""


@dataclass(frozen=True)
class Convolution:
    """What the calls that share one function have in common."""

    channels: int
    filters: int
    tile: int  # the side of a tile of outputs
    relu: bool  # the function includes the ReLU that follows, which it applies while a round is in cache
    in_head: bool  # its maps are small but many, so it is always tiled
    # The filters of two 1x1 convolutions that it includes too. It then takes their weights and biases, and gives
    # their two results in place of its own.
    predictors: tuple[int, ...] = ()

    def define(self, model: ir.Model, name: str) -> None:
        """Give `model` the CPU's body, called `name`, and the GPUs'."""
        inputs = "x, weights, bias, kernel_transform"
        if self.predictors:
            cpu = self._filled(_JOIN_PREDICTORS + _WINOGRAD + _SPLIT_PREDICTIONS)
            gpu = self._plain("hidden") + _PLAIN_PREDICTORS
            add_bodies(model, name, inputs + _PREDICTOR_INPUTS, "y, z", cpu=cpu, gpu=gpu)
        else:
            add_bodies(model, name, inputs, "y", cpu=self._filled(_WINOGRAD + _TO_PLANES), gpu=self._plain("y"))

    def _plain(self, result: str) -> str:
        if self.relu:
            return f"convolved = {_PLAIN} (x, weights, bias) {result} = Relu (convolved)"
        return f"{result} = {_PLAIN} (x, weights, bias)"

    def _filled(self, body: str) -> str:
        side, matrices = self.tile + 2, transforms(self.tile)
        predict = "MatMul ({}, predictors)" if self.predictors else "Identity ({})"
        settings = {
            "plain": _PLAIN,
            "activation": "Relu" if self.relu else "Identity",
            "predict_direct": predict.format("direct_hidden"),
            "predict_round": predict.format("round_hidden"),
            "widths": ", ".join(map(str, self.predictors)),
            "channels": self.channels,
            "filters": self.filters,
            "outputs": sum(self.predictors) or self.filters,
            "tile": self.tile,
            "cells": self.tile**2,
            "side": side,
            "patch": side**2,
            "taps": len(matrices.inputs),
            "steps": ", ".join(str(step) for step in range(-1, side - 1)),
            "input_transform": _literal(matrices.inputs),
            "output_transform": _literal(matrices.outputs),
            "tiles_per_round": _TILES_PER_ROUND,
            "tiles_per_group": _TILES_PER_GROUP,
            "fewest_tiles": 0 if self.in_head else _FEWEST_TILES,
        }
        return Template(body).substitute(settings, tiled=Template(_TILED).substitute(settings))


def _literal(matrix: NDArray[Any]) -> str:
    return ", ".join(f"{value:.9e}" for value in matrix.flat)
