"""Time and peak memory of the post-processor's ONNX file, when one axis of the job grows about tenfold."""

import multiprocessing
import re
import timeit
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from rpnkit import runtime
from scripts.benchmark.inputs import head_cases, with_k
from scripts.benchmark.racing import Track
from support.models import exported

HEADER = "| Job | Its size | ms | Growth | Working memory, MB | Growth |\n" + "|---" * 6 + "|"


def growth(_: Track) -> Iterator[str]:
    (base,) = head_cases(count=1)
    jobs = {
        "Base case": (1, base),
        "Batch 10": (10, head_cases(batch=10, count=1)[0]),
        "2400x4200": (9.4, head_cases((2400, 4200), count=1)[0]),
        "K = 12,000": (12, with_k(base, 12_000)),
    }
    first = None
    for job, (size, case) in jobs.items():
        # A fresh process, whose allocator has nothing to reuse.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ms, megabytes = pool.submit(_measure, exported(case.spec), case.feeds).result()
        first = first or (ms, megabytes)
        yield f"| {job} | {size}x | {ms:.1f} | {ms / first[0]:.1f}x | {megabytes:.1f} | {megabytes / first[1]:.1f}x |"


def _measure(path: Path, feeds: dict[str, np.ndarray]) -> tuple[float, float]:
    with runtime.load(path, threads=1) as model:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _peak_megabytes()
        seconds = timeit.repeat(lambda: model.infer(feeds), number=1, repeat=15)
        return 1e3 * float(np.median(seconds)), _peak_megabytes() - before


def _peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
