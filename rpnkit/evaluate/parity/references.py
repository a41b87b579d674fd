"""What a model is compared with: a source run on the user's data, or a record of that which needs no PyTorch."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar
from zipfile import ZipFile

import numpy as np

from rpnkit.errors import InputError, require
from rpnkit.evaluate.data.samples import DataFile, Sample, find_data, input_type, read_sample
from rpnkit.evaluate.data.tensor_files import Tensors, open_tensors
from rpnkit.evaluate.parity.matching import Array, Rows
from rpnkit.evaluate.parity.replay import Candidates
from rpnkit.files import StrPath, atomic_output
from rpnkit.frameworks.source import Source
from rpnkit.runtime.formats.onnx_file import parse_json
from rpnkit.spec import ModelSpec
from rpnkit.spec.record import FormatVersion, Record

_HEADER = "rpnkit_reference"  # the first member of a saved reference
_FIRST_NAME_AT = 30  # in a zip file


@dataclass(frozen=True)
class Case:
    """A sample, with the right answer for each of its images. Only a post-processor's have `candidates`."""

    sample: Sample
    expected: list[Rows]
    candidates: list[Candidates]


@dataclass(frozen=True)
class Reference:
    """Each pass over `cases` computes or reads them again, one at a time. A saved reference has no `source`."""

    spec: ModelSpec
    description: str
    cases: Iterable[Case]
    count: int
    source: Source | None = None
    files: Sequence[Path] = ()  # that it is read from, besides its source's


@dataclass(frozen=True)
class _Cases:
    start: Callable[[], Iterator[Case]]

    def __iter__(self) -> Iterator[Case]:
        return self.start()


class _Header(Record):
    title: ClassVar[str] = "saved reference"

    format_version: FormatVersion = 1
    spec: ModelSpec
    description: str
    count: int


class _Entry(Record):
    title: ClassVar[str] = "saved reference"

    name: str
    digest: str
    images: int


def open_reference(
    model: ModelSpec, data: Sequence[StrPath], name: str | None, load_source: Callable[[], Source]
) -> Reference:
    """What `--reference name` and `--data` come to. `load_source` is called if `name` is a SOURCE."""
    if name is not None and is_saved_reference(name):
        return saved_reference(name, model, find_data(data, model) if data else ())
    if not data:
        other = f"{name} is not one" if name else "give that with --reference"
        raise InputError(f"Give the data to verify on with --data. Only a saved reference holds its own: {other}.")
    if name is not None and Path(name).is_file() and Path(name).suffix.lower() in (".npz", ".safetensors"):
        raise InputError(
            f"{name} is not a file that --save-reference wrote, or its start is damaged. "
            "Give head outputs with --data, and a checkpoint with --weights."
        )
    files = find_data(data, model)
    return live_reference(model, files, None if name is None else load_source(), name)


def live_reference(model: ModelSpec, files: Sequence[DataFile], source: Source | None, name: str | None) -> Reference:
    """`source`, called `name`, on `files`. With no source, a post-processor is held to its own spec."""
    if source is None and model.kind != "postprocessor":
        raise InputError(
            f"A {model.kind} is verified against the model that it came from. "
            "Give --reference SOURCE, or a file that --save-reference wrote."
        )
    for module in ("torch", "torchvision"):
        require(module, "export", "Computing a reference (a saved one, with --reference FILE, needs nothing more)")
    from rpnkit.evaluate.parity.expectations import expect

    if source is None or model.kind == "postprocessor":
        proposals = (source.spec if source else model).proposals
        source = Source(ModelSpec.of_postprocessor(proposals), proposals)
        description = "the PyTorch reference, with " + (f"the spec of {name}" if name else "the model's own spec")
    elif source.detector is not None and not all(file.is_photo for file in files):
        description = f"{name}: on tensors, its networks with the PyTorch reference's stages between them"
    else:
        description = f"{name}, run by its own code"
    _check_comparable(model, source.spec, name)

    def compute() -> Iterator[Case]:
        for file in files:
            sample = read_sample(file, model)
            try:
                case = Case(sample, *expect(source, sample))
            except InputError as error:
                raise InputError(f"The reference cannot run on {file.path}. {error}") from error
            if not all(np.isfinite(array).all() for rows in case.expected for array in rows.arrays().values()):
                raise InputError(f"The reference gives NaN or Inf for {file.path}. Check its weights.")
            yield case

    return Reference(source.spec, description, _Cases(compute), len(files), source, [file.path for file in files])


def refuse_empty(boxes: int, images: int) -> None:
    if not boxes:
        raise InputError(
            f"The reference finds nothing in the {images} image(s) given, so agreement would prove nothing. "
            "Give data in which it finds boxes."
        )


def _check_comparable(model: ModelSpec, reference: ModelSpec, name: StrPath | None) -> None:
    if model.kind != reference.kind:
        hint = " For a whole model, a config file needs --weights." if reference.kind == "postprocessor" else ""
        raise InputError(f"The model is a {model.kind}, but the reference {name} is a {reference.kind}.{hint}")
    if model.input_names != reference.input_names:
        raise InputError(
            f"The model has {model.proposals.levels} level(s), but the reference {name} has "
            f"{reference.proposals.levels}, so no data fits both. Check that it is this model's reference."
        )


def save_reference(reference: Reference, path: StrPath) -> Reference:
    """Write the inputs and the expected outputs as one .npz file, and return `reference` as read back from it."""
    header = _Header(spec=reference.spec, description=reference.description, count=reference.count)
    counts = []
    with atomic_output(path) as scratch, ZipFile(scratch, "w") as archive:
        _write(archive, {_HEADER: _as_bytes(header)})
        for number, case in enumerate(reference.cases):
            _write(archive, {f"{number}/{name}": array for name, array in _arrays(case).items()})
            counts += [len(rows) for rows in case.expected]
        refuse_empty(sum(counts), len(counts))
    numbers = range(reference.count)
    return replace(reference, cases=_Cases(lambda: _read_cases(Path(path), numbers, reference.spec)))


def _arrays(case: Case) -> dict[str, Array]:
    sample = case.sample
    arrays = {"entry": _as_bytes(_Entry(name=sample.name, digest=sample.digest, images=len(case.expected)))}
    if sample.photo is not None:
        import cv2

        arrays["photo"] = cv2.imencode(".png", sample.photo)[1]  # as decoded here: JPEG decoders differ
    for role, parts in (
        ("expected", [rows.arrays() for rows in case.expected]),
        ("candidates", map(vars, case.candidates)),
    ):
        arrays |= {f"{role}/{image}/{name}": a for image, part in enumerate(parts) for name, a in part.items()}
    return arrays | sample.inputs


def _write(archive: ZipFile, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, allow_pickle=False)


def _as_bytes(record: Record) -> Array:
    return np.frombuffer(json.dumps(record.to_dict()).encode(), np.uint8)


def is_saved_reference(path: StrPath) -> bool:
    """By its start, so that any name will do and a truncated one is still known."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(_FIRST_NAME_AT + len(_HEADER))[_FIRST_NAME_AT:] == _HEADER.encode()


def saved_reference(path: StrPath, model: ModelSpec, files: Sequence[DataFile] = ()) -> Reference:
    """All that `path` holds, or else its record of `files`."""
    numbers: Sequence[int]
    with open_tensors(Path(path), zipped=True) as saved:
        header = _Header.from_dict(_json(saved, _HEADER))
        numbers = range(header.count)
        if files:
            known = {_Entry.from_dict(_json(saved, f"{number}/entry")).digest: number for number in numbers}
            numbers = [known.get(file.digest, -1) for file in files]
            if -1 in numbers:
                unknown = files[numbers.index(-1)].path
                raise InputError(f"it holds no record of {unknown}. Leave --data out, or save the reference again.")
    _check_comparable(model, header.spec, path)
    description = f"{header.description}, as saved in {Path(path).name}"
    cases = _Cases(lambda: _read_cases(Path(path), numbers, model))
    return Reference(header.spec, description, cases, len(numbers), None, [Path(path), *(file.path for file in files)])


def _json(saved: Tensors, name: str) -> Any:
    return parse_json(saved.read([name])[0].tobytes(), name)


def _read_cases(path: Path, numbers: Iterable[int], model: ModelSpec) -> Iterator[Case]:
    with open_tensors(path, zipped=True) as saved:
        for number in numbers:
            yield _read_case(saved, f"{number}/", model)


def _read_case(saved: Tensors, folder: str, model: ModelSpec) -> Case:
    def read(prefix: str, names: list[str]) -> dict[str, Array]:
        return dict(zip(names, saved.read([folder + prefix + name for name in names]), strict=True))

    entry = _Entry.from_dict(_json(saved, f"{folder}entry"))
    photo, inputs = None, {}
    if f"{folder}photo" in saved.names:
        import cv2

        photo = cv2.imdecode(saved.read([f"{folder}photo"])[0], cv2.IMREAD_COLOR)
    else:
        inputs = read("", model.input_names)
    with np.errstate(over="ignore"):
        heads = [array for name, array in inputs.items() if name != "image_sizes"]
        if model.precision == "fp16" and not all(np.array_equal(a.astype(input_type(model)), a, True) for a in heads):
            raise InputError("it has float32 heads, which this model would round. Save the reference with this model.")
    row_names = ["boxes", "scores", "labels", *["masks"] * (f"{folder}expected/0/masks" in saved.names)]
    expected = [Rows(**read(f"expected/{image}/", row_names)) for image in range(entry.images)]
    images = range(entry.images if model.kind == "postprocessor" else 0)
    candidates = [Candidates(**read(f"candidates/{image}/", [f.name for f in fields(Candidates)])) for image in images]
    return Case(Sample(entry.name, entry.digest, photo, inputs), expected, candidates)
