"""`verify`: run the file that ships on the reference's cases, and come to a verdict."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rpnkit.errors import InputError
from rpnkit.evaluate.exact import compare_proposals
from rpnkit.evaluate.findings import Difference, ImageParity, Parity, StageCheck, Tolerance
from rpnkit.evaluate.instrumented import instrumented
from rpnkit.evaluate.matching import Array, Rows, malformation
from rpnkit.evaluate.pictures import picture
from rpnkit.evaluate.references import Case, Reference, save_tensors
from rpnkit.evaluate.replay import CONTRACT
from rpnkit.evaluate.tolerant import TOLERANCES, Selection, compare_detections
from rpnkit.evaluate.verdict import judge, proposal_stages, spec_differences, worst_stages
from rpnkit.files import StrPath
from rpnkit.runtime import Model

WORST = 3  # how many images are diagnosed, dumped and drawn


@dataclass(frozen=True)
class _Outcome:
    case: Case
    image: int
    found: Rows | None
    parity: ImageParity


def verify(
    path: StrPath,
    model: Model,
    reference: Reference,
    batch_size: int = 1,
    dump: StrPath | None = None,
    threads: int | None = None,
) -> Parity:
    """Compare `model`, loaded from `path`, with `reference`. Photos run `batch_size` at a time."""
    tolerance = tolerance_of(model)
    images: list[ImageParity] = []
    worst: list[_Outcome] = []
    for case, image, found in _run(model, reference.cases, model.batch_size(batch_size)):
        images.append(_compare(model, reference, case, image, found))
        outcome = _Outcome(case, image, found if isinstance(found, Rows) else None, images[-1])
        worst = sorted([*worst, outcome], key=lambda o: o.parity.badness, reverse=True)[:WORST]
    if not any(image.expected for image in images):
        raise InputError(
            f"The reference finds nothing in the {len(images)} image(s) given, so agreement would prove nothing. "
            "Give data in which it finds boxes."
        )
    worst = [outcome for outcome in worst if outcome.parity.differences] or worst[:1]
    stages, notes = _look_inside(path, model, reference, worst, dump, threads)
    if model.spec.kind == "postprocessor":
        stages = proposal_stages(images)
    diagnosed = [outcome.parity for outcome in worst] if stages else []
    changed = spec_differences(model.spec, reference.spec)
    images, passed, verdict = judge(images, tolerance, stages, diagnosed, changed)
    judged = {image.name: image for image in images}
    differences = [difference for image in images for difference in image.differences]
    return Parity(
        passed=passed,
        verdict=verdict,
        reference=reference.description,
        tolerance=tolerance,
        first_divergence=next((stage.name for stage in stages if stage.status == "diverges"), None),
        stages=stages,
        spec_differences=changed,
        notes=notes,
        expected=sum(image.expected for image in images),
        matched=sum(image.matched for image in images),
        excused=Counter(difference.excuse for difference in differences if difference.excuse),
        failures=sum(difference.excuse is None for difference in differences),
        images=images,
        pictures=[picture(model.spec, o.case, o.image, o.found, judged[o.parity.name]) for o in worst],
    )


def tolerance_of(model: Model) -> Tolerance:
    if model.spec.kind == "postprocessor":
        return CONTRACT
    # On a GPU, both ONNX Runtime and TensorRT run float32 convolutions as TF32.
    return TOLERANCES["tf32" if model.spec.precision == "fp32" and model.device != "cpu" else model.spec.precision]


def _loses_tie_order(model: Model) -> bool:
    return model.device != "cpu" and model.lowering != "fused"


def _run(model: Model, cases: Iterable[Case], batch_size: int) -> Iterator[tuple[Case, int, Rows | str]]:
    """Each image's boxes, or else what is malformed about them."""
    cases = iter(cases)
    while chunk := list(islice(cases, batch_size)):
        with_photos = [case for case in chunk if case.sample.photo is not None]
        found: dict[int, Rows | str] = {}
        for batch in model.preprocess([np.asarray(case.sample.photo) for case in with_photos]) if with_photos else ():
            outputs = model.infer(batch.inputs)
            for row, (position, detections) in enumerate(zip(batch.positions, model.postprocess(batch, outputs), strict=True)):
                found[position] = malformation(outputs, row) or Rows.from_detections(detections)
        yield from ((case, 0, found[position]) for position, case in enumerate(with_photos))
        for case in chunk:
            if case.sample.photo is None:
                outputs = model.infer(case.sample.inputs)
                for image in range(len(case.expected)):
                    yield case, image, malformation(outputs, image) or Rows.from_outputs(outputs, image)


def _compare(model: Model, reference: Reference, case: Case, image: int, found: Rows | str) -> ImageParity:
    name = case.sample.name + (f"[{image}]" if len(case.expected) > 1 else "")
    expected = case.expected[image]
    if not (np.isfinite(expected.boxes).all() and np.isfinite(expected.scores).all()):
        raise InputError(f"The reference gives NaN or Inf for {name}. Check its weights.")
    if isinstance(found, str):
        fault = Difference(kind="fault", reason=f"The model's output {found}")
        return ImageParity(name=name, expected=len(expected), found=0, differences=[fault])
    if model.spec.kind == "postprocessor":
        spec, candidates = reference.spec.proposals, case.candidates[image]
        return compare_proposals(name, spec, candidates, expected, found, _loses_tie_order(model))
    return compare_detections(name, Selection.of(reference.spec), expected, found, tolerance_of(model))


def _look_inside(
    path: StrPath, model: Model, reference: Reference, worst: list[_Outcome], dump: StrPath | None, threads: int | None
) -> tuple[list[StageCheck], list[str]]:
    """Diagnose and dump the `worst` images. Returns the stages, and notes on what could not be done."""
    source = reference.source if model.spec.kind != "postprocessor" else None
    notes = []
    if model.backend != "onnxruntime":
        source = None
        if model.spec.kind != "postprocessor":
            notes.append("The stages were not diagnosed: an engine hides them. Verify its ONNX file for that.")
    elif model.spec.kind != "postprocessor" and source is None:
        notes.append("The stages were not diagnosed: that needs --reference SOURCE, not a saved reference.")
    if source is None and dump is None:
        return [], notes
    checks = []
    with instrumented(path, model, threads) as copy:
        for number, outcome in enumerate(worst):
            sample, ours = outcome.case.sample, dict[str, Any]()
            if sample.photo is None:
                inputs = {name: array[outcome.image, None] for name, array in sample.inputs.items()}
            else:
                inputs = copy.preprocess([sample.photo])[0].inputs
            deployed = inputs | copy.infer(inputs)
            if source is not None:
                from rpnkit.evaluate.diagnosis import Diagnosis

                diagnosis = Diagnosis(source, sample.photo, deployed, tolerance_of(model), _loses_tie_order(model))
                checks.append((outcome.parity.name, diagnosis.run()))
                ours = diagnosis.ours
            if dump is not None:
                _dump(Path(dump), number, outcome, deployed, ours)
    return worst_stages(checks), notes


def _dump(folder: Path, number: int, outcome: _Outcome, deployed: Mapping[str, Array], ours: Mapping[str, Array]) -> None:
    expected = {name: array for name, array in vars(outcome.case.expected[outcome.image]).items() if array is not None}
    sides = {"model": deployed, "reference": ours, "expected": expected}
    tensors = {f"{side}.{name}": array for side, arrays in sides.items() for name, array in arrays.items()}
    stem = re.sub(r"[^\w-]+", "_", outcome.parity.name)[-80:]
    save_tensors(folder / f"{number}-{stem}.safetensors", tensors, {"image": outcome.parity.name})
