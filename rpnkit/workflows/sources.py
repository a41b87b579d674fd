"""A SOURCE with its options, and the other arguments that several calls take."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rpnkit.errors import InputError
from rpnkit.evaluate.progress import Progress
from rpnkit.files import StrPath
from rpnkit.frameworks import Source, load_source
from rpnkit.frameworks.loading.class_names import describe_classes
from rpnkit.runtime.formats.sidecar import is_engine, sidecar_path
from rpnkit.spec import ProposalSpec
from rpnkit.spec.configs import parse_overrides

if TYPE_CHECKING:
    from torch import nn

    SourceLike = StrPath | nn.Module | ProposalSpec | Source
else:
    SourceLike = Any

T = TypeVar("T")
Paths = StrPath | Iterable[StrPath]
Overrides = Mapping[str, Any] | str | Sequence[str]  # by key, or as the `KEY=VALUE` texts of --set


@dataclass(frozen=True)
class SourceOptions:
    weights: StrPath | None = None
    overrides: Overrides | None = None
    class_names: StrPath | Sequence[str] | None = None
    random_weights: bool | None = None  # None where the command has no such option
    weights_key: str | None = None

    def open(self, source: SourceLike, proposals_only: bool, progress: Progress) -> Source:
        """Load `source`, and say which weights were taken and how its class list was read."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        if isinstance(self.overrides, Sequence):
            given["overrides"] = parse_overrides(as_list(self.overrides))
        opened = load_source(source, proposals_only=proposals_only, **given)
        for text in filter(None, [*opened.notes, describe_classes(opened.spec)]):
            progress.say(text)
        return opened

    def files(self, source: SourceLike | None) -> list[StrPath]:
        """The files that `source` is read from, which no output may overwrite."""
        named = (
            [source, str(source).rpartition(":")[0], sidecar_path(source)] if isinstance(source, str | PathLike) else []
        )
        return [path for path in (*named, self.weights, self.class_names) if isinstance(path, str | PathLike)]

    def refuse(self, reason: str) -> None:
        """Raise if any was given."""
        given = {"--weights": self.weights, "--set": self.overrides, "--class-names": self.class_names}
        refuse_unused(reason, given | {"--random-weights": self.random_weights, "--weights-key": self.weights_key})


def refuse_unused(reason: str, options: Mapping[str, object]) -> None:
    """Raise if one of `options`, by its name on the command line, was given where it would have no effect."""
    if given := [name for name, value in options.items() if _is_given(value)]:
        raise InputError(f"{' and '.join(given)} cannot be used {reason}.")


def _is_given(value: object) -> bool:
    return bool(value) or (value == 0 and value is not False)


def is_model_file(source: SourceLike | None) -> bool:
    return isinstance(source, str | PathLike) and (Path(source).suffix.lower() == ".onnx" or is_engine(source))


def require_file(model: object) -> None:
    """Raise if MODEL is an object, which only a source or a reference may be."""
    if not isinstance(model, str | PathLike):
        raise InputError(
            f"The model is a {type(model).__name__} object, but must be the path of an ONNX file or an engine. "
            "Give a live model as `reference`, or as the source of rpnkit.deploy."
        )


def name_of(source: SourceLike) -> str:
    """What a report calls it."""
    return str(source) if isinstance(source, str | PathLike) else f"the given {type(source).__name__}"


def as_list(values: T | Iterable[T] | None) -> list[T]:
    """An option that may be given once, or several times."""
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def as_path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)
