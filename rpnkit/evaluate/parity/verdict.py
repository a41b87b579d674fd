"""From the differences on each image, and the stages' own checks, to pass or fail."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rpnkit.evaluate.parity.findings import EXCUSES, Excuse, ImageParity, StageCheck, Tolerance
from rpnkit.evaluate.parity.replay import CONTRACT
from rpnkit.spec import ModelSpec

_COMPUTING_KEYS = {"preprocess", "proposals", "box_pooling", "detections", "mask_pooling"}
_ONE_FLIP = 4  # the detections that one flipped proposal can change, which small sets need room for
# Past these, an image lists only its first few differences, so that memory stays flat. The totals count them all.
_LISTED_IN_ALL, _LISTED_PER_IMAGE, _LISTED_AT_LEAST = 20_000, 500, 3
_UNPROVEN: tuple[Excuse, ...] = ("allowance",)
_UNSEEN: tuple[Excuse, ...] = ("allowance", "drift")  # no cause shows in the outputs


@dataclass
class Tally:
    """The images so far. Their excuses hold until `close` has seen the whole."""

    tolerance: Tolerance
    images: list[ImageParity] = field(default_factory=list)
    causes: Counter[Excuse | None] = field(default_factory=Counter)  # None counts the failures
    listed: int = 0

    def add(self, image: ImageParity) -> None:
        self.causes.update(difference.excuse for difference in image.differences)
        ordered = sorted(image.differences, key=lambda d: (d.excuse is not None, d.excuse not in _UNSEEN))
        listed = ordered[: _LISTED_PER_IMAGE if self.listed < _LISTED_IN_ALL else _LISTED_AT_LEAST]
        self.listed += len(listed)
        self.images.append(
            image.model_copy(update={"differences": tuple(listed), "unlisted": len(ordered) - len(listed)})
        )

    @property
    def expected(self) -> int:
        return sum(image.expected for image in self.images)

    @property
    def matched(self) -> int:
        return sum(image.matched for image in self.images)

    def close(self, settings_differ: bool, stage_diverges: bool) -> str:
        """Withdraw the excuses that are not due, and give the verdict in a sentence or two."""
        withdrawn, why = self._undue(settings_differ, stage_diverges)
        if not any(self.causes[excuse] for excuse in withdrawn):
            why = ""
        self.causes[None] += sum(self.causes.pop(excuse, 0) for excuse in withdrawn)
        self.images = [_without(image, withdrawn) for image in self.images]
        counts = f"{self.matched:,} of {self.expected:,} boxes match on {len(self.images):,} image(s)"
        if failing := sum(bool(image.failures) for image in self.images):
            return f"{counts}; {self.causes[None]:,} difference(s) on {failing:,} of them have no excuse.{why}"
        return f"{counts}; {excused:,} difference(s) are excused." if (excused := self.causes.total()) else f"{counts}."

    def _undue(self, settings_differ: bool, stage_diverges: bool) -> tuple[Collection[Excuse], str]:
        if settings_differ or stage_diverges:
            return (
                EXCUSES,
                f" Nothing is excused where {'the settings differ' if settings_differ else 'a stage diverges'}.",
            )
        if self.tolerance == CONTRACT:
            return (), ""
        if 2 * self.matched <= self.expected:
            return EXCUSES, " Nothing is excused unless most boxes match."
        allowance = max(int(self.tolerance.allowance * self.expected), min(_ONE_FLIP, self.expected // 10))
        drift = max(int(self.tolerance.drift * self.expected), _ONE_FLIP)
        if sum(self.causes[excuse] for excuse in _UNSEEN) > drift:
            return _UNSEEN, f" At {self.tolerance.name}, drift may change {drift:,}."
        if (lost := sum(image.lost for image in self.images)) > self.tolerance.lost * self.expected:
            return _UNPROVEN, f" One side lacks {lost:,} confident object(s) altogether."
        if self.causes["allowance"] > allowance:
            return _UNPROVEN, f" At {self.tolerance.name}, {allowance:,} may differ with no cause seen."
        return (), ""


def _without(image: ImageParity, excuses: Collection[Excuse]) -> ImageParity:
    differences = (d.model_copy(update={"excuse": None}) if d.excuse in excuses else d for d in image.differences)
    return image.model_copy(update={"differences": tuple(differences)})


def proposal_stages(images: Sequence[ImageParity]) -> list[StageCheck]:
    """A post-processor's three stages, and the form of its output. The replay of an image stops at its first fault."""
    measured: dict[str, tuple[float | None, float | None, str]] = {
        "candidates": (max(image.box_error for image in images), CONTRACT.box_px, "px"),
        "suppression": (None, None, ""),
        "merge": (max(image.score_error for image in images), CONTRACT.score, "in score"),
        "output": (None, None, ""),
    }
    stages = []
    for name, (error, tolerance, unit) in measured.items():
        if broken := [image for image in images if image.stage == name]:
            detail = f"On {broken[0].name}. {broken[0].failures[0].reason}"
            stages.append(StageCheck(name=name, status="diverges", detail=detail))
        elif any(image.failures for image in images):
            stages.append(StageCheck(name=name, status="not run", detail="The check stopped at a fault elsewhere."))
        else:
            stages.append(StageCheck(name=name, status="agrees", error=error, tolerance=tolerance, unit=unit))
    return stages


def worst_stages(so_far: Sequence[StageCheck], image: str, stages: Sequence[StageCheck]) -> list[StageCheck]:
    """Each stage's worst result, once that image's `stages` are added."""
    named = [
        stage.replace(detail=f"On {image}. {stage.detail}".strip()) if stage.status == "diverges" else stage
        for stage in stages
    ]
    worst = {
        stage.name: stage for stage in sorted([*so_far, *named], key=lambda s: (s.status == "diverges", s.error or 0))
    }
    return [worst[name] for name in dict.fromkeys(stage.name for stage in [*stages, *so_far])]


def spec_differences(model: ModelSpec, reference: ModelSpec) -> list[str]:
    """A sentence for each setting that could change a box."""
    theirs, ours = (spec.model_dump(mode="json", include=_COMPUTING_KEYS) for spec in (model, reference))
    return list(_differing("", theirs, ours))


def _differing(key: str, theirs: Any, ours: Any) -> Iterator[str]:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for name in theirs:
            yield from _differing(f"{key}.{name}".lstrip("."), theirs[name], ours[name])
    elif theirs != ours:
        theirs, ours = ("set" if isinstance(value, dict) else value for value in (theirs, ours))
        yield f"{key} is {theirs} in the model and {ours} in the reference."
