"""Edits that turn a traced graph into the body of a function or a loop."""

import onnx_ir as ir


def inline_constants(graph: ir.Graph) -> None:
    """A function may have no initializers."""
    used = dict.fromkeys([*(value for node in graph.all_nodes() for value in node.inputs), *graph.outputs])
    graph.initializers.clear()
    for value in used:
        if value is not None and value.const_value is not None and value.producer() is None:
            constant = ir.node("Constant", [], {"value": value.const_value})
            graph.insert_before(graph[0], constant)
            value.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)


def rename_all(graph: ir.Graph, scope: str) -> None:
    """Names of values and of dimensions are global once ONNX Runtime has inlined a body."""
    graphs = [graph, *graph.subgraphs()]
    nodes = [node for part in graphs for node in part]
    values = [*(value for part in graphs for value in part.inputs), *(value for n in nodes for value in n.outputs)]
    for number, value in enumerate(values):
        value.name = f"{scope}_{number}"
        value.metadata_props.clear()
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    for number, node in enumerate(nodes):
        node.name = f"{scope}_{node.op_type}_{number}"
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    for number, part in enumerate(graphs):
        part.name = f"{scope}_graph_{number}"
        part.metadata_props.clear()


def replace_by_loop(node: ir.Node, body: ir.Graph, carried: int | None) -> None:
    state, fixed = list(body.inputs)[:carried], list(body.inputs)[carried:]
    rounds = node.inputs[-1] if len(node.inputs) > len(body.inputs) else None
    for inner, outer in zip(fixed, node.inputs[carried : len(body.inputs)], strict=True):
        assert outer is not None
        inner.replace_all_uses_with(outer)
    body.name = f"{state[0].name}_body"
    body.inputs.clear()
    body.inputs.extend(
        [
            ir.val(f"{body.name}_round", ir.DataType.INT64, []),
            ir.val(f"{body.name}_again", ir.DataType.BOOL, []),
            *state,
        ]
    )
    once = ir.node("Constant", [], {"value": ir.tensor(True)})
    loop = ir.node(
        "Loop", [rounds, once.outputs[0], *node.inputs[:carried]], {"body": body}, num_outputs=len(node.outputs)
    )
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [once, loop], node.outputs, loop.outputs)
