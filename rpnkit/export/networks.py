"""Tracing a post-processor, a detector or a user's own network, with its tensors named."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from rpnkit.errors import InputError, RpnkitError
from rpnkit.export.conditions import Conditions, SizeWatcher
from rpnkit.export.deformable import replace_deformable_convolutions
from rpnkit.export.detector import TracedDetector
from rpnkit.export.proposals import Proposals
from rpnkit.export.size_search import TRACED_BATCH, TRACED_ROWS
from rpnkit.export.trace_errors import explained, require_standard_operators
from rpnkit.export.tracing import Example, trace
from rpnkit.frameworks import Source, load_source
from rpnkit.frameworks.live.borrowing import borrowed, use_float32
from rpnkit.frameworks.live.frameworkless import OwnNetwork, PlainSteps
from rpnkit.frameworks.live.original import only_size
from rpnkit.frameworks.live.refusals import describe_error
from rpnkit.reference import Detector
from rpnkit.reference.detector import by_file_name
from rpnkit.runtime.preprocessing import padded_size, resized_size
from rpnkit.spec import ModelSpec, PreprocessSpec, ProposalSpec, head_names

Size = tuple[int, int]  # height, width

_ORDINARY_PHOTOS = ((480, 640), (640, 480))
_TRACED_SIZE = (384, 512)  # for a network that does not say which sizes it is given
_LARGEST_PADDING = 128
_SMALL_SIDE = 256


def as_source(
    model: ProposalSpec | nn.Module | Source, proposals_only: bool, preprocess: PreprocessSpec | None
) -> Source:
    """What `to_onnx` was given, with its options."""
    if not isinstance(model, ProposalSpec | nn.Module | Source):
        raise InputError(f"Cannot export a {type(model).__name__}. Give a ProposalSpec or a torch.nn.Module.")
    source = load_source(model, proposals_only=proposals_only)
    if preprocess is None or preprocess == source.spec.preprocess:
        return source
    if not isinstance(preprocess, PreprocessSpec):
        raise InputError(f"preprocess is a {type(preprocess).__name__}, but must be a rpnkit.spec.PreprocessSpec.")
    if source.original is None:
        raise InputError("preprocess does not apply to a post-processor, which takes no photos. Leave it out.")
    if not isinstance(source.original, OwnNetwork | PlainSteps):
        raise InputError(
            "preprocess is for your own network, but this framework's model prepares photos in a way of its own. "
            "Change its sizes with rpnkit.frameworks.load_source(model, overrides={...}), and export that."
        )
    return source.describe(preprocess=preprocess)


def ordinary_sizes(spec: ModelSpec) -> list[Size]:
    """The padded sizes of a landscape and a portrait photo, where the model says what it resizes photos to."""
    recipe = spec.preprocess
    if recipe is None or not (recipe.min_size or recipe.fixed_size):
        return []
    return [padded_size(recipe, resized_size(recipe, photo)) for photo in _ORDINARY_PHOTOS]


def side_multiple(spec: ModelSpec) -> int:
    """What the sides of the network's input are multiples of. With no recipe, that is taken to be a coarse stride."""
    if spec.preprocess:
        return math.lcm(spec.preprocess.size_divisible, spec.preprocess.canvas.divisor if spec.preprocess.canvas else 1)
    strides = spec.proposals.strides
    return max((stride for stride in strides if stride <= _LARGEST_PADDING), default=strides[0])


def trace_source(source: Source, precision: str) -> tuple[ir.Model, Conditions]:
    """The graph, with each tensor between two steps as an output. Only a post-processor is traced in `precision`."""
    size = _size_to_trace(source.spec)
    if source.original is None:
        dtype = torch.float16 if precision == "fp16" else torch.float32
        return trace_postprocessor(source.spec, dtype), Conditions(size)
    network = source.exportable
    # The user's model is borrowed too, since a hook may write to it.
    with borrowed(source.original.model), borrowed(network), torch.no_grad():
        use_float32(network, "cpu")
        network.eval()
        images = torch.zeros(TRACED_BATCH, _channels(source.spec), *size)
        image_sizes = torch.tensor([size] * TRACED_BATCH, dtype=torch.int32)
        examples: list[Example] = [(images, (0, 2, 3)), (image_sizes, (0,))]
        trace_it = _trace_detector if isinstance(network, Detector) else _trace_own_network
        model, watcher = trace_it(source, examples)
    replace_deformable_convolutions(model)
    require_standard_operators(model)
    return model, watcher.conditions(size, model)


def _channels(spec: ModelSpec) -> int:
    return spec.preprocess.channels if spec.preprocess else 3


def _size_to_trace(spec: ModelSpec) -> Size:
    """The size of an ordinary photo, so that a branch on the size goes the way that it does in use."""
    if size := only_size(spec.preprocess):
        return size
    height, width = next(iter(ordinary_sizes(spec)), _TRACED_SIZE)
    # Tracing takes a map of one cell as fixed, and two equal sides as one.
    multiple, coarsest = side_multiple(spec), max(spec.proposals.strides)
    height = max(height, 2 * coarsest)
    width = max(width, height + coarsest)
    return height + -height % multiple, width + -width % multiple


def trace_postprocessor(spec: ModelSpec, dtype: torch.dtype) -> ir.Model:
    proposals = spec.proposals
    examples: list[Example] = [
        (torch.zeros(TRACED_BATCH, channels * anchors, 9 + 2 * level, 50 + 2 * level, dtype=dtype), (0, 2, 3))
        for channels in (1, 4)
        for level, anchors in enumerate(proposals.anchors_per_cell)
    ]

    def propose(*inputs: Tensor) -> Any:
        return Proposals(proposals).forward(inputs[: proposals.levels], inputs[proposals.levels : -1], inputs[-1])

    model = trace(propose, [*examples, (torch.ones(TRACED_BATCH, 2, dtype=torch.int32), (0,))], spec.input_names)
    _name(model.graph.outputs, spec.output_names)
    return model


def _trace_own_network(source: Source, examples: Sequence[Example]) -> tuple[ir.Model, SizeWatcher]:
    spec, watcher = source.spec, SizeWatcher(source.exportable)
    assert source.original is not None
    height, width = examples[0][0].shape[2:]
    try:  # an eager run gives plainer errors: a head that does not fit its spec, or wrong outputs
        source.original.record(1, height, width, "cpu")
    except (MemoryError, RpnkitError):
        raise
    except Exception as error:  # it is the user's code
        raise InputError(
            f"The model fails on an image of {list(examples[0][0].shape[1:])} with {describe_error(error)}. "
            "It must take (images, image_sizes). If it takes one size only, give its `preprocess` that fixed_size."
        ) from error
    with explained(watcher):
        model = trace(watcher, examples, spec.input_names)
    _name(model.graph.outputs, spec.output_names)
    select = next(node for node in model.graph if node.op_type == "SelectCandidates")
    _name(select.inputs, head_names(spec.proposals.levels))
    return model, watcher


def _trace_detector(source: Source, examples: Sequence[Example]) -> tuple[ir.Model, SizeWatcher]:
    spec, names = source.spec, _border_names(source.exportable)
    pooled = [step.outputs[0] for step in spec.steps_of("roi_align")]
    stand_ins: list[Example] = [(torch.zeros(TRACED_ROWS + 2 * i), (0,)) for i in range(len(pooled))]
    watcher = SizeWatcher(TracedDetector(source.exportable, names))
    with explained(watcher):
        model = trace(watcher, [*examples, *stand_ins], spec.input_names)
    graph = model.graph
    tensors = dict(zip(names, graph.outputs, strict=True))
    _name(graph.outputs, names)
    for name in reversed(pooled):
        graph.inputs.pop().replace_all_uses_with(tensors[name])
    graph.sort()
    return model, watcher


def _border_names(detector: Detector) -> list[str]:
    """Of every tensor that a step writes. Only running the backbone tells how many feature maps it gives."""
    spec, multiple = detector.spec, side_multiple(detector.spec)
    size = only_size(spec.preprocess) or (_SMALL_SIDE, _SMALL_SIDE)
    images = torch.zeros(1, _channels(spec), *(side + -side % multiple for side in size))
    levels = [None] * spec.proposals.levels
    written: dict[str, Any] = {name: levels for step in spec.steps for name in step.outputs}
    return list(by_file_name(written | detector.run_step(spec.steps[0], {"images": images})))


def _name(values: Sequence[ir.Value | None], names: Sequence[str]) -> None:
    for value, name in zip(values, names, strict=False):
        assert value is not None
        value.name = name
