"""Finding each copy of a model's weights in a checkpoint, by their keys, whatever wraps them."""

import re
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.loading.unpickling import Foreign

Weights = dict[str, Any]  # tensors or arrays, by name

# torch.compile, activation checkpointing and FSDP may wrap any part of a model.
_INNER_WRAPPERS = re.compile(r"\b(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"(?:(?:module|model)\.)*")
# What stands before the RPN head's name, in any of the frameworks, belongs to a wrapper.
_BEFORE_THE_RPN = re.compile(r"((?:[^.]+\.)*?)(?:rpn\.head|rpn_head|proposal_generator)\.")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # of model_ema, modelEMA or EMAModel
_AVERAGED = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_TOP = "top"  # the name of weights that nothing wraps


def without_wrappers(name: str) -> str:
    return _INNER_WRAPPERS.sub("", name)


def sections(content: Any) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every mapping in `content` once, outermost first, with the dotted keys that lead to it."""
    waiting, seen = deque([("", content)]), set()
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen or is_pickled_module(value):
            continue
        seen.add(id(value))
        if isinstance(value, Mapping):
            yield path, value
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            nested = [(key, item) for key, item in items if isinstance(item, Mapping | list | tuple)]
            waiting += [(f"{path}{key:.100}."[-400:], item) for key, item in _named(nested)]


def _named(items: Sequence[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    return [(str(key), item) for key, item in items if isinstance(key, str | int)]


def is_pickled_module(value: Any) -> bool:
    return isinstance(value, Foreign) and "_parameters" in value


def find_sets(content: Any, wanted: Collection[str] = ()) -> dict[str, Weights]:
    """The sets of weights, each under the keys and the prefix that lead to it, and without that prefix.

    A set holds most of the names in `wanted`, or else an RPN head. Failing both, it is the largest group of tensors.
    """
    groups = {path: weights for path, section in sections(content) if (weights := _weights_in(section))}
    largest = sorted(groups, key=lambda path: len(groups[path]))[-1:]
    wanted = {without_wrappers(name) for name in wanted}
    places = (
        [(path, prefix) for path, group in groups.items() for prefix in _prefixes_of(wanted, group)]
        or [(path, prefix) for path, group in groups.items() for prefix in _prefixes_of_an_rpn(group)]
        or [(path, _shared_prefix(groups[path])) for path in largest]
    )
    sets = {}
    for path, prefix in places:
        inner = tuple(other for at, other in places if at == path and len(other) > len(prefix))
        names = [name for name in groups[path] if name.startswith(prefix) and not name.startswith(inner)]
        key = (path + prefix).removesuffix(".").removesuffix(".module") or _TOP
        sets[key] = {name.removeprefix(prefix): groups[path][name] for name in names}
    return sets


def choose_set(keys: Sequence[str], asked: str | None) -> str:
    """By default the first that is no running average. `asked` may be any part of a key that tells it from the rest."""
    if asked is None:
        return next((key for key in keys if not is_average(key)), keys[0])
    matches = [key for key in keys if key == asked] or [key for key in keys if f".{asked}." in f".{key}."]
    if len(matches) > 1:
        raise InputError(f"--weights-key {asked} could mean {' or '.join(matches)}. Give one of those.")
    if not matches:
        raise InputError(unknown_name("--weights-key", asked, keys))
    return matches[0]


def is_average(key: str) -> bool:
    return any(word.lower() in _AVERAGED for word in _WORDS.findall(key))


def _weights_in(section: Mapping[Any, Any]) -> Weights:
    return {
        without_wrappers(key): value for key, value in section.items() if isinstance(key, str) and _is_weight(value)
    }


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.char in "?bhilqBefd")


def _prefixes_of(wanted: Collection[str], group: Weights) -> list[str]:
    starts = ((name, start) for name in group for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))))
    counts = Counter(name[:start] for name, start in starts if name[start:] in wanted)
    return [prefix for prefix, count in counts.items() if count > len(wanted) / 2]


def _prefixes_of_an_rpn(group: Weights) -> list[str]:
    return list(dict.fromkeys(match[1] for name in group if (match := _BEFORE_THE_RPN.match(name))))


def _shared_prefix(names: Collection[str]) -> str:
    prefixes = {match[0] for name in names if (match := _OUTER_WRAPPERS.match(name))}
    shortest = min(prefixes, key=len, default="")
    return shortest if all(prefix.startswith(shortest) for prefix in prefixes) else ""
