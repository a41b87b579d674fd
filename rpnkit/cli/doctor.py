"""`rpnkit doctor`."""

from typing import Annotated

from typer import Exit, Option

from rpnkit.cli.console import say

_MARKS = {"ok": "ok", "absent": "--", "failed": "FAIL"}


def doctor(
    device: Annotated[
        str | None, Option("--device", metavar="cuda:N", help="The GPU to check. By default, the first.")
    ] = None,
) -> None:
    """Say what this machine can run, and run the bundled sample on each."""
    from rpnkit.workflows.doctor.examination import examine, is_healthy

    findings = []
    for finding in examine(device):
        findings.append(finding)
        heading = f"{_MARKS[finding.status]:5}{finding.subject:20}"
        say(heading + finding.detail.replace("\n", "\n" + " " * len(heading)))
    working = ", ".join(finding.subject for finding in findings if finding.ran_sample)
    broken = ", ".join(finding.subject for finding in findings if finding.status == "failed")
    summary = f"The sample ran on: {working}." if working else "Nothing here can run a model."
    if not is_healthy(findings):
        say(f"\nFAIL. {summary}" + (f" Mend: {broken}." if broken else ""))
        raise Exit(1)
    say(f"\nPASS. {summary}")
