"""Each lowering of a post-processor through the commands themselves: built, verified, timed, and watched for leaks.

A dry run writes each lowered graph in place of an engine, and runs the rest on the ONNX file.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rpnkit import runtime
from rpnkit.errors import RequirementError
from rpnkit.export import to_onnx
from rpnkit.plugins.lowerings import LOWERINGS, refusal
from rpnkit.plugins.toolkit import find_toolkit
from support.cases import Case, hard_case, small_spec
from support.gpu.workload import Check, NotRun, Options, base_case, resized

_SIZES = [(height, width) for height in range(256, 801, 96) for width in range(256, 1345, 192)]
_WARM_PASSES, _WATCHED_PASSES = 2, 8
_NOISE_MB = 8  # the driver takes memory in blocks of 2 MB


def checks(options: Options) -> Iterator[Check]:
    case = hard_case(small_spec(), "plain", batch=1) if options.dry_run else base_case(options)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(data := folder / "heads.npz", **case.feeds)
        for lowering in LOWERINGS:
            yield f"{lowering}: build", partial(_build, case, lowering, folder, options)
            model = folder / ("model.onnx" if options.dry_run else f"{lowering}.plan")
            if model.exists() and (not options.dry_run or lowering == LOWERINGS[-1]):
                yield f"{lowering}: verify", partial(_verify, model, data)
                yield f"{lowering}: bench", partial(_bench, model, data)
                yield f"{lowering}: memory as shapes change", partial(_watch_memory, case, model, options)


def _build(case: Case, lowering: str, folder: Path, options: Options) -> dict[str, Any]:
    try:
        reason = None if options.dry_run else find_toolkit().refusal(lowering)
    except RequirementError as error:
        reason = str(error)
    if reason:
        raise NotRun(reason)
    if not (model := folder / "model.onnx").exists():
        to_onnx(case.spec, model)
    if reason := refusal(runtime.read_spec(model), lowering):
        raise NotRun(reason)
    option, output = ("--save-onnx", f"{lowering}.onnx") if options.dry_run else ("-o", f"{lowering}.plan")
    _rpnkit("build", model, "--lowering", lowering, option, folder / output)
    return {"bytes": (folder / output).stat().st_size}


def _verify(model: Path, data: Path) -> dict[str, Any]:
    _rpnkit("verify", model, "--data", data, "--json", report := model.with_suffix(".verify.json"))
    return {"verdict": json.loads(report.read_text())["verdict"]}


def _bench(model: Path, data: Path) -> dict[str, Any]:
    report = model.with_suffix(".bench.json")
    _rpnkit("bench", model, "--data", data, "--no-pytorch", "--batch-size", 1, "--seconds", 1, "--json", report)
    timing = json.loads(report.read_text())["models"][0]["latency"][0]
    return {key: timing[key] for key in ("device", "p50_ms", "p99_ms", "parts_ms")}


def _watch_memory(case: Case, model: Path, options: Options) -> dict[str, Any]:
    """More shapes than the runner keeps contexts for, so that TensorRT meets a new one on every call."""
    feeds, free = [resized(case, size).feeds for size in _SIZES], []
    with runtime.load(model, options.device) as loaded:
        for _ in range(_WARM_PASSES + _WATCHED_PASSES):
            for inputs in feeds:
                loaded.infer(inputs)
            free.append(0 if options.dry_run else torch.cuda.mem_get_info()[0])
    growth = (free[_WARM_PASSES - 1] - free[-1]) / 2**20
    figures = {"calls": _WATCHED_PASSES * len(feeds), "gpu_growth_mb": None if options.dry_run else growth}
    return {"passed": growth <= _NOISE_MB, **figures}


def _rpnkit(*arguments: Any) -> None:
    done = subprocess.run([sys.executable, "-m", "rpnkit", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"rpnkit {arguments[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
