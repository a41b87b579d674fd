"""Tracing a model as a main graph that calls its stages as model-local functions.

While a module is traced, `stage` and `repeat` leave an opaque node and note what it stands for. The bodies are
then traced and attached. Unlike `torch.while_loop`, this lets a loop's body have data-dependent shapes.
"""

import gc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from rpnkit.export import body_cache
from rpnkit.spec import DOMAIN

OPSET = 18
Output = tuple[torch.dtype, Sequence[Any]]  # the type and the shape, whose sizes may be symbolic
Example = tuple[Tensor, Sequence[int]]  # a tensor, and which of its axes are dynamic
Body = Callable[..., Any]


@dataclass(frozen=True)
class _Call:
    bodies: Mapping[str, Body]  # by the suffix of their function's name
    inputs: list[tuple[torch.dtype, list[int], list[int]]]  # type, example shape, dynamic axes
    carried: int | None = None  # for a loop, how many of the inputs are its state
    output_names: Sequence[str] = ()

    @property
    def signature(self) -> list[tuple[torch.dtype, list[int | None]]]:
        """Each input's type and shape, with None for a dynamic size."""
        return [
            (dtype, [None if axis in dynamic else size for axis, size in enumerate(shape)])
            for dtype, shape, dynamic in self.inputs
        ]


_calls: ContextVar[list[_Call] | None] = ContextVar("calls", default=None)
_scopes = itertools.count()


def is_tracing() -> bool:
    """Whether `trace` is running, as opposed to eager mode or a user's own `torch.onnx.export`."""
    return _calls.get() is not None


def stage(
    name: str,
    bodies: Mapping[str, Body],
    inputs: Sequence[Tensor],
    outputs: Sequence[Output],
    output_names: Sequence[str] = (),
) -> Sequence[Tensor]:
    """Call the function `name`. `bodies[""]` is what runs; the others ride along, for the lowerings.

    Each call needs a name of its own: ONNX Runtime up to 1.23 confuses the overloads of one name.
    """
    if not is_tracing():
        results = bodies[""](*inputs)
        return [results] if isinstance(results, Tensor) else results
    return _placeholder(name, _Call(bodies, [_describe(t) for t in inputs], None, output_names), inputs, outputs)


def repeat(
    step: Body,
    state: Sequence[Tensor],
    fixed: Sequence[Tensor],
    stacked: Sequence[Output] = (),
    rounds: Tensor | None = None,
) -> Sequence[Tensor]:
    """A do-while loop of `step(*state, *fixed) -> (again, *state, *results)`, for at most `rounds` (int64 scalar).

    Returns the last state, then each result stacked over the rounds, as `stacked` describes them.
    """
    call = _Call({"": step}, [_describe(t) for t in (*state, *fixed)], carried=len(state))
    inputs = [*state, *fixed, *([] if rounds is None else [rounds])]
    return _placeholder("Loop", call, inputs, [*((t.dtype, t.shape) for t in state), *stacked])


def trace(module: Body, examples: Sequence[Example], input_names: Sequence[str] | None = None) -> ir.Model:
    """Export `module(*tensors)`, with the functions and loops that it calls attached."""
    model, calls = _export(module, examples, input_names)
    _attach_loops([model.graph], calls)
    _attach_functions(model, calls)
    return model


def _export(
    module: Body, examples: Sequence[Example], input_names: Sequence[str] | None = None
) -> tuple[ir.Model, list[_Call]]:
    """The graph with its opaque nodes, and what each of those stands for."""
    calls: list[_Call] = []
    token = _calls.set(calls)
    try:
        with _rare_collections():
            program = torch.onnx.export(
                _TakingList(module).eval(),
                ([tensor for tensor, _ in examples],),
                dynamo=True,
                dynamic_shapes=([dict.fromkeys(axes, torch.export.Dim.AUTO) for _, axes in examples],),
                input_names=input_names,
                opset_version=OPSET,
                verbose=False,
            )
    finally:
        _calls.reset(token)
    assert program is not None
    return program.model, calls


@contextmanager
def _rare_collections() -> Iterator[None]:
    """The exporter makes millions of objects, and looking through them for cycles took a sixth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _TakingList(nn.Module):
    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body

    def forward(self, tensors: list[Tensor]) -> Any:
        return self.body(*tensors)

    def train(self, mode: bool = True) -> "_TakingList":
        self.training = mode  # the user's modules keep their own mode
        return self


def _describe(tensor: Tensor) -> tuple[torch.dtype, list[int], list[int]]:
    sizes: Sequence[Any] = tensor.shape
    dynamic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int) and size.node.expr.free_symbols]
    # A data-dependent size has no example value. Any will do, but for 0 and 1, which tracing takes as special.
    return tensor.dtype, [size if isinstance(size, int) else size.node.hint or 5 for size in sizes], dynamic


def _placeholder(name: str, call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Output]) -> Sequence[Tensor]:
    calls = _calls.get()
    assert calls is not None
    calls.append(call)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}",
        list(inputs),
        {"call": len(calls) - 1},
        dtypes=[dtype for dtype, _ in outputs],
        shapes=[list(shape) for _, shape in outputs],
        version=1,
    )


def _trace_bodies(jobs: Sequence[tuple[Body, _Call]]) -> list[ir.Graph]:
    """A graph for each body. They are traced side by side, since each run of the exporter has a fixed cost."""
    if not jobs:
        return []
    output_counts: dict[int, int] = {}

    def run_all(*tensors: Tensor) -> list[Tensor]:
        inputs, outputs = iter(tensors), list[Tensor]()
        for number, (body, call) in enumerate(jobs):
            results = body(*itertools.islice(inputs, len(call.inputs)))
            results = [results] if isinstance(results, Tensor) else results
            output_counts[number] = len(results)
            outputs += results
        return outputs

    examples = [(torch.zeros(shape, dtype=dtype), axes) for _, call in jobs for dtype, shape, axes in call.inputs]
    model, calls = _export(run_all, examples)
    inputs, outputs = iter(model.graph.inputs), iter(model.graph.outputs)
    graphs = [
        ir.convenience.extract(
            model.graph,
            list(itertools.islice(inputs, len(call.inputs))),
            list(itertools.islice(outputs, output_counts[number])),
        )
        for number, (_, call) in enumerate(jobs)
    ]
    _attach_loops(graphs, calls)
    for graph in graphs:
        for name in list(graph.initializers):  # a function may have none
            value = graph.initializers.pop(name)
            constant = ir.node("Constant", [], {"value": value.const_value})
            graph.insert_before(graph[0], constant)
            value.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)
        _rename(graph, f"s{next(_scopes)}")
    return graphs


def _rename(graph: ir.Graph, scope: str) -> None:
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


def _attach_functions(model: ir.Model, calls: Sequence[_Call]) -> None:
    jobs: dict[str, tuple[Body, _Call]] = {}  # by the function's name
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        call = calls[node.attributes.pop("call").as_int()]
        for value, name in zip(node.outputs, call.output_names, strict=False):
            value.name = name
        jobs |= {node.op_type + suffix: (body, call) for suffix, body in call.bodies.items()}

    keys = {name: body_cache.key_of(body, call.signature) for name, (body, call) in jobs.items()}
    stored = {name: content for name, key in keys.items() if key and (content := body_cache.load(key))}
    missing = [name for name in jobs if name not in stored]
    for name, graph in zip(missing, _trace_bodies([jobs[name] for name in missing]), strict=True):
        stored[name] = ir.serde.serialize_graph(graph).SerializeToString()
        if key := keys[name]:
            body_cache.store(key, stored[name])

    for name in jobs:
        graph = ir.serde.deserialize_graph(onnx.GraphProto.FromString(stored[name]))
        _rename(graph, f"f{len(model.functions)}")
        graph.opset_imports[""] = OPSET
        function = ir.Function(DOMAIN, name, graph=graph, attributes=[])
        model.functions[function.identifier()] = function


def _attach_loops(graphs: Sequence[ir.Graph], calls: Sequence[_Call]) -> None:
    nodes = [node for graph in graphs for node in graph if (node.domain, node.op_type) == (DOMAIN, "Loop")]
    loops = [calls[node.attributes["call"].as_int()] for node in nodes]
    bodies = _trace_bodies([(call.bodies[""], call) for call in loops])
    for node, call, body in zip(nodes, loops, bodies, strict=True):
        _replace_by_loop(node, body, call.carried)


def _replace_by_loop(node: ir.Node, body: ir.Graph, carried: int | None) -> None:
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
