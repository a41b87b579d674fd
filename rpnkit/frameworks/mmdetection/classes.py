"""The class names that mmdetection keeps beside a model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS

from rpnkit.errors import InputError
from rpnkit.frameworks.mmdetection.pipeline import dataset_of


def dataset_meta(saved: Any) -> dict[str, Any]:
    """A model's `dataset_meta`, from the whole of a checkpoint. Older ones spell `classes` in capitals."""
    meta = _section(saved, "meta")
    entries = _section(meta, "dataset_meta") or meta
    return {"classes": entries.get("classes") or entries.get("CLASSES")}


def class_names(model: Any, count: int) -> tuple[str, ...] | None:
    """The first list that has `count` names: the checkpoint's, the config's, or that of its kind of dataset."""
    for names in _candidates(model):
        names = [names] if isinstance(names, str) else names  # as ("balloon") is, without its comma
        if isinstance(names, list | tuple) and len(names) == count:
            return tuple(map(str, names))
    return None


def _candidates(model: Any) -> Iterator[Any]:
    yield (getattr(model, "dataset_meta", None) or {}).get("classes")
    dataset = dataset_of(getattr(model, "cfg", None) or {})
    names = _section(dataset, "metainfo").get("classes")
    yield _names_in(Path(names)) if isinstance(names, str) and names.endswith(".txt") else names
    kind = dataset.get("type")
    yield getattr(DATASETS.get(kind) if isinstance(kind, str) else kind, "METAINFO", {}).get("classes")


def _names_in(path: Path) -> list[str] | None:
    """Only a config may name a file. It is often missing, as the data set is, on the machine that exports."""
    try:
        return path.read_text("utf-8-sig").splitlines() if path.is_file() else None
    except UnicodeError as error:
        raise InputError(f"{path}, which the config takes its classes from, is not UTF-8. Save it as that.") from error


def _section(parent: Any, key: str) -> Mapping[str, Any]:
    section = parent.get(key) if isinstance(parent, Mapping) else None
    return section if isinstance(section, Mapping) else {}
