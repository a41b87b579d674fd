"""Arguments, progress and messages. Nothing heavy is imported until a command runs."""

import atexit
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from rpnkit.garbage import skip_last_collection
from rpnkit.signals import raise_if_stopped, stop_on_signals

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit."""
    if arguments is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own prints a traceback while the interpreter ends
    if arguments is None and not _may_run_users_code(sys.argv[1:]):
        atexit.register(skip_last_collection)  # first, so that it runs last
    with stop_on_signals():
        try:
            from rpnkit.cli.app import run_command  # here, so that Ctrl-C is caught while this loads

            run_command(sys.argv[1:] if arguments is None else arguments)
        except Exception as error:
            raise_if_stopped()
            from rpnkit.cli.failures import print_failure

            print_failure(error)
    sys.exit(2)  # Python's own status, 1, would read as a failed check


def _may_run_users_code(arguments: Sequence[str]) -> bool:
    """Only a `.py` file or a `module:function` does, and that code may leave a file for Python to close."""
    return any(".py" in argument.lower() or ":" in argument for argument in arguments)
