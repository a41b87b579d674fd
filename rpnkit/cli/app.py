"""The `rpnkit` command and its subcommands."""

import io
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from rpnkit import __version__
from rpnkit.cli.bench import bench
from rpnkit.cli.build import build
from rpnkit.cli.demo import demo
from rpnkit.cli.deploy import deploy
from rpnkit.cli.doctor import doctor
from rpnkit.cli.eval import evaluate
from rpnkit.cli.export import export
from rpnkit.cli.inspect import inspect
from rpnkit.cli.package import package
from rpnkit.cli.run import RunCommand, run
from rpnkit.cli.verify import verify

# The options that take several values, and how a further value starts.
_SEVERAL_VALUES = {"--data": r"[^-]", "--calibration": r"[^-]", "--shape": r"""['"]?\w+['"]?:[\[0-9]"""}

# Plain help and errors: rich's boxes wrap paths, read brackets as markup, and double the start-up time.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"rpnkit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Export Faster and Mask R-CNN to ONNX and TensorRT with the same boxes, and prove it.

    Exit status: 0 for success, 1 when a check fails, 2 for bad input or a missing requirement.
    """


# In the order of the help page, which would cut a summary short unless it is given as `short_help`.
for command in (demo, deploy, export, build, verify, bench, run, evaluate, inspect, package, doctor):
    name, parser = "eval" if command is evaluate else None, RunCommand if command is run else None
    app.command(name, cls=parser, short_help=command.__doc__)(command)


def run_command(arguments: Sequence[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the terminal's encoding
    app(_repeat_options(arguments), prog_name="rpnkit", obj=["rpnkit", *arguments])


def _repeat_options(arguments: Sequence[str]) -> list[str]:
    """`--data a b` as `--data a --data b`, since the parser has no options with a varying number of values."""
    spelled: list[str] = []
    for argument in arguments:
        for option, value in _SEVERAL_VALUES.items():
            follows_value = spelled[-2:-1] == [option] or (bool(spelled) and spelled[-1].startswith(f"{option}="))
            if follows_value and re.match(value, argument):
                spelled.append(option)
        spelled.append(argument)
    return spelled
