"""`--set KEY=VALUE`."""

import ast
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from rpnkit.errors import InputError
from rpnkit.spec.configs.loading import parse_yaml
from rpnkit.spec.dialects import DIALECTS

_WORDS = {"true": True, "false": False, "null": None}
_CAPS = ("post_nms_top_n", "fpn_post_nms_top_n")
_LONGEST_LITERAL = 20_000  # Python's parser needs hundreds of bytes a character


def parse_overrides(pairs: Iterable[str] | None) -> dict[str, Any]:
    """The values of `KEY=VALUE` texts by key; the last one of a key wins."""
    overrides = {}
    for pair in pairs or ():
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise InputError(f"--set takes KEY=VALUE, as in --set nms_thresh=0.6, not {pair!r:.80}.")
        overrides[key] = parse_value(value)
    return overrides


def parse_value(value: Any) -> Any:
    """What a text such as `1e-3`, `(4, 8)`, `true` or `[p2, p3]` spells. Anything else comes back as it is."""
    if not isinstance(value, str) or len(value) > _LONGEST_LITERAL:
        return value
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return json.loads(json.dumps(ast.literal_eval(value)))  # tuples become lists; sets and bytes fail
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError):
        pass
    try:
        return parse_yaml(value) if value.startswith("[") else _WORDS.get(value.lower(), value)
    except InputError:
        return value


def overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's `fields` with `overrides`. Where there is only one cap, setting either of its names sets both."""
    changes = {key: parse_value(value) for key, value in overrides.items()}
    merged = {**fields, **changes}
    caps = [changes[key] for key in _CAPS if key in changes]
    if len(caps) == 1:
        dialect, strides = merged.get("dialect"), merged.get("strides")
        separate = isinstance(dialect, str) and dialect in DIALECTS and DIALECTS[dialect].separate_caps
        if not (separate and isinstance(strides, list | tuple) and len(strides) > 1):
            merged |= dict.fromkeys(_CAPS, caps[0])
    return merged
