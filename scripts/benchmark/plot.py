"""Every ratio in one picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from scripts.benchmark.racing import Result


def save_plot(results: Sequence[Result], path: Path) -> None:
    works = list(dict.fromkeys(result.work for result in results))
    figure = Figure(figsize=(8, 1.2 + 0.24 * len(works)), layout="constrained")
    axes = figure.subplots()
    interfaces = dict.fromkeys(result.interface for result in results)
    for number, (interface, marker) in enumerate(zip(interfaces, "osD^v", strict=False)):
        own = [result for result in results if result.interface == interface]
        rows, colour = [works.index(result.work) for result in own], f"C{number}"
        axes.hlines(rows, *zip(*(result.spread for result in own), strict=True), colour)
        axes.plot([result.ratio for result in own], rows, marker, color=colour, ms=5, label=interface.strip("`"))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [1, 2, 3, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(works)), works)
    axes.set(ylim=(len(works) - 0.5, -0.5), xlabel="The peer's time over ours (median, and p10 to p90)")
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
