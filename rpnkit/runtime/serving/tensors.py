"""The tensors that a server is told of: their types, their shapes without the batch, and inputs to warm up with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rpnkit.errors import InputError
from rpnkit.runtime.formats.sidecar import Sidecar
from rpnkit.runtime.preprocessing import Size, padded_size, resized_size
from rpnkit.spec import Backend, ModelSpec, Step, head_names
from rpnkit.spec.sizes import ValidSizes

if TYPE_CHECKING:
    import onnx

ANY = -1
Shapes = dict[str, tuple[int, ...]]
_USUAL_PHOTO = (480, 640)


@dataclass(frozen=True)
class Tensor:
    dtype: str  # NumPy's name
    dims: tuple[int, ...]


def _proposal_tensors(step: Step, spec: ModelSpec) -> list[Tensor]:
    rows = step.spec.output_size
    return [Tensor("float32", (rows, 4)), Tensor("float32", (rows,)), Tensor("int32", ())]


def _detection_tensors(step: Step, spec: ModelSpec) -> list[Tensor]:
    rows = step.spec.max_detections
    return [Tensor("float32", (rows, 4)), Tensor("float32", (rows,)), Tensor("int32", (rows,)), Tensor("int32", ())]


def _map_tensors(step: Step, spec: ModelSpec) -> list[Tensor]:
    assert spec.detections
    return [Tensor("float32", (spec.detections.max_detections, ANY, ANY))]


def _padded_tensors(step: Step, spec: ModelSpec) -> list[Tensor]:
    """Of these, only a set of maps for each detection is ever an output, as for keypoints."""
    assert spec.detections
    return [Tensor("float32", (spec.detections.max_detections, ANY, ANY, ANY))]


def _inner_tensors(step: Step, spec: ModelSpec) -> list[Tensor]:
    return []


_OUTPUTS: Backend[Callable[[Step, ModelSpec], list[Tensor]]] = Backend(
    "the table of served tensors",
    {
        "network": _inner_tensors,
        "propose": _proposal_tensors,
        "roi_align": _inner_tensors,
        "pad_rows": _padded_tensors,
        "refine_boxes": _inner_tensors,
        "class_scores": _inner_tensors,
        "select_detections": _detection_tensors,
        "pick_class": _map_tensors,
    },
)


def expected_tensors(spec: ModelSpec) -> dict[str, Tensor]:
    """Every input and output of a model with this spec."""
    tensors = {
        "photos": Tensor("uint8", (ANY, ANY, _channels(spec))),
        "images": Tensor("float32", (_channels(spec), ANY, ANY)),
        "image_sizes": Tensor("int32", (2,)),
    }
    head_type = "float16" if spec.precision == "fp16" else "float32"
    tensors |= {name: Tensor(head_type, (channels, ANY, ANY)) for name, channels, _ in _heads(spec)}
    for step in spec.steps:
        tensors.update(zip(step.outputs, _OUTPUTS[step](step, spec), strict=False))
    if unknown := [name for name in spec.output_names if name not in tensors]:
        raise InputError(f"The table of served tensors has no shape for the output {unknown[0]}. Upgrade rpnkit.")
    return {name: tensors[name] for name in [*spec.input_names, *spec.output_names]}


def engine_tensors(sidecar: Sidecar, subject: str) -> dict[str, Tensor]:
    """The spec's tensors, with the sides that the engine's profile fixes."""
    tensors = expected_tensors(sidecar.model)
    for name, shapes in sidecar.profile.items():
        dims = tuple(low if low == high else ANY for low, high in zip(shapes.min[1:], shapes.max[1:], strict=False))
        wanted = tensors[name].dims
        if len(dims) != len(wanted) or any(side not in (dim, ANY) for dim, side in zip(dims, wanted, strict=True)):
            raise InputError(f"The profile of {name} in {subject} does not fit the model. Build it again.")
        tensors[name] = Tensor(tensors[name].dtype, dims)
    return tensors


def onnx_tensors(spec: ModelSpec, graph: "onnx.GraphProto", subject: str) -> dict[str, Tensor]:
    """What the graph declares, once that is found to agree with its spec and to take any batch."""
    from onnx.helper import tensor_dtype_to_np_dtype

    remedy = "It was changed after it was exported: export it again."
    names = [[value.name for value in values] for values in (graph.input, graph.output)]
    if [set(part) for part in names] != [set(spec.input_names), set(spec.output_names)]:
        raise InputError(
            f"{subject} takes {names[0]} and gives {names[1]}, but its metadata says {spec.input_names} and "
            f"{spec.output_names}. {remedy}"
        )
    expected, declared = expected_tensors(spec), {}
    for value in [*graph.input, *graph.output]:
        kind, wanted = value.type.tensor_type, expected[value.name]
        dtype = tensor_dtype_to_np_dtype(kind.elem_type).name if kind.elem_type else "untyped"
        shape = [dim.dim_value or ANY for dim in kind.shape.dim]
        fits = len(shape) == len(wanted.dims) + 1 and shape[0] == ANY and dtype == wanted.dtype
        if not (fits and all(a == b or ANY in (a, b) for a, b in zip(shape[1:], wanted.dims, strict=True))):
            raise InputError(
                f"{value.name} in {subject} is {dtype} {shape}, but must be {wanted.dtype} {[ANY, *wanted.dims]}, "
                f"where -1 is any size. {remedy}"
            )
        declared[value.name] = Tensor(dtype, tuple(map(max, shape[1:], wanted.dims)))
    return declared


def usual_shapes(spec: ModelSpec) -> Shapes:
    """Each input's shape for an ordinary photo that the model takes."""
    if spec.end_to_end:
        return {"photos": (*_warm_up_photo(spec), _channels(spec))}
    height, width = _network_size(spec, _USUAL_PHOTO)
    if valid := spec.valid_sizes:
        height, width = np.clip((height, width), valid.smallest, valid.largest).tolist()
    shapes: Shapes = {"images": (_channels(spec), height, width), "image_sizes": (2,)}
    shapes |= {name: (channels, -(-height // stride), -(-width // stride)) for name, channels, stride in _heads(spec)}
    return {name: shapes[name] for name in spec.input_names}


def _channels(spec: ModelSpec) -> int:
    return spec.preprocess.channels if spec.preprocess else 3


def _warm_up_photo(spec: ModelSpec) -> Size:
    valid = spec.valid_sizes or ValidSizes()
    for photo in (_USUAL_PHOTO, _USUAL_PHOTO[::-1], (512, 512), valid.smallest, valid.largest):
        if valid.admits(*_network_size(spec, photo)):
            return photo
    raise InputError(
        f"This model is right only for sizes {valid}, and resizes no ordinary photo to one of them. "
        "Export it with a fixed_size among those."
    )


def _network_size(spec: ModelSpec, photo: Size) -> Size:
    recipe = spec.preprocess
    return padded_size(recipe, resized_size(recipe, photo)) if recipe else photo


def full_size(spec: ModelSpec, shapes: Shapes) -> tuple[int, int]:
    """The `image_sizes` of an image that fills inputs of these shapes."""
    stride = 1 if "images" in shapes else spec.proposals.strides[0]
    _, height, width = shapes[spec.input_names[0]]
    return height * stride, width * stride


def _heads(spec: ModelSpec) -> list[tuple[str, int, int]]:
    """Each head output's name, channels and stride."""
    proposals = spec.proposals
    channels = [per_anchor * count for per_anchor in (1, 4) for count in proposals.anchors_per_cell]
    return list(zip(head_names(proposals.levels), channels, proposals.strides * 2, strict=True))
