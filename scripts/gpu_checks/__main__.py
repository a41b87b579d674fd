"""One section's process, which gpu_check.py starts. Each row is printed and logged as soon as it is known."""

import json
import sys
import time
import traceback
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from support.gpu.workload import NotRun, Options, needs

_MARKS = {True: "ok", False: "FAIL", None: "--"}
_IMPORTS = {"provider": ["onnxruntime"], "engines": [], "lowerings": []}  # every other section needs Triton


def rows(section: str, options: Options, end: float | None) -> Iterator[dict[str, Any]]:
    """`end` is the time after which no further check starts."""
    needs(*_IMPORTS.get(section, ["triton"]))
    for name, check in import_module(f"scripts.gpu_checks.{section}").checks(options):
        try:
            if end is not None and time.time() > end:
                raise NotRun(f"no time was left; run it with --only {section}")
            yield {"name": name, "passed": True, **(check() or {})}
        except NotRun as reason:
            yield {"name": name, "passed": None, "reason": str(reason)}
        except Exception:
            yield {"name": name, "passed": False, "error": traceback.format_exc(-3)}


def note(row: dict[str, Any], log: Path) -> None:
    with log.open("a") as file:
        print(json.dumps(row), file=file)
    shown = ", ".join(f"{key} {value}" for key, value in row.items() if key not in ("name", "passed"))
    print(f"  {_MARKS[row['passed']]:5} {row['name']:44} {shown}".rstrip(), flush=True)


if __name__ == "__main__":
    section, log, request = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    torch.set_grad_enabled(False)
    try:
        for row in rows(section, Options(**request["options"]), request["end"]):
            note(row, log)
    except NotRun as reason:
        note({"name": "the section", "passed": None, "reason": str(reason)}, log)
