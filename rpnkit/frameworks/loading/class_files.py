"""Lists of classes as people save them. A form that says one thing is read, and one that could say two is refused."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.spec import limits
from rpnkit.spec.configs.loading import parse_yaml, read_bytes, unique_keys
from rpnkit.spec.configs.settings import shown

_ID = r"-?\d{1,18}(?:\.0)?"
# 1: a, 1 = a, 1 -> a, 1 - a, 1. a, 1) a, [1] a
_MARKED_ID = re.compile(rf"[\[(]?({_ID})\s*(?::(?!\d)|[-=]+>|=|[.)\]]\s|[-\u2013]\s+(?![\s\d]))\s*(\S.*)")
_NUMBER_FIRST = re.compile(r"(\d{1,18})(?:\s+|[-.](?=\D))(.+)")  # an id, or part of a name such as "30 km/h"
_NUMBER_LAST = re.compile(rf"(.*?\D)\s*(?:[-=]+>\s*|[:=]\s*|[-\u2013]?\s)({_ID})")
_LITERAL = re.compile(r"(?:\w+\s*[:=]\s*)?(?:(\[.*\]|\{.*\})|\((.*)\))", re.DOTALL)  # JSON's or Python's
# Column titles, in letters only. Each pattern is tried only if those before it find none.
_NAME_TITLES = ("names?", "(class|category|label|object|sign|display)names?", "class(es)?|category|categories|labels?")
_ID_TITLES = (r"(class|category|label)?id", r"(class|category|label)?(index|idx|no)?")
_LIST_KEYS = ("categories", "names", "classes", "class_names", "thing_classes", "labels", "id2label")
_REMEDY = 'Give a CSV whose header is "id,name", or names alone as a JSON list: ["first", "second"].'
_LONGEST_NAME = 1000


class Entry(NamedTuple):
    name: str
    id: int | None = None


def read_entries(path: StrPath) -> list[Entry]:
    """At least one entry. Either all have ids, and come in their order, or none has, and they keep the file's."""
    suffix = Path(path).suffix.lower()
    content = read_bytes(path, limits.MAX_ANNOTATION_BYTES if suffix == ".json" else limits.MAX_TEXT_BYTES)
    try:
        if len(content) > limits.MAX_TEXT_BYTES and not (b'"categories"' in content and b'"images"' in content):
            raise InputError(f"It is over {limits.MAX_TEXT_BYTES >> 20} MiB, the limit for all but COCO annotations.")
        if "\0" in (text := content.decode("utf-8-sig")):
            raise InputError("It is not UTF-8 text. Save it as that.")
        if suffix == ".json":
            entries = _from_data(json.loads(text, object_pairs_hook=unique_keys))
        elif suffix in (".yaml", ".yml"):
            entries = _from_data(parse_yaml(text, as_text=True))
        elif literal := _LITERAL.fullmatch(text.strip()):
            entries = _from_data(parse_yaml((literal[1] or f"[{literal[2]}]").expandtabs(), as_text=True))
        else:
            entries = _from_lines([line for line in text.splitlines() if line.strip(" \t,;") and line[:2] != "# "])
        return checked(entries)
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot read the class names in {path}. It is not valid JSON: {error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The class names in {path} are not UTF-8 (at byte {error.start}). Save as UTF-8.") from error
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"Cannot read the class names in {path}. {error}") from error


def checked(entries: list[Entry]) -> list[Entry]:
    """In the order of their ids, with plain spaces, and with the accents that macOS splits off joined again."""
    entries = [Entry(unicodedata.normalize("NFC", " ".join(name.split())), number) for name, number in entries]
    if not entries:
        raise InputError("It lists none. Write one name a line.")
    for number, (name, _) in enumerate(entries, 1):
        if not name:
            raise InputError(f"Entry {number} has no name.")
        if len(name) > _LONGEST_NAME or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
            raise InputError(f"The name {name!r:.60} holds a control character, or over {_LONGEST_NAME} characters.")
    most_used, uses = Counter(entry.id for entry in entries).most_common(1)[0]
    if most_used is not None and uses > 1:
        raise InputError(f"The id {most_used} is given {uses} times.")
    return sorted(entries, key=lambda entry: entry.id or 0)


def _from_data(data: Any) -> list[Entry]:
    keys = [key for key in _LIST_KEYS if isinstance(data, dict) and isinstance(data.get(key), list | dict)]
    if len(keys) > 1:
        raise InputError(f"It has both {keys[0]} and {keys[1]}. Keep only the one that lists the classes.")
    data = data[keys[0]] if keys else data
    if isinstance(data, list) and all(isinstance(item, dict) for item in data):
        return _entries([item.get("name") for item in data], [item.get("id") for item in data])
    if isinstance(data, list):
        return _entries(data)
    if not isinstance(data, dict):
        raise InputError("It must hold a list of names, a mapping between ids and names, or COCO's categories.")
    left, right = list(data), list(data.values())
    if _are_ids(left) and _are_ids(right) and keys not in (["names"], ["id2label"]):
        return _from_two_columns(left, right)
    return _entries(right, left) if _are_ids(left) else _entries(left, right)


def _from_lines(lines: list[str]) -> list[Entry]:
    for delimiter in "\t;,|":
        cells = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        rows = [[_unquoted(cell) for cell in row] for row in cells]
        if 2 * sum(sum(map(bool, row)) > 1 for row in rows) >= len(rows) > 0:
            if len(rows) > 1 or (len(rows[0]) == 2 and _are_ids(rows[0][:1])):
                if delimiter == ",":
                    _refuse_commas_in_numbers(lines)
                return _from_table(rows)
            lines = [cell for cell in rows[0] if cell]  # all the names are on one line
            break
    lines = [line.strip(" \t,;") for line in lines]
    if lines and re.fullmatch("|".join(_NAME_TITLES), _title(lines[0])):
        del lines[0]
    if nested := next((line for line in lines if re.search(r"^\w+\s*\{", line)), None):  # as TensorFlow's label maps
        raise InputError(f"{nested!r:.60} opens a block, and is no name. {_REMEDY}")
    if all(line[:2] in ("- ", "* ", "\u2022 ") for line in lines):
        lines = [line[2:] for line in lines]
    return _from_numbered_lines(lines) or _entries([_unquoted(line) for line in lines])


def _refuse_commas_in_numbers(lines: list[str]) -> None:
    """As in "1,5 mm" or "5,000 won". Ids would count up, and leave a different name on each line."""
    if all(re.match(r"\s*\d+,\d[^,]*$", line) for line in lines):
        numbers, names = zip(*(line.strip().split(",") for line in lines), strict=True)
        if len(set(names)) < len(names) or not (_are_ids(names) or _counts_up(sorted(numbers, key=float)[:3])):
            raise InputError(f"In {lines[0]!r:.60}, the comma may follow an id, or be part of a number. {_REMEDY}")


def _from_numbered_lines(lines: list[str]) -> list[Entry] | None:
    """None if the lines have no numbers, or those are part of the names."""
    for pattern in (_MARKED_ID, _NUMBER_FIRST, _NUMBER_LAST):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if 2 * len(matches) <= len(lines):
            continue
        numbers, names = ([match[group] for match in matches] for group in (1, 2))
        if pattern is _NUMBER_LAST:
            numbers, names = names, numbers
        names, whole = [_unquoted(name) for name in names], len(matches) == len(lines)
        real = [name.removesuffix("s") for name in names if name != "N/A"]
        if len(set(real)) == 1 < len(real):
            return None  # without their numbers the names would all be one, as "km/h" or "zone"
        if pattern is _MARKED_ID:
            are_ids = whole
        else:
            counted = _counts_up(sorted(numbers, key=float)[:3])  # later ones may skip, as COCO's do
            if len(set(real)) < len(real) and not counted:
                return None
            if pattern is _NUMBER_LAST and not counted and not re.search("[:=]", matches[0][0]):
                return None  # "boeing 747"
            are_ids = whole and counted and len(set(real)) == len(real)
        if not are_ids:
            raise InputError(f"In {matches[0][0]!r:.60}, {numbers[0]} may be an id, or part of the name. {_REMEDY}")
        return _entries(names, numbers)
    return None


def _from_table(rows: list[list[str]]) -> list[Entry]:
    for top, row in enumerate(rows[:5]):  # the header may be below a title
        is_title = sum(map(bool, row)) == 1 and any(row[:1])
        if any(_are_ids([cell]) for cell in row) or is_title:
            continue
        columns = [(_title(title), cells) for title, *cells in zip_longest(*rows[top:], fillvalue="") if any(cells)]
        # An untitled column that counts the rows from 0 is pandas' index.
        columns = [(title, cells) for title, cells in columns if title or cells != [*map(str, range(len(cells)))]]
        numeric = [(title, cells) for title, cells in columns if _are_ids(cells)]
        ids = _column(columns, _ID_TITLES[:1]) or _column(numeric, _ID_TITLES)
        names = _column([column for column in columns if column[1] is not ids], _NAME_TITLES)
        if names is None:
            continue
        for title, cells in numeric if ids is None else ():
            if _counts_up(sorted(cells, key=float)) and not _counts_up(cells):
                raise InputError(f"The column {title!r:.40} may hold ids, which give another order. {_REMEDY}")
        return _entries(names, ids)
    untitled = [column for column in zip_longest(*rows, fillvalue="") if any(column)]
    if len(untitled) != 2:
        raise InputError(f"No header says which of its {len(untitled)} columns holds the names. {_REMEDY}")
    return _from_two_columns(*untitled)


def _column(columns: list[tuple[str, list[str]]], patterns: Sequence[str]) -> list[str] | None:
    for pattern in patterns:
        found = [(title, cells) for title, cells in columns if re.fullmatch(pattern, title)]
        if any(cells != found[0][1] for _, cells in found):
            raise InputError(f"Either of the columns {found[0][0]!r} and {found[1][0]!r} may be meant. {_REMEDY}")
        if found:
            return found[0][1]
    return None


def _from_two_columns(left: Sequence[Any], right: Sequence[Any]) -> list[Entry]:
    """Ids and names with no header. Numbers after the names are ids only if they count up, as tallies would not."""
    left_counts, right_counts = (_are_ids(side) and _counts_up(sorted(side, key=float)) for side in (left, right))
    if _are_ids(left) and (not _are_ids(right) or (left_counts and not right_counts) or [*left] == [*map(str, right)]):
        return _entries(right, left)
    if right_counts and not left_counts:
        return _entries(left, right)
    raise InputError(f"No header says what {left[0]!r:.40} and {right[0]!r:.40} are: a name, an id, a count? {_REMEDY}")


def _entries(names: Sequence[Any], ids: Sequence[Any] | None = None) -> list[Entry]:
    for name in names:
        if type(name) not in (str, int, type(None)):
            raise InputError(f"A name is a {type(name).__name__}, but must be text. Put it in quotes.")
    for number in ids or ():
        if not _are_ids([number]):
            raise InputError(f"An id is {shown(number)}, but must be a whole number.")
    numbers = [int(str(number).removesuffix(".0")) for number in ids or ()]
    return [Entry("" if name is None else str(name), number) for name, number in zip_longest(names, numbers)]


def _are_ids(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str | int | float) and re.fullmatch(_ID, str(value)) for value in values)


def _counts_up(numbers: Sequence[Any]) -> bool:
    """Whether they are 0, 1, 2 and so on, or 1, 2, 3."""
    return any([*map(float, numbers)] == [*range(first, first + len(numbers))] for first in (0, 1))


def _title(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _unquoted(name: str) -> str:
    name = name.strip()
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'" else name
