"""Whether accuracy held: COCO AP, or proposal recall, of a model and of the original that it came from."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from unicodedata import normalize

from rpnkit.errors import InputError, require
from rpnkit.evaluate.accuracy.annotations import Annotations, ClassMatch, Image, match_classes, read_annotations
from rpnkit.files import StrPath
from rpnkit.runtime import read_spec
from rpnkit.runtime.jobs.pipeline import PhotoResult, detect_photos, load_for_photos
from rpnkit.runtime.jobs.results import coco_rows
from rpnkit.runtime.photos import Photo, read_photo
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.spec import ModelSpec
from rpnkit.spec.record import FormatVersion, Record

if TYPE_CHECKING:
    from rpnkit.evaluate.accuracy.scores import PhotoRows
    from rpnkit.frameworks import Source

MAX_DROP = 0.001
Scores = dict[str, dict[str, float | None]]
Track = Callable[[Iterable[Any], str, int], Iterable[Any]]
# Of each task, the metrics that `max_drop` applies to.
_JUDGED = {"bbox": ("AP",), "segm": ("AP",), "proposals": ("AR@100", "AR@300", "AR@1000")}


class Accuracy(Record):
    """Each task's metrics, from 0 to 1; None where the annotations have no object of that size."""

    bbox: dict[str, float | None] | None = None
    segm: dict[str, float | None] | None = None
    proposals: dict[str, float | None] | None = None


class AccuracyReport(Accuracy):
    title: ClassVar[str] = "accuracy report"

    format_version: FormatVersion = 1
    images: int
    reference: Accuracy | None = None
    max_drop: float
    passed: bool = True  # with no reference there is nothing to fail
    notes: tuple[str, ...] = ()

    def rows(self) -> list[tuple[str, str, float, float | None, float | None]]:
        """(task, metric, value, the reference's value, the first less the second) for each metric that has one."""
        rows = []
        for task in _JUDGED:
            theirs = getattr(self.reference, task, None) or {}
            for metric, value in (getattr(self, task) or {}).items():
                if value is not None:
                    other = theirs.get(metric)
                    rows.append((task, metric, value, other, None if other is None else value - other))
        return rows

    def drops(self) -> list[str]:
        """The judged metrics that fell by more than `max_drop`."""
        return [
            f"{task} {metric} fell by {-change:.4f}"
            for task, metric, _, _, change in self.rows()
            if metric in _JUDGED[task] and change is not None and -change > self.max_drop
        ]

    def summary(self) -> str:
        lines = [f"{f'{self.images} photos':<18}{'model':>8}" + ("  reference  difference" if self.reference else "")]
        for task, metric, value, other, change in self.rows():
            compared = "" if other is None else f"{other:11.4f}{change:+12.4f}"
            lines.append(f"{task:<10}{metric:<8}{value:8.4f}{compared}")
        lines += self.notes
        if self.reference:
            verdict = "PASS: accuracy held" if self.passed else f"FAIL: {', '.join(self.drops())}"
            lines.append(f"{verdict}; --max-drop is {self.max_drop:g}.")
        return "\n".join(lines)


def evaluate_accuracy(
    model: StrPath,
    images: StrPath,
    annotations: StrPath,
    *,
    reference: "Source | None" = None,
    max_drop: float = MAX_DROP,
    class_names: StrPath | None = None,
    device: str | None = None,
    track: Track = lambda items, description, total: items,
) -> AccuracyReport:
    """Score an ONNX file or an engine on every image that `annotations` lists, and `reference` likewise.

    `class_names` is a file that names the model's classes, in place of its own names. `track` shows progress.
    """
    spec = _with_names(read_spec(model), class_names)
    found, files, (match, their_match) = check_inputs(
        spec, reference.spec if reference else None, images, annotations, max_drop
    )
    from rpnkit.evaluate.accuracy.scores import detection_scores, proposal_scores, unmasked_objects

    with load_for_photos(model, device, len(files)) as loaded:
        notes = list(match.notes) if match else []
        masks = spec.mask_pooling is not None
        if masks and (lacking := unmasked_objects(found)):
            masks = False
            notes.append(f"Masks are not scored: {lacking} of {len(found.annotations)} objects have no segmentation.")
        if reference and (reference.spec.mask_pooling is None) != (spec.mask_pooling is None):
            notes.append("Only one of the model and the reference has masks, so only their boxes are compared.")

        def score(who: str, own: ModelSpec, classes: ClassMatch | None, results: Iterable[PhotoResult]) -> Scores:
            photos = _scorable(own, classes, found.images, track(results, f"Scoring the {who}", len(files)))
            if match is None:
                return proposal_scores(found, photos)
            categories = [key for key in match.categories if key is not None]
            return detection_scores(found, photos, categories, masks and own.mask_pooling is not None)

        ours = score("model", loaded.spec, match, detect_photos(loaded, files))
    theirs = score("reference", reference.spec, their_match, _run_reference(reference, files)) if reference else None
    if theirs and _is_zero(theirs):
        raise InputError(
            "The reference scores 0 on these annotations, so the comparison proves nothing. "
            "Check its --weights, its --class-names, and that each bbox is x, y, width, height in pixels."
        )
    if _is_zero(ours):
        notes.append("Nothing matched. Check the class names, and that each bbox is x, y, width, height in pixels.")
    fields = {"images": len(files), "reference": theirs, "max_drop": max_drop, "notes": notes}
    report = AccuracyReport.from_dict(ours | fields)
    return report.replace(passed=not report.drops())


def check_inputs(
    spec: ModelSpec, reference: ModelSpec | None, images: StrPath, annotations: StrPath, max_drop: float
) -> tuple[Annotations, list[Photo], tuple[ClassMatch | None, ClassMatch | None]]:
    """All that can be refused before a model runs. Returns the annotations, their photos and both sides' classes."""
    recipe_of(spec)
    require("faster_coco_eval", "export", "Scoring accuracy")
    if not 0 <= max_drop <= 1:
        raise InputError(f"--max-drop is {max_drop}, but must be from 0 to 1: AP is a fraction here.")
    found = read_annotations(annotations)
    return found, annotated_photos(found, images), _match_both(spec, reference, found)


def annotated_photos(found: Annotations, folder: StrPath) -> list[Photo]:
    """Where each listed image is. Names saved on Windows or macOS are read too."""
    if not Path(folder).is_dir():
        raise InputError(f"--images is {folder}, but must be the folder that the annotations' file names start from.")
    paths = [_located(folder, image.file_name.replace("\\", "/")) for image in found.images]
    if absent := [path for path in paths if not path.is_file()]:
        raise InputError(
            f"{len(absent)} of the {len(paths)} annotated photos are missing, such as {absent[0]}. "
            "Give --images the folder that the annotations' file names start from."
        )
    return [Photo(path, image.file_name) for path, image in zip(paths, found.images, strict=True)]


def _located(folder: StrPath, name: str) -> Path:
    """macOS keeps an accent as a character of its own, so either the annotations or the files may."""
    spellings = [Path(folder, spelling) for spelling in (name, normalize("NFC", name), normalize("NFD", name))]
    return next(filter(Path.is_file, spellings), spellings[0])


def _with_names(spec: ModelSpec, path: StrPath | None) -> ModelSpec:
    if path is None:
        return spec
    if spec.detections is None:
        raise InputError("--class-names cannot be used with a proposals-only model, which has no classes.")
    from rpnkit.frameworks.loading.class_names import read_classes

    return spec.replace(class_names=read_classes(path, spec.detections)[0], category_ids=None)


def _match_both(
    spec: ModelSpec, reference: ModelSpec | None, found: Annotations
) -> tuple[ClassMatch | None, ClassMatch | None]:
    """The categories of the model's classes and of the reference's. One with no names takes the other's."""
    if reference and reference.kind != spec.kind:
        raise InputError(
            f"The model is a {spec.kind}, but the reference is a {reference.kind}. "
            "Give the source that the model was exported from, with its --weights."
        )
    if spec.detections is None:
        return None, None
    other = reference or spec
    if other.detections and other.detections.num_classes == spec.detections.num_classes:
        spec = spec.replace(class_names=spec.class_names or other.class_names)
        other = other.replace(class_names=other.class_names or spec.class_names)
    return match_classes(spec, found), match_classes(other, found)


def _run_reference(reference: "Source", photos: Iterable[Photo]) -> Iterator[PhotoResult]:
    for photo in photos:
        found = reference.detect(read_photo(photo.path))
        yield PhotoResult(photo, coco_rows(reference.spec, found, photo.name), photo_size=found.photo_size)


def _scorable(
    spec: ModelSpec, classes: ClassMatch | None, images: Iterable[Image], results: Iterable[PhotoResult]
) -> Iterator["PhotoRows"]:
    """Each photo's size and rows, with the annotations' category ids."""
    ids: dict[int, int | None] = {0: 0}
    if classes and spec.detections:
        ids = dict(zip(spec.category_ids or count(spec.detections.first_label), classes.categories, strict=False))
    for image, result in zip(images, results, strict=True):
        if result.error:
            raise InputError(result.error)
        height, width = result.photo_size
        if (image.height or height, image.width or width) != (height, width):
            raise InputError(
                f"{image.file_name} is {height}x{width} (height x width, upright by its EXIF tag), but the annotations "
                f"say {image.height}x{image.width}. They were made on a resized or unrotated copy: use that one."
            )
        rows = (row | {"category_id": ids[row["category_id"]]} for row in result.rows)
        yield result.photo_size, [row for row in rows if row["category_id"] is not None]


def _is_zero(scores: Scores) -> bool:
    return not any(value for metrics in scores.values() for value in metrics.values())
