"""`--class-names FILE`: from the entries of such a file to a name, and perhaps an id, for each of a model's classes."""

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.frameworks.loading.class_files import NAME_TITLES, Entry, read_entries
from rpnkit.spec import DetectionSpec, ModelSpec

_BACKGROUND = ("background", "bg")
_UNUSED = "N/A"  # as in torchvision's own list for COCO
_FIRST_SHOWN, _LAST_SHOWN = 4, 2


def read_classes(path: StrPath, spec: DetectionSpec) -> tuple[tuple[str, ...], tuple[int, ...] | None]:
    """The names of the real classes in the order of their labels, and their category ids if the file has them."""
    entries, classes, first = read_entries(path), spec.num_classes, spec.first_label
    if all(entry.id is not None and 0 <= entry.id <= classes for entry in entries):
        entries = sorted(entries, key=lambda entry: entry.id or 0)  # such ids are the labels, in whatever order
    if len(entries) > classes and entries[0].id is None and entries[0].name.lower().replace(" ", "_") in NAME_TITLES:
        del entries[0]  # the header of a single column
    background = _background(entries, spec)
    if background is not None:
        del entries[background]
    if 0 < len(entries) < classes and _skips_labels(entries, range(first, first + classes)):
        by_label = {entry.id: entry for entry in entries}
        entries = [by_label.get(label, Entry(_UNUSED, label)) for label in range(first, first + classes)]
    if len(entries) != classes:
        raise InputError(
            f"{path} names {len(entries)} class(es){'' if background is None else ' besides the background'}, but "
            f"the model has {classes}. List them in the order of its labels; leave the background out, or call it that."
        )
    ids = tuple(entry.id for entry in entries if entry.id is not None)
    return tuple(entry.name for entry in entries), ids or None


def describe_classes(spec: ModelSpec) -> str:
    """A few lines that show how a class list was read, or "" for a model with no names."""
    if spec.detections is None or not spec.class_names:
        return ""
    labels = range(spec.detections.first_label, spec.detections.first_label + len(spec.class_names))
    lines = [
        f"  label {label}: {name!r}, category_id {category}"
        for label, name, category in zip(labels, spec.class_names, spec.category_ids or labels, strict=True)
    ]
    if len(lines) > _FIRST_SHOWN + _LAST_SHOWN + 1:
        lines[_FIRST_SHOWN:-_LAST_SHOWN] = ["  ..."]
    return "\n".join([f"Read {len(labels):,} class name(s):", *lines])


def _background(entries: list[Entry], spec: DetectionSpec) -> int | None:
    """Its position, known by its name, or by its id in a list that has every label."""
    if spec.rules.background_first and [entry.id for entry in entries] == list(range(spec.num_classes + 1)):
        return 0
    return next((at for at in (0, -1) if entries[at].name.strip("_ ").lower() in _BACKGROUND), None)


def _skips_labels(entries: list[Entry], labels: range) -> bool:
    """Whether the ids are labels with gaps, as COCO's 80 are among the 90 of torchvision's models."""
    return all(entry.id in labels for entry in entries) and entries[-1].id == labels[-1]
