"""`python -m scripts.zoo FRAMEWORK`, in the environment that scripts/test_FRAMEWORK.sh makes. A fault is status 1.

A framework's module has `configs()`, which tells for each file whether its weights are published, and
`seeded(config, folder)`, which returns a checkpoint and the overrides that make the model cheap to run.
"""

import argparse
import random
import sys
import traceback
from importlib import import_module
from pathlib import Path

from scripts.zoo.sample import export_and_verify
from scripts.zoo.survey import summary, survey

_SAMPLES = {"mmdetection": 15, "detectron2": 5}


def main() -> int:
    parser = argparse.ArgumentParser(description="Build the steps of every config in a zoo, and verify a sample.")
    parser.add_argument("framework", choices=_SAMPLES)
    parser.add_argument("--sample", type=int, help="how many accepted detectors with published weights to export")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--only", default="", metavar="TEXT", help="take the configs with this in their path")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="notes each pass, and skips those that it holds")
    arguments = parser.parse_args()
    zoo = import_module(f"scripts.zoo.{arguments.framework}_zoo")

    outcomes = []
    for outcome in survey({path: known for path, known in zoo.configs().items() if arguments.only in str(path)}):
        print(outcome, flush=True)
        outcomes.append(outcome)
    print(f"\n{summary(outcomes)}\n", flush=True)

    accepted = sorted(outcome.config for outcome in outcomes if outcome.is_published and outcome.verdict == "detector")
    size = _SAMPLES[arguments.framework] if arguments.sample is None else arguments.sample
    failures = 0
    earlier = arguments.resume.read_text().splitlines() if arguments.resume and arguments.resume.exists() else []
    for config in random.Random(arguments.seed).sample(accepted, min(size, len(accepted))):
        name = f"{config.parent.name}/{config.name}"
        if name in earlier:
            print(f"PASS {name}: in an earlier run")
            continue
        try:
            passed, account = export_and_verify(zoo, config)
        except Exception:  # the rest of the sample is still worth running
            passed, account = False, traceback.format_exc()
        failures += not passed
        print(f"{'PASS' if passed else 'FAIL'} {name}: {account}", flush=True)
        if passed and arguments.resume:
            with arguments.resume.open("a") as passes:
                print(name, file=passes)
    return int(failures > 0 or any(outcome.verdict == "crashed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
