"""Running the command as a user does."""

import io
import signal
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


def rpnkit(*arguments):
    """Run the command in this process, which saves importing PyTorch again."""
    out, err, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    signal.signal(signal.SIGTERM, handler)
    assert "Traceback" not in err.getvalue(), err.getvalue()
    return Result(stop.value.code or 0, out.getvalue(), err.getvalue())


def rpnkit_process(*arguments, without=(), **options):
    """Run the command in a process of its own, in which the modules `without` cannot be imported."""
    start = f"import sys; sys.modules.update(dict.fromkeys({list(without)})); from rpnkit.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", start, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)
