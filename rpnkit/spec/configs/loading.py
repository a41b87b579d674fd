"""From a JSON, YAML or Python config file to plain data, within the limits. JSON and YAML never run code."""

import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from rpnkit.errors import InputError, RequirementError, require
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
        return node


# YAML 1.1 reads 1e-3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.yaml_constructors["tag:yaml.org,2002:seq"])
_Loader.add_multi_constructor(
    "tag:yaml.org,2002:python/",
    lambda _, tag, node: Unreadable(f"has the tag !!python/{tag:.60}, which is never run. Write the value out."),
)


def parse_yaml(text: bytes | str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # or a tag's constructor's
        raise InputError(f"It is not valid YAML: {' '.join(str(error).split()):.400}") from error


def load_config(path: StrPath) -> dict[str, Any]:
    """The data of a spec or config file, in the format that its extension names; YAML if that is unknown."""
    return _load_python(Path(path)) if Path(path).suffix.lower() == ".py" else load_yaml(path)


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


def read_bytes(path: StrPath) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB, which is the limit for a spec or config file.")
    return content


def _load_mapping(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        data = json.loads(content) if path.suffix.lower() == ".json" else parse_yaml(content)
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    except RecursionError as error:
        raise InputError(f"{path} nests more than {MAX_CONFIG_DEPTH} deep, which is the limit.") from error
    except ValueError as error:
        raise InputError(f"Cannot read {path}. It is not valid JSON: {error}.") from error
    if not isinstance(data, dict) or not data:
        raise InputError(f"{path} holds no keys and values, so it is neither a spec nor a config file.")
    return data


def _load_python(path: Path) -> dict[str, Any]:
    """An mmdetection config. It is Python, and is run as mmdetection itself runs it."""
    require("mmengine", "export", "Reading an mmdetection config")
    from unittest.mock import patch

    from mmengine.config import config

    def open_text(name: str, mode: str = "r", encoding: str = "utf-8") -> IO[str]:
        if mode != "r":
            return Path(name).open(mode, encoding=encoding)
        return io.TextIOWrapper(io.BytesIO(read_bytes(name)), encoding="utf-8-sig")

    try:
        # mmengine opens each base file itself, with no size limit, and fails on a byte-order mark.
        with patch.object(config, "open", open_text, create=True):
            return config.Config.fromfile(path, import_custom_modules=False).to_dict()
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"The _base_ files of {path} form a cycle, or it nests too deep.") from error
    except ImportError as error:
        raise RequirementError(
            f"{path} imports from a package, or inherits from one, and that failed: {error}. Install it, or use "
            "the merged copy of the config that mmdetection writes to its work_dir."
        ) from error
    except Exception as error:  # the file is a program, and may raise anything
        raise InputError(
            f"Cannot read {path} as an mmdetection config: {type(error).__name__}: {error}. "
            f"If it builds a model, name the function, as in {path.name}:function."
        ) from error
