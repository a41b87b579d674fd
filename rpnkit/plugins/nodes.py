"""Which kernels stand in for each step of an exported model, and their nodes in a lowered graph."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from string import digits
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from rpnkit.errors import InputError
from rpnkit.kernels.detections import detection_chain
from rpnkit.kernels.launch import Launch
from rpnkit.kernels.pooling import pooling_chain
from rpnkit.kernels.proposals import merge_chain, proposal_chain
from rpnkit.spec import DOMAIN, Backend, ModelSpec, Step, head_names

_PROPOSAL_OUTPUTS = ("boxes", "scores", "counts")


class _Chain(NamedTuple):
    """Launches that can replace a step's last node. The names are the kernels' own, in the order of the node's."""

    name: str
    launches: Sequence[Launch]
    inputs: Sequence[str]
    outputs: Sequence[str]


def _proposal_chains(step: Step) -> list[_Chain]:
    heads = [*head_names(step.spec.levels), "image_sizes"]
    return [
        _Chain("merge", merge_chain(step.spec), ["candidate_boxes", "candidate_scores"], _PROPOSAL_OUTPUTS),
        _Chain(step.name, proposal_chain(step.spec, False), heads, _PROPOSAL_OUTPUTS),
        _Chain(f"image_{step.name}", proposal_chain(step.spec, True), [*heads, "images"], _PROPOSAL_OUTPUTS),
    ]


def _pooling_chains(step: Step) -> list[_Chain]:
    features = [f"features_{level}" for level in range(len(step.spec.features))]
    return [_Chain(step.name, pooling_chain(step.spec), [*features, "boxes", "counts"], ["pooled"])]


def _detection_chains(step: Step) -> list[_Chain]:
    inputs = ["proposals", "proposal_counts", "class_logits", "box_deltas", "image_sizes"]
    return [_Chain(step.name, detection_chain(step.spec), inputs, ["boxes", "scores", "labels", "counts"])]


def _standard_layers(step: Step) -> list[_Chain]:
    return []


_PLUGINS: Backend[Callable[[Step], list[_Chain]]] = Backend(
    "the table of TensorRT plugins",
    {
        "network": _standard_layers,
        "propose": _proposal_chains,
        "roi_align": _pooling_chains,
        "pad_rows": _standard_layers,
        "refine_boxes": _standard_layers,
        "class_scores": _standard_layers,
        "select_detections": _detection_chains,
        "pick_class": _standard_layers,
    },
)


def plugin_launches(spec: ModelSpec) -> dict[str, Launch]:
    """Every plugin that a lowering of this model can hold, by its node's op_type."""
    chains = [chain for step in spec.steps for chain in _PLUGINS[step](step)]
    return {op_type: launch for chain in chains for op_type, launch in _by_op_type(chain, spec).items()}


def _by_op_type(chain: _Chain, spec: ModelSpec) -> dict[str, Launch]:
    # The settings are compiled in, and TensorRT takes each name once a process, so the name must tell them apart.
    digest = hashlib.sha256(spec.model_dump_json().encode()).hexdigest()[:12]
    return {f"{chain.name}_{launch.name}_{digest}": launch for launch in chain.launches}


def insert_plugins(graph: ir.Graph, spec: ModelSpec, *, fused: bool) -> None:
    """Replace the merge and the second stage by plugins, and if `fused`, all that leads up to the merge as well.

    The stage nodes that this leaves unused are still in the graph.
    """
    for step in spec.steps:
        if not (chains := _PLUGINS[step](step)):
            continue
        last = _stage_writing(graph, spec, step)
        first = _producer(last.inputs[0]) if fused and step.operation == "propose" else last
        chain = next(chain for chain in chains if len(chain.inputs) == len(first.inputs))
        inputs = {name: value for name, value in zip(chain.inputs, first.inputs, strict=True) if value}
        values = _before_widening(inputs)
        graph.insert_before(last, list(_chain_nodes(chain.name, _by_op_type(chain, spec), values)))
        outputs = [values[name] for name in chain.outputs]
        ir.convenience.replace_nodes_and_values(graph, last, [last], [], last.outputs, outputs)


def _stage_writing(graph: ir.Graph, spec: ModelSpec, step: Step) -> ir.Node:
    """The last of a step's function calls. A user's own network may go on to change the proposals' outputs."""
    outputs = {spec.graph_name(name) for name in step.outputs}
    for node in graph:
        writes_output = any(value.name in outputs for value in node.outputs)
        is_merge = step.operation == "propose" and node.op_type.startswith("MergeLevels")
        if node.domain == DOMAIN and (writes_output or is_merge):
            return node
    raise InputError(f"The model's metadata lists the step {step.name}, but its graph lacks it. Export it again.")


def _chain_nodes(stage: str, chain: dict[str, Launch], values: dict[str, ir.Value]) -> Iterator[ir.Node]:
    """A node for each launch, whose outputs are added to `values`."""
    for op_type, launch in chain.items():
        for name, table in launch.tables.items():
            if name not in values:
                values[name] = _value(f"{DOMAIN}.{stage}.{name}", table.dtype.name)
                yield ir.node("Constant", [], {"value": ir.tensor(table)}, outputs=[values[name]])
        inputs = [values[name] for name in launch.input_names]
        outputs = {name: _value(f"{DOMAIN}.{stage}.{name}", dtype) for name, dtype in launch.output_types.items()}
        values |= outputs
        attributes: dict[str, str | int] = {"plugin_namespace": DOMAIN, "aot": 1}
        yield ir.node(op_type, inputs, attributes, domain=DOMAIN, outputs=list(outputs.values()), name=op_type)


def _value(name: str, dtype: str) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype))))


def _producer(value: ir.Value | None) -> ir.Node:
    node = value.producer() if value else None
    assert node is not None
    return node


def _before_widening(values: dict[str, ir.Value]) -> dict[str, ir.Value]:
    """The kernels read float16 themselves, so a cast from it would only be one more pass over memory."""
    halves = {name: _half_source(value) for name, value in values.items()}
    # A kernel takes all levels of an input in one type.
    wide = {name.rstrip(digits) for name, half in halves.items() if half is None}
    return values | {name: half for name, half in halves.items() if half and name.rstrip(digits) not in wide}


def _half_source(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Cast" else None
    return source if source and (source.dtype, value.dtype) == (ir.DataType.FLOAT16, ir.DataType.FLOAT) else None
