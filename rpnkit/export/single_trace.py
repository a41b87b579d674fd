"""Sparing our own stage bodies the exporter's second trace, which takes half of an export's time.

`torch.onnx.export` traces a program again to decompose the operators that it cannot translate. Our bodies have only
a few such, each another name for one that it can. PyTorch has no option for this, so pyproject.toml bounds its version.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental import _config as fx_config

aten = torch.ops.aten

_SYNONYMS = {
    aten.__and__.Tensor: aten.bitwise_and.Tensor,
    aten.__or__.Tensor: aten.bitwise_or.Tensor,
    aten.detach_.default: aten.detach.default,
    aten.item.default: aten._local_scalar_dense.default,
    aten.reshape_as.default: aten.view_as.default,
}


def capture(module: nn.Module, args: tuple[Any, ...], dynamic_shapes: Any) -> ExportedProgram:
    """`module` traced as `torch.onnx.export` would trace it, as a program to hand to that function."""
    with fx_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]  # a dynamic size may be 0 or 1
        program = torch.export.export(
            module, args, dynamic_shapes=dynamic_shapes, strict=False, prefer_deferred_runtime_asserts_over_guards=True
        )
    for node in program.graph.nodes:
        _use_synonym(node)
    program.graph_module.recompile()
    program.__class__ = _DecomposedOnlyIfNeeded
    return program


class _DecomposedOnlyIfNeeded(ExportedProgram):
    def run_decompositions(self, decomp_table: Any = None, *args: Any, **options: Any) -> ExportedProgram:
        if any(_needs_decomposing(node, decomp_table) for node in self.graph.nodes):
            return super().run_decompositions(decomp_table, *args, **options)
        return self


def _needs_decomposing(node: fx.Node, decompositions: Container[Any]) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and (schema.is_mutable or node.target in decompositions)


def _use_synonym(node: fx.Node) -> None:
    if node.target in _SYNONYMS:
        node.target = _SYNONYMS[node.target]
    elif node.target in (aten.to.dtype, aten.to.dtype_layout):
        node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"dtype": node.meta["val"].dtype}
    elif node.target is aten.rsub.Scalar and len(node.args) == 2 and not node.kwargs:
        node.target, node.args = aten.sub.Tensor, node.args[::-1]
