"""Each lowering of a post-processor through the commands themselves: built, verified, timed, and watched for leaks.

A dry run writes each lowered graph in place of an engine, and runs the rest on the ONNX file.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rpnkit import runtime
from rpnkit.plugins.lowerings import LOWERINGS, refusal
from rpnkit.runtime.backends import cuda
from rpnkit.workflows.doctor.sample import MODEL
from support.cases import Case
from support.gpu.workload import Check, NotRun, Options, base_case, needs, needs_lowering, resized

_SIZES = [(height, width) for height in range(256, 801, 96) for width in range(256, 1345, 192)]
_WARM_PASSES, _WATCHED_PASSES = 2, 8
_NOISE_MB = 8  # the driver takes memory in blocks of 2 MB


def checks(options: Options) -> Iterator[Check]:
    case = resized(base_case(options), (128, 160)) if options.dry_run else base_case(options)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(data := folder / "heads.npz", **case.feeds)
        for lowering in LOWERINGS[::-1]:  # a fault in a plugin would spoil the GPU's context for the rest
            yield f"{lowering}: build", partial(_build, case, lowering, folder, options)
            model = folder / ("model.onnx" if options.dry_run else f"{lowering}.plan")
            if model.exists() and (not options.dry_run or lowering == "plain"):
                yield f"{lowering}: verify", partial(_verify, model, data)
                yield f"{lowering}: bench", partial(_bench, model, data)
                yield f"{lowering}: memory as shapes change", partial(_watch_memory, case, model, options)


def _build(case: Case, lowering: str, folder: Path, options: Options) -> dict[str, Any]:
    needs_lowering(lowering, options)
    if not (model := folder / "model.onnx").exists():
        _write_postprocessor(case, model)
    if reason := refusal(runtime.read_spec(model), lowering):
        raise NotRun(reason)
    option, output = ("--save-onnx", f"{lowering}.onnx") if options.dry_run else ("-o", f"{lowering}.plan")
    _rpnkit("build", model, "--lowering", lowering, option, folder / output)
    return {"bytes": (folder / output).stat().st_size}


def _write_postprocessor(case: Case, path: Path) -> None:
    """The bundled file, if it fits, saves the time and the packages of an export."""
    if case.spec == runtime.read_spec(MODEL).proposals:
        shutil.copy(MODEL, path)
        return
    needs("onnxscript", "onnxruntime")
    from rpnkit.export import to_onnx

    to_onnx(case.spec, path)


def _verify(model: Path, data: Path) -> dict[str, Any]:
    _rpnkit("verify", model, "--data", data, "--json", report := model.with_suffix(".verify.json"))
    return {"verdict": json.loads(report.read_text())["verdict"]}


def _bench(model: Path, data: Path) -> dict[str, Any]:
    report = model.with_suffix(".bench.json")
    _rpnkit("bench", model, "--data", data, "--no-pytorch", "--batch-size", 1, "--seconds", 1, "--json", report)
    timing = json.loads(report.read_text())["models"][0]["latency"][0]
    return {key: timing[key] for key in ("device", "p50_ms", "p99_ms", "parts_ms")}


def _watch_memory(case: Case, model: Path, options: Options) -> dict[str, Any]:
    """Photos of many sizes, in turn. Once each has been met, the GPU's free memory must stay as it is."""
    feeds, free = [resized(case, size).feeds for size in _SIZES[: 1 if options.dry_run else None]], []
    with runtime.load(model, options.device) as loaded:
        for _ in range(_WARM_PASSES + _WATCHED_PASSES):
            for inputs in feeds:
                loaded.infer(inputs)
            free.append(0 if options.dry_run else _free_bytes())
    growth = (free[_WARM_PASSES - 1] - free[-1]) / 2**20
    figures = {"calls": _WATCHED_PASSES * len(feeds), "gpu_growth_mb": None if options.dry_run else growth}
    return {"passed": growth <= _NOISE_MB, **figures}


def _free_bytes() -> int:
    with cuda.on_gpu(0):
        return cuda.call("cuMemGetInfo")


def _rpnkit(*arguments: Any) -> None:
    done = subprocess.run([sys.executable, "-m", "rpnkit", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"rpnkit {arguments[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
