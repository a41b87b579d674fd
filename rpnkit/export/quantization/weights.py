"""Rounding a layer's weights so that its outputs change least."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpnkit.export.quantization.calibration import Observations
from rpnkit.export.quantization.grids import SMALLEST_RANGE, grid_for
from rpnkit.export.quantization.layers import Layer, stored_bias, tensor_name

# On each side of zero: ONNX Runtime's `reduce_range`. With 127, a CPU that has no VNNI saturates its 16-bit sums.
_STEPS = 64
_LARGEST_BIAS = 2**30  # in steps, so that the int32 sums that start from it do not overflow
_DAMPING = 0.01  # of the inputs' mean square: it keeps the rounding from fitting the calibration photos too well
_COLUMNS_AT_ONCE = 64


class Weights(NamedTuple):
    integers: NDArray[np.int8]  # in the shape of the layer's own
    scales: NDArray[np.float32]  # for each filter


def round_weights(layer: Layer, observed: Observations) -> Weights:
    """Each filter in 7 bits, with a scale of its own."""
    filters = np.moveaxis(layer.weights, layer.filter_axis, 0)
    rows = filters.reshape(len(filters), -1)
    scales = np.maximum(np.abs(rows).max(axis=1) / _STEPS, _least_scales(layer, observed)).astype(np.float32)
    steps = rows / scales[:, None]
    if statistics := observed.patches.get(layer):
        for index, block in enumerate(statistics.blocks):
            steps[:, block] = _round_with_feedback(steps[:, block], statistics.second_moments(index))
    integers = np.rint(steps).astype(np.int8).reshape(filters.shape)
    return Weights(np.ascontiguousarray(np.moveaxis(integers, 0, layer.filter_axis)), scales)


def _round_with_feedback(steps: NDArray[Any], moments: NDArray[np.float64]) -> NDArray[np.float32]:
    """Round one column at a time, and let the later ones make up for its error (GPTQ, Frantar et al., 2022).

    Neighbouring pixels and channels are much alike, so most of the error cancels.
    """
    order = np.argsort(-np.diag(moments), kind="stable")  # the loudest inputs first, while many can still help
    moments = moments[np.ix_(order, order)]
    moments += np.eye(len(moments)) * (_DAMPING * np.diag(moments).mean() + SMALLEST_RANGE**2)
    # moments = shares @ diagonal @ shares.T, with `shares` upper triangular: column j takes shares[i, j] of i's error.
    factor = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    shares = np.ascontiguousarray((factor / np.diag(factor)).T, np.float32)

    exact = np.ascontiguousarray(steps.T[order], np.float32)
    rounded, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, len(exact), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(exact))
        wanted = exact[start:end] + shares[start:end, :start] @ errors[:start]
        for column in range(start, end):
            value = wanted[column - start] + shares[column, start:column] @ errors[start:column]
            rounded[column] = np.rint(value).clip(-_STEPS, _STEPS)
            errors[column] = exact[column] - rounded[column]
    return rounded[np.argsort(order)].T


def _least_scales(layer: Layer, observed: Observations) -> NDArray[np.float32]:
    """A norm can leave a filter with almost no weights but a real bias, which is counted in the weights' steps."""
    scales = np.full(1, SMALLEST_RANGE / _STEPS, np.float32)
    for node in layer.nodes:
        input_step = grid_for(tensor_name(node.inputs[0]), observed, symmetric=False).scale
        scales = np.maximum(scales, np.abs(stored_bias(node)) / input_step / _LARGEST_BIAS)
    return scales
