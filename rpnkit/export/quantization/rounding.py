"""Placing the QuantizeLinear and DequantizeLinear nodes for a chosen set of layers.

`quantize_static` would place them too, but it renames the tensors between the steps, rounds what float layers read,
and writes one form, where a CPU and TensorRT need two. Here the nodes take their scales, zero points and biases from
one function, which has a body for each. The weights are stored once.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rpnkit.export.quantization.calibration import Observations
from rpnkit.export.quantization.grids import grid_for
from rpnkit.export.quantization.layers import (
    WEIGHTED_OPERATORS,
    Layer,
    activated,
    only_picks_values,
    stored_bias,
    tensor_name,
)
from rpnkit.export.quantization.weights import Weights
from rpnkit.export.tracing import OPSET
from rpnkit.spec import DOMAIN

PARAMETERS = "Int8Parameters"  # the function's name


def with_int8_layers(model: ir.Model, layers: Mapping[Layer, Weights], observed: Observations) -> ir.Model:
    """A copy of the float32 `model` with `layers` in INT8. Every tensor keeps its name, and is still float32."""
    model = model.clone()
    if layers:
        _Rounding(model, layers, observed).apply()
        RemoveUnusedNodesPass()(model)
    return model


class _Parameters:
    """The function that gives each constant that differs between a CPU and a GPU."""

    def __init__(self) -> None:
        self.cpu, self.gpu = (ir.Graph([], [], nodes=[], opset_imports={"": OPSET}) for _ in range(2))
        self.results: list[ir.Value] = []

    def add(self, name: str, on_cpu: ir.Value, on_gpu: ir.Value) -> ir.Value:
        self.cpu.outputs.append(on_cpu)
        self.gpu.outputs.append(on_gpu)
        self.results.append(ir.val(name))
        return self.results[-1]

    def attach(self, model: ir.Model) -> None:
        for name, body in ((PARAMETERS, self.cpu), (f"{PARAMETERS}_gpu", self.gpu)):
            function = ir.Function(DOMAIN, name, graph=body, attributes=[])
            model.functions[function.identifier()] = function
        model.graph.insert_before(model.graph[0], ir.node(PARAMETERS, [], domain=DOMAIN, outputs=self.results))


class _Rounding:
    """One walk over the graph, in the order that it runs."""

    def __init__(self, model: ir.Model, layers: Mapping[Layer, Weights], observed: Observations) -> None:
        self.model, self.graph, self.layers, self.observed = model, model.graph, layers, observed
        self.layer_of = {node.outputs[0].name: layer for layer in layers for node in layer.nodes}
        self.parameters = _Parameters()
        self.grid_names: dict[ir.Value, str] = {}  # for each tensor that is on a grid, whose range made that grid
        self.grids: dict[str, list[ir.Value]] = {}
        self.rounded_copies: dict[ir.Value, ir.Value] = {}
        self.weights: dict[Layer, ir.Value] = {}

    def apply(self) -> None:
        for node in [node for node in self.graph if not node.domain]:
            reads_grid = [value in self.grid_names for value in node.inputs]
            if layer := self.layer_of.get(node.outputs[0].name):
                self._round_layer(node, layer)
            elif node.op_type == "Add" and all(reads_grid):
                self._round_result(activated(node))
            elif only_picks_values(node) and reads_grid[0]:
                self._round_result(node.outputs[0], self.grid_names[_input(node)])
            elif node.op_type in (*WEIGHTED_OPERATORS, "ConvTranspose") and reads_grid[0]:
                self._keep_in_float(node)
        self.parameters.attach(self.model)

    def _round_layer(self, node: ir.Node, layer: Layer) -> None:
        features = _input(node)
        rounded = self._rounded(features, before=node)
        if node.op_type != "MatMul":
            bias = np.broadcast_to(stored_bias(node), self.layers[layer].scales.shape).copy()
            node.resize_inputs(3)
            node.replace_input_with(2, self._bias(node, bias, self.grid_names[rounded], self.layers[layer].scales))
        node.replace_input_with(0, rounded)
        node.replace_input_with(1, self._dequantized_weights(layer, before=node))
        # An integer convolution must give integers. A matrix product may give floats, as the last one of a head does.
        result = activated(node)
        if node.op_type == "Conv" or any(reader.outputs[0].name in self.layer_of for reader in result.consumers()):
            self._round_result(result)

    def _rounded(self, value: ir.Value, before: ir.Node) -> ir.Value:
        """`value` on a grid. If it is not on one yet, its other readers keep it exact."""
        if value in self.grid_names:
            return value
        if value not in self.rounded_copies:
            copy = self.rounded_copies[value] = ir.val(f"{value.name}_rounded", value.dtype, value.shape)
            self.graph.insert_before(before, self._round_trip(value, copy, tensor_name(value)))
        return self.rounded_copies[value]

    def _round_result(self, value: ir.Value, grid_name: str | None = None) -> None:
        """Put `value` on a grid for all its readers: that of its own range, unless another is named."""
        name, producer = tensor_name(value), value.producer()
        assert producer is not None
        rounded = ir.val(name, value.dtype, value.shape)
        value.replace_all_uses_with(rounded, replace_graph_outputs=True)
        value.name = f"{name}_exact"
        self.graph.insert_after(producer, self._round_trip(value, rounded, grid_name or name))

    def _round_trip(self, value: ir.Value, rounded: ir.Value, grid_name: str) -> list[ir.Node]:
        if grid_name not in self.grids:
            on_cpu, on_gpu = (grid_for(grid_name, self.observed, symmetric=symmetric) for symmetric in (False, True))
            self.grids[grid_name] = [
                self.parameters.add(
                    f"{grid_name}_{part}", _constant(self.parameters.cpu, cpu), _constant(self.parameters.gpu, gpu)
                )
                for part, cpu, gpu in zip(on_cpu._fields, on_cpu, on_gpu, strict=True)
            ]
        self.grid_names[rounded] = grid_name
        integers = ir.val(f"{rounded.name}_integers")  # of no stated type: uint8 on a CPU, and int8 on a GPU
        return [
            ir.node("QuantizeLinear", [value, *self.grids[grid_name]], outputs=[integers]),
            ir.node("DequantizeLinear", [integers, *self.grids[grid_name]], outputs=[rounded]),
        ]

    def _dequantized_weights(self, layer: Layer, before: ir.Node) -> ir.Value:
        if layer not in self.weights:
            integers, scales = self.layers[layer]
            zeros = np.zeros(len(scales), np.int8)
            parts: dict[str, np.ndarray] = {"integers": integers, "scale": scales, "zero_point": zeros}
            stored = [
                ir.val(f"{layer.weights_name}_{part}", const_value=ir.tensor(array)) for part, array in parts.items()
            ]
            for value in stored:
                self.graph.register_initializer(value)
            self.weights[layer] = ir.val(f"{layer.weights_name}_rounded", ir.DataType.FLOAT, integers.shape)
            node = ir.node("DequantizeLinear", stored, {"axis": layer.filter_axis}, outputs=[self.weights[layer]])
            self.graph.insert_before(before, node)
        return self.weights[layer]

    def _bias(self, node: ir.Node, bias: NDArray[Any], input_grid: str, weight_scales: NDArray[Any]) -> ir.Value:
        """ONNX Runtime wants it as int32, in the steps of the products. TensorRT wants float32."""
        cpu = self.parameters.cpu
        scales = weight_scales * grid_for(input_grid, self.observed, symmetric=False).scale
        integers = np.rint(bias.astype(np.float64) / scales).astype(np.int32)
        on_cpu = ir.node("DequantizeLinear", [_constant(cpu, integers), _constant(cpu, scales)], {"axis": 0})
        cpu.append(on_cpu)
        return self.parameters.add(
            f"{node.outputs[0].name}_bias", on_cpu.outputs[0], _constant(self.parameters.gpu, bias)
        )

    def _keep_in_float(self, node: ir.Node) -> None:
        """ONNX Runtime rounds the weights of any layer that stands between a DequantizeLinear and a QuantizeLinear.

        It would use all 8 bits and one scale. A Sum of one tensor is a copy that it does not look through.
        """
        features = _input(node)
        copy = ir.val(f"{node.outputs[0].name}_input", features.dtype, features.shape)
        self.graph.insert_before(node, ir.node("Sum", [features], outputs=[copy]))
        node.replace_input_with(0, copy)


def _constant(graph: ir.Graph, array: NDArray[Any]) -> ir.Value:
    node = ir.node("Constant", [], {"value": ir.tensor(array)})
    graph.append(node)
    return node.outputs[0]


def _input(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]
