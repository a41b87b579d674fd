"""The steps of `torch.onnx.export`, without the work that they repeat.

PyTorch has no options for this, so pyproject.toml bounds its version.
"""

from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.version_converter import convert_version
from torch import fx, nn
from torch._export.utils import _check_valid_to_preserve
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx.experimental import _config as fx_config
from torch.onnx._internal.exporter import _core, _flags, _fx_passes
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.onnx._internal.fx.passes import type_promotion

from rpnkit.export.single_trace import capture, has_hidden_effects

aten = torch.ops.aten

_RESHAPES = {
    aten.contiguous.default,
    aten.flatten.using_ints,
    aten.reshape.default,
    aten.reshape_as.default,
    aten.unflatten.int,
}
_ASSERTIONS = {  # which are dropped
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
}


@_flags.set_onnx_exporting_flag
def translate(module: nn.Module, args: tuple[Any, ...], dynamic_shapes: Any, opset: int) -> ir.Model:
    """The graph of `module(*args)`, not yet optimised.

    Raises:
        torch.onnx.OnnxExporterError: from whatever stopped it.
    """
    registry = _registry(opset)
    try:
        program = capture(module, args, dynamic_shapes)
        with fx_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]  # a dynamic size may be 0 or 1
            program = _prepare(program, registry)
        model = _core._exported_program_to_onnx_program(program, registry=registry).model
    except Exception as error:
        raise torch.onnx.OnnxExporterError("PyTorch cannot export this module.") from error
    convert_version(model, opset, fallback=True)
    return model


@cache
def _registry(opset: int) -> ONNXRegistry:
    """The translation of each operator. Building this reads and parses the source of them all."""
    registry = ONNXRegistry.from_torchlib(opset)
    registry.register_op(aten.reshape_as.default, registry.get_decomps(aten.view_as.default)[0].onnx_function)
    return registry


def _prepare(program: ExportedProgram, registry: ONNXRegistry) -> ExportedProgram:
    """`program` with only operators that `registry` translates, and with every cast written out."""
    if has_hidden_effects(program) or not all(_translates(node, registry) for node in program.graph.nodes):
        program.graph_module.recompile()
        return _core._prepare_exported_program_for_export(program, registry=registry)
    promotion = type_promotion.InsertTypePromotion(program.graph_module)
    promotion.interpreter = _Promoter(program.graph_module, promotion.interpreter.type_promotion_table)
    promotion.run()
    _fx_passes.remove_assertion_nodes(program.graph_module)
    return program


def _translates(node: fx.Node, registry: ONNXRegistry) -> bool:
    operator = node.target
    if not isinstance(operator, OpOverload) or operator.namespace == "onnx_symbolic":
        return True
    if operator in _RESHAPES or operator in _ASSERTIONS:
        return True
    if operator is aten.narrow.default:  # its translation is wrong for a start that counts from the end
        start = node.args[2]
        return isinstance(start, int) and start >= 0
    # The second trace also takes apart each composite that may return its input. Their translations are little used.
    is_composite = operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return registry.is_registered(operator) and (not is_composite or _check_valid_to_preserve(operator))


class _Promoter(type_promotion._TypePromotionInterpreter):
    """Reads each node's type from the trace. PyTorch's own runs every node again to learn it."""

    def run_node(self, n: fx.Node) -> Any:
        if rule := type_promotion.get_type_promotion_rule(n, self.type_promotion_table):
            with self._set_current_node(n):
                self._maybe_promote_node(n, rule)
        return n.meta.get("val")
