"""Lists of classes as people save them: lines of text, a table, JSON or YAML."""

import csv
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.spec import limits
from rpnkit.spec.configs.loading import parse_yaml, read_bytes

_ID = r"-?\d{1,18}"
_ID_FIRST = re.compile(rf"(?P<id>{_ID})(?:\s*[:=]\s*|\.?\s+)(?P<name>\S.*)")
_ID_LAST = re.compile(rf"(?P<name>.*\S)\s*[:=]\s*(?P<id>{_ID})")
_ID_TITLES = ("id", "category_id", "class_id", "label_id", "index")
NAME_TITLES = ("name", "class_name", "category_name", "label_name", "class", "category", "label")
_LISTS = ("categories", "names", "classes", "class_names", "thing_classes", "labels")


class Entry(NamedTuple):
    name: str
    id: int | None = None


def read_entries(path: StrPath) -> list[Entry]:
    """At least one entry, in the file's order, or by id where the format has no order. All have ids, or none."""
    file, suffix = Path(path), Path(path).suffix.lower()
    may_be_annotations = suffix == ".json" and file.is_file() and file.stat().st_size <= limits.MAX_ANNOTATION_BYTES
    content = file.read_bytes() if may_be_annotations else read_bytes(path)
    try:
        text = content.decode("utf-8-sig")
        if "\0" in text:
            raise InputError("It is not UTF-8 text. Save it as that.")
        if suffix in (".yaml", ".yml"):
            entries = _from_data(parse_yaml(text))
        elif suffix == ".json" or re.match(r'\s*(\{|\[\s*["{])', text):
            entries = _from_data(json.loads(text))
        else:
            entries = _from_lines([line.strip() for line in re.split(r"[\r\n]", text) if line.strip(" \t,;")])
        entries = [Entry(" ".join(entry.name.split()), entry.id) for entry in entries]
        _check(entries)
    except UnicodeDecodeError as error:
        raise InputError(f"The class names in {path} are not UTF-8 (at byte {error.start}). Save as UTF-8.") from error
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"Cannot read the class names in {path}. {error}") from error
    return entries


def _check(entries: list[Entry]) -> None:
    if not entries:
        raise InputError("It lists none. Write one name a line.")
    if unnamed := [entry for entry in entries if not entry.name]:
        raise InputError(f"Entry {entries.index(unnamed[0]) + 1} has no name.")
    if garbled := [entry.name for entry in entries if re.search(r"[\x00-\x1f\x7f-\x9f]", entry.name)]:
        raise InputError(f"The name {garbled[0]!r:.60} holds a control character.")
    (most_used, uses), *_ = Counter(entry.id for entry in entries).most_common(1)
    if most_used is not None and uses > 1:
        raise InputError(f"The id {most_used} is given {uses} times.")


def _from_lines(lines: list[str]) -> list[Entry]:
    lines = [line for line in lines if not line.startswith("# ")]
    for delimiter in "\t;,":
        rows = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        if entries := _from_table([[cell.strip() for cell in row] for row in rows]):
            return entries
    for pattern in (_ID_FIRST, _ID_LAST):
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if len(matches) == len(lines):
            return [Entry(_unquoted(match["name"]), int(match["id"])) for match in matches]
    if len(lines) == 1:  # all on one line
        lines = next(csv.reader(lines, skipinitialspace=True))
    return [Entry(_unquoted(line)) for line in lines]


def _from_table(rows: list[list[str]]) -> list[Entry]:
    """Columns named by a header, or else a column of ids beside one of names. Empty if `rows` are neither."""
    for top, row in enumerate(rows[:5]):  # below any title
        titles = [cell.lower().replace(" ", "_") for cell in row]
        ids, names = ([titles.index(t) for t in known if t in titles] for known in (_ID_TITLES, NAME_TITLES))
        if ids and names:
            body = [row + [""] * len(titles) for row in rows[top + 1 :]]
            return [Entry(row[names[0]], _id(row[ids[0]])) for row in body]
    for at in (0, 1):
        if all(len(row) >= 2 and not any(row[2:]) and re.fullmatch(_ID, row[at]) for row in rows):
            return [Entry(row[1 - at], int(row[at])) for row in rows]
    return []


def _from_data(data: Any) -> list[Entry]:
    if isinstance(data, dict):
        data = next((data[key] for key in _LISTS if isinstance(data.get(key), list | dict)), data)
    if isinstance(data, dict):
        by_id = all(re.fullmatch(_ID, str(key)) for key in data)
        pairs = [(value, key) if by_id else (key, value) for key, value in data.items()]
    elif isinstance(data, list) and all(isinstance(item, dict) for item in data):
        pairs = [(item.get("name"), item.get("id")) for item in data]
    elif isinstance(data, list):
        return [Entry(_name(item)) for item in data]
    else:
        raise InputError("It must hold a list of names, a mapping between ids and names, or COCO's categories.")
    return sorted((Entry(_name(name), _id(number)) for name, number in pairs), key=lambda entry: entry.id or 0)


def _name(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(f"A name is a {type(value).__name__}, but must be text. In YAML, put it in quotes.")
    return str(value)


def _id(value: Any) -> int:
    text = str(value) if isinstance(value, str | int | float) else f"a {type(value).__name__}"
    if not re.fullmatch(rf"{_ID}(\.0*)?", text):
        raise InputError(f"An id is {text!r:.40}, but must be a whole number.")
    return int(text.partition(".")[0])


def _unquoted(name: str) -> str:
    name = name.strip().rstrip(",;")
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'" else name
