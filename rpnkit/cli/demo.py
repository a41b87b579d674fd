"""`rpnkit demo`."""

from pathlib import Path

import typer

from rpnkit.cli import bench, console, deploy, options


def demo(
    context: typer.Context,
    output: deploy.Folder = Path("demo"),
    require: deploy.Require = None,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Deploy a post-processor on the bundled sample of real head outputs."""
    from rpnkit.workflows import demo as workflow

    bench.conclude(workflow.demo(output, require, device, threads, console, context.obj))
