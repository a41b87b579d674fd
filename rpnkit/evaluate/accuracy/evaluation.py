"""Whether accuracy held: COCO AP, or proposal recall, of a model and of its reference."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING
from unicodedata import normalize

from rpnkit.errors import InputError, require
from rpnkit.evaluate.accuracy.annotations import (
    MEAN_SIGMA,
    Annotations,
    ClassMatch,
    Image,
    match_classes,
    read_annotations,
)
from rpnkit.evaluate.accuracy.findings import MAX_DROP, Accuracy, AccuracyReport, drop_verdict, find_drops
from rpnkit.evaluate.accuracy.shapes import has_shape
from rpnkit.evaluate.progress import Progress
from rpnkit.files import StrPath
from rpnkit.frameworks import Source
from rpnkit.frameworks.loading.class_names import read_classes
from rpnkit.runtime import read_spec
from rpnkit.runtime.jobs.pipeline import PhotoResult, detect_photos, load_for_photos
from rpnkit.runtime.jobs.results import coco_rows
from rpnkit.runtime.photos import Photo, read_photo
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.spec import ModelSpec

if TYPE_CHECKING:
    from rpnkit.evaluate.accuracy.scores import PhotoRows

Scored = Source | StrPath  # a model in its own framework, or an ONNX file or an engine

_TASKS = {"masks": "segm", "keypoints": "keypoints"}  # of each extra output


@dataclass(frozen=True)
class Benchmark:
    """Annotated photos, and how models are judged on them."""

    annotations: Annotations
    photos: list[Photo]
    max_drop: float
    bit_depth: int | None

    @classmethod
    def read(
        cls, images: StrPath, annotations: StrPath, max_drop: float | None = None, bit_depth: int | None = None
    ) -> "Benchmark":
        require("faster_coco_eval", "export", "Scoring accuracy")
        max_drop = MAX_DROP if max_drop is None else max_drop
        if not 0 <= max_drop <= 1:
            raise InputError(f"--max-drop is {max_drop}, but must be from 0 to 1: AP is a fraction here.")
        found = read_annotations(annotations)
        return cls(found, annotated_photos(found, images), max_drop, bit_depth)

    @property
    def files(self) -> list[Path]:
        return [Path(str(photo.path)) for photo in self.photos]

    def match(self, spec: ModelSpec, reference: ModelSpec | None) -> tuple[ClassMatch | None, ClassMatch | None]:
        """The categories of the model's classes and of the reference's. One with no names takes the other's."""
        recipe_of(spec)
        if reference and reference.kind != spec.kind:
            raise InputError(
                f"The model is a {spec.kind}, but the reference is a {reference.kind}. "
                "Give the source that the model was exported from, with its --weights, or an earlier model like it."
            )
        if spec.detections is None:
            return None, None
        other = reference or spec
        if other.detections and other.detections.num_classes == spec.detections.num_classes:
            spec = spec.model_copy(update={"class_names": spec.class_names or other.class_names})
            other = other.model_copy(update={"class_names": other.class_names or spec.class_names})
        return match_classes(spec, self.annotations), match_classes(other, self.annotations)

    def evaluate(
        self,
        model: StrPath,
        reference: Scored | None,
        progress: Progress,
        device: str | None = None,
        class_names: StrPath | Sequence[str] | None = None,
    ) -> AccuracyReport:
        """Score `model`, and `reference` likewise. `class_names` take the place of the names in either's file."""
        spec = spec_of(model, class_names)
        reference_spec = None if reference is None else spec_of(reference, class_names)
        match, reference_match = self.match(spec, reference_spec)
        tasks, notes = self._tasks(spec, reference_spec, match)
        if isinstance(reference, Source) and reference.reference_is_ours:
            notes.append("The reference is rpnkit's own code for this model, and not its framework's.")
        model_scores = self._score(model, "model", match, tasks, device, progress)
        if not any(model_scores.judged().values()):
            notes.append("Nothing matched. Check the class names, and that each bbox is x, y, width, height in pixels.")
        report = AccuracyReport(
            **dict(model_scores),
            images=len(self.photos),
            annotations_digest=self.annotations.digest(),
            max_drop=self.max_drop,
            notes=tuple(notes),
        )
        if reference is None:
            return report
        reference_scores = self._score(reference, "reference", reference_match, tasks, device, progress)
        if not any(reference_scores.judged().values()):
            raise InputError(
                "The reference scores 0 on these annotations, so the comparison proves nothing. "
                "Check its --weights, its --class-names, and that each bbox is x, y, width, height in pixels."
            )
        drops = tuple(find_drops(reference_scores, model_scores, self.max_drop))
        verdict = drop_verdict(drops, "the reference", report.images, self.max_drop)
        passed = all(drop.status != "fell" for drop in drops)
        compared = {"reference": reference_scores, "drops": drops, "passed": passed, "verdict": verdict}
        return report.model_copy(update=compared)

    def _tasks(
        self, spec: ModelSpec, reference: ModelSpec | None, match: ClassMatch | None
    ) -> tuple[list[str], list[str]]:
        """What can be scored, and notes on the rest."""
        outputs, notes, objects = (
            list(spec.extra_outputs),
            list(match.notes if match else ()),
            self.annotations.annotations,
        )
        if reference and (unshared := set(reference.extra_outputs) ^ set(outputs)):
            notes.append(f"Only one of the model and the reference has {' and '.join(sorted(unshared))} to compare.")
        if "masks" in outputs and (lacking := sum(not has_shape(entry.segmentation) for entry in objects)):
            outputs.remove("masks")
            notes.append(f"Masks are not scored: {lacking} of {len(objects)} objects have no segmentation.")
        if "keypoints" in outputs and match:
            sigmas = [self.annotations.sigmas_of(key) for key in match.categories if key is not None]
            if not any(sigmas):
                outputs.remove("keypoints")
                notes.append("Keypoints are not scored: no object of the model's classes has one labelled.")
            elif any(values and set(values) == {MEAN_SIGMA} for values in sigmas):
                notes.append(f"OKS takes COCO's mean sigma, {MEAN_SIGMA}, where a category gives no `sigmas`.")
        if spec.quantization:
            notes.append("The model is INT8, which is lossy.")
        return [_TASKS[name] for name in outputs], notes

    def _score(
        self,
        model: Scored,
        role: str,
        classes: ClassMatch | None,
        tasks: list[str],
        device: str | None,
        progress: Progress,
    ) -> Accuracy:
        from rpnkit.evaluate.accuracy.scores import detection_scores, proposal_scores

        spec = spec_of(model)
        results = progress.track(self._results(model, device), f"Scoring the {role}", len(self.photos))
        photos = _scorable(spec, classes, self.annotations.images, results)
        if classes is None:
            return proposal_scores(self.annotations, photos)
        own_tasks = [_TASKS[name] for name in spec.extra_outputs if _TASKS[name] in tasks]
        categories = [key for key in classes.categories if key is not None]
        return detection_scores(self.annotations, photos, categories, ["bbox", *own_tasks])

    def _results(self, model: Scored, device: str | None) -> Iterator[PhotoResult]:
        if not isinstance(model, Source):
            with load_for_photos(model, device, len(self.photos)) as loaded:
                yield from detect_photos(loaded, self.photos, bit_depth=self.bit_depth)
            return
        for photo in self.photos:
            found = model.detect(read_photo(photo.path, self.bit_depth, spec=model.spec))  # with its own pasted masks
            yield PhotoResult(photo, coco_rows(model.spec, found, photo.name), photo_size=found.photo_size)


def spec_of(model: Scored, class_names: StrPath | Sequence[str] | None = None) -> ModelSpec:
    """`class_names` are for a file. A source has been given them already."""
    if isinstance(model, Source):
        return model.spec
    spec = read_spec(model)
    if class_names is None:
        return spec
    if spec.detections is None:
        raise InputError("--class-names cannot be used with a proposals-only model, which has no classes.")
    names, ids = read_classes(class_names, spec.detections)
    return spec.replace(class_names=names, category_ids=ids)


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
                f"{image.file_name} is {height}x{width} (height x width, as the model reads it), but the annotations "
                f"say {image.height}x{image.width}. They were made on a resized or rotated copy: use that one."
            )
        rows = (row | {"category_id": ids[row["category_id"]]} for row in result.rows)
        yield result.photo_size, [row for row in rows if row["category_id"] is not None]
