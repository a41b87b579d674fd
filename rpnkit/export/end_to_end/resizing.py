"""Each framework's bilinear resize, from float32 photos [N, H, W, C] to planes [N, C, h, w].

ONNX's Resize reads at other coordinates than torch, and weighs otherwise than Pillow, by enough to change a
detection. So each axis in turn is transposed to the outside and resized by gathering whole rows, which is quick.
"""

import numpy as np
from onnx_ir import DataType
from PIL import Image

from rpnkit.export.end_to_end.sizes import Size
from rpnkit.export.end_to_end.tensors import Operand, Tensor

_ROWS_A_BLOCK = 8
_WEIGHT_BITS = 22  # Pillow's fixed point
_HALF_BASE = 1 << _WEIGHT_BITS // 2
_COORDINATE_UNIT = 1 << 39  # makes any float32 step between two sizes a whole number
_OPENCV_ONE = 2048.0  # its fixed point
_FRACTION_UNIT = 1 << 30  # finer than float32 wherever that changes one of OpenCV's weights


def float_bilinear(photos: Tensor, channels: int, old: Size, new: Size) -> Tensor:
    """torch's `interpolate`, with no antialiasing."""
    batch = photos.size(0)
    rows = _interpolate(photos.reshape(batch, old[0], -1), old[0], new[0])
    columns = _interpolate(_transposed(rows, batch, new[0]).reshape(batch, old[1], -1), old[1], new[1])
    return _transposed(columns, batch, new[1]).reshape(batch, channels, *new)


def pillow_bilinear(photos: Tensor, channels: int, old: Size, new: Size) -> Tensor:
    """Pillow's antialiased resize of bytes, bit for bit.

    It rounds after each axis, so their order matters. Here the order is a matter of shapes alone (C = 3):

        width first:   [H, W*3]   transpose  [W, 3*H]   [w, 3*H]   transpose  3 x [H, w]   3 x [h, w]
        height first:  [H, W*3]                         [h, W*3]   transpose  [W, 3*h]     [w, 3*h]    transpose
    """
    batch, (old_height, old_width), (height, width) = photos.size(0), old, new
    shrinkage = old_height - height
    goes_first = shrinkage > ((old_width - width) * 2).at_least(0)

    def by_order(if_height_first: Operand, if_width_first: Operand) -> Tensor:
        if _pillow_may_start_with_the_height():
            return goes_first.choose(if_height_first, if_width_first)
        return photos.builder.tensor(if_width_first)

    source, target = by_order(old_height, old_width), by_order(height, width)
    pixels = _transposed(photos, batch, by_order(1, old_height))
    pixels = _convolve(pixels.reshape(batch, source, -1), source, target)
    pixels = _transposed(pixels, batch, target)
    source, target = by_order(old_width, old_height), by_order(width, height)
    pixels = _convolve(pixels.reshape(batch * by_order(1, channels), source, -1), source, target)
    return _transposed(pixels, batch, by_order(width, 1)).reshape(batch, channels, *new)


def opencv_bilinear(photos: Tensor, channels: int, old: Size, new: Size) -> Tensor:
    """OpenCV's resize of bytes, bit for bit. It blends along the rows first, and drops bits after each axis."""
    op, batch, (height, width) = photos.builder, photos.size(0), new
    # 1. Take the two old rows of every new row: [N, W, C * 2 * h].
    above, below, down = _opencv_taps(old[0], height)
    rows = photos.reshape(batch, old[0], -1).take(op.join(above, below), axis=1)
    columns = _transposed(rows, batch, height * 2).reshape(batch, old[1], -1)
    # 2. Blend the columns, which is exact in float32, and drop 4 bits: [N, w * C, 2, h].
    left, right, across = _opencv_taps(old[1], width)
    across = (left < right).choose(across, 0.0)  # past the border there is one column
    left_weight, right_weight = (weight.unsqueeze(1) * (1 / 16) for weight in _opencv_weights(across))
    blended = columns.take(left, axis=1) * left_weight + columns.take(right, axis=1) * right_weight
    pairs = blended.to(DataType.INT32).reshape(batch, -1, 2, height)
    # 3. Weigh the two rows in int32, and drop 16 bits of each. That leaves quarters of a grey level.
    weights = op.join(*_opencv_weights(down)).to(DataType.INT32).reshape(2, height)
    quarters = (pairs * weights // op.tensor(1 << 16).to(DataType.INT32)).to(DataType.FLOAT)
    levels = ((quarters.take(0, axis=2) + quarters.take(1, axis=2)) * 0.25 + 0.5).floor()
    return _transposed(levels, batch, width).reshape(batch, channels, *new)


def _opencv_taps(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each new row, its two old ones and how far it lies between them. Its exact place is rounded to float32."""
    exact = ((old.builder.arange(new) * 2 + 1) * old - new) * _FRACTION_UNIT // (new * 2)
    position = exact.to(DataType.FLOAT) * (1 / _FRACTION_UNIT)
    index = position.floor().to(DataType.INT64)
    return index.at_least(0).at_most(old - 1), (index + 1).at_most(old - 1), position - position.floor()


def _opencv_weights(fraction: Tensor) -> tuple[Tensor, Tensor]:
    op = fraction.builder
    return op("Round", (op.tensor(1.0) - fraction) * _OPENCV_ONE), op("Round", fraction * _OPENCV_ONE)


def _pillow_may_start_with_the_height() -> bool:
    """Pillow 13 does, where the height shrinks by over twice as much as the width. The file follows this machine's."""
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 20), dtype=np.uint8))
    bilinear = Image.Resampling.BILINEAR
    return photo.resize((7, 31), bilinear) != photo.resize((7, 90), bilinear).resize((7, 31), bilinear)


def _transposed(pixels: Tensor, batch: Tensor, rows: Tensor) -> Tensor:
    """Each photo as a matrix of that many rows, transposed. With one row, no value moves."""
    return pixels.builder("Transpose", pixels.reshape(batch, rows, -1), perm=[0, 2, 1])


def _interpolate(rows: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """[B, old, C] to [B, new, C]. Row i is read at (i + 0.5) * step - 0.5, rounded to float32 once, as in torch."""
    step = old.to(DataType.FLOAT) / new.to(DataType.FLOAT)
    whole_step = (step * float(_COORDINATE_UNIT)).to(DataType.INT64)
    exact = (rows.builder.arange(new) * 2 + 1) * whole_step - _COORDINATE_UNIT
    position = (exact.to(DataType.FLOAT) * (0.5 / _COORDINATE_UNIT)).at_least(0.0)
    index = position.floor().to(DataType.INT64)
    before, after = rows.take(index, axis=1), rows.take((index + 1).at_most(old - 1), axis=1)
    return before + (after - before) * (position - position.floor()).unsqueeze(1)


def _convolve(rows: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """[B, old, C] to [B, new, C], both whole grey levels. Each block of new rows is a small matrix product."""
    op = rows.builder
    sources, weights = _triangle_weights(old, new)
    windows = rows.take(sources, axis=1)  # [B, blocks, window, C]
    # A weight times a byte has 30 bits. In two halves of 11 bits, the sums are exact in float32, and in TF32 too.
    high = (weights + _HALF_BASE // 2) // _HALF_BASE
    low = weights - high * _HALF_BASE
    levels, corrections = (op("MatMul", half.to(DataType.FLOAT) / float(_HALF_BASE), windows) for half in (high, low))
    rounded = (levels + corrections.floor() * (1 / _HALF_BASE) + 0.5).floor()
    return op("Slice", rounded.reshape(rows.size(0), -1, rows.size(2)), 0, new, 1)


def _triangle_weights(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """The old rows that each block reads [blocks, window], and their fixed-point weights [blocks, rows, window].

    Places are counted in units of 1 / (2 * new) of an old row, which makes them all whole numbers.
    """
    op = old.builder
    reach = old.at_least(new) * 2  # half the triangle's base: one row, old or new, whichever is larger
    blocks = (new + (_ROWS_A_BLOCK - 1)) // _ROWS_A_BLOCK
    first_rows = op.arange(blocks).unsqueeze(1) * _ROWS_A_BLOCK
    new_rows = (first_rows + list(range(_ROWS_A_BLOCK))).at_most(new - 1)  # the last block repeats its last row

    window = ((old * (_ROWS_A_BLOCK - 1) + reach) // new + 2).at_most(old)
    starts = ((first_rows * 2 + 1) * old - reach + new).at_least(0) // (new * 2)
    sources = starts.at_most(old - window) + op.arange(window)

    distances = op("Abs", ((sources * 2 + 1) * new).unsqueeze(1) - ((new_rows * 2 + 1) * old).unsqueeze(2))
    heights = (reach - distances).at_least(0)
    totals = op("ReduceSum", heights, 2, keepdims=1)
    return sources, (heights * (2 << _WEIGHT_BITS) + totals) // (totals * 2)
