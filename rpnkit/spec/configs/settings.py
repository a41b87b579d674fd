"""A framework's config as dotted keys over that framework's defaults."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from rpnkit.errors import InputError, unknown_name
from rpnkit.spec.configs.loading import refuse_unreadable, unique_keys
from rpnkit.spec.configs.overrides import parse_value
from rpnkit.spec.limits import MAX_CONFIG_DEPTH

REQUIRED: Any = object()  # as a default: the framework has none


def flatten(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is not a section, with its dotted key."""
    if prefix.count(".") > MAX_CONFIG_DEPTH or len(prefix) > 1000:
        raise InputError(f"The key {prefix:.60}... is too long, or nests more than {MAX_CONFIG_DEPTH} deep.")
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def shown(value: Any) -> str:
    """A value for a message. It is cut short, since aliases can make a list very long."""
    short = reprlib.Repr()
    short.maxstring, short.maxlevel = 80, 2
    return short.repr(value)


class Settings:
    """Remembers which keys were read, so that the rest can be checked for misspellings."""

    def __init__(self, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self._in_file = unique_keys(flatten(config))
        self._overrides = dict(flatten({key: parse_value(value) for key, value in overrides.items()}))
        self.values = self._in_file | self._overrides
        self.origins: dict[str, str] = {}  # the config key behind each spec key that is a plain copy
        self._read: dict[str, None] = {}

    def has(self, key: str) -> bool:
        """Whether the key, or a section of that name, is given and is not None."""
        return self.values.get(key) is not None or any(name.startswith(f"{key}.") for name in self.values)

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        self._read[key] = None
        if key in self.values:
            refuse_unreadable({key: self.values[key]})
            return parse_value(self.values[key])
        if default is REQUIRED:
            self._check_spelling(self.values.keys() - self._read.keys())
            raise InputError(f"{key} is missing, and has no default. Add it, or pass --set {key}=VALUE.")
        if self.has(key):
            raise InputError(f"{key} is a section, but must be a value such as {default!r}.")
        return default

    def copy(self, **fields: tuple[str, Any]) -> dict[str, Any]:
        """Spec keys, each from its (config key, default)."""
        self.origins |= {field: key for field, (key, _) in fields.items()}
        return {field: self.get(key, default) for field, (key, default) in fields.items()}

    def items(self, key: str, default: Any = REQUIRED) -> list[Any]:
        value = self.get(key, default)
        if not isinstance(value, list | tuple) or not value:
            raise InputError(f"{key} is {shown(value)}, but must be a list of one or more values, as in [16].")
        return list(value)

    def numbers(self, key: str, default: Any = REQUIRED) -> list[float]:
        values = self.items(key, default)
        if not all(type(value) in (int, float) and 1e-30 < value < 1e30 for value in values):
            raise InputError(f"{key} is {shown(values)}, but must be a list of positive numbers.")
        return values

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise InputError(f"{key} is {shown(value)}, but must be True or False.")
        return bool(value)

    def insist(self, key: str, *supported: Any, otherwise: str) -> None:
        """Refuse any value but those `supported`, of which the first is the default."""
        if (value := self.get(key, supported[0])) not in supported:
            raise InputError(f"{key} is {shown(value)}: {otherwise}. rpnkit supports {supported[0]!r}.")

    def check_unread(self, harmless: Mapping[str, str], closed: Iterable[str] = ()) -> None:
        """Refuse a key that looks misspelt, and any unknown key in `--set` or in the `closed` sections.

        `harmless` has the framework's other keys, which do not change its proposals: the names in each section.
        """
        others = [f"{section}{name}" for section, names in harmless.items() for name in names.split()]
        unread = [key for key in self.values if key not in self._read and key not in others]
        unread = [key for key in unread if not any(key.startswith(f"{other}.") for other in others)]
        for key in unread:
            if key.startswith(tuple(closed)) or key not in self._in_file:
                raise InputError(unknown_name("key", key, [*self._read, *others]))
            if any(name.startswith(f"{key}.") for name in self._read) and self.values[key] is not None:
                raise InputError(f"{key} is {shown(self.values[key])}, but must be a section of keys and values.")
        self._check_spelling(unread)

    def _check_spelling(self, keys: Iterable[str]) -> None:
        for key in keys:
            for right in self._read:
                if is_misspelling(key, right):
                    raise InputError(unknown_name("key", key, [right]))


def is_misspelling(key: str, right: str) -> bool:
    """Whether the two differ in case, or a little in just one of their dotted parts."""
    if key.count(".") != right.count(".") or abs(len(key) - len(right)) > 3:
        return False
    differing = [(a, b) for a, b in zip(key.upper().split("."), right.upper().split("."), strict=True) if a != b]
    return len(differing) < 2 and all(
        sorted(a) == sorted(b) or SequenceMatcher(None, a, b).ratio() > 0.85 for a, b in differing
    )
