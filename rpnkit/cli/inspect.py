"""`rpnkit inspect`."""

from rpnkit.cli import options


def inspect(model: options.ModelArgument) -> None:
    """Show a model's inputs, outputs and settings."""
    from rpnkit.report.description import describe_file

    print(describe_file(model))
