"""The tensors that a server is told of: their types, their shapes without the batch, and inputs to warm up with."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rpnkit.errors import InputError
from rpnkit.runtime.preprocessing import padded_size, resized_size
from rpnkit.spec import ModelSpec, head_names

if TYPE_CHECKING:
    import onnx

ANY = -1
Shapes = dict[str, tuple[int, ...]]
_WARM_UP_PHOTO = (480, 640)


@dataclass(frozen=True)
class Tensor:
    dtype: str  # NumPy's name
    dims: tuple[int, ...]


def expected_tensors(spec: ModelSpec) -> dict[str, Tensor]:
    """Every input and output of a model with this spec."""
    rows = spec.detections.max_detections if spec.detections else spec.proposals.output_size
    tensors = {
        "images": Tensor("float32", (3, ANY, ANY)),
        "image_sizes": Tensor("int32", (2,)),
        "boxes": Tensor("float32", (rows, 4)),
        "scores": Tensor("float32", (rows,)),
        "labels": Tensor("int32", (rows,)),
        "counts": Tensor("int32", ()),
        "masks": Tensor("float32", (rows, ANY, ANY)),
    }
    head_type = "float16" if spec.precision == "fp16" else "float32"
    tensors |= {name: Tensor(head_type, (channels, ANY, ANY)) for name, channels, _ in _heads(spec)}
    return {name: tensors[name] for name in [*spec.input_names, *spec.output_names]}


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
    """Each input's shape for an ordinary photo."""
    recipe = spec.preprocess
    height, width = padded_size(recipe, resized_size(recipe, _WARM_UP_PHOTO)) if recipe else _WARM_UP_PHOTO
    shapes: Shapes = {"images": (3, height, width), "image_sizes": (2,)}
    shapes |= {name: (channels, -(-height // stride), -(-width // stride)) for name, channels, stride in _heads(spec)}
    return {name: shapes[name] for name in spec.input_names}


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
