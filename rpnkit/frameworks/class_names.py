"""`--class-names FILE`: from the entries of such a file to a name, and perhaps an id, for each of a model's classes."""

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.frameworks.class_files import Entry, read_entries
from rpnkit.spec import DetectionSpec

_BACKGROUND = ("background", "bg")
_UNUSED = "N/A"  # as in torchvision's own list for COCO


def read_classes(path: StrPath, spec: DetectionSpec) -> tuple[tuple[str, ...], tuple[int, ...] | None]:
    """The names of the real classes in the order of their labels, and their category ids if the file has them."""
    entries, classes, first = read_entries(path), spec.num_classes, spec.first_label
    if all(entry.id is not None and 0 <= entry.id <= classes for entry in entries):
        entries = sorted(entries, key=lambda entry: entry.id or 0)  # such ids are the labels, in whatever order
    listed = len(entries)
    named = [i for i in (0, listed - 1) if entries[i].name.strip("_ ").lower() in _BACKGROUND]
    if named or listed == classes + 1:
        del entries[named[0] if named else 0 if spec.rules.background_first else -1]
    if 0 < len(entries) < classes and _skips_labels(entries, range(first, first + classes)):
        by_label = {entry.id: entry for entry in entries}
        entries = [by_label.get(label, Entry(_UNUSED, label)) for label in range(first, first + classes)]
    if len(entries) != classes:
        raise InputError(
            f"{path} names {listed - bool(named)} class(es){' besides the background' if named else ''}, but the "
            f"model has {classes}. List them in the order of the model's labels, with or without the background."
        )
    ids = tuple(entry.id for entry in entries if entry.id is not None)
    return tuple(entry.name for entry in entries), ids or None


def _skips_labels(entries: list[Entry], labels: range) -> bool:
    """Whether the ids are labels with gaps, as COCO's 80 are among the 90 of torchvision's models."""
    return all(entry.id in labels for entry in entries) and entries[-1].id == labels[-1]
