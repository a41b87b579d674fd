"""Comparing one run's images with their answers, and coming to pass or fail."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from rpnkit.evaluate.parity.bias import Bias
from rpnkit.evaluate.parity.cases import Example
from rpnkit.evaluate.parity.exact import compare_proposals
from rpnkit.evaluate.parity.findings import EXCUSES, Difference, Excuse, ImageParity, Kind, Tolerance
from rpnkit.evaluate.parity.matching import Rows, map_errors, match, overlaps
from rpnkit.evaluate.parity.near_misses import Selection
from rpnkit.evaluate.parity.witness import Hearing
from rpnkit.runtime.agreement import least_agreement, lost_objects
from rpnkit.spec import ModelSpec
from rpnkit.spec.quantization import QuantizationSpec

# Past these, an image lists only its first few differences, so that memory stays flat. The totals count them all.
_LISTED_IN_ALL, _LISTED_PER_IMAGE, _LISTED_AT_LEAST = 20_000, 500, 3
_BOX_KINDS: tuple[Kind, ...] = ("missing", "changed", "extra", "reordered")
_LOSSY_MAP_ERROR = 0.25  # an INT8 model's boxes move, and its masks with them; unrelated masks differ by 0.4
_LEAST_BUDGET = 0.5  # of harm, however few the images: one flipped proposal changes a few weak boxes


@dataclass
class Tally:
    """The images so far. Their excuses hold until `close` has seen the whole."""

    reference: ModelSpec
    tolerance: Tolerance
    any_tie_order: bool = False
    images: list[ImageParity] = field(default_factory=list)
    causes: Counter[Excuse | None] = field(default_factory=Counter)  # None counts the failures
    kinds: Counter[Kind] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)  # of the run as a whole
    bias: Bias = field(default_factory=Bias)
    harm: float = 0.0
    total_score: float = 0.0
    listed: int = 0

    def add(self, example: Example, found: Rows | str) -> ImageParity:
        """`found` is the model's result, or else what is malformed about it."""
        image = _malformed(example, found) if isinstance(found, str) else self._compare(example, found)
        self.causes.update(difference.excuse for difference in image.differences)
        self.kinds.update(difference.kind for difference in image.differences)
        self.harm += image.harm
        self.total_score += float(example.answer.rows.scores.sum())
        ordered = sorted(image.differences, key=lambda d: (d.excuse is not None, d.excuse != "harmless"))
        listed = ordered[: _LISTED_PER_IMAGE if self.listed < _LISTED_IN_ALL else _LISTED_AT_LEAST]
        self.listed += len(listed)
        self.images.append(
            image.model_copy(update={"differences": tuple(listed), "unlisted": len(ordered) - len(listed)})
        )
        return self.images[-1]

    def _compare(self, example: Example, found: Rows) -> ImageParity:
        answer, expected = example.answer, example.answer.rows
        if answer.candidates is not None:
            spec = self.reference.proposals
            return compare_proposals(example.name, spec, answer.candidates, expected, found, self.any_tie_order)
        rules, tolerance = self._in_pixels_of(example)
        partners = match(expected, found, tolerance)
        self.bias.add(expected[partners >= 0], found[partners[partners >= 0]], tolerance)
        all_match = len(expected) == len(found) == (partners >= 0).sum()
        near_misses = None if all_match or answer.near_misses is None else answer.near_misses()
        hearing = Hearing(rules, tolerance, expected, found, partners, near_misses)
        return hearing.judge(example.name)

    def _in_pixels_of(self, example: Example) -> tuple[Selection, Tolerance]:
        """NMS and rounding happen in the network's pixels, and a photo's boxes are in its own."""
        rules, scale = Selection.of(self.reference), float(example.sample.scale(self.reference).max())
        tolerance = self.tolerance.model_copy(update={"box_px": self.tolerance.box_px * scale})
        return replace(rules, iou_offset=rules.iou_offset * scale), tolerance

    @property
    def expected(self) -> int:
        return sum(image.expected for image in self.images)

    @property
    def matched(self) -> int:
        return sum(image.matched for image in self.images)

    @property
    def failures(self) -> int:
        return self.causes[None] + len(self.faults)

    def close(self, settings_differ: bool = False) -> str:
        """Withdraw the excuses that the whole does not bear out, and give the verdict in a few sentences."""
        withdrawn, why = self._excuses_to_withdraw()
        if settings_differ:
            withdrawn, why = EXCUSES, "Nothing is excused where the settings differ."
        count = sum(self.causes.pop(excuse, 0) for excuse in withdrawn)
        self.causes[None] += count
        self.images = [_without(image, withdrawn) for image in self.images]
        if fault := self._fault_of_the_pairs():
            self.faults.append(fault)
        return " ".join([self._counts(), *([why] if count else []), *self.faults])

    def _fault_of_the_pairs(self) -> str | None:
        return self.bias.fault()

    def _excuses_to_withdraw(self) -> tuple[Collection[Excuse], str]:
        budget = max(self.tolerance.allowance * self.total_score, _LEAST_BUDGET)
        if self.harm <= budget:
            return (), ""
        return ["harmless"], f"The harm of those with no witness sums to {self.harm:.3g}; {budget:.2g} is allowed."

    def _counts(self) -> str:
        """The reference's boxes are the matched, the missing and the changed. Each difference is counted once."""
        matches = f"{self.matched:,} of {self.expected:,} boxes match on {len(self.images):,} image(s)"
        if not (total := self.kinds.total()):
            return f"{matches}."
        counts = [f"{self.kinds[kind]:,} {kind}" for kind in _BOX_KINDS if self.kinds[kind]]
        if faulty := self.kinds["fault"]:
            counts.append(f"{faulty:,} image(s) with a faulty output")
        kinds = ", ".join(counts)
        harmless, failing = self.causes["harmless"], self.causes[None]
        outcomes = {"have a witness": total - harmless - failing, "are harmless": harmless, "have no excuse": failing}
        shares = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)
        return f"{matches}; {kinds}. Of those {total:,} difference(s), {shares}."


@dataclass(kw_only=True)
class LossyTally(Tally):
    """A quantised model keeps only most of the confident objects, so those are all that is counted."""

    record: QuantizationSpec
    map_means: dict[str, list[float]] = field(default_factory=dict)  # each kept object's error, by extra output

    def _compare(self, example: Example, found: Rows) -> ImageParity:
        expected, rule = example.answer.rows, self.record.rule
        confident = int((expected.scores > rule.min_score).sum())
        lost = lost_objects(expected, found, rule)
        for row in np.setdiff1d(np.flatnonzero(expected.scores > rule.min_score), lost):
            self._note_maps(expected[[row]], found[found.labels == expected.labels[row]])
        differences = tuple(
            expected.difference(row, "missing", "The model has no box like it.", "lossy") for row in lost
        )
        return ImageParity(
            name=example.name,
            expected=confident,
            found=len(found),
            matched=confident - len(lost),
            differences=differences,
        )

    def _note_maps(self, kept: Rows, of_its_label: Rows) -> None:
        nearest = of_its_label[[overlaps(kept.boxes[0], of_its_label.boxes)[0].argmax()]]
        for name, maps in kept.extras.items():
            is_comparable = name in nearest.extras and nearest.extras[name].shape == maps.shape
            error = np.abs(map_errors(name, maps, nearest.extras[name])).mean() if is_comparable else 1
            self.map_means.setdefault(name, []).append(float(error))

    def _fault_of_the_pairs(self) -> str | None:
        for name, errors in self.map_means.items():
            if (mean := sum(errors) / len(errors)) > _LOSSY_MAP_ERROR:
                return f"The kept objects' {name} are off by {mean:.2g} on average, which is more than quantising does."
        return None

    def _excuses_to_withdraw(self) -> tuple[Collection[Excuse], str]:
        least = least_agreement(self.record, self.expected)
        if self.matched >= least * self.expected:
            return (), ""
        return ["lossy"], f"By what was measured when it was quantised, it must keep {least:.1%}."

    def _counts(self) -> str:
        kept = f"{self.matched:,} of {self.expected:,} confident objects are kept on {len(self.images):,} image(s)"
        return f"Lossy: {kept}. They are near the reference's, not equal."


def _malformed(example: Example, fault: str) -> ImageParity:
    expected = example.answer.rows
    differences = [Difference(kind="fault", reason=f"The model's output {fault}")]
    differences += [expected.difference(row, "missing", "The output is malformed.") for row in range(len(expected))]
    return ImageParity(
        name=example.name, expected=len(expected), found=0, differences=tuple(differences), stage="output"
    )


def _without(image: ImageParity, excuses: Collection[Excuse]) -> ImageParity:
    differences = (d.model_copy(update={"excuse": None}) if d.excuse in excuses else d for d in image.differences)
    return image.model_copy(update={"differences": tuple(differences)})
