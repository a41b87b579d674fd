"""Running the command as a user does."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from rpnkit.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def assert_no_crash(stderr):
    assert "Traceback" not in stderr and "did not expect" not in stderr, stderr


def rpnkit(*arguments):
    """Run the command in this process, which saves importing PyTorch again."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert_no_crash(err.getvalue())
    return Result(stop.value.code or 0, out.getvalue(), err.getvalue())


def rpnkit_process(*arguments, without=(), **options):
    """Run the command in a process of its own, in which the modules `without` cannot be imported."""
    start = f"import sys; sys.modules.update(dict.fromkeys({list(without)})); from rpnkit.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", start, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert_no_crash(done.stderr)
    return Result(done.returncode, done.stdout, done.stderr)
