"""Timing calls, warm and in turns, so that whatever disturbs the machine disturbs each of them alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter, sleep, thread_time
from typing import Annotated

import numpy as np
from pydantic import Field

from rpnkit.spec.record import Number, Positive, Record

Call = Callable[[], dict[str, float]]  # runs one batch to its end, and returns the seconds of its parts

ROUNDS, LEAST_ROUNDS = 10, 3
_WARM_UP_SECONDS = 0.1
_GPU_WARM_UP_CALLS = 3  # an engine sets up in its first call, and is captured in a CUDA graph in its second
_KEPT_SAMPLES = 1000
_YARDSTICK_SECONDS = 0.02
_SPIN_SECONDS = 0.05  # a thread pool goes on spinning after its last call, and would slow the next contestant
_BUSY = 0.75


class Timing(Record):
    """Wall time from host arrays in to host arrays out, for one batch size."""

    device: str
    batch: int
    runs: int
    p50_ms: Positive
    p99_ms: Positive
    images_per_second: Positive
    noise: Annotated[Number, Field(ge=0)]  # from the 10th to the 90th percentile of the rounds' medians, over p50
    machine_speed: Positive  # sorts of a fixed array a second, between the rounds
    core_share: float = 1.0  # how much of a core that sorting got
    speedup: float | None = None  # PyTorch's p50 on the same device, over this one
    parts_ms: dict[str, float] = Field(default_factory=dict)  # each part's median
    samples_ms: list[float] = Field(default_factory=list)  # every run, or evenly spaced ones


@dataclass
class Contestant:
    """One model at one batch size. Each round makes each of its `calls` equally often."""

    device: str
    batch: int
    calls: Sequence[Call]
    rounds: list[list[float]] = field(default_factory=list)
    parts: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def warm_up(self) -> None:
        start, count = perf_counter(), 0
        while perf_counter() - start < _WARM_UP_SECONDS or count < (1 if self.device == "cpu" else _GPU_WARM_UP_CALLS):
            self.calls[count % len(self.calls)]()
            count += 1

    def run_round(self, seconds: float) -> None:
        times: list[float] = []
        end = perf_counter() + seconds
        while not times or perf_counter() < end:
            for call in self.calls:
                start = perf_counter()
                parts = call()
                times.append(perf_counter() - start)
                for name, part in parts.items():
                    self.parts[name].append(part)
        self.rounds.append(times)

    def timing(self, machine_speed: float, core_share: float) -> Timing:
        times = 1000 * np.concatenate(self.rounds)
        p50, p99 = np.percentile(times, [50, 99])
        low, high = 1000 * np.percentile([np.median(taken) for taken in self.rounds], [10, 90])
        return Timing(
            device=self.device,
            batch=self.batch,
            runs=len(times),
            p50_ms=_rounded(p50),
            p99_ms=_rounded(p99),
            images_per_second=_rounded(1000 * self.batch / times.mean()),
            noise=_rounded((high - low) / p50),
            machine_speed=_rounded(machine_speed),
            core_share=round(min(core_share, 1), 2),
            parts_ms={name: _rounded(1000 * np.median(parts)) for name, parts in self.parts.items()},
            samples_ms=[_rounded(time) for time in times[:: -(-len(times) // _KEPT_SAMPLES)]],
        )


def measure(contestants: Sequence[Contestant], seconds: float, threads: int = 1) -> list[Timing]:
    """Time each for about `seconds`, or for as long as the least number of rounds takes."""
    for contestant in contestants:
        contestant.warm_up()
    machine: list[tuple[float, float]] = []
    left = seconds * len(contestants)
    while len(machine) < LEAST_ROUNDS or (len(machine) < ROUNDS and left > 0):
        for contestant in contestants:
            contestant.run_round(seconds / ROUNDS)
            left -= sum(contestant.rounds[-1])
            sleep(_SPIN_SECONDS * (threads > 1))
        machine.append(_yardstick())
    speeds, shares = zip(*machine, strict=True)
    return [contestant.timing(float(np.median(speeds)), float(np.mean(shares))) for contestant in contestants]


def busy_notes(timings: Iterable[Timing]) -> list[str]:
    """A warning if other programs were using the cores. Threads that wait for each other suffer most."""
    if (share := min((timing.core_share for timing in timings), default=1)) >= _BUSY:
        return []
    return [f"The machine was busy: a thread got {share:.0%} of a core. Times and speed-ups may be far off."]


def _yardstick() -> tuple[float, float]:
    """Work that never changes, which tells a slower model from a busier machine: its rate, and its share of a core."""
    values = np.random.default_rng(0).random(1 << 15)
    start, used, count = perf_counter(), thread_time(), 0
    while (elapsed := perf_counter() - start) < _YARDSTICK_SECONDS or not count:
        np.sort(values)
        count += 1
    return count / elapsed, (thread_time() - used) / elapsed


def _rounded(value: float | np.floating) -> float:
    return float(f"{value:.5g}")
