"""From a spec or a model to one checked ONNX file."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.metadata import version
from typing import Any, get_args

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import nn

import rpnkit
from rpnkit.errors import InputError, require, unknown_name
from rpnkit.export.bands import run_bottlenecks_in_bands
from rpnkit.export.check import check_end_to_end, check_file
from rpnkit.export.conditions import Conditions
from rpnkit.export.end_to_end import end_to_end_recipe, take_photos
from rpnkit.export.group_norms import sum_group_norms_by_row
from rpnkit.export.networks import as_source, trace_source
from rpnkit.export.norms import fold_norms
from rpnkit.export.precision import narrow_networks
from rpnkit.export.quantization import Calibration, calibration_photos, quantize_networks
from rpnkit.export.upsampling import upsample_channels_last
from rpnkit.export.winograd import add_winograd_bodies
from rpnkit.files import StrPath, write_file
from rpnkit.frameworks import Source
from rpnkit.garbage import rare_collections
from rpnkit.runtime.formats.bodies import select_bodies
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.spec import DOMAIN, METADATA_KEY, ModelSpec, PreprocessSpec, ProposalSpec
from rpnkit.spec.model import Precision, Target


@rare_collections()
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
    bit_depth: int | None = None,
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
        bit_depth: for int8, how many bits of a 16-bit calibration photo are used.
        progress: is told of each phase as it starts.

    Returns:
        What the file's metadata says.

    Raises:
        InputError: if the file does not match the model's own call on made-up images. Nothing is written then.
    """
    require("onnxscript", "export", "Exporting")
    for option, value, known in (("precision", precision, get_args(Precision)), ("target", target, get_args(Target))):
        if value not in known:
            raise InputError(unknown_name(option, str(value), known))
    photos = calibration_photos(precision, calibration, min_agreement, bit_depth)
    require("onnxruntime", "cpu", "Exporting runs each file against its model before keeping it. That")
    source = as_source(source, proposals_only, preprocess)
    if end_to_end or precision == "int8":
        _require_photos(source.spec, "--end-to-end" if end_to_end else "--precision int8")
    if end_to_end:
        end_to_end_recipe(source.spec)

    progress("Tracing")
    versions = {name: version(name) for name in ("torch", "onnx", "onnxscript")} | {"rpnkit": rpnkit.__version__}
    float_precision = "fp16" if precision == "fp16" else "fp32"
    spec = source.spec.replace(precision=float_precision, target=target, versions=source.spec.versions | versions)
    model, conditions = _trace(source, spec)

    # INT8 is lossy, so the graph that it starts from is checked, and its own loss is measured on the user's photos.
    progress("Checking")
    checked = model.clone() if precision == "int8" else model
    _finish(checked, spec, inline, tune=precision == "fp32")
    spec = check_file(_for_each_device(checked, spec, inline), source, spec, conditions)
    if precision == "int8":
        model, quantization = quantize_networks(model, spec, photos, min_agreement, progress)
        spec = spec.replace(precision=precision, quantization=quantization)
        _finish(model, spec, inline, tune=True)
    if end_to_end:
        spec = spec.replace(end_to_end=True)
        take_photos(model, spec)
    model.metadata_props[METADATA_KEY] = json.dumps(spec.to_dict())
    content = _serialize(model)
    onnx.checker.check_model(content, full_check=True)
    if end_to_end:
        check_end_to_end(content, source, spec)
    write_file(path, content)
    return spec


def _require_photos(spec: ModelSpec, option: str) -> None:
    try:
        recipe_of(spec)
    except InputError as error:
        raise InputError(f"{option} needs a model that takes photos. {error}") from error


def _trace(source: Source, spec: ModelSpec) -> tuple[ir.Model, Conditions]:
    with _quiet(), torch.no_grad():
        model, conditions = trace_source(source, spec.precision)
        if spec.precision == "fp16" and spec.kind != "postprocessor":
            narrow_networks(model)
    # The other tensors at the stages' borders were outputs so that they would keep their names.
    outputs = {value.name: value for value in model.graph.outputs}
    model.graph.outputs[:] = [outputs[name] for name in spec.output_names]
    passes.RemoveUnusedNodesPass()(model)
    sum_group_norms_by_row(model)
    return model, conditions


def _for_each_device(model: ir.Model, spec: ModelSpec, inline: bool) -> list[bytes]:
    """Serialize `model`. A file for CUDA comes again with the bodies that `load` chooses for a CPU."""
    if spec.target == "cpu" or inline:
        return [_serialize(model)]
    for_cpu = model.clone()
    select_bodies(for_cpu, "cpu")
    return [_serialize(model), _serialize(for_cpu)]


def _finish(model: ir.Model, spec: ModelSpec, inline: bool, tune: bool) -> None:
    """Make the traced graph the one that the file holds."""
    _describe(model)
    if tune and not inline:  # a flat file could not be switched back for a GPU
        _tune_for_cpu(model, spec)
    select_bodies(model, spec.target)
    if inline:
        passes.InlinePass()(model)
        model.functions.clear()
        del model.opset_imports[DOMAIN]


def _tune_for_cpu(model: ir.Model, spec: ModelSpec) -> None:
    fold_norms(model)
    if spec.precision == "fp32":  # INT8 leaves only scattered layers in float, which would not repay the cutting
        run_bottlenecks_in_bands(model)
    add_winograd_bodies(model)
    upsample_channels_last(model)


def _describe(model: ir.Model) -> None:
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


def _serialize(model: ir.Model) -> bytes:
    weights = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    if weights > onnx.checker.MAXIMUM_PROTOBUF - (8 << 20):
        raise InputError(f"The weights take {weights / 2**30:.1f} GiB, but one ONNX file holds 2. Try fp16.")
    return ir.to_proto(model).SerializeToString()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes about its own internals, and the graph that it prints when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
