"""What the float32 model does on the calibration photos."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.export.quantization.layers import WEIGHTED_OPERATORS, Layer, tensor_name
from rpnkit.export.quantization.patches import PatchStatistics, all_patches, sample
from rpnkit.export.quantization.photos import Photo, network_inputs
from rpnkit.runtime.backends.onnx_runner import check_available
from rpnkit.runtime.cores import cores
from rpnkit.spec import ModelSpec

Arrays = dict[str, NDArray[Any]]

_PATCHES = 16_384  # that are sampled for each layer, over all the photos


class Found(NamedTuple):
    """One photo's objects, in the network's pixels."""

    boxes: NDArray[Any]
    scores: NDArray[Any]
    labels: NDArray[Any]

    @classmethod
    def of(cls, outputs: Arrays) -> "Found":
        count = outputs["counts"][0]
        labels = outputs["labels"][0, :count] if "labels" in outputs else np.zeros(count, np.int32)
        return cls(outputs["boxes"][0, :count], outputs["scores"][0, :count], labels)


@dataclass(frozen=True)
class Observations:
    found: list[Found]  # for each photo
    ranges: Arrays  # [2, 1] for each tensor that may be rounded
    patches: dict[Layer, PatchStatistics]  # but for grouped convolutions, whose filters read different channels
    multiplications: dict[Layer, int]


def observe(model: ir.Model, spec: ModelSpec, layers: Sequence[Layer], photos: Sequence[Photo]) -> Observations:
    """Run the float32 `model` on `photos`."""
    patches = {
        layer: PatchStatistics(layer.weights.size // layer.weights.shape[layer.filter_axis])
        for layer in layers
        if layer.nodes[0].attributes.get_int("group", 1) == 1
    }
    found, multiplications, random = [], dict.fromkeys(layers, 0), np.random.default_rng(0)
    for tensors in run(_giving_inputs_of(layers, model), network_inputs(spec, photos)):
        _check_finite(tensors)
        found.append(Found.of(tensors))
        for layer in layers:
            for node in layer.nodes:
                read = all_patches(node, tensors[tensor_name(node.inputs[0])], layer.weights.shape[2:])
                multiplications[layer] += math.prod(read.shape[:3]) * layer.weights.size
                if layer in patches:
                    patches[layer].add(sample(read, _PATCHES // len(photos) // len(layer.nodes) + 1, random))
    ranges = _ranges(model, network_inputs(spec, photos), [*WEIGHTED_OPERATORS, "Add", "Relu"], per_channel=False)
    return Observations(found, ranges, patches, multiplications)


def channel_ranges(model: ir.Model, spec: ModelSpec, photos: Sequence[Photo]) -> Arrays:
    """The range of each channel, [2, channels], in what the convolutions read and write."""
    return _ranges(model, network_inputs(spec, photos), ["Conv"], per_channel=True)


def run(model: ir.Model, inputs: Iterable[Arrays]) -> Iterator[Arrays]:
    """Every input and output of `model` for each of `inputs`, from ONNX Runtime on the CPU."""
    onnxruntime = check_available(None)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern, options.log_severity_level = cores(), False, 4
    content = ir.to_proto(model).SerializeToString()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    for feeds in inputs:
        yield feeds | dict(zip(names, session.run(names, feeds), strict=True))


class _Reader:
    """Inputs as `onnxruntime.quantization` asks for them."""

    def __init__(self, inputs: Iterator[Arrays]) -> None:
        self._inputs = inputs

    def get_next(self) -> Arrays | None:
        return next(self._inputs, None)


def _ranges(model: ir.Model, inputs: Iterator[Arrays], operators: Sequence[str], *, per_channel: bool) -> Arrays:
    """The least and the greatest values, [2, channels or 1], that those operators read and write."""
    from onnxruntime.quantization import create_calibrator

    with tempfile.TemporaryDirectory(prefix="rpnkit-") as folder:
        path, probed = Path(folder, "model.onnx"), Path(folder, "probed.onnx")
        ir.save(model, path)
        calibrator = create_calibrator(path, operators, str(probed), extra_options={"per_channel": per_channel})
        calibrator.collect_data(_Reader(inputs))
    return {name: np.reshape(data.range_value, (2, -1)) for name, data in calibrator.compute_data().items()}


def _check_finite(tensors: Arrays) -> None:
    for name, values in tensors.items():
        if not np.isfinite(values).all():
            raise InputError(
                f"On the calibration photos the tensor {name} holds NaN or Inf, so it has no range for INT8. "
                "Check the model's weights."
            )


def _giving_inputs_of(layers: Sequence[Layer], model: ir.Model) -> ir.Model:
    """A copy of `model` whose outputs include what those layers read."""
    model = model.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    for layer in layers:
        for node in layer.nodes:
            value = values[tensor_name(node.inputs[0])]
            if not value.is_graph_input() and not value.is_graph_output():
                model.graph.outputs.append(value)
    return model
