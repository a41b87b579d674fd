"""Comparing what the model's metadata says with the reference's spec."""

from collections.abc import Iterator
from typing import Any

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.spec import ModelSpec


def check_comparable(model: ModelSpec, reference: ModelSpec, name: StrPath | None) -> None:
    if model.kind != reference.kind:
        hint = " For a whole model, a config file needs --weights." if reference.kind == "postprocessor" else ""
        raise InputError(f"The model is a {model.kind}, but the reference {name} is a {reference.kind}.{hint}")
    if not model.end_to_end and model.input_names != reference.input_names:
        raise InputError(
            f"The model has {model.proposals.levels} level(s), but the reference {name} has "
            f"{reference.proposals.levels}, so no data fits both. Check that it is this model's reference."
        )


def spec_differences(model: ModelSpec, reference: ModelSpec) -> list[str]:
    """A sentence for each setting that could change a box."""
    return list(_differing("", _settings(model), _settings(reference)))


def _settings(spec: ModelSpec) -> dict[str, Any]:
    by_step: dict[str, Any] = {s.name: s.spec.model_dump(mode="json") if s.spec else {} for s in spec.steps}
    recipe = spec.preprocess and spec.preprocess.to_dict() | {"size_rule": spec.preprocess.sizing}
    return {"preprocess": recipe, **by_step}


def _differing(key: str, model: Any, reference: Any) -> Iterator[str]:
    if isinstance(model, dict) and isinstance(reference, dict):
        for name in model | reference:
            yield from _differing(f"{key}.{name}".lstrip("."), model.get(name), reference.get(name))
    elif model != reference:
        yield f"{key} is {_shown(model)} in the model and {_shown(reference)} in the reference."


def _shown(value: Any) -> Any:
    return "absent" if value is None else "present" if isinstance(value, dict) else value


def class_fault(model: ModelSpec, reference: ModelSpec) -> str | None:
    """The first label to which the model gives another name or category id than the reference does."""
    if model.detections is None or reference.detections is None:
        return None
    first = model.detections.first_label
    labels = range(first, first + model.detections.num_classes)
    has_list = reference.class_names or reference.category_ids
    compared = {
        "name": (model.class_names or (), reference.class_names or ()),
        # With no ids, results carry the label itself.
        "category id": (model.category_ids or labels, (reference.category_ids or labels) if has_list else ()),
    }
    for what, (given, wanted) in compared.items():
        for label, value, right in zip(labels, given, wanted, strict=False):
            if value != right:
                return f"Label {label} has the {what} {value!r} in the model and {right!r} in the reference."
    return None


def orientation_fault(model: ModelSpec, reference: ModelSpec) -> str | None:
    """No comparison of results would show this, since a photo's file is read once for both sides."""
    if not (model.preprocess and reference.preprocess) or model.preprocess.upright == reference.preprocess.upright:
        return None
    turning, other = ("model", "reference") if model.preprocess.upright else ("reference", "model")
    return f"The {turning} turns a photo as its EXIF tag says, and the {other} does not."


def class_notes(model: ModelSpec, reference: ModelSpec) -> list[str]:
    if model.class_names and not reference.class_names:
        return ["The model's class names and ids were not checked: the reference has none. Give it --class-names."]
    if reference.class_names and not model.class_names:
        return ["The reference has class names, but the model has none."]
    return []
