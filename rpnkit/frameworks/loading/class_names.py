"""`--class-names FILE`: from the entries of such a file to a name, and perhaps an id, for each of a model's classes."""

from collections.abc import Sequence
from os import PathLike

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.frameworks.loading.class_files import Entry, checked, read_entries
from rpnkit.spec import DetectionSpec, ModelSpec

_BACKGROUND = ("background", "bg")
_IGNORED = "__ignore__"  # the first line of labelme's labels.txt, which is no class
_UNUSED = "N/A"  # as in torchvision's own list for COCO
_FIRST_SHOWN, _LAST_SHOWN = 4, 2


def read_classes(
    source: StrPath | Sequence[str], spec: DetectionSpec
) -> tuple[tuple[str, ...], tuple[int, ...] | None]:
    """From a file or a list: the real classes' names in the order of their labels, and their ids if it has them."""
    if isinstance(source, str | PathLike):
        origin, entries = source, read_entries(source)
    elif isinstance(source, Sequence) and all(isinstance(name, str) for name in source):
        origin, entries = "class_names", checked([Entry(name) for name in source])
    else:
        raise InputError(f"class_names is {source!r:.60}, but must be a file's path or a list of strings.")
    classes, first = spec.num_classes, spec.first_label
    entries = [entry for entry in entries if entry.name != _IGNORED]
    background = next((at for at in (0, -1) if entries and entries[at].name.strip("_ ").lower() in _BACKGROUND), None)
    if background is not None:
        del entries[background]
    if 0 < len(entries) < classes and _skips_labels(entries, range(first, first + classes)):
        by_label = {entry.id: entry for entry in entries}
        entries = [by_label.get(label, Entry(_UNUSED, label)) for label in range(first, first + classes)]
    if len(entries) != classes:
        span = f", from {entries[0].name!r:.40} to {entries[-1].name!r:.40}" if entries else ""
        raise InputError(
            f"{origin} names {len(entries)} class(es){'' if background is None else ' besides the background'}{span}, "
            f"but the model has {classes}. List them in the order of its labels. Leave the background out, or call "
            'it that. A first line such as "name" or "label" is taken for a header, but not in a JSON list.'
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


def _skips_labels(entries: list[Entry], labels: range) -> bool:
    """Whether the ids are labels with gaps, as COCO's 80 are among the 90 of torchvision's models.

    Ids 1 to 3 for the labels 0 to 3 do not tell. They may be the first three, where a background was counted too.
    """
    ids = [entry.id for entry in entries]
    return all(number in labels for number in ids) and ids[-1] == labels[-1] and ids != [*range(1, len(labels))]
