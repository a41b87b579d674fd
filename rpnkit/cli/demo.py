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
    from rpnkit.evaluate.speed.stopwatch import TimingOptions
    from rpnkit.workflows.demo import open_sample
    from rpnkit.workflows.deploy import deployment
    from rpnkit.workflows.deploy.plan import DeployOptions

    timing = TimingOptions.of(threads=threads)
    chosen = DeployOptions(require_tensorrt=bool(require), device=device, timing=timing, command=context.obj)
    bench.conclude(deployment.deploy(*open_sample(), output, chosen, console))
