"""From a spec or a model to one checked ONNX file."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, Literal

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

import rpnkit
from rpnkit.errors import InputError, require, unknown_name
from rpnkit.export.detector import TracedDetector
from rpnkit.export.precision import narrow_networks
from rpnkit.export.proposals import Proposals
from rpnkit.export.tracing import Example, trace
from rpnkit.files import StrPath, write_file
from rpnkit.reference import Detector
from rpnkit.spec import DOMAIN, METADATA_KEY, ModelSpec, PreprocessSpec, ProposalSpec, head_names, standard_steps

_BATCH = 2  # tracing takes a size of 1 as fixed
_IMAGE = (384, 512)  # divisible by every usual stride, and at least two cells on the coarsest level


def to_onnx(
    source: ProposalSpec | nn.Module,
    path: StrPath,
    *,
    precision: Literal["fp32", "fp16"] = "fp32",
    inline: bool = False,
    proposals_only: bool = False,
    preprocess: PreprocessSpec | None = None,
) -> ModelSpec:
    """Write `source` as one ONNX file of standard operators, with dynamic batch, height and width.

    Args:
        source: a spec, for its post-processor; a torchvision or detectron2 detector; or your own module that takes
            (images, image_sizes) and returns what the one `Proposals` inside it returns. It is left unchanged.
        precision: of the networks, or of a post-processor's inputs. The stages are always float32.
        inline: flatten the stages, for runtimes that take no functions. No engine can be built from the result.
        proposals_only: leave out a detector's second stage.
        preprocess: how your own module's photos are prepared, which lets the runtime take photos for it.

    Returns:
        What the file's metadata says.
    """
    require("onnxscript", "export", "Exporting")
    if precision not in ("fp32", "fp16"):
        raise InputError(unknown_name("precision", precision, ("fp32", "fp16")))
    with _quiet(), torch.no_grad():
        if isinstance(source, ProposalSpec | Proposals):
            proposals = source.proposal_spec if isinstance(source, Proposals) else source
            spec = ModelSpec.of_postprocessor(proposals)
            model = _trace_postprocessor(spec, torch.float16 if precision == "fp16" else torch.float32)
        else:
            spec, model = _trace_network(source, proposals_only, preprocess)
            if precision == "fp16":
                narrow_networks(model)
    # The other tensors at the stages' borders were outputs so that they would keep their names.
    outputs = {value.name: value for value in model.graph.outputs}
    model.graph.outputs[:] = [outputs[name] for name in spec.output_names]
    passes.RemoveUnusedNodesPass()(model)
    versions = {name: version(name) for name in ("torch", "onnx", "onnxscript")} | {"rpnkit": rpnkit.__version__}
    spec = spec.replace(precision=precision, versions=spec.versions | versions)
    _describe(model, spec)
    if inline:
        passes.InlinePass()(model)
        model.functions.clear()
        del model.opset_imports[DOMAIN]
    write_file(path, _serialize(model))
    return spec


def _trace_postprocessor(spec: ModelSpec, dtype: torch.dtype) -> ir.Model:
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


def _trace_network(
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


def _describe(model: ir.Model, spec: ModelSpec) -> None:
    """Give the interface's dimensions readable names, and drop what tracing noted of the exporting machine."""
    graph = model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            if value.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None and value.name is not None
        sizes: list[Any] = ["batch", *value.shape[1:]]
        if value.is_graph_input() and len(sizes) == 4:
            level = value.name.partition("_")[2]
            sizes[2:] = [f"{side}_{level}" if level else side for side in ("height", "width")]
        value.shape = ir.Shape(sizes)
    graph.metadata_props.clear()
    model.ir_version = 10  # the first whose functions hold types and shapes
    model.producer_name, model.producer_version = "rpnkit", rpnkit.__version__
    model.metadata_props[METADATA_KEY] = json.dumps(spec.to_dict())


def _serialize(model: ir.Model) -> bytes:
    weights = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if weights > onnx.checker.MAXIMUM_PROTOBUF - (8 << 20):
        raise InputError(f"The weights take {weights / 2**30:.1f} GiB, but one ONNX file holds 2. Try fp16.")
    content = ir.to_proto(model).SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    return content


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes about its own internals, which it repeats for every stage."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
