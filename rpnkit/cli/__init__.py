"""Arguments, progress and messages. Nothing heavy is imported until a command runs."""

from rpnkit.cli.app import main

__all__ = ["main"]
