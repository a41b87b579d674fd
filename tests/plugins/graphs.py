"""Running a lowered graph with no GPU: its standard nodes in ONNX Runtime, and its plugin nodes by a given function."""

from itertools import groupby

import onnx
import onnx_ir as ir
import torch
from onnx import helper

from rpnkit.kernels import eager
from rpnkit.plugins.lowerings import lower
from rpnkit.plugins.nodes import plugin_launches
from rpnkit.runtime import read_spec
from rpnkit.spec import DOMAIN
from support.models import session


def lowered(path, lowering):
    return lower(ir.load(path), read_spec(path), lowering)


def run_interpreted(path, lowering, feeds):
    """The outputs of the lowered file for each of `feeds`, with each plugin node as its interpreted kernel."""
    launches = plugin_launches(read_spec(path))

    def run_plugin(node, inputs):
        launch = launches[node.op_type]
        tensors = {name: torch.tensor(value) for name, value in zip(launch.input_names, inputs, strict=True)}
        assert all((tensors[name].numpy() == table).all() for name, table in launch.tables.items())
        eager.run([launch], tensors)
        return [tensors[name].numpy() for name in launch.output_types]

    return run_graph(lowered(path, lowering), feeds, run_plugin)


def run_graph(model, feeds, run_plugin):
    model = ir.to_proto(model)
    results, sessions = [], {}
    for inputs in feeds:
        values = dict(inputs)
        for step, (plugins, nodes) in enumerate(groupby(model.graph.node, lambda node: node.domain == DOMAIN)):
            if plugins:
                for node in nodes:
                    values |= zip(node.output, run_plugin(node, [values[name] for name in node.input]), strict=True)
            else:
                part = sessions[step] = sessions.get(step) or _session_of(model, list(nodes), values)
                outputs = part.run(None, {value.name: values[value.name] for value in part.get_inputs()})
                values |= zip((value.name for value in part.get_outputs()), outputs, strict=True)
        results.append([values[output.name] for output in model.graph.output])
    return results


def _session_of(model, nodes, values):
    """Of these consecutive nodes of `model`."""
    read, own = _names_read(nodes), {node.output[0] for node in nodes}
    wanted = _names_read(node for node in model.graph.node if node.output[0] not in own)
    wanted |= {output.name for output in model.graph.output}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in values.items()
        if name in read
    ]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name in wanted]
    graph = helper.make_graph(nodes, "part", inputs, outputs, [t for t in model.graph.initializer if t.name in read])
    opsets = [opset for opset in model.opset_import if opset.domain != DOMAIN]
    return session(helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version).SerializeToString())


def _names_read(nodes):
    names = set()
    for node in nodes:
        names.update(filter(None, node.input), *(_names_read(attribute.g.node) for attribute in node.attribute))
    return names
