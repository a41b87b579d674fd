"""From a spec or a model to one checked ONNX file."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, get_args

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import nn

import rpnkit
from rpnkit.errors import InputError, require, unknown_name
from rpnkit.export.end_to_end import take_photos
from rpnkit.export.networks import trace_network, trace_postprocessor
from rpnkit.export.precision import narrow_networks
from rpnkit.export.proposals import Proposals
from rpnkit.export.quantization import Calibration, calibration_photos, quantize_networks
from rpnkit.export.winograd import add_winograd_bodies
from rpnkit.files import StrPath, write_file
from rpnkit.frameworks import Source
from rpnkit.runtime.formats.bodies import select_bodies
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.spec import DOMAIN, METADATA_KEY, ModelSpec, PreprocessSpec, ProposalSpec
from rpnkit.spec.model import Precision, Target


def to_onnx(
    source: ProposalSpec | nn.Module | Source,
    path: StrPath,
    *,
    precision: Precision = "fp32",
    inline: bool = False,
    proposals_only: bool = False,
    preprocess: PreprocessSpec | None = None,
    target: Target = "cpu",
    end_to_end: bool = False,
    calibration: Calibration | None = None,
    min_agreement: float | None = None,
    progress: Callable[[str], object] = lambda phase: None,
) -> ModelSpec:
    """Write `source` as one ONNX file of standard operators, with dynamic batch, height and width.

    Args:
        source: a spec, for its post-processor; a torchvision or detectron2 detector; your own module that takes
            (images, image_sizes) and returns what the one `Proposals` inside it returns; or what `load_source`
            gave. It is left unchanged.
        precision: of the networks, or of a post-processor's inputs. The stages are always float32.
        inline: flatten the stages, for runtimes that take no functions. No engine can be built from the result.
        proposals_only: leave out a detector's second stage.
        preprocess: how your own module's photos are prepared, which lets the runtime take photos for it.
        target: the device that the file is tuned for when a stock ONNX Runtime runs it.
        end_to_end: take raw uint8 photos, and return boxes in their pixels.
        calibration: for int8, photos like those that the model will see: files, folders or arrays.
        min_agreement: for int8, the share of float32's confident objects that it must keep; 0.95 by default.
        progress: is told of each phase as it starts.

    Returns:
        What the file's metadata says.
    """
    require("onnxscript", "export", "Exporting")
    for option, value, known in (("precision", precision, get_args(Precision)), ("target", target, get_args(Target))):
        if value not in known:
            raise InputError(unknown_name(option, str(value), known))
    photos = calibration_photos(precision, calibration, min_agreement)
    exportable = source.exportable if isinstance(source, Source) else source
    progress("Tracing")
    with _quiet(), torch.no_grad():
        if isinstance(exportable, ProposalSpec | Proposals):
            proposals = exportable.proposal_spec if isinstance(exportable, Proposals) else exportable
            spec = ModelSpec.of_postprocessor(proposals)
            model = trace_postprocessor(spec, torch.float16 if precision == "fp16" else torch.float32)
        else:
            spec, model = trace_network(exportable, proposals_only, preprocess)
            if precision == "fp16":
                narrow_networks(model)
    # The other tensors at the stages' borders were outputs so that they would keep their names.
    outputs = {value.name: value for value in model.graph.outputs}
    model.graph.outputs[:] = [outputs[name] for name in spec.output_names]
    passes.RemoveUnusedNodesPass()(model)
    versions = {name: version(name) for name in ("torch", "onnx", "onnxscript")} | {"rpnkit": rpnkit.__version__}
    spec = spec.replace(target=target, versions=spec.versions | versions)
    quantization = None
    if precision == "int8":
        model, quantization = quantize_networks(model, spec, photos, min_agreement, progress)
    spec = spec.replace(precision=precision, quantization=quantization)
    if precision != "fp16" and not inline:  # a flat file could not be switched back for a GPU
        add_winograd_bodies(model)
    select_bodies(model, target)
    _describe(model, spec)
    if end_to_end:
        recipe_of(spec)
        spec = spec.replace(end_to_end=True)
        take_photos(model, spec)
        model.metadata_props[METADATA_KEY] = json.dumps(spec.to_dict())
    if inline:
        passes.InlinePass()(model)
        model.functions.clear()
        del model.opset_imports[DOMAIN]
    write_file(path, _serialize(model))
    return spec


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
