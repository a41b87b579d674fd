"""Time and peak memory of the post-processor's ONNX file, when one axis of the job grows about tenfold."""

import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rpnkit import runtime
from scripts.benchmark.inputs import head_cases, with_k
from scripts.benchmark.memory import in_fresh_process, with_peak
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
        ms, megabytes = in_fresh_process(_measure, exported(case.spec), case.feeds)
        first = first or (ms, megabytes)
        yield f"| {job} | {size}x | {ms:.1f} | {ms / first[0]:.1f}x | {megabytes:.1f} | {megabytes / first[1]:.1f}x |"


def _measure(path: Path, feeds: dict[str, np.ndarray]) -> tuple[float, float]:
    with runtime.load(path, threads=1) as model:
        seconds, megabytes = with_peak(lambda: timeit.repeat(lambda: model.infer(feeds), number=1, repeat=15))
    return 1e3 * float(np.median(seconds)), megabytes
