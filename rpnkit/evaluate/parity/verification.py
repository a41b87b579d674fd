"""`verify`: run the file that ships on the reference's cases, and come to a verdict."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import save

from rpnkit.evaluate.parity.exact import compare_proposals
from rpnkit.evaluate.parity.findings import Difference, Excuse, ImageParity, Parity, StageCheck, Tolerance
from rpnkit.evaluate.parity.instrumented import instrumented
from rpnkit.evaluate.parity.matching import Array, Rows, malformation
from rpnkit.evaluate.parity.pictures import picture
from rpnkit.evaluate.parity.references import Case, Reference, refuse_empty
from rpnkit.evaluate.parity.replay import CONTRACT
from rpnkit.evaluate.parity.tolerant import TOLERANCES, Selection, compare_detections
from rpnkit.evaluate.parity.verdict import Tally, proposal_stages, spec_differences, worst_stages
from rpnkit.files import StrPath, write_file
from rpnkit.frameworks.source import Source
from rpnkit.runtime import Model

if TYPE_CHECKING:
    from rpnkit.evaluate.parity.diagnosis import Diagnosis

WORST = 3  # how many images are drawn and dumped, and how many that diverge are diagnosed
Track = Callable[[Iterable[Any], str, int], Iterable[Any]]


@dataclass(frozen=True)
class _Outcome:
    number: int
    case: Case
    image: int  # within the case's batch
    found: Rows | None
    parity: ImageParity


def verify(
    path: StrPath,
    model: Model,
    reference: Reference,
    batch_size: int | None = None,
    dump: StrPath | None = None,
    threads: int | None = None,
    track: Track = lambda items, description, total: items,
) -> Parity:
    """Compare `model`, loaded from `path`, with `reference`.

    Photos run `batch_size` at a time. The folder `dump` gets the worst images' tensors. `track` shows progress.
    """
    tally, worst = Tally(tolerance_of(model)), list[_Outcome]()
    source, notes = _diagnosable(model, reference)
    cases = track(reference.cases, "Verifying", reference.count)
    with instrumented(path, model, threads) if source or dump else nullcontext(model) as copy:
        inside = _Inside(copy, source)
        for number, (case, image, found) in enumerate(_run(model, cases, model.batch_size(batch_size))):
            parity = _compare(model, reference, case, image, found)
            outcome = _Outcome(number, case, image, found if isinstance(found, Rows) else None, parity)
            if parity.unexplained:
                outcome = inside.diagnose(outcome)
            tally.add(outcome.parity)
            worst = sorted([*worst, outcome], key=lambda o: o.parity.badness, reverse=True)[:WORST]
        refuse_empty(tally.expected, len(tally.images))
        worst = [outcome for outcome in worst if outcome.parity.differences] or worst[:1]
        for outcome in worst:
            inside.diagnose(outcome)
        if dump is not None:
            for rank, outcome in enumerate(worst):
                _dump(Path(dump), rank, outcome, inside.tensors(outcome))
    stages = proposal_stages(tally.images) if model.spec.kind == "postprocessor" else inside.stages
    diverging = next((stage.name for stage in stages if stage.status == "diverges"), None)
    changed = spec_differences(model.spec, reference.spec)
    verdict = tally.close(settings_differ=bool(changed), stage_diverges=diverging is not None)
    if (passed := not tally.causes[None]) and (changed or diverging):
        notes.append("The model differs from the reference, though not in its results on this data. Try more data.")
    return Parity(
        passed=passed,
        verdict=verdict,
        reference=reference.description,
        tolerance=tally.tolerance,
        first_divergence=diverging,
        stages=tuple(stages),
        spec_differences=tuple(changed),
        notes=tuple(notes if passed or diverging or changed else notes + inside.doubts[:1]),
        expected=tally.expected,
        matched=tally.matched,
        excused={excuse: count for excuse, count in tally.causes.items() if excuse},
        failures=tally.causes[None],
        images=tuple(tally.images),
        pictures=tuple(picture(model.spec, o.case, o.image, o.found, tally.images[o.number]) for o in worst),
    )


def tolerance_of(model: Model) -> Tolerance:
    if model.spec.kind == "postprocessor":
        return CONTRACT
    # On a GPU, both ONNX Runtime and TensorRT run float32 convolutions as TF32.
    return TOLERANCES["tf32" if model.spec.precision == "fp32" and model.device != "cpu" else model.spec.precision]


def _loses_tie_order(model: Model) -> bool:
    return model.device != "cpu" and model.lowering != "fused"


def _diagnosable(model: Model, reference: Reference) -> tuple[Source | None, list[str]]:
    """The source that the stages can be compared with, or a note on why there is none."""
    if model.spec.kind == "postprocessor":
        return None, []  # the replay of its outputs names the stage
    if model.backend != "onnxruntime":
        return None, ["The stages were not diagnosed: an engine hides them. Verify its ONNX file for that."]
    if reference.source is None:
        return None, ["The stages were not diagnosed: that needs --reference SOURCE, not a saved reference."]
    return reference.source, []


def _run(model: Model, cases: Iterable[Case], batch_size: int) -> Iterator[tuple[Case, int, Rows | str]]:
    """Each image's boxes, or else what is malformed about them."""
    for are_tensors, group in groupby(cases, lambda case: case.sample.photo is None):
        while chunk := list(islice(group, 1 if are_tensors else batch_size)):
            yield from _run_tensors(model, chunk[0]) if are_tensors else _run_photos(model, chunk)


def _run_tensors(model: Model, case: Case) -> Iterator[tuple[Case, int, Rows | str]]:
    size = model.max_batch or len(case.expected)
    for start in range(0, len(case.expected), size):
        outputs = model.infer({name: array[start : start + size] for name, array in case.sample.inputs.items()})
        for row, image in enumerate(range(len(case.expected))[start : start + size]):
            yield case, image, malformation(outputs, row) or Rows.from_outputs(outputs, row)


def _run_photos(model: Model, cases: list[Case]) -> Iterator[tuple[Case, int, Rows | str]]:
    found: dict[int, Rows | str] = {}
    for batch in model.preprocess([np.asarray(case.sample.photo) for case in cases]):
        outputs = model.infer(batch.inputs)
        for row, detections in enumerate(model.postprocess(batch, outputs)):
            found[batch.positions[row]] = malformation(outputs, row) or Rows.from_detections(detections)
    yield from ((case, 0, found[position]) for position, case in enumerate(cases))


def _compare(model: Model, reference: Reference, case: Case, image: int, found: Rows | str) -> ImageParity:
    name = case.sample.name + (f"[{image}]" if len(case.expected) > 1 else "")
    expected = case.expected[image]
    if isinstance(found, str):
        fault = Difference(kind="fault", reason=f"The model's output {found}")
        return ImageParity(name=name, expected=len(expected), found=0, differences=(fault,), stage="output")
    if model.spec.kind == "postprocessor":
        spec, candidates = reference.spec.proposals, case.candidates[image]
        return compare_proposals(name, spec, candidates, expected, found, _loses_tie_order(model))
    return compare_detections(name, Selection.of(reference.spec), expected, found, tolerance_of(model))


@dataclass
class _Inside:
    """What the instrumented `copy` shows, beside `source` if there is one."""

    copy: Model
    source: Source | None
    stages: list[StageCheck] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why stages that all agree did not account for an image
    seen: set[int] = field(default_factory=set)
    diverged: int = 0

    def diagnose(self, outcome: _Outcome) -> _Outcome:
        """`outcome`, with its differences put down to drift if the stages show that."""
        if self.source is None or outcome.number in self.seen or self.diverged == WORST:
            return outcome
        self.seen.add(outcome.number)
        diagnosis = self._diagnosis(self.source, outcome)
        stages = diagnosis.run()
        self.stages = worst_stages(self.stages, outcome.parity.name, stages)
        self.diverged += any(stage.status == "diverges" for stage in stages)
        if not outcome.parity.unexplained or any(stage.status != "agrees" for stage in stages):
            return outcome
        if doubt := diagnosis.doubt(outcome.case.expected[outcome.image], outcome.found):
            self.doubts.append(f"Every stage agrees on {outcome.parity.name}, but {doubt}")
            return outcome
        if diagnosis.is_flat():
            return _excused(outcome, "tie", "The image has flat parts, where many anchors have the same logit.")
        return _excused(outcome, "drift", "Every stage agrees on this image.")

    def tensors(self, outcome: _Outcome) -> dict[str, Mapping[str, Array]]:
        if self.source is None:
            return {"model": self._deployed(outcome)}
        diagnosis = self._diagnosis(self.source, outcome)
        diagnosis.run()
        return {"model": diagnosis.deployed, "reference": diagnosis.ours}

    def _diagnosis(self, source: Source, outcome: _Outcome) -> "Diagnosis":
        from rpnkit.evaluate.parity.diagnosis import Diagnosis

        copy, photo = self.copy, outcome.case.sample.photo
        return Diagnosis(source, photo, self._deployed(outcome), tolerance_of(copy), _loses_tie_order(copy))

    def _deployed(self, outcome: _Outcome) -> dict[str, Array]:
        sample = outcome.case.sample
        if sample.photo is None:
            inputs = {name: array[outcome.image, None] for name, array in sample.inputs.items()}
        else:
            inputs = self.copy.preprocess([sample.photo])[0].inputs
        return inputs | self.copy.infer(inputs)


def _excused(outcome: _Outcome, excuse: Excuse, cause: str) -> _Outcome:
    """With that excuse for the differences whose cause was not seen."""
    differences = [
        d.replace(excuse=excuse, reason=f"{d.reason} {cause}") if d.excuse == "allowance" else d
        for d in outcome.parity.differences
    ]
    return replace(outcome, parity=outcome.parity.model_copy(update={"differences": tuple(differences), "lost": 0}))


def _dump(folder: Path, rank: int, outcome: _Outcome, sides: dict[str, Mapping[str, Array]]) -> None:
    sides = sides | {"expected": outcome.case.expected[outcome.image].arrays()}
    tensors = {f"{side}.{key}": np.ascontiguousarray(a) for side, arrays in sides.items() for key, a in arrays.items()}
    stem = re.sub(r"[^\w-]+", "_", outcome.parity.name)[-50:]
    write_file(folder / f"{rank}-{stem}.dump.safetensors", save(tensors, {"format_version": "1"}))
