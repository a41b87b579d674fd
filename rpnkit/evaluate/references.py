"""What a model is compared with: a source run on the user's data, or a record of that which needs no PyTorch."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from rpnkit.errors import InputError, require
from rpnkit.evaluate.matching import Array, Rows
from rpnkit.evaluate.replay import Candidates
from rpnkit.evaluate.samples import DataFile, Sample, input_type, read_sample
from rpnkit.files import StrPath, write_file
from rpnkit.frameworks.source import Source
from rpnkit.runtime.onnx_file import parse_json
from rpnkit.spec import ModelSpec
from rpnkit.spec.record import FormatVersion, Record

_KEY = "rpnkit_reference"
_Part = TypeVar("_Part", Rows, Candidates)


@dataclass(frozen=True)
class Case:
    """A sample, with the right answer for each of its images. Only a post-processor's have `candidates`."""

    sample: Sample
    expected: list[Rows]
    candidates: list[Candidates]


@dataclass(frozen=True)
class Reference:
    """`cases` may be computed as they are read, once; `held` keeps them. A saved reference has no `source`."""

    spec: ModelSpec
    description: str
    cases: Iterable[Case]
    count: int
    source: Source | None = None

    def held(self) -> "Reference":
        return replace(self, cases=list(self.cases))


class _Entry(Record):
    name: str
    digest: str
    images: int


class _Contents(Record):
    title: ClassVar[str] = "saved reference"

    format_version: FormatVersion = 1
    spec: ModelSpec
    description: str
    samples: tuple[_Entry, ...]


def live_reference(model: ModelSpec, files: Sequence[DataFile], source: Source | None, name: str | None) -> Reference:
    """`source`, called `name`, on `files`. With no source, a post-processor is held to its own spec."""
    if source is None and model.kind != "postprocessor":
        raise InputError(
            f"A {model.kind} is verified against the model that it came from. "
            "Give --reference SOURCE, or a file that --save-reference wrote."
        )
    for module in ("torch", "torchvision"):
        require(module, "export", "Computing a reference (a saved one, with --reference FILE, needs nothing more)")
    from rpnkit.evaluate.expectations import expect

    if model.kind == "postprocessor":
        proposals = (source.spec if source else model).proposals
        source = Source(ModelSpec(kind="postprocessor", proposals=proposals), proposals)
        description = "the PyTorch reference, with " + (f"the spec of {name}" if name else "the model's own spec")
    else:
        description = f"{name}, run by its own code"
    assert source is not None
    _check_kind(model, source.spec, name)
    samples = (read_sample(file, model) for file in files)
    cases = (Case(sample, *expect(source, sample)) for sample in samples)
    return Reference(source.spec, description, cases, len(files), source)


def _check_kind(model: ModelSpec, reference: ModelSpec, name: StrPath | None) -> None:
    if model.kind != reference.kind:
        hint = " For a whole model, a config file needs --weights." if reference.kind == "postprocessor" else ""
        raise InputError(f"The model is a {model.kind}, but the reference {name} is a {reference.kind}.{hint}")


def save_reference(reference: Reference, path: StrPath) -> None:
    """Write the inputs and the expected outputs as one safetensors file. Photos are kept decoded, as PNG."""
    import cv2

    tensors: dict[str, Array] = {}
    entries = []
    for number, case in enumerate(reference.cases):
        sample = case.sample
        entries.append(_Entry(name=sample.name, digest=sample.digest, images=len(case.expected)))
        inputs = sample.inputs if sample.photo is None else {"photo": cv2.imencode(".png", sample.photo)[1]}
        tensors |= {f"{number}/{name}": array for name, array in inputs.items()}
        for role, parts in (("expected", case.expected), ("candidates", case.candidates)):
            for image, part in enumerate(parts):
                arrays = {name: array for name, array in vars(part).items() if array is not None}
                tensors |= {f"{number}/{role}/{image}/{name}": array for name, array in arrays.items()}
    contents = _Contents(spec=reference.spec, description=reference.description, samples=entries)
    save_tensors(path, tensors, {_KEY: json.dumps(contents.to_dict())})


def save_tensors(path: StrPath, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None) -> None:
    write_file(path, save({name: np.ascontiguousarray(array) for name, array in tensors.items()}, metadata))


def is_saved_reference(path: StrPath) -> bool:
    """By its start, a safetensors header, so that any name will do and a truncated one is still known."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def saved_reference(path: StrPath, model: ModelSpec, files: Sequence[DataFile] = ()) -> Reference:
    """All that `path` holds, or else its record of `files`."""
    try:
        file = safe_open(path, "np")
    except SafetensorError as error:
        raise InputError(f"The reference {path} is truncated or damaged ({error}). Copy it again.") from error
    if _KEY not in (file.metadata() or {}):
        raise InputError(
            f"{path} is not a file that --save-reference wrote. Give head outputs with --data, "
            "and a checkpoint with --weights."
        )
    contents = _Contents.from_dict(parse_json(file.metadata()[_KEY], f"The reference {path}"))
    _check_kind(model, contents.spec, path)
    chosen = dict(enumerate(contents.samples))
    if files:
        numbers = {entry.digest: number for number, entry in chosen.items()}
        if unknown := [data.path for data in files if data.digest not in numbers]:
            raise InputError(f"{path} holds no record of {unknown[0]}. Leave --data out, or save the reference again.")
        chosen = {number: chosen[number] for number in (numbers[data.digest] for data in files)}
    description = f"{contents.description}, as saved in {Path(path).name}"
    return Reference(contents.spec, description, _read_cases(path, file, chosen, model), len(chosen))


def _read_cases(path: StrPath, file: Any, entries: Mapping[int, _Entry], model: ModelSpec) -> Iterator[Case]:
    import cv2

    present = set(file.keys())

    def part(kind: type[_Part], prefix: str) -> _Part:
        names = [f.name for f in fields(kind) if f.default is not None or f"{prefix}/{f.name}" in present]
        return kind(**{name: file.get_tensor(f"{prefix}/{name}") for name in names})

    for number, entry in entries.items():
        images = range(entry.images)
        try:
            if f"{number}/photo" in present:
                photo, inputs = cv2.imdecode(file.get_tensor(f"{number}/photo"), cv2.IMREAD_COLOR), {}
            else:
                photo, inputs = None, {name: file.get_tensor(f"{number}/{name}") for name in model.input_names}
            expected = [part(Rows, f"{number}/expected/{image}") for image in images]
            exact = model.kind == "postprocessor"
            candidates = [part(Candidates, f"{number}/candidates/{image}") for image in images if exact]
        except SafetensorError as error:
            raise InputError(f"The reference {path} does not fit this model ({error}). Save it again.") from error
        for name, array in inputs.items():
            if name != "image_sizes" and not np.array_equal(array.astype(input_type(model)), array, equal_nan=True):
                raise InputError(
                    f"{path} was saved with float32 heads, which this model would round to float16. "
                    "Save the reference again with this model."
                )
        yield Case(Sample(entry.name, entry.digest, photo, inputs), expected, candidates)
