"""Registering a lowered graph's kernels as ahead-of-time `tensorrt.plugin` plugins.

The engine then holds their PTX, and loads with no Python.
"""

import json
from collections.abc import Callable, Sequence
from importlib import import_module
from inspect import Parameter, Signature
from types import GenericAlias
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from rpnkit.spec import DOMAIN, METADATA_KEY, ModelSpec

if TYPE_CHECKING:
    from rpnkit.kernels.launch import Geometry, Launch

_TYPE_NAMES = {"float16": "HALF", "float32": "FLOAT", "int32": "INT32", "int64": "INT64"}
_registered: set[str] = set()  # TensorRT refuses a second registration, and has no way to undo one


def register_plugins(lowered: ir.Model, compute_capability: int, ptx_version: int | None) -> None:
    """Call before TensorRT parses `lowered`. The GPU is 90 for sm_90, and the driver's newest PTX 80 for 8.0."""
    names = [node.op_type for node in lowered.graph if node.domain == DOMAIN and node.op_type not in _registered]
    if not names:
        return
    from rpnkit.plugins.nodes import plugin_launches  # `plain` needs no Triton

    launches = plugin_launches(ModelSpec.from_dict(json.loads(lowered.metadata_props[METADATA_KEY])))
    for name in names:
        _register(f"{DOMAIN}::{name}", launches[name], compute_capability, ptx_version)
        _registered.add(name)


def _register(plugin_id: str, launch: "Launch", compute_capability: int, ptx_version: int | None) -> None:
    from rpnkit.kernels.launch import flatten
    from rpnkit.plugins.ptx import compile_ptx

    trt, trtp = import_module("tensorrt"), import_module("tensorrt.plugin")
    trt_types = {numpy_name: getattr(trt.DataType, trt_name) for numpy_name, trt_name in _TYPE_NAMES.items()}
    numpy_names = {trt_type: numpy_name for numpy_name, trt_type in trt_types.items()}
    inputs, output_types = launch.input_names, list(launch.output_types.values())

    def geometry(tensors: Sequence[Any]) -> "Geometry":
        return launch.geometry({name: tuple(t.shape_expr) for name, t in zip(inputs, tensors, strict=True)})

    def describe_outputs(*tensors: Any) -> tuple[Any, ...]:
        shapes, some_dim = geometry(tensors).shapes, tensors[0].shape_expr[0]
        if some_dim.is_fake:  # only types are asked for, and 10.9 would make a constant with an earlier call's builder
            shapes = tuple((some_dim,) * len(shape) for shape in shapes)
        return tuple(trtp.from_shape_expr(s, trt_types[dtype]) for s, dtype in zip(shapes, output_types, strict=True))

    def describe_launch(*arguments: Any) -> tuple[Any, ...]:
        tensors = arguments[: len(inputs)]
        (x, y, z), scalars, _ = geometry(tensors)
        types = {name: numpy_names[tensor.dtype] for name, tensor in zip(inputs, tensors, strict=True)}
        ptx = compile_ptx(launch, types, scalars, compute_capability, ptx_version)
        extras = trtp.SymIntExprs(len(flatten(scalars)))
        for position, scalar in enumerate(flatten(scalars)):
            extras[position] = trtp.SymInt32(scalar)
        shape = trtp.KernelLaunchParams(grid_x=x, grid_y=y, grid_z=z, block_x=ptx.threads, shared_mem=ptx.shared_bytes)
        return ptx.name, ptx.text, shape, extras

    tensors = dict.fromkeys(inputs, trtp.TensorDesc)
    outputs = GenericAlias(tuple, (trtp.TensorDesc,) * len(output_types))
    result = GenericAlias(tuple, (str, str, trtp.KernelLaunchParams, trtp.SymExprs))
    trtp.register(plugin_id)(_declared(describe_outputs, tensors, outputs))
    trtp.aot_impl(plugin_id)(_declared(describe_launch, {**tensors, "outputs": outputs, "tactic": int}, result))


def _declared(function: Callable[..., Any], parameters: dict[str, Any], result: Any) -> Callable[..., Any]:
    """TensorRT reads a plugin's inputs from a signature, and refuses `*args`. Ours vary with the number of levels."""
    declared = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for name, kind in parameters.items()]
    function.__signature__ = Signature(declared, return_annotation=result)  # type: ignore[attr-defined]
    return function
