"""From the differences on each image, and the stages' own checks, to pass or fail."""

from collections.abc import Iterator, Sequence
from typing import Any

from rpnkit.evaluate.findings import Excuse, ImageParity, StageCheck, Tolerance
from rpnkit.evaluate.replay import CONTRACT
from rpnkit.spec import ModelSpec

_COMPUTING_KEYS = {"preprocess", "proposals", "box_pooling", "detections", "mask_pooling"}
_ONE_SWAP = 2  # one proposal that flips can take one detection away and add another


def judge(
    images: list[ImageParity],
    tolerance: Tolerance,
    stages: Sequence[StageCheck],
    diagnosed: Sequence[ImageParity],
    changed_settings: Sequence[str],
) -> tuple[list[ImageParity], bool, str]:
    """The images with their final excuses, whether they pass, and one sentence that says so."""
    expected, matched = sum(image.expected for image in images), sum(image.matched for image in images)
    if tolerance != CONTRACT:
        failures = [failure for image in images for failure in image.failures]
        allowance = int(tolerance.allowance * expected)
        cleared = stages and all(stage.status == "agrees" for stage in stages)
        if cleared and all(image in diagnosed for image in images if image.failures):
            allowance = max(allowance, _ONE_SWAP)
        if changed_settings or any(stage.status == "diverges" for stage in stages) or 2 * matched <= expected:
            images = [_with_excuse(image, None) for image in images]  # there is another cause than drift
        elif len(failures) <= allowance and all(failure.kind != "fault" for failure in failures):
            images = [_with_excuse(image, "drift") for image in images]
    failing = sum(bool(image.failures) for image in images)
    excused = sum(len(image.differences) - len(image.failures) for image in images)
    counts = f"{matched:,} of {expected:,} boxes match on {len(images):,} image{'s' * (len(images) != 1)}"
    if failing:
        return images, False, f"{counts}; {failing:,} of the images differ{'s' * (failing == 1)} with no excuse."
    return images, True, f"{counts}; {excused:,} difference{'s' * (excused != 1)} excused." if excused else f"{counts}."


def _with_excuse(image: ImageParity, excuse: Excuse | None) -> ImageParity:
    """Give the failures `excuse`; None takes every excuse away."""
    differences = [d.model_copy(update={"excuse": excuse and (d.excuse or excuse)}) for d in image.differences]
    return image.model_copy(update={"differences": tuple(differences)})


def proposal_stages(images: Sequence[ImageParity]) -> list[StageCheck]:
    """A post-processor's three stages. The replay of an image stops at its first fault."""
    measured = {
        "candidates": (max(image.box_error for image in images), CONTRACT.box_px, "px"),
        "suppression": (0, 0, "wrong boxes"),
        "merge": (max(image.score_error for image in images), CONTRACT.score, "in score"),
    }
    stages = []
    for name, (error, tolerance, unit) in measured.items():
        if broken := [image for image in images if image.stage == name]:
            detail = f"{broken[0].name}: {broken[0].failures[0].reason}"
            stages.append(StageCheck(name=name, status="diverges", detail=detail))
        elif any(image.failures for image in images):
            stages.append(StageCheck(name=name, status="not run", detail="The check stopped at a fault elsewhere."))
        else:
            stages.append(StageCheck(name=name, status="agrees", error=error, tolerance=tolerance, unit=unit))
    return stages


def worst_stages(checks: Sequence[tuple[str, Sequence[StageCheck]]]) -> list[StageCheck]:
    """Each stage's worst result, from each image's name and stages."""
    stages = []
    for results in zip(*(stages for _, stages in checks), strict=True):
        worst = max(results, key=lambda stage: (stage.status == "diverges", stage.error or 0))
        name = checks[results.index(worst)][0]
        stages.append(worst.replace(detail=f"{name}: {worst.detail}") if worst.detail else worst)
    return stages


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
