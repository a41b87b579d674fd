"""Where the time goes inside an ONNX file, by ONNX Runtime's profiler on the CPU."""

import errno
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.files import StrPath, scratch_folder
from rpnkit.runtime.backends.onnx_runner import check_available
from rpnkit.spec import Backend, ModelSpec

_RUNS = 3  # after one to warm up
_REST = "networks"
_INLINED = re.compile(r"_inlfunc_([A-Za-z]+)")  # how ONNX Runtime names the nodes of a function

# The functions that each operation calls. The others' time goes with the networks'.
_FUNCTIONS: Backend[tuple[str, ...]] = Backend(
    "the profile",
    {
        "network": (),
        "propose": ("SelectCandidates", "SuppressLevels", "MergeLevels"),
        "roi_align": ("MultiLevelRoiAlign",),
        "pad_rows": (),
        "refine_boxes": ("RefineBoxes",),
        "class_scores": ("ClassScores",),
        "select_detections": ("SelectDetections",),
        "pick_class": (),
    },
)


def stage_times(path: StrPath, spec: ModelSpec, inputs: Mapping[str, Array], threads: int) -> dict[str, float]:
    """Each stage's median in milliseconds. Empty for a flattened file. `load` must have accepted the file."""
    stages = list(dict.fromkeys(name for step in spec.steps for name in _FUNCTIONS[step]))
    runs = split_by_stage(_profile(path, spec, inputs, threads), stages)[1:]
    times = {name: median(run[name] for run in runs) / 1000 for name in (_REST, *stages)}
    rest = times.pop(_REST)
    times = {name: time for name, time in times.items() if time}
    if not times or not spec.steps_of("network"):  # in a post-processor the rest is a few nodes
        return times
    return {f"{_REST}, resizing" if spec.end_to_end else _REST: rest} | times


def _profile(path: StrPath, spec: ModelSpec, inputs: Mapping[str, Array], threads: int) -> list[dict[str, Any]]:
    """The profiler's events, with the bodies that `load` runs on the CPU."""
    model: StrPath | bytes = path
    if spec.target != "cpu":
        from rpnkit.runtime.formats.bodies import serialize_for

        model = serialize_for(path, "cpu")
    onnxruntime = check_available(None)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_profiling = threads, 4, True
    with scratch_folder() as folder:
        options.profile_file_prefix = str(folder / "profile")
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        for _ in range(1 + _RUNS):
            session.run(None, inputs)
        try:
            return json.loads(Path(session.end_profiling()).read_bytes())
        except ValueError as error:  # ONNX Runtime does not say when it could write only a part
            raise OSError(errno.ENOSPC, "ONNX Runtime's profile was cut short") from error


def split_by_stage(events: list[dict[str, Any]], stages: Collection[str]) -> list[Counter[str]]:
    """Each run's microseconds by stage. A loop's time includes its body's, whose nodes are listed too."""
    runs: list[Counter[str]] = []
    busy_until = 0
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["name"] == "model_run":
            runs.append(Counter())
        elif event["cat"] == "Node" and runs and event["ts"] >= busy_until:
            stage = _INLINED.search(event["name"])
            runs[-1][stage[1] if stage and stage[1] in stages else _REST] += event["dur"]
            busy_until = event["ts"] + event["dur"]
    return runs
