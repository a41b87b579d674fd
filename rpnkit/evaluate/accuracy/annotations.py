"""COCO annotations as labelling tools save them, and which category each of a model's classes is."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar
from unicodedata import normalize

from pydantic import BeforeValidator, ConfigDict, Field

from rpnkit.errors import InputError
from rpnkit.evaluate.accuracy.shapes import coco_keypoints, labelled_count
from rpnkit.files import StrPath
from rpnkit.spec import ModelSpec, limits
from rpnkit.spec.record import Positive, Record

_Coordinate = Annotated[float, Field(allow_inf_nan=False, ge=-4 * limits.MAX_SIDE, le=4 * limits.MAX_SIDE)]
# 7, 7.0 and "7" are one id.
_Id = Annotated[str, BeforeValidator(lambda v: str(int(v)) if isinstance(v, float) and v.is_integer() else v)]

# How far annotators' marks stray for each of COCO's 17 keypoints, as a share of the person's size.
COCO_SIGMAS = (0.026, *(sigma for sigma in (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089) for _ in "LR"))
MEAN_SIGMA = round(sum(COCO_SIGMAS) / len(COCO_SIGMAS), 3)


class _Entry(Record):
    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


class Image(_Entry):
    id: _Id
    file_name: str
    height: int | None = None
    width: int | None = None


class _Category(_Entry):
    id: int
    name: Annotated[str, BeforeValidator(lambda name: "" if name is None else name)] = ""
    sigmas: tuple[Positive, ...] | None = None


class AnnotatedObject(_Entry):
    image_id: _Id
    category_id: int
    bbox: tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
    area: Annotated[float, Field(allow_inf_nan=False)] | None = None
    iscrowd: bool | None = None
    segmentation: Any = None
    keypoints: Any = None  # like the segmentation, it is checked only if it is scored


class Annotations(_Entry):
    title: ClassVar[str] = "annotations"

    images: list[Image]
    annotations: list[AnnotatedObject]
    categories: list[_Category]

    def digest(self) -> str:
        """Of which objects are in which photo. Ids, order and the way that the file was saved do not change it."""
        files = {image.id: image.file_name for image in self.images}
        names = {category.id: category.name for category in self.categories}
        objects = [(files[e.image_id], names[e.category_id], e.bbox, bool(e.iscrowd)) for e in self.annotations]
        return hashlib.sha256(json.dumps([sorted(files.values()), sorted(objects)]).encode()).hexdigest()

    def sigmas_of(self, category: int) -> tuple[float, ...] | None:
        """OKS's constant for each keypoint of the category, or None if none of its objects has one labelled."""
        objects = [coco_keypoints(entry.keypoints) for entry in self.annotations if entry.category_id == category]
        if not any(map(labelled_count, objects)):
            return None
        given = next(entry.sigmas for entry in self.categories if entry.id == category)
        lengths = {len(points) for points in objects if points} | ({3 * len(given)} if given else set())
        count, remainder = divmod(max(lengths), 3)
        if len(lengths) > 1 or remainder:
            raise InputError(
                f"The keypoints of the category {category} have {' or '.join(map(str, sorted(lengths)))} numbers. "
                "Give every object x, y and a visibility for each keypoint, and the category as many `sigmas` or none."
            )
        return given or (COCO_SIGMAS if count == len(COCO_SIGMAS) else (MEAN_SIGMA,) * count)


def read_annotations(path: StrPath) -> Annotations:
    """A COCO instances file, with every reference in it checked."""
    if not Path(path).is_file():
        raise InputError(f"The annotations {path} are missing, or not an ordinary file.")
    if Path(path).stat().st_size > limits.MAX_ANNOTATION_BYTES:
        raise InputError(f"{path} is over {limits.MAX_ANNOTATION_BYTES >> 30} GiB, the limit for annotations.")
    try:
        data = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"The annotations {path} are not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} is not COCO annotations, which have 'images', 'annotations' and 'categories'.")
    try:
        found = Annotations.from_dict(data)
        _check_references(found)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return found


def _check_references(found: Annotations) -> None:
    for kind, entries in (("image", found.images), ("category", found.categories)):
        ids = Counter(entry.id for entry in entries)
        if repeated := [key for key, count in ids.items() if count > 1]:
            raise InputError(f"The {kind} id {repeated[0]} is given {ids[repeated[0]]} times.")
        for number, entry in enumerate(found.annotations):
            if (key := getattr(entry, f"{kind}_id")) not in ids:
                raise InputError(f"annotations.{number} has {kind}_id {key}, but no {kind} has that id.")
    if all(entry.iscrowd for entry in found.annotations):
        raise InputError("It has no annotated object, so there is nothing to score.")
    for number, entry in enumerate(found.annotations):
        if min(entry.bbox[2:]) < 0:
            raise InputError(f"annotations.{number} has the bbox {list(entry.bbox)}, but must be x, y, width, height.")


@dataclass(frozen=True)
class ClassMatch:
    categories: tuple[int | None, ...]  # the annotations' id for each of the model's classes
    notes: tuple[str, ...]


def match_classes(spec: ModelSpec, found: Annotations) -> ClassMatch:
    """By name, ignoring case and separators; a model with no names uses its labels as ids."""
    assert spec.detections
    used = {entry.category_id for entry in found.annotations}
    names = {category.id: category.name for category in found.categories}
    labels = range(spec.detections.first_label, spec.detections.first_label + spec.detections.num_classes)
    own: list[Any] = list(spec.class_names or labels)
    if spec.class_names:
        # Some tools add a parent category with a class's name and no objects, so a used category goes last and wins.
        ordered = sorted(names, key=used.__contains__)
        exact = {names[key]: key for key in ordered}
        loose = {_plain(names[key]): key for key in ordered}
        matched = [exact[name] if exact.get(name) in used else loose.get(_plain(name)) for name in own]
    else:
        matched = [label if label in names else None for label in labels]
    spare = [name for name, key in zip(own, matched, strict=True) if key is None]
    missed = [f"{names[key]} (id {key})" for key in sorted(used.difference(matched))]
    if missed and not spec.class_names:
        raise InputError(
            f"The model has no class names, so its labels {labels[0]} to {labels[-1]} are taken as category ids, "
            f"but the annotations also have {_some(missed)}. Name its classes with --class-names FILE."
        )
    if missed and (spare or used.isdisjoint(matched)):
        raise InputError(
            f"The classes do not line up: only the annotations have {_some(missed)}, and only the model has "
            f"{_some(spare or own)}. Give the annotations' names, in the order of the labels, with --class-names FILE."
        )
    notes = [f"Not scored, since the model has no such class: {_some(missed)}."] if missed else []
    notes += [f"Not scored, since the annotations have no such category: {_some(spare)}."] if spare else []
    notes += [] if spec.class_names else ["The model has no class names, so its labels are taken as category ids."]
    return ClassMatch(tuple(matched), tuple(notes))


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", normalize("NFC", name).casefold().strip()))


def _some(names: list[Any]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")
