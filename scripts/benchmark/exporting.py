"""How long an export takes, with its check, in a fresh process that may use every core."""

import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from rpnkit.export import to_onnx
from rpnkit.runtime.cores import cores
from scripts.benchmark.answers import OnePhoto
from scripts.benchmark.commands import RPNKIT, start_command, times_row
from scripts.benchmark.inputs import as_tensor, base_spec, photo
from scripts.benchmark.memory import in_fresh_process
from scripts.benchmark.peers import export_as_torchvision_does
from scripts.benchmark.racing import Track
from scripts.benchmark.resnet50 import SIZE, faster_rcnn

_ROUNDS = 3


def resnet50(_: Track) -> Iterator[str]:
    """Only the call is timed, on a model that is already built."""
    by_torchvision, by_us = (partial(in_fresh_process, _export_resnet50, theirs) for theirs in (True, False))
    jobs = {
        "torchvision's export of Faster R-CNN ResNet-50": by_torchvision,
        "`to_onnx` of it, first": by_us,
        "`to_onnx` of it, again": by_us,
    }
    yield from _in_turn(jobs)


def post_processor(_: Track) -> Iterator[str]:
    """The whole command is timed."""

    def export(folder: Path) -> float:
        spec = folder / "spec.json"
        spec.write_text(json.dumps(base_spec().to_dict()))
        start = time.perf_counter()
        start_command(RPNKIT, "export", spec, "-o", folder / "rpn.onnx", XDG_CACHE_HOME=str(folder))
        return time.perf_counter() - start

    yield from _in_turn({"`export`, post-processor, first": export, "`export`, post-processor, again": export})


def _in_turn(jobs: dict[str, Callable[[Path], float]]) -> Iterator[str]:
    """Each job gives its seconds. A round's jobs share a cache of traced bodies, which starts empty."""
    seconds = defaultdict(list)
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            for name, job in jobs.items():
                seconds[name].append(job(Path(folder)))
    return (times_row(name, runs) for name, runs in seconds.items())


def _export_resnet50(by_torchvision: bool, folder: Path) -> float:
    os.environ["XDG_CACHE_HOME"] = str(folder)
    torch.set_num_threads(cores())
    torch.set_grad_enabled(False)  # torchvision's export runs the model, which gradients would slow
    model, image = faster_rcnn(), as_tensor(photo(0, SIZE))
    start = time.perf_counter()
    if by_torchvision:
        export_as_torchvision_does(OnePhoto(model), [image], folder / "model.onnx")
    else:
        to_onnx(model, folder / "model.onnx")
    return time.perf_counter() - start
