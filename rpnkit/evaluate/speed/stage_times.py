"""Where the time goes inside an ONNX file, by ONNX Runtime's profiler on the CPU."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.files import StrPath
from rpnkit.runtime.backends.onnx_runner import check_available

_RUNS = 3  # after one to warm up
_REST = "networks"
_STAGES = ("SelectCandidates", "SuppressLevels", "MergeLevels", "MultiLevelRoiAlign", "SelectDetections")
_INLINED = re.compile(rf"_inlfunc_({'|'.join(_STAGES)})")  # how ONNX Runtime names the nodes of a function


def stage_times(path: StrPath, inputs: Mapping[str, Array], threads: int) -> dict[str, float]:
    """Each stage's median in milliseconds. Empty for a flattened file. `load` must have accepted the file."""
    onnxruntime = check_available(None)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_profiling = threads, 4, True
    with TemporaryDirectory(prefix="rpnkit-") as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        for _ in range(1 + _RUNS):
            session.run(None, inputs)
        runs = split_by_stage(json.loads(Path(session.end_profiling()).read_bytes()))[1:]
    names = [name for name in _STAGES if any(run[name] for run in runs)]
    if names and "images" in inputs:  # in a post-processor the rest is a few nodes that the optimiser renamed
        names.insert(0, _REST)
    return {name: median(run[name] for run in runs) / 1000 for name in names}


def split_by_stage(events: list[dict[str, Any]]) -> list[Counter[str]]:
    """Each run's microseconds by stage. A loop's time includes its body's, whose nodes are listed too."""
    runs: list[Counter[str]] = []
    busy_until = 0
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["name"] == "model_run":
            runs.append(Counter())
        elif event["cat"] == "Node" and runs and event["ts"] >= busy_until:
            stage = _INLINED.search(event["name"])
            runs[-1][stage[1] if stage else _REST] += event["dur"]
            busy_until = event["ts"] + event["dur"]
    return runs
