"""Writing the nodes that a rewrite adds to a graph."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir


class NewNodes:
    """Collects nodes in order. ONNX Runtime needs their values' names to be unique in the whole model.

    An input is a value, None, or what makes a constant: a NumPy array or scalar, or plain integers, which are int64.
    """

    def __init__(self, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._names = (f"{prefix}_{number}" for number in itertools.count())

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.add_several(op_type, inputs, attributes, 1)[0]

    def add_several(
        self, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int, domain: str = ""
    ) -> list[ir.Value]:
        values = [given if isinstance(given, ir.Value | None) else self.constant(given) for given in inputs]
        results = [ir.Value(name=next(self._names)) for _ in range(outputs)]
        self.nodes.append(ir.node(op_type, values, attributes, domain=domain, outputs=results, name=results[0].name))
        return results

    def constant(self, value: Any) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.asarray(value, getattr(value, "dtype", np.int64))))

    def again(self, node: ir.Node, inputs: Sequence[Any], op_type: str | None = None) -> list[ir.Value]:
        """`node` again, on other inputs."""
        return self.add_several(op_type or node.op_type, inputs, dict(node.attributes), len(node.outputs), node.domain)
