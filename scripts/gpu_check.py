"""Check and time everything that needs an NVIDIA GPU, in under eight minutes, and write one JSON file.

Exit status: 0 if every check that ran passed, 1 if one failed, 2 if there is no GPU. docs/kernels.md has the details.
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

SECONDS = {"kernels": 110, "ptx": 60, "timings": 80, "engines": 170, "compiled": 40}  # what one leaves, the next has

Row = dict[str, Any]  # has a "name", and "passed": true, false, or null if it did not run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--dry-run", action="store_true", help="walk the same code on the CPU, with small inputs")
    parser.add_argument("--only", nargs="+", choices=SECONDS, default=list(SECONDS), help="`compiled` needs no GPU")
    parser.add_argument("--heads", type=Path, help="head outputs to time, with their spec (default: the sample, tiled)")
    options = parser.parse_args()
    try:
        if options.heads and not options.heads.is_file():
            raise InputError(f"{options.heads} is not a file. Give a .safetensors file of head outputs.")
        check_outputs([options.output], [options.heads])
        environment = describe_environment(None if options.dry_run or options.only == ["compiled"] else 0)
    except RpnkitError as error:
        parser.exit(2, f"{error}\n")

    start, sections = time.monotonic(), {}
    allowed = sum(seconds for name, seconds in SECONDS.items() if name not in options.only)
    for name in options.only:
        allowed += SECONDS[name]
        print(f"\n{name}", flush=True)
        sections[name] = run_section(name, options, None if options.dry_run else start + allowed - time.monotonic())
    verdicts = [row["passed"] for rows in sections.values() for row in rows]
    report = {
        "format_version": 1,
        "passed": False not in verdicts,
        "dry_run": options.dry_run,
        "seconds": round(time.monotonic() - start, 1),
        "environment": environment.to_dict(),
        "sections": sections,
    }
    write_file(options.output, json.dumps(report, indent=1) + "\n")
    passed, failed, left = map(verdicts.count, (True, False, None))
    print(f"\n{passed} passed, {failed} failed, {left} did not run. Wrote {options.output}.")
    return int(failed > 0)


def run_section(name: str, options: argparse.Namespace, seconds: float | None) -> list[Row]:
    """In a process of its own, because a fault on the GPU spoils the rest of a process, and a kernel can hang."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(options.dry_run and name == "kernels")),
    }
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "rows.jsonl")).touch()
        request = json.dumps({"dry_run": options.dry_run, "heads": options.heads and str(options.heads)})
        command = [sys.executable, "-m", "scripts.gpu_checks", name, request, str(log)]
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
