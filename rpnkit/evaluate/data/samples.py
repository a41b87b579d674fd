"""The user's data: photos, or a model's input tensors as people save them."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rpnkit.errors import InputError
from rpnkit.evaluate.data.tensor_files import Array, open_tensors
from rpnkit.files import StrPath
from rpnkit.runtime.inputs import check_shapes
from rpnkit.runtime.photos import find_photos, read_photo
from rpnkit.runtime.pixels import checked_photo
from rpnkit.runtime.preprocessing import check_image_size, recipe_of, resized_size
from rpnkit.spec import ModelSpec, ProposalSpec, limits

Data = StrPath | Array | Iterable[StrPath | Array]

_TENSOR_SUFFIXES = (".safetensors", ".npz")


@dataclass(frozen=True)
class DataFile:
    """A file, or else the `pixels` of a photo that was given as an array."""

    path: Path
    name: str
    bit_depth: int | None = None
    pixels: Array | None = field(default=None, compare=False, repr=False)

    @property
    def digest(self) -> str:
        if self.pixels is None:
            return sha256(self.path)
        return hashlib.sha256(str(self.pixels.shape).encode() + self.pixels.tobytes()).hexdigest()

    @property
    def is_photo(self) -> bool:
        return self.path.suffix.lower() not in _TENSOR_SUFFIXES


@dataclass(frozen=True)
class Sample:
    """One file: a `photo` as the model takes it, or else a batch of the model's `inputs`."""

    name: str
    digest: str
    photo: Array | None
    inputs: dict[str, Array]

    def inputs_of(self, image: int) -> dict[str, Array]:
        """That image's inputs, as a batch of one."""
        return {name: array[image : image + 1] for name, array in self.inputs.items()}

    def scale(self, spec: ModelSpec) -> Array:
        """How many of its pixels one of the network's is: down, then across."""
        if self.photo is None:
            return np.ones(2)
        return np.divide(self.photo.shape[:2], resized_size(recipe_of(spec), self.photo.shape[:2]))


def sha256(path: StrPath) -> str:
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def find_data(data: Data, spec: ModelSpec, bit_depth: int | None = None) -> list[DataFile]:
    """The files that a model of that kind takes among `data` and in its folders, then its photos given as arrays."""
    items = as_items(data)
    arrays = [item for item in items if not isinstance(item, str | PathLike)]
    paths = [Path(item) for item in items if isinstance(item, str | PathLike)]
    files = _find_files(paths, spec, bit_depth) if paths or not arrays else []
    for position, array in enumerate(arrays):
        name = f"photo {position}"
        files.append(DataFile(Path(name), name, pixels=_checked_photo(spec, name, array)))
    return files


def as_items(data: Data | None) -> list[StrPath | Array]:
    """One path or photo, or several, as a list."""
    if data is None:
        return []
    is_one = isinstance(data, str | PathLike) or not isinstance(data, Iterable) or getattr(data, "ndim", 4) != 4
    return [data] if is_one else list(data)  # type: ignore[list-item, arg-type]


def _checked_photo(spec: ModelSpec, name: str, given: Any) -> Array:
    pixels = checked_photo(recipe_of(spec), given, f"In the data, {name}")
    check_image_size(f"In the data, {name}", *pixels.shape[:2])
    return np.ascontiguousarray(pixels)


def _find_files(given: list[Path], spec: ModelSpec, bit_depth: int | None) -> list[DataFile]:
    if absent := [path for path in given if not path.exists()]:
        raise InputError(f"{absent[0]} does not exist. --data takes files, or folders of them.")
    tensor_files = [path for path in given if path.suffix.lower() in _TENSOR_SUFFIXES]
    if spec.end_to_end and tensor_files:
        raise InputError(f"This model is end to end, so it takes photos and not tensors such as {tensor_files[0]}.")
    if spec.preprocess and len(tensor_files) < len(given):
        return [DataFile(Path(str(photo.path)), photo.name, bit_depth) for photo in find_photos(given)]
    found: dict[Path, DataFile] = {}
    for path in given:
        root = path if path.is_dir() else path.parent
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(root)
            if file.suffix.lower() in _TENSOR_SUFFIXES and not any(part.startswith(".") for part in name.parts):
                found.setdefault(file.resolve(), DataFile(file, name.as_posix()))
            elif file == path and not file.name.startswith("."):
                raise InputError(f"{file} is not a .safetensors or .npz file. {_takes(spec)}")
    if not found:
        raise InputError(f"There are no .safetensors or .npz files in {', '.join(map(str, given))}. {_takes(spec)}")
    files = list(found.values())
    return files if len({file.name for file in files}) == len(files) else [DataFile(f.path, str(f.path)) for f in files]


def _takes(spec: ModelSpec) -> str:
    if spec.kind == "postprocessor":
        return "This model is a post-processor: it takes RPN head outputs, not photos."
    return "This model has no pre-processing recipe: it takes the tensors `images` and `image_sizes`, not photos."


def read_sample(file: DataFile, spec: ModelSpec) -> Sample:
    """The photo, or the tensors checked and in the model's types."""
    name = file.name.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    if file.is_photo:
        recipe_of(spec)
        photo = read_photo(file.path, file.bit_depth, spec=spec) if file.pixels is None else file.pixels
        return Sample(name, file.digest, photo, {})
    with open_tensors(file.path, zipped=file.path.suffix.lower() == ".npz") as tensors:
        names = _wanted(tensors.names, spec)
        inputs = _as_inputs(dict(zip(names, tensors.read(names), strict=True)), spec)
    return Sample(name, file.digest, None, inputs)


def input_type(spec: ModelSpec) -> type:
    return np.float16 if (spec.kind, spec.precision) == ("postprocessor", "fp16") else np.float32


def _wanted(present: set[str], spec: ModelSpec) -> list[str]:
    names, levels = spec.input_names, spec.proposals.levels
    if missing := [name for name in names if name not in present]:
        others = sorted(name for name in present if name not in names)
        has = f" It also has {', '.join(others[:12])}." if others else ""
        raise InputError(f"the tensor {missing[0]!r} is missing. The model takes {', '.join(names)}.{has}")
    if spec.kind == "postprocessor" and f"objectness_{levels}" in present:
        raise InputError(f"it has objectness_{levels}, but the model has only {levels} level(s). Check the spec.")
    return [name for name in (*names, "padded_size") if name in present]


def _as_inputs(tensors: dict[str, Array], spec: ModelSpec) -> dict[str, Array]:
    inputs: dict[str, Any] = {}
    for name in spec.input_names[:-1]:
        values = tensors[name]
        if "float" not in values.dtype.name:
            raise InputError(f"{name} is {values.dtype}, but must be float16, float32 or float64.")
        with np.errstate(over="ignore"):
            inputs[name] = np.ascontiguousarray(values[None] if values.ndim == 3 else values, input_type(spec))
    inputs["image_sizes"] = _whole_numbers("image_sizes", np.atleast_2d(tensors["image_sizes"]))
    check_shapes(spec, inputs)
    if spec.kind == "postprocessor":
        _check_heads(spec.proposals, inputs, tensors.get("padded_size"))
    return inputs


def _whole_numbers(name: str, values: Array) -> Array:
    if (
        values.dtype.kind not in "iuf"
        or not ((values >= 1) & (values <= limits.MAX_SIDE) & (values == values.round())).all()
    ):
        raise InputError(
            f"{name} holds {values.ravel()[:8].tolist()}, but must hold whole heights and widths, "
            f"from 1 to {limits.MAX_SIDE:,}."
        )
    return np.ascontiguousarray(values, np.int32)


def _check_heads(spec: ProposalSpec, inputs: Mapping[str, Array], padded_size: Array | None) -> None:
    *heads, sizes = inputs.values()
    objectness = heads[: spec.levels]
    lowest, highest = np.min([t.min() for t in objectness]), np.max([t.max() for t in objectness])
    if 0 <= lowest < highest <= 1:
        raise InputError(
            f"every objectness value is from {lowest:.3g} to {highest:.3g}, so these look like probabilities. "
            "Save the logits: the head's outputs before the sigmoid, or foreground minus background before a softmax."
        )
    grids = np.array([t.shape[2:] for t in objectness])
    assumed = grids[0] * spec.strides[0]
    covered = assumed + 2 * spec.strides[0]  # convolutions with no padding lose a cell or so
    if (sizes > covered).any() and (sizes[:, ::-1] <= covered).all():
        raise InputError(
            f"image_sizes reaches {sizes.max(0).tolist()}, but the first level covers only {assumed.tolist()}. "
            "Give each image's height, then its width."
        )
    if padded_size is not None and spec.rules.strides_from_grid:
        padded = _whole_numbers("padded_size", padded_size).ravel()[-2:]
        if (padded // grids != assumed // grids).any():
            raise InputError(
                f"padded_size is {padded.tolist()}, but a post-processor takes it to be the first level's grid times "
                f"its stride, {assumed.tolist()}, which gives other anchors in {spec.dialect}. "
                f"Pad the images to a multiple of {spec.strides[0]}."
            )
