"""The exporter's last pass, which folds constants and removes idle nodes."""

from typing import Any
from unittest.mock import patch

import onnx_ir as ir
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.pattern import RewriteRule


def optimize(model: ir.Model) -> None:
    """Its time is quadratic in the graph's size, so give it one body at a time."""
    with patch.object(rewriter, "_DEFAULT_REWRITE_RULES", _RULES):
        optimizer.optimize_ir(model)
    _restore_displaced_initializers(model.graph)


def _restore_displaced_initializers(graph: ir.Graph) -> None:
    """A rule that fires twice on one tensor gives two constants one name, and the graph then lists only the second."""
    for node in graph.all_nodes():
        for value in node.inputs:
            if value is None or value.const_value is None or value.producer() or value.is_initializer():
                continue
            while value.name in graph.initializers:
                value.name = f"{value.name}_again"
            graph.register_initializer(value)


class _QuickRule(RewriteRule):
    """`rule`, tried only on the operator that its pattern ends in. Failed matches took most of the pass's time."""

    def __init__(self, rule: RewriteRule) -> None:
        vars(self).update(vars(rule))
        self.last_operator = rule._target_pattern.output_nodes[0].op_identifier()

    def try_rewrite(self, model: ir.Model, graph_or_function: Any, node: ir.Node, **options: Any) -> Any:
        if self.last_operator not in (None, node.op_identifier()):
            return None
        return super().try_rewrite(model, graph_or_function, node, **options)


_RULES = tuple(_QuickRule(rule) for rule in rewriter._DEFAULT_REWRITE_RULES)
