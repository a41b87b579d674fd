"""Tracing a module once, where `torch.onnx.export` traces it twice.

Its second trace removes in-place operators, and decomposes those that it cannot translate. Ordinary networks and our
bodies have only a few of either, and each is another name for an operator that it can translate.
"""

from functools import partial
from operator import getitem
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.multiprocessing.reductions import StorageWeakRef
from torch.onnx._internal.exporter._capture_strategies import TorchExportNonStrictStrategy

aten = torch.ops.aten

_SYNONYMS = {
    aten.__and__.Tensor: aten.bitwise_and.Tensor,
    aten.__or__.Tensor: aten.bitwise_or.Tensor,
    aten.detach_.default: aten.detach.default,
    aten.item.default: aten._local_scalar_dense.default,
}
_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.hardsigmoid_.default: aten.hardsigmoid.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.hardtanh_.default: aten.hardtanh.default,
    aten.leaky_relu_.default: aten.leaky_relu.default,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.silu_.default: aten.silu.default,
}


def capture(module: nn.Module, args: tuple[Any, ...], dynamic_shapes: Any) -> ExportedProgram:
    """`module` traced as `torch.onnx.export` would trace it, with the operators that have a plainer name renamed."""
    # The tracer would note each node's memory format and Python stack. Both are slow to find, and nothing reads them.
    never = property(lambda tracer: False, lambda tracer, value: None)
    without_format = partial(_extract_tensor_metadata, include_contiguity=False)
    with (
        patch.object(proxy_tensor, "_extract_tensor_metadata", without_format),
        patch.object(proxy_tensor._ModuleStackTracer, "record_stack_traces", never),
    ):
        result = TorchExportNonStrictStrategy()(module, args, None, dynamic_shapes)
    if result.exception is not None:
        raise result.exception
    assert result.exported_program is not None
    program = result.exported_program
    if not _has_subgraph(program.graph):  # whose results may be views of each other
        _write_out_of_place(program.graph)
    if not has_hidden_effects(program):  # or it would matter whether a cast gives its input or a copy
        for node in program.graph.nodes:
            _use_synonym(node)
    return program


def has_hidden_effects(program: ExportedProgram) -> bool:
    """Whether it writes in place, or has a subgraph that might. Only the second trace can make those plain."""
    operators = {node.target for node in program.graph.nodes} - {aten.detach_.default}
    writes = any(isinstance(operator, OpOverload) and operator._schema.is_mutable for operator in operators)
    return writes or _has_subgraph(program.graph)


def _has_subgraph(graph: fx.Graph) -> bool:
    return any(node.op == "get_attr" for node in graph.nodes)


def _write_out_of_place(graph: fx.Graph) -> None:
    """Rename each in-place operator whose write shows nowhere but in its own result."""
    unshared: set[fx.Node] = set()  # those whose memory no input and no earlier view refers to
    seen: set[StorageWeakRef] = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.target in _OUT_OF_PLACE:
            written = node.all_input_nodes[0]
            keeps_type = all(_dtype(operand) == value.dtype for operand in node.all_input_nodes)
            readers = [user for user in written.users if user.target is not aten.sym_size.int]
            if written in unshared and readers == [node] and keeps_type:
                node.target = _OUT_OF_PLACE[node.target]
                unshared.add(node)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            memory = StorageWeakRef(value.untyped_storage())
            if memory not in seen and node.op == "call_function":
                unshared.add(node)
            seen.add(memory)


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _use_synonym(node: fx.Node) -> None:
    """Each gives the same strides too, since a second trace may still follow."""
    if node.target in _SYNONYMS:
        node.target = _SYNONYMS[node.target]
    elif _changes_nothing(node):
        node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    elif node.target is aten.batch_norm.default:
        _use_stored_statistics(node)
    elif node.target is aten.conv_transpose2d.input and node.meta["val"].ndim == 4:
        _use_general_convolution(node)
    elif node.target in (aten.to.dtype, aten.to.dtype_layout) and not _sets_memory_format(node):
        node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"dtype": node.meta["val"].dtype}
    elif node.target is aten.rsub.Scalar and len(node.args) == 2 and not node.kwargs:
        node.target, node.args = aten.sub.Tensor, node.args[::-1]


def _changes_nothing(node: fx.Node) -> bool:
    if node.target is aten.flatten.using_ints:
        return bool(node.meta["val"].ndim == node.all_input_nodes[0].meta["val"].ndim)
    if node.target is aten.dropout.default:
        _, _, is_training = node.args
        return not is_training
    return False


def _sets_memory_format(node: fx.Node) -> bool:
    return any(isinstance(argument, torch.memory_format) for argument in (*node.args, *node.kwargs.values()))


def _use_general_convolution(node: fx.Node) -> None:
    parameters = aten.conv_transpose2d.input._schema.arguments
    values = {parameter.name: parameter.default_value for parameter in parameters}
    values |= dict(zip(values, node.args, strict=False)) | node.kwargs | {"transposed": True}
    arguments = tuple(values[parameter.name] for parameter in aten.convolution.default._schema.arguments)
    node.target, node.args, node.kwargs = aten.convolution.default, arguments, {}


def _use_stored_statistics(norm: fx.Node) -> None:
    """Unless `norm` is training, make it the first of the three results of the operator that can be translated."""
    maps, weight, bias, mean, variance, is_training, momentum, epsilon, _ = norm.args
    if is_training:
        return
    with norm.graph.inserting_before(norm):
        arguments = (maps, weight, bias, mean, variance, momentum, epsilon)
        results = norm.graph.call_function(aten._native_batch_norm_legit_no_training.default, arguments)
    statistics = norm.all_input_nodes[-1].meta["val"]
    results.meta = norm.meta | {"val": (norm.meta["val"], statistics, statistics)}
    norm.target, norm.args = getitem, (results, 0)
