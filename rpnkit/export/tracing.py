"""Tracing a model as a main graph that calls its stages as model-local functions.

While a module is traced, `stage` and `repeat` leave an opaque node and note what it stands for. The bodies are
then traced and attached. Unlike `torch.while_loop`, this lets a loop's body have data-dependent shapes.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch._dynamo import config as dynamo_config

from rpnkit.export import body_cache
from rpnkit.export.body_graphs import inline_constants, rename_all, replace_by_loop
from rpnkit.export.pointwise_shapes import PointwiseShapes
from rpnkit.spec import DOMAIN

OPSET = 18
Output = tuple[torch.dtype, Sequence[Any]]  # the type and the shape, whose sizes may be symbolic
Example = tuple[Tensor, Sequence[int]]  # a tensor, and which of its axes are dynamic
Body = Callable[..., Any]
_Input = tuple[torch.dtype, list[int], list[int]]  # the type, an example shape, and the dynamic axes


@dataclass(frozen=True)
class _Call:
    name: str
    bodies: Mapping[str, Body]  # by the suffix of their function's name
    inputs: list[_Input]
    carried: int | None = None  # for a loop, how many of the inputs are its state
    output_names: Sequence[str] = ()


@dataclass(frozen=True)
class _Job:
    """One body to trace."""

    body: Body
    inputs: list[_Input]

    @cached_property
    def key(self) -> str | None:
        """Its name in the cache, which the example value of a dynamic size has no part in."""
        signature = [
            (dtype, [None if axis in dynamic else size for axis, size in enumerate(shape)])
            for dtype, shape, dynamic in self.inputs
        ]
        return body_cache.key_of(self.body, signature)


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
    return _placeholder(_Call(name, bodies, [_describe(t) for t in inputs], None, output_names), inputs, outputs)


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
    call = _Call("Loop", {"": step}, [_describe(t) for t in (*state, *fixed)], carried=len(state))
    inputs = [*state, *fixed, *([] if rounds is None else [rounds])]
    return _placeholder(call, inputs, [*((t.dtype, t.shape) for t in state), *stacked])


def trace(module: Body, examples: Sequence[Example], input_names: Sequence[str] | None = None) -> ir.Model:
    """Export `module(*tensors)`, with the functions and loops that it calls attached."""
    from rpnkit.export.optimizing import optimize  # here, since `Proposals` runs in eager mode without onnxscript

    model, calls = _export(module, examples)
    for value, name in zip(model.graph.inputs, input_names or (), strict=False):
        value.name = name
    optimize(model)
    _attach_loops([model.graph], calls)
    _attach_functions(model, calls, _serialized_bodies(_jobs(calls)))
    return model


def _export(module: Body, examples: Sequence[Example]) -> tuple[ir.Model, list[_Call]]:
    """The graph with its opaque nodes, not yet optimised, and what each of those nodes stands for."""
    from rpnkit.export.translation import translate

    calls: list[_Call] = []
    args = ([tensor for tensor, _ in examples],)
    dynamic_shapes = ([dict.fromkeys(axes, torch.export.Dim.AUTO) for _, axes in examples],)
    token = _calls.set(calls)
    try:
        return translate(_TakingList(module).eval(), args, dynamic_shapes, OPSET), calls
    finally:
        _calls.reset(token)


class _TakingList(nn.Module):
    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body

    def forward(self, tensors: list[Tensor]) -> Any:
        return self.body(*tensors)

    def train(self, mode: bool = True) -> "_TakingList":
        self.training = mode  # the user's modules keep their own mode
        return self


def _describe(tensor: Tensor) -> _Input:
    sizes: Sequence[Any] = tensor.shape
    dynamic = [axis for axis, size in enumerate(sizes) if not isinstance(size, int) and size.node.expr.free_symbols]
    # A data-dependent size has no example value. Any will do, but for 0 and 1, which tracing takes as special.
    return tensor.dtype, [size if isinstance(size, int) else size.node.hint or 5 for size in sizes], dynamic


def _placeholder(call: _Call, inputs: Sequence[Tensor], outputs: Sequence[Output]) -> Sequence[Tensor]:
    calls = _calls.get()
    assert calls is not None
    calls.append(call)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{call.name}",
        list(inputs),
        {"call": len(calls) - 1},
        dtypes=[dtype for dtype, _ in outputs],
        shapes=[list(shape) for _, shape in outputs],
        version=1,
    )


def _trace_bodies(jobs: Sequence[_Job]) -> list[ir.Graph]:
    """A graph for each body. They are traced side by side, since each run of the exporter has a fixed cost."""
    from rpnkit.export.optimizing import optimize

    if not jobs:
        return []
    output_counts: dict[int, int] = {}

    def run_all(*tensors: Tensor) -> list[Tensor]:
        inputs, outputs = iter(tensors), list[Tensor]()
        for number, job in enumerate(jobs):
            with PointwiseShapes():
                results = job.body(*itertools.islice(inputs, len(job.inputs)))
            results = [results] if isinstance(results, Tensor) else results
            output_counts[number] = len(results)
            outputs += results
        return outputs

    examples = [(torch.zeros(shape, dtype=dtype), axes) for job in jobs for dtype, shape, axes in job.inputs]
    # PyTorch's cache of shapes pays in a network, whose layers repeat. Here it costs more than it saves.
    with dynamo_config.patch(fake_tensor_cache_enabled=False):
        model, calls = _export(run_all, examples)
    inputs, outputs = iter(model.graph.inputs), iter(model.graph.outputs)
    graphs = [
        ir.convenience.extract(
            model.graph,
            list(itertools.islice(inputs, len(job.inputs))),
            list(itertools.islice(outputs, output_counts[number])),
        )
        for number, job in enumerate(jobs)
    ]
    for graph in graphs:
        optimize(ir.Model(graph, ir_version=model.ir_version))
    _attach_loops(graphs, calls)
    for graph in graphs:
        inline_constants(graph)
        rename_all(graph, f"s{next(_scopes)}")
    return graphs


def _jobs(calls: Sequence[_Call]) -> dict[str, _Job]:
    """Every body of the stages among `calls`, by the name of its function."""
    stages = [call for call in calls if call.carried is None]
    return {call.name + suffix: _Job(body, call.inputs) for call in stages for suffix, body in call.bodies.items()}


def _serialized_bodies(jobs: Mapping[str, _Job]) -> dict[str, bytes]:
    """Each body's graph, from the cache or else traced and added to it."""
    stored = {name: job.key and body_cache.load(job.key) for name, job in jobs.items()}
    # Like bodies, such as the poolings of a cascade, are traced once.
    missing = {job.key or name: job for name, job in jobs.items() if not stored[name]}
    with torch.no_grad():
        graphs = _trace_bodies(list(missing.values()))
    traced = {}
    for (identity, job), graph in zip(missing.items(), graphs, strict=True):
        traced[identity] = ir.serde.serialize_graph(graph).SerializeToString()
        if job.key:
            body_cache.store(job.key, traced[identity])
    return {name: stored[name] or traced[job.key or name] for name, job in jobs.items()}


def _attach_functions(model: ir.Model, calls: Sequence[_Call], bodies: Mapping[str, bytes]) -> None:
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        call = calls[node.attributes.pop("call").as_int()]
        for value, name in zip(node.outputs, call.output_names, strict=False):
            value.name = name
    for number, (name, body) in enumerate(bodies.items()):
        graph = ir.serde.deserialize_graph(onnx.GraphProto.FromString(body))
        rename_all(graph, f"f{number}")
        graph.opset_imports[""] = OPSET
        function = ir.Function(DOMAIN, name, graph=graph, attributes=[])
        model.functions[function.identifier()] = function


def _attach_loops(graphs: Sequence[ir.Graph], calls: Sequence[_Call]) -> None:
    nodes = [node for graph in graphs for node in graph if (node.domain, node.op_type) == (DOMAIN, "Loop")]
    loops = [calls[node.attributes["call"].as_int()] for node in nodes]
    bodies = _trace_bodies([_Job(call.bodies[""], call.inputs) for call in loops])
    for node, call, body in zip(nodes, loops, bodies, strict=True):
        replace_by_loop(node, body, call.carried)
