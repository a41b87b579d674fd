"""Telling whose file this is, and turning it into a spec."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rpnkit.errors import InputError, unknown_name
from rpnkit.files import StrPath
from rpnkit.spec.configs import detectron2, faster_rcnn, lazy_configs, maskrcnn_benchmark, mmdetection
from rpnkit.spec.configs.loading import load_yaml, refuse_unreadable
from rpnkit.spec.configs.overrides import overridden
from rpnkit.spec.configs.python_files import load_python, python_dialect
from rpnkit.spec.configs.settings import Settings, shown
from rpnkit.spec.dialects import DIALECTS
from rpnkit.spec.record import RecordT


@dataclass(frozen=True)
class _Framework:
    translate: Callable[[Settings, str], dict[str, Any]]
    sections: str  # a file of its own has one of these, as a look-alike's may
    markers: str  # and only its own files have these
    dialect: Callable[[Settings], str] | None = None  # where it has several


_CLASSIC = "TRAIN TEST EXP_DIR USE_GPU_NMS"
_FRAMEWORKS = {
    "mmdetection": _Framework(mmdetection.translate, "model", mmdetection.MARKERS),
    "maskrcnn-benchmark": _Framework(maskrcnn_benchmark.translate, "MODEL", maskrcnn_benchmark.MARKERS),
    "detectron2": _Framework(detectron2.translate, "MODEL", detectron2.MARKERS),
    "tf-faster-rcnn": _Framework(faster_rcnn.translate, _CLASSIC, faster_rcnn.TF_MARKERS, faster_rcnn.tf_dialect),
    "py-faster-rcnn": _Framework(faster_rcnn.translate, _CLASSIC, faster_rcnn.PY_MARKERS),
}
_READERS = {dialect: row for name, row in _FRAMEWORKS.items() for dialect in DIALECTS if dialect.startswith(name)}


def read_spec(spec_type: type[RecordT], path: StrPath, overrides: Mapping[str, Any] | None = None) -> RecordT:
    """The inference spec in a spec file, or the one that a framework reads from its config file.

    `spec_type` is `ProposalSpec`, which calls this and so is not imported here.
    `overrides` holds spec keys or the config's own dotted keys, with Python values or their text.
    """
    is_python, overrides = Path(path).suffix.lower() == ".py", overrides or {}
    is_lazy = is_python and python_dialect(path) == "detectron2"
    data = lazy_configs.load_plain(path) if is_lazy else load_python(Path(path)) if is_python else load_yaml(path)
    try:
        if is_lazy:
            own, of_spec = _split(overrides)
            settings = Settings(data, own)
            return _checked(spec_type, settings, lazy_configs.translate(settings), of_spec)
        if "model" not in data and any(key in spec_type.model_fields for key in data):
            if data.pop("training", False):
                raise InputError('It has "training": true, but only inference is deployed. See docs/dialects.md.')
            refuse_unreadable(data | dict(overrides))
            return spec_type.from_dict(overridden(data, overrides))
        return _from_config(spec_type, data, overrides)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def recognise(config: Mapping[str, Any]) -> str:
    """The dialect of a framework's config, told from its keys."""
    return _dialect(Settings(config, {}), None)


def _dialect(settings: Settings, asked: str | None) -> str:
    """The dialect to read the file as. `asked` decides among those that the file's layout allows."""
    if settings.has("model._target_"):
        raise InputError(
            "It is the YAML copy of a detectron2 LazyConfig. Its _target_ keys name code to run, and a YAML file "
            "never runs code. Give the .py config that it was saved from."
        )
    names = [name for name, row in _FRAMEWORKS.items() if any(map(settings.has, row.markers.split()))]
    if not names:
        alike = [name for name, row in _FRAMEWORKS.items() if any(map(settings.has, row.sections.split()))]
        names = [name for name in alike if _FRAMEWORKS[name].sections == _FRAMEWORKS[alike[0]].sections]
    if asked in _READERS and (not names or any(_FRAMEWORKS[n].translate is _READERS[asked].translate for n in names)):
        return asked
    if not names:
        raise InputError(
            f"It is neither a spec nor a config of {', '.join(_FRAMEWORKS)}: "
            f"its keys are {shown(list(settings.values))}. docs/specs.md has the formats."
        )
    if len(names) > 1:
        choices = " or ".join(f"--set dialect={d}" for d in _READERS if d.startswith(tuple(names)))
        raise InputError(f"Its keys could be those of {' or '.join(names)}. Say which: {choices}.")
    choose = _FRAMEWORKS[names[0]].dialect
    return choose(settings) if choose else names[0]


def proposals_of(spec_type: type[RecordT], settings: Settings, dialect: str) -> RecordT:
    """The spec in a config whose other keys the caller reads."""
    return _checked(spec_type, settings, _READERS[dialect].translate(settings, dialect), {})


def _split(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A framework's own keys, which are dotted or in capitals, and the rest, which must be a spec's."""
    own = {key: value for key, value in overrides.items() if "." in key or key.isupper()}
    return own, {key: value for key, value in overrides.items() if key not in own}


def _from_config(spec_type: type[RecordT], config: dict[str, Any], overrides: Mapping[str, Any]) -> RecordT:
    own, of_spec = _split(overrides)
    asked = of_spec.get("dialect")
    if asked is not None and asked not in list(DIALECTS):
        raise InputError(unknown_name("dialect", f"{asked!s:.60}", DIALECTS))
    settings = Settings(config, own)
    dialect = _dialect(settings, asked)
    return _checked(spec_type, settings, _READERS[dialect].translate(settings, dialect), of_spec)


def _checked(spec_type: type[RecordT], settings: Settings, fields: dict[str, Any], of_spec: dict[str, Any]) -> RecordT:
    refuse_unreadable(settings.values | fields | of_spec)
    try:
        return spec_type.from_dict(overridden(fields, of_spec))
    except InputError as error:
        field = str(error).removeprefix("Invalid spec: ").replace(".", " ").replace(":", " ").split()[0]
        if field in settings.origins and field not in of_spec:
            raise InputError(f"{error} It comes from {settings.origins[field]}.") from error
        raise
