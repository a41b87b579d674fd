"""From a JSON or YAML file to plain data, within the limits. Neither ever runs code."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.spec.limits import MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES, MAX_TEXT_BYTES


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that we cannot work out. It is an error unless something replaces it."""

    reason: str


def refuse_unreadable(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, Unreadable):
            raise InputError(f"{key} {value.reason}")


class _Loader(yaml.SafeLoader):
    """Counts each alias as what it stands for, since a few lines of them can expand to gigabytes."""

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self.depth = self.values = 0
        self.sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self.values
        self.depth += 1
        if self.depth > MAX_CONFIG_DEPTH:
            raise InputError(f"It nests more than {MAX_CONFIG_DEPTH} deep, which is the limit.")
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        # An alias inside its own anchor has no size yet, and no end.
        self.values += self.sizes.get(id(node), MAX_CONFIG_VALUES) if is_alias else 1
        self.sizes[id(node)] = self.values - before
        if self.values > MAX_CONFIG_VALUES:
            raise InputError(f"With aliases expanded it has over {MAX_CONFIG_VALUES:,} values, which is the limit.")
        if node.tag.endswith((":int", ":float")) and len(node.value) > 100:
            raise InputError(f"The number on line {node.start_mark.line + 1} is over 100 characters long.")
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _check_keys(node)
        return node

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        number = super().construct_yaml_int(node)
        if re.fullmatch(r"[-+]?0\d+", node.value) and number != int(node.value):
            return Unreadable(f"is {node.value}, which YAML reads as the octal {number}. Remove the leading zero.")
        return number


class _TextLoader(_Loader):
    """Leaves each plain value as it is written, where YAML would make numbers of 010 and 12:30, and False of no."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def _check_keys(mapping: yaml.MappingNode) -> None:
    """PyYAML keeps the last of two equal keys. A plain value that is only repeated loses nothing."""
    seen: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            first_key, first_value = seen.setdefault(key.value, (key, value))
            if first_value.value != value.value:
                raise InputError(
                    f"The key {key.value!r:.80} is given twice, on lines {first_key.start_mark.line + 1} and "
                    f"{key.start_mark.line + 1}. Keep one, or merge them."
                )


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])
_Loader.add_multi_constructor(
    "tag:yaml.org,2002:python/",
    lambda _, tag, node: Unreadable(f"has the tag !!python/{tag:.60}, which is never run. Write the value out."),
)


def parse_yaml(text: bytes | str, as_text: bool = False) -> Any:
    try:
        return yaml.load(text, _TextLoader if as_text else _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # or a tag's constructor's
        raise InputError(f"It is not valid YAML: {' '.join(str(error).split()):.400}") from error


def unique_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As `dict`, which would drop the first of two values for one key in silence."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value and values[key] is not value:  # NaN differs from itself
            raise InputError(f"The key {key!r:.80} is given twice. Keep one, or merge them.")
    return values


def load_yaml(path: StrPath) -> dict[str, Any]:
    """A YAML or JSON file, merged over its chain of `_BASE_` files. A Python tag gives an `Unreadable`."""
    chain = [Path(path)]
    layers = [_load_mapping(chain[0])]
    while (base := layers[-1].pop("_BASE_", None)) is not None:
        if not isinstance(base, str) or "://" in base or "\0" in base:
            raise InputError(f"_BASE_ in {chain[-1]} must be the path of one local file.")
        following = chain[-1].parent / (Path(base).expanduser() if base.startswith("~/") else base)
        if not following.is_file():
            raise InputError(f"{chain[-1]} has _BASE_: {base}, but there is no file {following}. Put that file there.")
        if any(following.samefile(earlier) for earlier in chain):
            raise InputError(f"The _BASE_ files form a cycle: {' -> '.join(map(str, [*chain, following]))}.")
        if len(chain) == MAX_CONFIG_DEPTH:
            raise InputError(f"{path} has a chain of more than {MAX_CONFIG_DEPTH} _BASE_ files, which is the limit.")
        chain.append(following)
        layers.append(_load_mapping(following))
    merged: dict[str, Any] = {}
    for layer in reversed(layers):
        merged = _merge(merged, layer)
    return merged


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    sections = (key for key, value in top.items() if isinstance(value, dict) and isinstance(base.get(key), dict))
    return base | top | {key: _merge(base[key], top[key]) for key in sections}


def read_bytes(path: StrPath, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with Path(path).open("rb") as file:
            # A pipe has no size; and asking for all of a large limit would allocate it.
            content = file.read(min(max(Path(path).stat().st_size, MAX_TEXT_BYTES), limit) + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > limit:
        raise InputError(f"{path} is over {limit >> 20} MiB, which is the limit for such a file.")
    return content


def _load_mapping(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        is_json = path.suffix.lower() == ".json"
        data = json.loads(content, object_pairs_hook=unique_keys) if is_json else parse_yaml(content)
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    except RecursionError as error:
        raise InputError(f"{path} nests more than {MAX_CONFIG_DEPTH} deep, which is the limit.") from error
    except ValueError as error:
        raise InputError(f"Cannot read {path}. It is not valid JSON: {error}.") from error
    if not isinstance(data, dict) or not data:
        raise InputError(f"{path} holds no keys and values, so it is neither a spec nor a config file.")
    if "_base_" in data:
        raise InputError(
            f"{path} has _base_, which is followed only in mmdetection's .py configs. Give the merged copy that "
            "mmdetection writes to its work_dir. In a detectron2 config, write _BASE_."
        )
    return data
