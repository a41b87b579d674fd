"""Where the marks of each chart go, in percent of its area, so that the page can fit a chart to any width."""

import math
from dataclasses import dataclass

import numpy as np

from rpnkit.evaluate.speed.latency import Timing
from rpnkit.report.schema import Report

_BINS = 100
_MOST_TICKS = 7


@dataclass(frozen=True)
class Series:
    name: str
    colour: str  # a class of the style sheet
    timings: list[Timing]


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    logarithmic: bool = False

    def at(self, value: float) -> float:
        low, high, value = (math.log(v) if self.logarithmic else v for v in (self.ticks[0], self.ticks[-1], value))
        return round(100 * (value - low) / (high - low), 2)


def series_of(report: Report) -> list[Series]:
    timed = [model for model in report.models if model.latency]
    series = [Series(model.name, f"series-{number % 4}", model.latency) for number, model in enumerate(timed)]
    return [*series, *(Series("PyTorch", "series-pytorch", [timing]) for timing in report.pytorch)]


def latency_axis(series: list[Series]) -> Axis:
    """Logarithmic, since an engine and PyTorch can be a hundred times apart."""
    times = [time for one in series for time in (*one.timings[0].samples_ms, one.timings[0].p99_ms)]
    low, high = min(times) * 0.95, max(times) * 1.05
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [step * 10.0**decade for decade in decades for step in steps]
        ticks = ticks[np.searchsorted(ticks, low, "right") - 1 : np.searchsorted(ticks, high) + 1]
        if len(ticks) <= _MOST_TICKS:
            break
    return Axis(ticks, logarithmic=True)


def histogram(timing: Timing, axis: Axis) -> list[tuple[float, float]]:
    """The left edge and the height of each bar, which is one percent wide. A single run stays visible."""
    counts, edges = np.histogram([axis.at(time) for time in timing.samples_ms], _BINS, (0, 100))
    return [(left, max(round(100 * n / counts.max()), 5)) for left, n in zip(edges, counts, strict=False) if n]


def throughput_axis(series: list[Series]) -> Axis:
    top = max(timing.images_per_second for one in series for timing in one.timings)
    unit = 10.0 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= top)
    return Axis([step * count for count in range(math.ceil(top / step) + 1)])


def batch_places(series: list[Series]) -> dict[int, float]:
    sizes = sorted({timing.batch for one in series for timing in one.timings})
    return {size: round(100 * (place + 0.5) / len(sizes), 2) for place, size in enumerate(sizes)}
