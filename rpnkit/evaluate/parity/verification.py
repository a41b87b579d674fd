"""`verify`: run the file that ships on the reference's cases, and come to a verdict."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from rpnkit.errors import InputError
from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.batches import run_at_size, run_batch
from rpnkit.evaluate.parity.cases import Case, Example, Reference, refuse_empty
from rpnkit.evaluate.parity.decoding import check_decoding
from rpnkit.evaluate.parity.exact import proposal_stages
from rpnkit.evaluate.parity.findings import Parity, Rerun, StageCheck, Tolerance, assumption_clause
from rpnkit.evaluate.parity.instrumented import instrumented, tensors_of
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.pictures import picture
from rpnkit.evaluate.parity.settings import class_fault, class_notes, orientation_fault, spec_differences
from rpnkit.evaluate.parity.tolerances import CONTRACT, Rounding, tolerance_for
from rpnkit.evaluate.parity.verdict import LossyTally, Tally
from rpnkit.files import StrPath, write_file
from rpnkit.runtime import Model, load

WORST = 3  # how many images are diagnosed, drawn and dumped
RERUN_IMAGES = 24  # how many run again at each other batch size, and through the file's own bodies
Track = Callable[[Iterable[Any], str, int], Iterable[Any]]

_FORMAT_1_NOTE = (
    "This saved reference is of format 1, which holds no near misses and no pasted masks. So pasting was not checked, "
    "and most differences could be weighed only by their harm. Save it again for the full check."
)
_FORMAT_1_POSTPROCESSOR_NOTE = "This saved reference is of format 1, which holds all that a post-processor needs."


def verify(
    path: StrPath,
    model: Model,
    reference: Reference,
    batch_sizes: Iterable[int] | int | None = (),
    dump: StrPath | None = None,
    threads: int | None = None,
    track: Track = lambda items, description, total: items,
) -> Parity:
    """Compare `model`, loaded from `path`, with `reference`: at batch 1, 2, an engine's largest, and `batch_sizes`.

    The folder `dump` gets the worst images' tensors. `track` shows progress.
    """
    wanted = [batch_sizes] if isinstance(batch_sizes, int) else batch_sizes or ()
    sizes = sorted({1, min(2, model.max_batch or 2), model.batch_size(), *map(model.batch_size, wanted)})
    cases = iter(track(reference.cases, "Verifying", reference.count))
    if (first := next(cases, None)) is None:
        raise InputError("The reference holds no images. Save it again.")
    job = _Verification(path, reference, first.rounding, threads)
    main = job.run_all(model, chain([first], cases))
    reruns = list(job.rerun_all(model, sizes, track))
    stages = job.check_stages(model, main, dump)
    return job.conclude(model, main, reruns, stages, sizes)


@dataclass(frozen=True)
class _Outcome:
    example: Example
    found: Rows | str
    tally: Tally
    number: int  # in the tally's images

    @property
    def badness(self) -> tuple[float, ...]:
        return self.tally.images[self.number].badness


@dataclass
class _Verification:
    path: StrPath
    reference: Reference
    rounding: Rounding | None
    threads: int | None
    first_examples: list[Example] = field(default_factory=list)
    ran_singly: bool = True  # whether the main run was all at batch 1
    worst: list[_Outcome] = field(default_factory=list)
    decoding: list[StageCheck] = field(default_factory=list)

    def run_all(self, model: Model, cases: Iterable[Case]) -> Tally:
        """Each photo alone, and each file of tensors as the batch that it is."""
        tally, boxes = self._new_tally(model), 0
        for case in cases:
            boxes += sum(len(answer.rows) for answer in case.answers)
            examples, size = case.examples, model.max_batch or len(case.answers)
            for batch in (examples[start : start + size] for start in range(0, len(examples), size)):
                self.ran_singly &= len(batch) == 1
                for example, found in zip(batch, run_batch(model, batch), strict=True):
                    self._add(tally, example, found)
                    self._check_decoding(model, example)
                    self._keep_for_reruns(example)
        refuse_empty(boxes, len(tally.images))
        if (record := model.spec.quantization) and record.min_agreement and not tally.expected:
            raise InputError(
                f"An INT8 model is judged by the objects that score over {record.rule.min_score:g}, and the reference "
                f"finds none in the {len(tally.images)} image(s) given. Give photos that show its classes."
            )
        return tally

    def _keep_for_reruns(self, example: Example) -> None:
        """Images with no boxes prove little, so they give way to later ones."""
        self.first_examples.append(example)
        self.first_examples.sort(key=lambda kept: not len(kept.answer.rows))
        del self.first_examples[RERUN_IMAGES:]

    def _add(self, tally: Tally, example: Example, found: Rows | str, failures_only: bool = False) -> None:
        if tally.add(example, found).failures or not failures_only:
            outcomes = [*self.worst, _Outcome(example, found, tally, len(tally.images) - 1)]
            self.worst = sorted(outcomes, key=lambda outcome: outcome.badness, reverse=True)[:WORST]

    def _check_decoding(self, model: Model, example: Example) -> None:
        if (photo := example.sample.photo) is not None:
            checks = check_decoding(model.spec, photo.shape[:2], example.answer.rows, example.answer.decoded)
            self.decoding = _worst_stages(self.decoding, example.name, list(checks))

    def rerun_all(self, model: Model, sizes: Sequence[int], track: Track) -> Iterator[Rerun]:
        others = [size for size in sizes if size > 1 or not self.ran_singly]
        for size in track(others, "Verifying other batch sizes", len(others)):
            yield self._rerun(model, size)
        if model.bodies not in (None, model.spec.target):
            # A stock runtime runs the bodies that the file calls, and `load` put this device's own in their place.
            with load(self.path, "cpu", self.threads, bodies=model.spec.target) as as_written:
                for size in track((1, 2), "Verifying the file's own bodies", 2):
                    yield self._rerun(as_written, size, model.spec.target)

    def _rerun(self, model: Model, size: int, bodies: str | None = None) -> Rerun:
        tally = self._new_tally(model)
        shows_more = not any(outcome.badness[0] for outcome in self.worst)
        try:
            for example, found in run_at_size(model, self.first_examples, size):
                if shows_more:
                    self._add(tally, example, found, failures_only=True)
                else:
                    tally.add(example, found)
        except InputError as error:
            return Rerun(batch=size, bodies=bodies, passed=False, verdict=f"The model does not run. {error}")
        verdict = tally.close()
        failing = sorted((image for image in tally.images if image.failures), key=lambda image: image.badness)
        worst = tuple(failing[-WORST:])
        return Rerun(batch=size, bodies=bodies, passed=not tally.failures, verdict=verdict, failing=worst)

    def _new_tally(self, model: Model) -> Tally:
        tolerance, any_tie_order = self._tolerance(model), not model.traits.keeps_tie_order
        if record := model.spec.quantization:
            return LossyTally(self.reference.spec, tolerance, any_tie_order, record=record)
        return Tally(self.reference.spec, tolerance, any_tie_order)

    def _tolerance(self, model: Model) -> Tolerance:
        if model.spec.quantization:
            return Tolerance(name="lossy", box_px=0, score=model.spec.quantization.rule.max_score_change)
        return tolerance_for(model.traits.arithmetic, self.rounding) if model.spec.steps_of("network") else CONTRACT

    def check_stages(self, model: Model, main: Tally, dump: StrPath | None) -> list[StageCheck]:
        """Look inside the model on its worst images, where that is possible."""
        self.worst = [o for o in self.worst if o.tally.images[o.number].differences] or self.worst[:1]
        has_networks = bool(model.spec.steps_of("network"))
        source = self.reference.source if has_networks and model.traits.can_instrument else None
        stages = [] if has_networks else proposal_stages(main.images)
        if source is None and dump is None:
            return stages + self.decoding
        with instrumented(self.path, model, self.threads) as copy:
            for rank, example in enumerate(outcome.example for outcome in self.worst):
                sides = {"model": tensors_of(copy, example), "expected": example.answer.rows.arrays()}
                if source is not None:
                    from rpnkit.evaluate.parity.diagnosis import Diagnosis

                    tolerance = None if model.spec.quantization else main.tolerance
                    diagnosis = Diagnosis(source, example.sample.photo, sides["model"], tolerance, main.any_tie_order)
                    stages = _worst_stages(stages, example.name, diagnosis.run())
                    sides["reference"] = diagnosis.computed
                if dump is not None:
                    _dump(Path(dump), rank, example.name, sides)
        return stages + self.decoding

    def conclude(
        self, model: Model, main: Tally, reruns: list[Rerun], stages: list[StageCheck], sizes: Sequence[int]
    ) -> Parity:
        changed = spec_differences(model.spec, self.reference.spec)
        diverging = next((stage.name for stage in stages if stage.status == "diverges"), None)
        sentences = [main.close(settings_differ=bool(changed))]
        faults = [fault(model.spec, self.reference.spec) for fault in (class_fault, orientation_fault)]
        if diverging:
            faults.append(f"The stage {diverging} diverges.")
        if not main.failures:  # otherwise the reruns only repeat that failure
            faults += [f"{rerun.heading}: {rerun.verdict}" for rerun in reruns if not rerun.passed][:1]
        sentences += filter(None, faults)
        main.faults += filter(None, faults)
        notes = self._notes(model)
        if not main.failures:
            also = f", and in the file's own {model.spec.target} bodies" if any(r.bodies for r in reruns) else ""
            sentences.append(f"Verified at batch {_listed(sizes)}{also}.")
            if changed:
                sentences.append(f"{len(changed)} setting(s) differ from the reference's.")
                notes.append("The model differs from the reference, though not in its results here. Try more data.")
            if self.rounding is None and model.spec.steps_of("network"):
                sentences.append("The saved reference is of format 1, so the check was weaker.")
            if model.spec.class_names and not self.reference.spec.class_names:
                sentences.append("The class names were not checked.")
            if self.reference.spec.assumed:
                sentences.append(assumption_clause(self.reference.spec.assumed))
        return Parity(
            passed=not main.failures,
            verdict=" ".join(sentences),
            reference=self.reference.description,
            tolerance=main.tolerance,
            first_divergence=diverging,
            stages=tuple(stages),
            spec_differences=tuple(changed),
            notes=tuple(notes),
            expected=main.expected,
            matched=main.matched,
            excused={excuse: count for excuse, count in main.causes.items() if excuse},
            failures=main.failures,
            images=tuple(main.images),
            kinds=dict(main.kinds),
            faults=tuple(main.faults),
            assumed=self.reference.spec.assumed,
            batch_sizes=tuple(sizes),
            reruns=tuple(reruns),
            pictures=tuple(
                picture(model.spec, o.example, o.found if isinstance(o.found, Rows) else None, o.tally.images[o.number])
                for o in self.worst
            ),
        )

    def _notes(self, model: Model) -> list[str]:
        notes = class_notes(model.spec, self.reference.spec)
        if model.spec.quantization:
            notes.append(model.spec.quantization.summary())
        if not model.spec.steps_of("network"):
            # The replay of a post-processor's outputs names the stage.
            return notes if self.rounding else [*notes, _FORMAT_1_POSTPROCESSOR_NOTE]
        if self.rounding is None:
            notes.append(_FORMAT_1_NOTE)
        elif self.rounding.roughness > 1 and not model.spec.quantization:
            notes.append(f"The limits are {self.rounding.roughness:g} times the usual, as the reference rounds worse.")
        if not model.traits.can_instrument:
            notes.append("The stages were not diagnosed: an engine hides them. Verify its ONNX file for that.")
        elif self.reference.source is None:
            notes.append("The stages were not diagnosed: that needs --reference SOURCE, not a saved reference.")
        return notes


def _listed(sizes: Sequence[int]) -> str:
    *first, last = map(str, sizes)
    return f"{', '.join(first)} and {last}" if first else last


def _worst_stages(so_far: Sequence[StageCheck], image: str, stages: Sequence[StageCheck]) -> list[StageCheck]:
    """Each stage's worst result, once that image's `stages` are added."""

    def badness(stage: StageCheck) -> tuple[int, float]:
        return ("agrees", "not run", "diverges").index(stage.status), (stage.error or 0) / (stage.tolerance or 1)

    named = [
        stage.replace(detail=f"On {image}. {stage.detail}".strip()) if stage.status == "diverges" else stage
        for stage in stages
    ]
    worst = {stage.name: stage for stage in sorted([*so_far, *named], key=badness)}
    return [worst[name] for name in dict.fromkeys(stage.name for stage in [*stages, *so_far])]


def _dump(folder: Path, rank: int, name: str, sides: Mapping[str, Mapping[str, Array]]) -> None:
    tensors = {f"{side}.{key}": np.ascontiguousarray(a) for side, arrays in sides.items() for key, a in arrays.items()}
    stem = re.sub(r"[^\w-]+", "_", name)[-50:]
    write_file(folder / f"{rank}-{stem}.dump.safetensors", save(tensors, {"format_version": "1"}))
