"""Timing contenders in turn, so that whatever else the machine does falls on all of them alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAST_AGREEMENT = 0.99  # ties and rounding at a threshold let a peer keep a few other boxes


@dataclass(frozen=True)
class Contender:
    """`run(i)` does the job on input i. `agreement(i, its result)` is the share of right boxes, or None if unknown."""

    run: Callable[[int], Any]
    agreement: Callable[[int, Any], float | None]


@dataclass(frozen=True)
class Result:
    """One of our interfaces against the fastest of its peers. Times are medians; the ratio's spread is p10 to p90."""

    work: str
    interface: str
    ms: float
    peers_ms: dict[str, float]
    peer: str
    ratio: float
    spread: tuple[float, float]
    rounds: int
    agreement: dict[str, float | None]
    required: float = LEAST_AGREEMENT  # of our interface, which may be lossy

    @property
    def is_right(self) -> bool:
        return all(
            share is None or share >= (self.required if name == self.interface else LEAST_AGREEMENT)
            for name, share in self.agreement.items()
        )

    @property
    def least_agreement(self) -> float:
        return min(share for share in self.agreement.values() if share is not None)

    def __str__(self) -> str:
        low, high = self.spread
        agreement = f"{self.least_agreement:.1%}" + "*" * (None in self.agreement.values())
        return (
            f"| {self.work} | {self.interface} | {self.ms:,.2f} | {self.peer} | {self.peers_ms[self.peer]:,.2f} "
            f"| **{self.ratio:.2f}x** | {low:.2f} to {high:.2f} | {self.rounds} | {agreement} |"
        )


HEADER = "| Work | rpnkit | ms | Peer | ms | Ratio | Spread | Rounds | Boxes agree |\n" + "|---" * 9 + "|"


@dataclass(frozen=True)
class Laps:
    work: str
    seconds: dict[str, NDArray[np.float64]]  # a round's mean over the inputs
    agreement: dict[str, float | None]

    def result(self, ours: str, *peers: str, required: float = LEAST_AGREEMENT) -> Result:
        ms = {name: 1e3 * float(np.median(self.seconds[name])) for name in (ours, *peers)}
        fastest = min(peers, key=ms.__getitem__)
        low, ratio, high = np.percentile(self.seconds[fastest] / self.seconds[ours], [10, 50, 90]).tolist()
        agreement = {name: self.agreement[name] for name in ms}
        rounds = len(self.seconds[ours])
        return Result(self.work, ours, ms.pop(ours), ms, fastest, ratio, (low, high), rounds, agreement, required)


@dataclass(frozen=True)
class Track:
    seconds: float  # for each race, which has at least three rounds
    clock: Callable[[], float] = time.perf_counter
    models: Path = Path("build/benchmark")

    def kept(self, name: str, write: Callable[[Path], object]) -> Path:
        """The file `name` among the models, which `write` makes if it is not there yet."""
        path = self.models / name
        if not path.exists():
            self.models.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_name(f"unfinished-{name}")
            write(unfinished)
            unfinished.rename(path)
        return path

    def race(self, work: str, contenders: Mapping[str, Contender], inputs: int) -> Laps:
        """The first run on each input is checked, and warms the contender up."""
        agreement = {
            name: _mean([contender.agreement(i, contender.run(i)) for i in range(inputs)])
            for name, contender in contenders.items()
        }
        laps: dict[str, list[float]] = {name: [] for name in contenders}
        rounds, end = 0, time.perf_counter() + self.seconds
        while rounds < 3 or time.perf_counter() < end:
            for name in np.roll(list(contenders), rounds):
                start = self.clock()
                for i in range(inputs):
                    contenders[name].run(i)
                laps[name].append((self.clock() - start) / inputs)
            rounds += 1
        return Laps(work, {name: np.array(seconds) for name, seconds in laps.items()}, agreement)


def _mean(shares: Sequence[float | None]) -> float | None:
    known = [share for share in shares if share is not None]
    return float(np.mean(known)) if known else None


def share_in_common(found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> float:
    """Of each image's rows [n, width], the share that both sides have, whatever their order."""
    common = 0
    for ours, theirs in zip(found, expected, strict=True):
        unused = np.array(theirs, np.float32)
        for row in np.asarray(ours) if len(unused) else ():
            errors = np.abs(unused - row).max(1)
            if errors.min() <= tolerance:
                common += 1
                unused[errors.argmin()] = np.inf
    most = max(sum(map(len, found)), sum(map(len, expected)))
    return common / most if most else 1.0
