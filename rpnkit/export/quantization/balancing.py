"""Scaling up the quiet channels between convolutions, which changes no result but lets them use more of INT8's steps.

A tensor has one scale, which its loudest channel sets. A channel may be multiplied by any positive gain in the
convolutions that write it, and divided by it in those that read it, if only ReLUs, sums and poolings lie between.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.export.quantization.layers import activated, only_picks_values, tensor_name
from rpnkit.spec import ModelSpec

# A channel is raised only part of the way, since it may be louder on other photos.
_STRENGTH = 0.5
_LARGEST_GAIN = 8


def balance_channels(model: ir.Model, spec: ModelSpec, ranges: Mapping[str, NDArray[Any]]) -> None:
    """Edit the weights in place. `ranges` has [2, channels] for what each convolution reads and writes."""
    between_steps = {name for step in spec.steps for name in step.outputs}
    for group in _groups(model.graph):
        names = [tensor_name(value) for value in group]
        if any(name in between_steps or name.rpartition("_")[0] in between_steps for name in names):
            continue
        writers = [node for value in group if (node := value.producer()) and not _passes_gain(node)]
        readers = [node for value in group for node in value.consumers() if not _passes_gain(node)]
        readers = [node for node in readers if node.op_type != "Shape"]
        if not readers or not all(map(_takes_gain, writers + readers)) or any(v.producer() is None for v in group):
            continue
        # A result that only a ReLU reads is never rounded.
        rounded = {tensor_name(activated(node)) for node in writers} | {tensor_name(node.inputs[0]) for node in readers}
        peaks = [np.abs(ranges[name]).max(axis=0) for name in sorted(rounded) if name in ranges]
        if len({len(peak) for peak in peaks}) != 1:  # a sum broadcasts one channel over all
            continue
        loudness = np.max([peak / max(peak.max(), 1e-30) for peak in peaks], axis=0)
        gains = np.minimum(np.maximum(loudness, 1e-30) ** -_STRENGTH, _LARGEST_GAIN).astype(np.float32)
        for node in writers:
            for parameter in node.inputs[1:]:
                _multiply(parameter, gains, axis=0)
        for node in readers:
            _multiply(node.inputs[1], 1 / gains, axis=1)


def _groups(graph: ir.Graph) -> Iterator[list[ir.Value]]:
    """The sets of tensors that must share their gains, starting from each convolution's result."""
    seen: set[ir.Value] = set()
    for conv in graph:
        if conv.op_type != "Conv" or conv.outputs[0] in seen:
            continue
        group = [conv.outputs[0]]
        for value in group:  # it grows as it is walked
            for node in filter(_passes_gain, [value.producer(), *value.consumers()]):
                assert node is not None
                maps = [*node.inputs[: 2 if node.op_type == "Add" else 1], node.outputs[0]]
                group += [other for other in dict.fromkeys(maps) if other is not None and other not in group]
        seen.update(group)
        yield group


def _passes_gain(node: ir.Node | None) -> bool:
    return node is not None and not node.domain and (node.op_type in ("Relu", "Add") or only_picks_values(node))


def _takes_gain(node: ir.Node) -> bool:
    """Whether it is a dense convolution whose weights and bias are stored, and its own."""
    if node.op_identifier() != ("", "Conv", "") or node.attributes.get_int("group", 1) != 1:
        return False
    return all(value.is_initializer() and len(value.uses()) == 1 for value in node.inputs[1:] if value is not None)


def _multiply(parameter: ir.Value | None, gains: NDArray[Any], axis: int) -> None:
    if parameter is not None and parameter.const_value is not None:
        array = parameter.const_value.numpy()
        parameter.const_value = ir.tensor(
            array * gains.reshape(-1, *[1] * (array.ndim - axis - 1)), name=parameter.name
        )
