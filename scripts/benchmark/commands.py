"""The command as a user starts it, in a process of its own, and loading a model."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rpnkit import runtime
from rpnkit.reference import proposal_target_layer
from scripts.benchmark.inputs import base_spec, head_cases, photo
from scripts.benchmark.racing import Contender, Result, Track, share_in_common
from support.cases import SAMPLE, shared
from support.models import exported, exported_detector, session

RPNKIT = Path(sys.executable).with_name("rpnkit")
TIMES_HEADER = "| Job | Median | Fastest to slowest | Runs |\n|---|---|---|---|"
_PHOTOS = 200


def run(track: Track) -> Iterator[Result]:
    """Both sides use every core, and their times include starting up."""
    track = replace(track, clock=time.perf_counter)  # our own CPU time leaves out theirs
    with tempfile.TemporaryDirectory() as name:
        photos, ours, theirs = (Path(name, part) for part in ("photos", "ours.json", "theirs.json"))
        photos.mkdir()
        for number in range(_PHOTOS):
            Image.fromarray(photo(number)).save(photos / f"{number}.jpg", quality=90)
        loop = [sys.executable, Path(__file__).with_name("plain_loop.py"), shared("detector"), photos, theirs]

        def agreement(*_: Any) -> float:
            return share_in_common(_rows_by_photo(ours), _rows_by_photo(theirs), tolerance=0.5)

        contenders = {
            "torchvision loop": Contender(lambda _: start_command(*loop), lambda *_: 1.0),  # the standard
            "`rpnkit run`": Contender(
                lambda _: start_command(RPNKIT, "run", exported_detector(), photos, "-o", ours), agreement
            ),
        }
        yield track.race(f"Mask R-CNN, {_PHOTOS} photos", contenders, 1).result("`rpnkit run`", "torchvision loop")


def times(track: Track) -> Iterator[str]:
    """Jobs that have no peer."""
    rpn, detector = exported(base_spec()), exported_detector()
    for name, path in (("post-processor", rpn), ("Mask R-CNN", detector)):
        yield timed(f"`load`, {name}", lambda path=path: runtime.load(path, threads=1).close(), 15)
        yield timed(f"A bare ONNX Runtime session, {name}", lambda path=path: session(path), 15)
    boxes, scores, _ = (t[0] for t in head_cases(count=1)[0].expected)
    rois, truth = torch.nn.functional.pad(boxes, (1, 0)), torch.nn.functional.pad(boxes[::50], (0, 1), value=1)
    yield timed("`proposal_target_layer`, 1,000 RoIs", lambda: proposal_target_layer(rois, scores, truth, 81), 200)
    source, photos = f"{shared('detector')}/small_detector.py:mask_rcnn", shared("coco/images")
    with tempfile.TemporaryDirectory() as name:
        jobs = {
            "`rpnkit --help`": (15, "--help"),
            "`inspect`, post-processor": (5, "inspect", rpn),
            "`run`, one photo": (5, "run", detector, min(photos.iterdir()), "-o", f"{name}/results.json"),
            "`export`, Mask R-CNN": (3, "export", source, "-o", f"{name}/model.onnx"),
            "`build`, post-processor, `plain`": (3, "build", rpn, "-o", f"{name}/rpn.plan", "--lowering", "plain"),
            "`build`, Mask R-CNN, `plain`": (3, "build", detector, "-o", f"{name}/model.plan", "--lowering", "plain"),
            "`verify`, post-processor": (3, "verify", rpn, "--data", SAMPLE),
            "`verify`, Mask R-CNN, 23 photos": (3, "verify", detector, "--data", photos, "--reference", source),
            "`demo`": (3, "demo", "-o", f"{name}/demo"),
        }
        for job, (runs, *arguments) in jobs.items():
            yield timed(job, lambda arguments=arguments: start_command(RPNKIT, *arguments), runs)


def start_command(*command: Any, **environment: str) -> None:
    every_core = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    subprocess.run(command, check=True, capture_output=True, env=every_core | environment)


def timed(job: str, call: Callable[[], Any], runs: int) -> str:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return times_row(job, seconds)


def times_row(job: str, seconds: Sequence[float]) -> str:
    scale, unit = (1, "s") if min(seconds) > 0.5 else (1e3, "ms")
    low, median, high = scale * np.percentile(seconds, [0, 50, 100])
    return f"| {job} | {median:.1f} {unit} | {low:.1f} to {high:.1f} | {len(seconds)} |"


def _rows_by_photo(path: Path) -> list[list[list[float]]]:
    photos: list[list[list[float]]] = [[] for _ in range(_PHOTOS)]
    for row in json.loads(path.read_text()):
        photos[row["image_id"]].append([*row["bbox"], 250 * row["score"], row["category_id"]])
    return photos
