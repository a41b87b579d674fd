"""The base of every spec: frozen, hashable, validated, and stored as plain JSON data."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from rpnkit.errors import InputError, unknown_name

RecordT = TypeVar("RecordT", bound="Record")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {value}")
    return value


Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, Field(allow_inf_nan=False, ge=-1e30, le=1e30), BeforeValidator(_not_bool)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


def _root_causes_first(problem: ErrorDetails) -> tuple[bool, bool]:
    """A later format has keys that we do not know, and a misspelt key also leaves the right one missing."""
    return problem["loc"][-1:] != ("format_version",), problem["type"] != "extra_forbidden"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    title: ClassVar[str] = "spec"

    @classmethod
    def from_dict(cls: type[RecordT], data: Mapping[str, Any]) -> RecordT:
        """Validate `data`; an `InputError` names the first wrong key."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = min(error.errors(), key=_root_causes_first)
            raise InputError(f"Invalid {cls.title}: {cls._explain(first)}") from error

    def to_dict(self) -> dict[str, Any]:
        """JSON data that `from_dict` reads back."""
        return self.model_dump(mode="json")

    def replace(self: RecordT, **changes: Any) -> RecordT:
        """A validated copy with `changes`."""
        return self.from_dict({**self.to_dict(), **changes})

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        parts = [str(part) for part in problem["loc"]]
        if problem["type"] == "extra_forbidden":
            return unknown_name("key", ".".join(parts), cls.model_fields)
        key = ".".join(part for part in parts if not part.startswith("("))  # a union's tags are in brackets
        if problem["type"] == "missing":
            return f"{key} is missing."
        if problem["type"] == "value_error":
            return f"{key}{': ' if key else ''}{problem['ctx']['error']}"
        value = problem["input"]
        # A container is never printed: YAML aliases can make a small file expand without bound.
        shown = f"{value!r:.60}" if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"
        return f"{key or 'the top level'} is {shown}. {problem['msg']}."


def versions_up_to(latest: int) -> BeforeValidator:
    """The check of a stored format's `format_version`."""

    def check(version: Any) -> Any:
        if version not in range(1, latest + 1):
            known = "version 1" if latest == 1 else f"versions 1 to {latest}"
            raise ValueError(f"this rpnkit reads {known}, not {version!r:.20}. Upgrade rpnkit.")
        return version

    return BeforeValidator(check)


FormatVersion = Annotated[int, versions_up_to(1)]
