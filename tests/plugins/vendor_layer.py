"""Our plugins under TensorRT's own Python layer, called in the order that its builder uses.

The lean runtime has that layer and the real registry, but not the builder's classes, so those few are stand-ins. What
the layer returns for each node, its PTX, grid and arguments, then runs in the emulator. Use `compiling_apart`.
"""

import operator
import sys
from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace

import numpy as np

from rpnkit.plugins.ptx import Ptx
from rpnkit.plugins.registry import register_plugins
from support.gpu.emulator import Emulator
from support.gpu.launching import download, launch_plugin, size_of, upload
from tests.plugins.graphs import lowered, run_graph

_OPERATIONS = {"SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv}


class Dim:
    """Its value is hidden from the plugin, as a dynamic dimension's is."""

    def __init__(self, value):
        self.value = value

    def is_constant(self):
        return False


class Builder:
    def constant(self, value):
        return Dim(value)

    def operation(self, operation, first, second):
        return Dim(_OPERATIONS[operation](first.value, second.value))


class Scalars(dict):
    nbSymExprs = None


@cache
def _tensorrt():
    lean, trt = import_module("tensorrt_lean"), ModuleType("tensorrt")
    vars(trt).update({name: value for name, value in vars(lean).items() if not name.startswith("_")})
    trt.ITensor, trt.ISymExpr = type("ITensor", (), {}), type("ISymExpr", (), {})
    trt.IDimensionExpr, trt.DimsExprs = Dim, lambda rank: [None] * rank
    trt.DimensionOperation = SimpleNamespace(**{name: name for name in _OPERATIONS})
    trt.TensorFormat = SimpleNamespace(LINEAR=0)
    trt.PluginTensorDesc, trt.DynamicPluginTensorDesc = (type("Desc", (SimpleNamespace,), {}) for _ in range(2))
    sys.modules["tensorrt"] = trt
    sys.modules["tensorrt.plugin"] = import_module("tensorrt_lean_bindings.plugin")
    return trt


def run_through_tensorrt_layer(path, lowering, feeds):
    """The outputs of the lowered file for each of `feeds`, and the names of the kernels that ran."""
    trt, model, kernels = _tensorrt(), lowered(path, lowering), {}
    register_plugins(model, Emulator.compute_capability, Emulator.ptx_version)

    def run_plugin(node, inputs):
        ptx, grid, scalars, outputs = _ask(trt, node, inputs)
        assert kernels.setdefault(node.op_type, ptx) == ptx, "TensorRT keeps one PTX for all shapes"
        device = Emulator()
        addresses = [device.allocate(size_of(*output)) for output in outputs]
        launch_plugin(device, ptx, grid, [upload(device, value) for value in inputs], scalars, addresses)
        return [download(device, address, *output) for address, output in zip(addresses, outputs, strict=True)]

    return run_graph(model, feeds, run_plugin), [ptx.name for ptx in kernels.values()]


def _ask(trt, node, inputs):
    attributes = {attribute.name: attribute for attribute in node.attribute}
    namespace, request = attributes["plugin_namespace"].s.decode(), trt.QuickPluginCreationRequest.STRICT_AOT
    assert attributes["aot"].i == 1
    creator = trt.get_plugin_registry().get_creator(node.op_type, "1", namespace)
    plugin = creator.create_plugin(
        node.op_type, namespace, trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD, request
    ).clone()
    assert plugin.get_num_outputs() == len(node.output)

    types = [getattr(trt, value.dtype.name) for value in inputs]
    output_types = plugin.get_output_data_types(types, [value.ndim for value in inputs])
    dims = [[Dim(size) for size in value.shape] for value in inputs]
    shapes = [tuple(dim.value for dim in shape) for shape in plugin.get_output_shapes(dims, [], Builder())]
    ranks = [*(value.ndim for value in inputs), *map(len, shapes)]
    in_out = [
        trt.DynamicPluginTensorDesc(desc=trt.PluginTensorDesc(dims=[-1] * rank, type=dtype, format=0, scale=1.0))
        for rank, dtype in zip(ranks, [*types, *output_types], strict=True)
    ]
    formats = plugin.get_supported_format_combinations(in_out, len(inputs))
    assert [desc.type for desc in formats] == [*types, *output_types]
    plugin.configure_plugin(in_out[: len(inputs)], in_out[len(inputs) :])
    assert plugin.get_valid_tactics() == []
    plugin.set_tactic(0)
    launch, scalars = SimpleNamespace(), Scalars()
    plugin.get_launch_params(dims, in_out, len(inputs), launch, scalars, Builder())
    name, text = plugin.get_kernel(formats[: len(inputs)], formats[len(inputs) :])

    size = {key: value.expr.value for key, value in vars(launch).items()}
    assert size["block_y"] == size["block_z"] == 1
    return (
        Ptx(name, text.decode(), size["block_x"], size["shared_mem"]),
        [size[f"grid_{axis}"] for axis in "xyz"],
        [scalars[position].expr.value for position in range(scalars.nbSymExprs)],
        [(shape, np.dtype(trt.nptype(dtype))) for shape, dtype in zip(shapes, output_types, strict=True)],
    )
