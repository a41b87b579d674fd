"""Which kernels stand in for each stage of an exported model, and their nodes in a lowered graph."""

import hashlib
from collections.abc import Iterator, Sequence
from string import digits

import numpy as np
import onnx_ir as ir

from rpnkit.kernels.detections import detection_chain
from rpnkit.kernels.launch import Launch
from rpnkit.kernels.pooling import pooling_chain
from rpnkit.kernels.proposals import merge_chain, proposal_chain
from rpnkit.spec import DOMAIN, ModelSpec, head_names

_PROPOSAL_OUTPUTS = ("boxes", "scores", "counts")


def plugin_launches(spec: ModelSpec) -> dict[str, Launch]:
    """Every plugin that a lowering of this model can hold, by its node's op_type."""
    return {name: launch for chain in _chains(spec).values() for name, launch in chain.items()}


def _chains(spec: ModelSpec) -> dict[str, dict[str, Launch]]:
    chains = {
        "proposals": proposal_chain(spec.proposals, False),
        "image_proposals": proposal_chain(spec.proposals, True),
        "merge": merge_chain(spec.proposals),
        "box": pooling_chain(spec.box_pooling) if spec.box_pooling else (),
        "detections": detection_chain(spec.detections) if spec.detections else (),
        "mask": pooling_chain(spec.mask_pooling) if spec.mask_pooling else (),
    }
    # The settings are compiled in, and TensorRT takes each name once a process, so the name must tell them apart.
    digest = hashlib.sha256(spec.model_dump_json().encode()).hexdigest()[:12]
    return {stage: {f"{stage}_{step.name}_{digest}": step for step in chain} for stage, chain in chains.items()}


def insert_plugins(graph: ir.Graph, spec: ModelSpec, *, fused: bool) -> None:
    """Replace the merge and the second stage by plugins, and if `fused`, all that leads up to the merge as well.

    The stage nodes that this leaves unused are still in the graph.
    """
    chains = _chains(spec)
    for node in [node for node in graph if node.domain == DOMAIN]:
        source = node
        outputs: Sequence[str]
        match node.op_type:
            case "MergeLevels" if fused:
                source = _producer(node.inputs[0])
                inputs = [*head_names(spec.proposals.levels), "image_sizes", "images"][: len(source.inputs)]
                stage, outputs = "image_proposals" if "images" in inputs else "proposals", _PROPOSAL_OUTPUTS
            case "MergeLevels":
                stage, inputs, outputs = "merge", ["candidate_boxes", "candidate_scores"], _PROPOSAL_OUTPUTS
            case "MultiLevelRoiAlign" | "MultiLevelRoiAlign_mask":
                stage, outputs = node.op_type.partition("_")[2] or "box", ["pooled"]
                inputs = [*(f"features_{level}" for level in range(len(node.inputs) - 2)), "boxes", "counts"]
            case "SelectDetections":
                stage, outputs = "detections", ["boxes", "scores", "labels", "counts"]
                inputs = ["proposals", "proposal_counts", "class_logits", "box_deltas", "image_sizes"]
            case _:
                continue
        values = _before_widening({name: value for name, value in zip(inputs, source.inputs, strict=True) if value})
        graph.insert_before(node, list(_chain_nodes(stage, chains[stage], values)))
        ir.convenience.replace_nodes_and_values(graph, node, [node], [], node.outputs, [values[n] for n in outputs])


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
