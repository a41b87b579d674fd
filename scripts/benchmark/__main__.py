"""`python -m scripts.benchmark [PART...]` prints Markdown tables, and exits 1 if an answer is wrong."""

import argparse
import os
import platform
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch

from scripts.benchmark import commands, detectors, exporting, growth, preprocessing, proposals, stages
from scripts.benchmark.plot import save_plot
from scripts.benchmark.racing import HEADER, Result, Track

PARTS = {
    "faster": (HEADER, detectors.faster),
    "two-threads": (HEADER, detectors.two_threads),
    "memory": (detectors.MEMORY_HEADER, detectors.memory),
    "mask": (HEADER, detectors.mask),
    "small": (HEADER, detectors.small),
    "small-int8": (HEADER, detectors.small_int8),
    "proposals": (HEADER, proposals.headline),
    "stages": (HEADER, stages.stages),
    "preprocess": (HEADER, preprocessing.frames),
    "run": (HEADER, commands.run),
    "width": (HEADER, proposals.width),
    "classes": (HEADER, stages.classes),
    "growth": (growth.HEADER, growth.growth),
    "export": (commands.TIMES_HEADER, exporting.resnet50),
    "export-proposals": (commands.TIMES_HEADER, exporting.post_processor),
    "times": (commands.TIMES_HEADER, commands.times),
}


def main() -> int:
    parser = argparse.ArgumentParser(description="Time rpnkit beside its peers, and check the answers.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--seconds", type=float, default=5, help="for each race, which has at least three rounds")
    parser.add_argument("--cpu-time", action="store_true", help="time races by the CPU's clock, on a busy machine")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="keep large exports there, for the next run")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    versions = (f"{name} {version(name)}" for name in ("torch", "torchvision", "onnxruntime", "openvino"))
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"{platform.machine()} with {instructions}, {os.cpu_count()} cores; {', '.join(versions)}")
    results, header = [], None
    with tempfile.TemporaryDirectory() as scratch:
        clock = time.process_time if arguments.cpu_time else time.perf_counter
        track = Track(arguments.seconds, clock, arguments.models or Path(scratch))
        for name in arguments.parts or PARTS:
            if PARTS[name][0] != header:
                print(f"\n{(header := PARTS[name][0])}")
            for row in PARTS[name][1](track):
                print(row, flush=True)
                results += [row] if isinstance(row, Result) else []
    if arguments.plot:
        save_plot(results, arguments.plot)
    wrong = [result for result in results if not result.is_right]
    for result in wrong:
        print(f"The answers differ in {result.work!r}: {result.agreement}", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
