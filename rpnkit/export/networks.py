"""Tracing a post-processor, a detector or a user's own network, with its tensors named."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from rpnkit.errors import InputError
from rpnkit.export.detector import TracedDetector
from rpnkit.export.proposals import Proposals
from rpnkit.export.tracing import Example, trace
from rpnkit.reference import Detector
from rpnkit.spec import ModelSpec, PreprocessSpec, head_names, standard_steps

_BATCH = 2  # tracing takes a size of 1 as fixed
_IMAGE = (384, 512)  # divisible by every usual stride, and at least two cells on the coarsest level


def trace_postprocessor(spec: ModelSpec, dtype: torch.dtype) -> ir.Model:
    proposals = spec.proposals
    examples: list[Example] = [
        (torch.zeros(_BATCH, channels * anchors, 9 + 2 * level, 50 + 2 * level, dtype=dtype), (0, 2, 3))
        for channels in (1, 4)
        for level, anchors in enumerate(proposals.anchors_per_cell)
    ]

    def propose(*inputs: Tensor) -> Any:
        return Proposals(proposals).forward(inputs[: proposals.levels], inputs[proposals.levels : -1], inputs[-1])

    model = trace(propose, [*examples, (torch.ones(_BATCH, 2, dtype=torch.int32), (0,))], spec.input_names)
    _name(model.graph.outputs, spec.output_names)
    return model


def trace_network(
    source: nn.Module, proposals_only: bool, preprocess: PreprocessSpec | None
) -> tuple[ModelSpec, ir.Model]:
    from rpnkit.frameworks import adapt

    if not isinstance(source, nn.Module):
        raise InputError(f"Cannot export a {type(source).__name__}. Give a ProposalSpec or a torch.nn.Module.")
    own = [module for module in source.modules() if isinstance(module, Proposals)]
    if len(own) > 1:
        raise InputError(f"The model holds {len(own)} Proposals modules. It must hold exactly one.")
    network = _for_inference(source if own or isinstance(source, Detector) else adapt(source, proposals_only))
    if isinstance(network, Detector):
        spec = network.spec = network.spec.without_second_stage() if proposals_only else network.spec
    else:
        recipe = preprocess or getattr(source, "preprocess", None)
        recipe = recipe if isinstance(recipe, PreprocessSpec) else None
        spec = ModelSpec(steps=standard_steps(own[0].proposal_spec), preprocess=recipe)

    images, sizes = torch.zeros(_BATCH, 3, *_IMAGE), torch.tensor([_IMAGE] * _BATCH, dtype=torch.int32)
    examples: list[Example] = [(images, (0, 2, 3)), (sizes, (0,))]
    # An eager run first gives the plain errors: a head that does not fit its spec, or wrong outputs.
    if isinstance(network, Detector):
        return spec, _trace_detector(network, examples, list(network.trace(images[:1], sizes[:1])))
    outputs = network(images[:1], sizes[:1])
    if not isinstance(outputs, tuple | list) or len(outputs) != len(spec.output_names):
        raise InputError("The model must return the (boxes, scores, counts) of its Proposals module.")
    model = trace(network, examples, spec.input_names)
    _name(model.graph.outputs, spec.output_names)
    select = next(node for node in model.graph if node.op_type == "SelectCandidates")
    _name(select.inputs, head_names(spec.proposals.levels))
    return spec, model


def _trace_detector(detector: Detector, examples: Sequence[Example], names: Sequence[str]) -> ir.Model:
    spec = detector.spec
    pooled = [step.outputs[0] for step in spec.steps_of("roi_align")]
    stand_ins: list[Example] = [(torch.zeros(11 + 2 * i), (0,)) for i in range(len(pooled))]
    model = trace(TracedDetector(detector, names), [*examples, *stand_ins], spec.input_names)
    graph = model.graph
    tensors = dict(zip(names, graph.outputs, strict=True))
    _name(graph.outputs, names)
    for name in reversed(pooled):
        graph.inputs.pop().replace_all_uses_with(tensors[name])
    graph.sort()
    return model


def _for_inference(network: nn.Module) -> nn.Module:
    """A float32 copy on the CPU in eval mode, so that the user's own model stays as it is."""
    return copy.deepcopy(network).to("cpu", torch.float32).to(memory_format=torch.contiguous_format).eval()


def _name(values: Sequence[ir.Value | None], names: Sequence[str]) -> None:
    for value, name in zip(values, names, strict=False):
        assert value is not None
        value.name = name
