"""One section's process, which gpu_check.py starts. Each row is printed and logged as soon as it is known."""

import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

import torch

from support.gpu.workload import NotRun, Options

_MARKS = {True: "ok", False: "FAIL", None: "--"}

if __name__ == "__main__":
    section, request, log = sys.argv[1:]
    torch.set_grad_enabled(False)
    for name, check in import_module(f"scripts.gpu_checks.{section}").checks(Options(**json.loads(request))):
        try:
            row = {"passed": True, **(check() or {})}
        except NotRun as reason:
            row = {"passed": None, "reason": str(reason)}
        except Exception:
            row = {"passed": False, "error": traceback.format_exc(-3)}
        with Path(log).open("a") as file:
            print(json.dumps({"name": name, **row}), file=file)
        shown = ", ".join(f"{key} {value}" for key, value in row.items() if key != "passed")
        print(f"  {_MARKS[row['passed']]:5} {name:44} {shown}".rstrip(), flush=True)
