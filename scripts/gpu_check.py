"""Check and time everything that needs an NVIDIA GPU, in under eight minutes, and write one JSON file.

Exit status: 0 if every check that ran passed, 1 if one failed or none ran, 2 if there is no GPU. See docs/kernels.md.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)  # so that a checkout works with nothing installed

from rpnkit.errors import InputError, RpnkitError  # noqa: E402
from rpnkit.files import check_outputs, write_file  # noqa: E402
from rpnkit.report.environment import describe_environment  # noqa: E402

# In order of what users run most. A section starts no check after its share of seconds, plus what earlier ones left.
# One that starts late, as after a slow export, still gets its share.
SHARES = {
    "provider": 90,
    "accelerated": 30,
    "lowerings": 130,
    "kernels": 50,
    "timings": 40,
    "engines": 50,
    "ptx": 25,
    "compiled": 15,
}
ALL_SECONDS = 470  # then even a check that has started is stopped
_LEAST_SECONDS = 30  # for starting a section
_WHOLE_DETECTOR = ("provider", "accelerated", "lowerings")  # see gpu_checks/mask_rcnn.py

Row = dict[str, Any]  # has a "name", and "passed": true, false, or null if it did not run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--dry-run", action="store_true", help="walk the same code on the CPU, with small inputs")
    parser.add_argument("--only", nargs="+", choices=SHARES, default=list(SHARES), help="`compiled` needs no GPU")
    parser.add_argument("--heads", type=Path, help="head outputs to time, with their spec (default: the sample, tiled)")
    options = parser.parse_args()
    try:
        if options.heads and not options.heads.is_file():
            raise InputError(f"{options.heads} is not a file. Give a .safetensors file of head outputs.")
        check_outputs([options.output], [options.heads])
        environment = describe_environment(None if options.dry_run or options.only == ["compiled"] else 0)
    except RpnkitError as error:
        parser.exit(2, f"{error}\n")

    start, sections = time.time(), {}
    allowed = sum(seconds for name, seconds in SHARES.items() if name not in options.only)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            allowed += SHARES[name]
            print(f"\n{name}", flush=True)
            last_start = max(start + allowed, time.time() + SHARES[name])
            sections[name] = run_section(name, options, Path(folder), last_start, start + ALL_SECONDS)
    verdicts = [row["passed"] for rows in sections.values() for row in rows]
    passed, failed, left = map(verdicts.count, (True, False, None))
    report = {
        "format_version": 1,
        "passed": passed > 0 and not failed,
        "dry_run": options.dry_run,
        "seconds": round(time.time() - start, 1),
        "environment": environment.to_dict(),
        "sections": sections,
    }
    write_file(options.output, json.dumps(report, indent=1) + "\n")
    print(f"\n{passed} passed, {failed} failed, {left} did not run. Wrote {options.output}.")
    return 0 if report["passed"] else 1


def run_section(name: str, options: argparse.Namespace, folder: Path, last_start: float, end: float) -> list[Row]:
    """In a process of its own, because a fault on the GPU spoils the rest of a process, and a kernel can hang."""
    seconds = None if options.dry_run else end - time.time()
    if seconds is not None and seconds < _LEAST_SECONDS:
        print(f"  --    no time was left; run it with --only {name}")
        return [{"name": "the section", "passed": None, "reason": "no time was left"}]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(options.dry_run and name == "kernels")),
        **({"NVIDIA_TF32_OVERRIDE": "0"} if name in _WHOLE_DETECTOR else {}),
    }
    request = {
        "options": {"dry_run": options.dry_run, "heads": options.heads and str(options.heads), "folder": str(folder)},
        "end": None if options.dry_run else last_start,
    }
    (log := folder / f"{name}.jsonl").write_text("")
    command = [sys.executable, "-m", "scripts.gpu_checks", name, str(log), json.dumps(request)]
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        problem = f"its process ended with status {status}" if (status := process.wait(seconds)) else None
    except subprocess.TimeoutExpired:
        problem = f"it ran out of time; run it alone with --only {name}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    if problem:
        print(f"  FAIL  {problem}")
    return rows + ([{"name": "the section", "passed": False, "error": problem}] if problem else [])


if __name__ == "__main__":
    sys.exit(main())
