"""A reference as one .npz file, which needs no PyTorch. Format 2 adds near misses, decoded outputs and rounding."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar
from zipfile import ZipFile

import numpy as np

from rpnkit.errors import InputError
from rpnkit.evaluate.data.samples import DataFile, Sample, input_type
from rpnkit.evaluate.data.tensor_files import Array, Tensors, open_tensors
from rpnkit.evaluate.parity.cases import Answer, Case, Cases, Reference, refuse_empty
from rpnkit.evaluate.parity.decoding import DECODINGS
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.near_misses import NearMisses
from rpnkit.evaluate.parity.replay import Candidates
from rpnkit.evaluate.parity.settings import check_comparable
from rpnkit.evaluate.parity.tolerances import Rounding
from rpnkit.files import StrPath, atomic_output
from rpnkit.runtime.formats.onnx_file import parse_json
from rpnkit.spec import ModelSpec
from rpnkit.spec.record import Record, versions_up_to

_HEADER = "rpnkit_reference"  # the first member of a saved reference
_FIRST_NAME_AT = 30  # in a zip file
_ROWS = ("boxes", "scores", "labels")


class _Header(Record):
    title: ClassVar[str] = "saved reference"

    format_version: Annotated[int, versions_up_to(2)] = 2
    spec: ModelSpec
    description: str
    count: int


class _Entry(Record):
    title: ClassVar[str] = "saved reference"

    name: str
    digest: str
    images: int
    rounding: Rounding | None = None


def save_reference(reference: Reference, path: StrPath) -> Reference:
    """Write the inputs and the answers, and return `reference` as read back from the file."""
    header = _Header(spec=reference.spec, description=reference.description, count=reference.count)
    counts = []
    with atomic_output(path) as scratch, ZipFile(scratch, "w") as archive:
        _write(archive, {_HEADER: _as_bytes(header)})
        for number, case in enumerate(reference.cases):
            _write(archive, {f"{number}/{name}": array for name, array in _arrays(case).items()})
            counts += [len(answer.rows) for answer in case.answers]
        refuse_empty(sum(counts), len(counts))
    cases = Cases(lambda: _read_cases(Path(path), range(reference.count), reference.spec, reference.spec))
    return replace(reference, cases=cases)


def _arrays(case: Case) -> dict[str, Array]:
    sample = case.sample
    entry = _Entry(name=sample.name, digest=sample.digest, images=len(case.answers), rounding=case.rounding)
    arrays = {"entry": _as_bytes(entry), **sample.inputs}
    if sample.photo is not None and sample.photo.dtype == np.uint8 and sample.photo.shape[2] == 3:
        import cv2

        arrays["photo"] = cv2.imencode(".png", sample.photo)[1]  # as decoded here: JPEG decoders differ
    elif sample.photo is not None:
        arrays["pixels"] = sample.photo  # PNG holds neither floats nor five channels
    for image, answer in enumerate(case.answers):
        parts = {
            "expected": answer.rows.arrays(),
            "candidates": vars(answer.candidates) if answer.candidates else {},
            **{f"decoded_{name}": arrays for name, arrays in answer.decoded.items()},
            "near_misses": answer.near_misses().arrays() if answer.near_misses else {},
        }
        arrays |= {f"{role}/{image}/{name}": array for role, part in parts.items() for name, array in part.items()}
    return arrays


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
    check_comparable(model, header.spec, path)
    description = f"{header.description}, as saved in {Path(path).name}"
    cases = Cases(lambda: _read_cases(Path(path), numbers, model, header.spec))
    return Reference(header.spec, description, cases, len(numbers), None, [Path(path), *(file.path for file in files)])


def _json(saved: Tensors, name: str) -> Any:
    return parse_json(saved.read([name])[0].tobytes(), name)


def _read_cases(path: Path, numbers: Iterable[int], model: ModelSpec, reference: ModelSpec) -> Iterator[Case]:
    with open_tensors(path, zipped=True) as saved:
        for number in numbers:
            entry = _Entry.from_dict(_json(saved, f"{number}/entry"))
            sample = _read_sample(saved, number, entry, model)
            is_photo = sample.photo is not None
            answers = [_read_answer(saved, number, image, reference, is_photo) for image in range(entry.images)]
            yield Case(sample, answers, entry.rounding)


def _read(saved: Tensors, folder: str, names: Sequence[str]) -> dict[str, Array]:
    return dict(zip(names, saved.read([f"{folder}/{name}" for name in names]), strict=True))


def _read_sample(saved: Tensors, number: int, entry: _Entry, model: ModelSpec) -> Sample:
    if f"{number}/photo" in saved.names:
        import cv2

        photo = cv2.imdecode(saved.read([f"{number}/photo"])[0], cv2.IMREAD_COLOR)
        return Sample(entry.name, entry.digest, photo, {})
    if f"{number}/pixels" in saved.names:
        return Sample(entry.name, entry.digest, saved.read([f"{number}/pixels"])[0], {})
    if model.end_to_end:
        raise InputError("it holds tensors, but this model is end to end. Save the reference on photos.")
    inputs = _read(saved, str(number), model.input_names)
    heads = [array for name, array in inputs.items() if name != "image_sizes"]
    with np.errstate(over="ignore"):
        if model.precision == "fp16" and not all(np.array_equal(a.astype(input_type(model)), a, True) for a in heads):
            raise InputError("it has float32 heads, which this model would round. Save the reference with this model.")
    return Sample(entry.name, entry.digest, None, inputs)


def _read_answer(saved: Tensors, number: int, image: int, reference: ModelSpec, is_photo: bool) -> Answer:
    def read(role: str, names: Sequence[str]) -> dict[str, Array]:
        return _read(saved, f"{number}/{role}/{image}", names)

    rows = Rows.from_arrays(read("expected", [*_ROWS, *reference.extra_outputs]))
    if not reference.steps_of("network"):
        return Answer(rows, Candidates(**read("candidates", [f.name for f in fields(Candidates)])))
    if f"{number}/near_misses/{image}/boxes" not in saved.names:  # format 1
        return Answer(rows)
    extras = [name for name in reference.extra_outputs if f"{number}/near_misses/{image}/{name}" in saved.names]
    near_misses = NearMisses.from_arrays(read("near_misses", [*_ROWS, "standing", "repeats", *extras]))
    decoded = {name: read(f"decoded_{name}", DECODINGS[name].arrays) for name in reference.extra_outputs if is_photo}
    return Answer(rows, decoded=decoded, near_misses=lambda: near_misses)
