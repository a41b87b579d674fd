"""Running a RoIAlign and its head on a block of rows at a time.

An engine's shapes cannot depend on the data, so its heads get the padding's rows too. As a loop, the blocks end after
the last real row. Written out one after another, they only need less memory, but may hold plugins and INT8 layers.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from rpnkit.runtime.formats.block_sizes import blocks_for_memory
from rpnkit.runtime.formats.new_nodes import NewNodes
from rpnkit.spec import ModelSpec


@dataclass(frozen=True)
class _Head:
    """All that follows from a pooled tensor and constants alone. Its first axes count [N * rows]."""

    pooling: ir.Node  # of (*features, boxes [N, rows, 4], counts)
    nodes: list[ir.Node]  # in order, with those that prepare the weights
    results: list[ir.Value]  # that the rest of the graph reads
    rows: int
    block_rows: int
    block_op_type: str  # of the pooling, for one block

    @property
    def blocks(self) -> int:
        return math.ceil(self.rows / self.block_rows)


def run_heads_in_blocks(model: ir.Model, spec: ModelSpec, *, may_loop: bool) -> None:
    """Rewrite each pooling that was exported with a body for one block. The nodes that this leaves unused stay."""
    for step in spec.steps_of("roi_align"):
        prefix = f"MultiLevelRoiAlign_{step.name}_rows_"
        body = next((function.name for function in model.functions.values() if function.name.startswith(prefix)), None)
        if body is None:
            continue
        pooling = next(node for node in model.graph if node.outputs[0].name == step.outputs[0])
        head = _find_head(model.graph, pooling, body, int(body.removeprefix(prefix)))
        channels = _fixed_sides(pooling.outputs[0])[0]
        if head and (may_loop or blocks_for_memory(step, head.rows, channels) > 1):
            new = NewNodes(f"{step.name}_blocks")
            _replace(model.graph, head, new, _in_a_loop(head, new) if may_loop else _in_a_row(head, new))


def _find_head(graph: ir.Graph, pooling: ir.Node, body: str, block_rows: int) -> _Head | None:
    """None if the head has control flow of its own, or a result whose other axes vary."""
    constants: set[ir.Value | None] = {None, *graph.initializers.values()}
    # `tensors` hold the rows' values, and `sizes` follow from their shapes.
    tensors, sizes, nodes = set(pooling.outputs), set[ir.Value](), []
    for node in graph:
        varying = [value for value in node.inputs if value not in constants]
        if not all(value in tensors or value in sizes for value in varying):
            continue
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            return None
        nodes.append(node)
        if not varying:
            constants.update(node.outputs)
        elif node.op_type != "Shape" and tensors.intersection(varying):
            tensors.update(node.outputs)
        else:
            sizes.update(node.outputs)
    inside = set(nodes)
    written = [value for node in (pooling, *nodes) for value in node.outputs if value in tensors]
    results = [value for value in written if not inside.issuperset(value.consumers())]
    if not all(value.shape and all(isinstance(side, int) for side in value.shape[1:]) for value in results):
        return None
    is_plugin = "plugin_namespace" in pooling.attributes
    rows = _fixed_sides(pooling.inputs[-2])[0]
    return _Head(pooling, nodes, results, rows, block_rows, pooling.op_type if is_plugin else body)


def _block(head: _Head, new: NewNodes, first_row: ir.Value) -> list[ir.Value]:
    """Each result for the block that starts at `first_row`, as [N, 1, block_rows, ...]."""
    *_, boxes, counts = head.pooling.inputs
    rows = new.add("Min", new.add("Add", first_row, np.arange(head.block_rows)), head.rows - 1)
    remaining = new.add("Sub", counts, new.add("Cast", first_row, to=ir.DataType.INT32))
    copies: dict[ir.Value | None, ir.Value] = {boxes: new.add("Gather", boxes, rows, axis=1), counts: remaining}
    for node in (head.pooling, *head.nodes):
        op_type = head.block_op_type if node is head.pooling else node.op_type
        outputs = new.again(node, [copies.get(value, value) for value in node.inputs], op_type)
        for original, copy in zip(node.outputs, outputs, strict=True):
            copies[original], copy.type = copy, original.type
    return [new.add("Reshape", copies[value], [-1, 1, head.block_rows, *_fixed_sides(value)]) for value in head.results]


def _in_a_row(head: _Head, new: NewNodes) -> list[ir.Value]:
    """Each result as [N, blocks, block_rows, ...]."""
    blocks = [_block(head, new, new.constant(first_row)) for first_row in range(0, head.rows, head.block_rows)]
    return [new.add("Concat", *parts, axis=1) for parts in zip(*blocks, strict=True)]


def _in_a_loop(head: _Head, new: NewNodes) -> list[ir.Value]:
    """As `_in_a_row`, but zero after the last block that has a real row in any image."""
    counts, name = head.pooling.inputs[-1], f"{head.pooling.outputs[0].name}_loop"
    most_rows = new.add("Cast", new.add("ReduceMax", counts, keepdims=0), to=ir.DataType.INT64)
    number, going = ir.val(f"{name}_round", ir.DataType.INT64, []), ir.val(f"{name}_again", ir.DataType.BOOL, [])
    so_far = [ir.Value(name=f"{value.name}_so_far", type=value.type) for value in head.results]

    inner = NewNodes(f"{name}_inner")
    first_row = inner.add("Mul", number, head.block_rows)
    outputs = [inner.add("Less", inner.add("Add", first_row, head.block_rows), most_rows)]
    zeros = []
    for result, block, earlier in zip(head.results, _block(head, inner, first_row), so_far, strict=True):
        sides = _fixed_sides(result)
        is_this_block = inner.add("Equal", np.arange(head.blocks).reshape(-1, 1, *[1] * len(sides)), number)
        outputs.append(inner.add("Where", is_this_block, block, earlier))
        shape = new.add("Concat", new.add("Shape", counts), [head.blocks, head.block_rows, *sides], axis=0)
        assert result.dtype is not None
        zeros.append(new.add("ConstantOfShape", shape, value=ir.tensor(np.zeros(1, result.dtype.numpy()))))
    for output, like in zip(outputs, (going, *so_far), strict=True):
        output.type = like.type
    body = ir.Graph([number, going, *so_far], outputs, nodes=inner.nodes, name=name)
    return new.add_several("Loop", [head.blocks, np.True_, *zeros], {"body": body}, len(zeros))


def _replace(graph: ir.Graph, head: _Head, new: NewNodes, by_block: list[ir.Value]) -> None:
    for result, blocks in zip(head.results, by_block, strict=True):
        sides = _fixed_sides(result)
        by_image = new.add("Reshape", blocks, [-1, head.blocks * head.block_rows, *sides])
        joined = new.add("Reshape", new.add("Slice", by_image, [0], [head.rows], [1]), [-1, *sides])
        joined.type, joined.shape = result.type, result.shape
        result.replace_all_uses_with(joined)
    # What follows the head may ask how many rows it has.
    for node in head.pooling.outputs[0].consumers():
        if node.op_type == "Shape" and node.attributes.get_int("end") == 1:
            node.replace_input_with(0, joined)
    graph.extend(new.nodes)
    graph.sort()


def _fixed_sides(value: ir.Value | None) -> list[Any]:
    """All but the first."""
    assert value is not None and value.shape is not None
    return list(value.shape[1:])
