"""Timing one of our routes beside torchvision's."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from support.gpu.workload import Options

_WARM_UP, _ROUNDS = 3, 20


def race(ours: Callable[[], Any], theirs: Callable[[], Any], options: Options, calls: int = 1) -> dict[str, Any]:
    """Wall time a call, in turns and warm. Ours is queued `calls` times before the wait."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        wait(options)
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait(options)
        return (time.perf_counter() - start) / count

    warm_up, rounds, calls = (0, 1, 1) if options.dry_run else (_WARM_UP, _ROUNDS, calls)
    laps = 1e6 * np.array([(seconds(ours, calls), seconds(theirs, 1)) for _ in range(warm_up + rounds)])[warm_up:]
    us, peer_us = np.median(laps, 0).round(1).tolist()
    low, speedup, high = np.percentile(laps[:, 1] / laps[:, 0], [10, 50, 90]).round(1).tolist()
    return {"us": us, "torchvision_us": peer_us, "speedup": speedup, "speedup_p10_p90": [low, high], "rounds": rounds}


def wait(options: Options) -> None:
    torch.get_device_module(options.device).synchronize()
