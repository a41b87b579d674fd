"""`rpnkit bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rpnkit.cli import console, options

if TYPE_CHECKING:
    from rpnkit.report.schema import Report

BatchSizes = Annotated[
    list[int] | None,
    Option("--batch-size", metavar="N", help="Repeatable.  [default: 1, 2, 4 and an engine's largest]"),
]
Seconds = Annotated[
    float | None, Option("--seconds", metavar="S", help="How long to time each model and batch size.  [default: 2]")
]
Baseline = Annotated[
    Path | None,
    Option("--baseline", metavar="OLD.json", help="Exit 1 if worse than in this report, beyond the measured noise."),
]
NoPytorch = Annotated[bool, Option("--no-pytorch", help="Do not time PyTorch beside the model.")]


def bench(
    context: typer.Context,
    models: Annotated[list[Path], Argument(metavar="MODEL...", help=".onnx files or .plan engines.")],
    data: options.Data = None,
    shape: options.Shapes = None,
    image_size: options.ImageSize = None,
    bit_depth: options.BitDepth = None,
    reference: Annotated[
        str | None, Option("--reference", metavar="SOURCE", help="The original model, to time in PyTorch.")
    ] = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    random_weights: options.RandomWeights = False,
    no_pytorch: NoPytorch = False,
    batch_sizes: BatchSizes = None,
    seconds: Seconds = None,
    baseline: Baseline = None,
    device: options.Device = None,
    threads: options.Threads = None,
    json_report: options.JsonReport = None,
    html_report: options.HtmlReport = None,
) -> None:
    """Measure warm latency and throughput, beside PyTorch's."""
    from rpnkit.report.text import step_line
    from rpnkit.workflows import bench as workflow

    report = workflow.bench(
        models,
        data=data,
        shape=shape,
        image_size=image_size,
        bit_depth=bit_depth,
        reference=reference,
        weights=weights,
        weights_key=weights_key,
        set=overrides,
        class_names=class_names,
        random_weights=random_weights,
        no_pytorch=no_pytorch,
        batch_size=batch_sizes,
        seconds=seconds,
        baseline=baseline,
        device=device,
        threads=threads,
        json=json_report,
        html=html_report,
        progress=console,
        command=context.obj,
    )
    conclude(report, [step_line(step) for step in report.steps if step.status != "done"])


def conclude(report: "Report", remarks: Sequence[str] = ()) -> None:
    """Print the figures and the verdict, and exit 1 if it is a failure."""
    from rpnkit.report.text import latency_lines

    lines = [*latency_lines(report), *remarks, *report.notes]
    if report.kind == "deploy" or report.baseline:
        lines.append(f"{'PASS' if report.passed else 'FAIL'}: {report.verdict}")
    print(*lines, sep="\n")
    if not report.passed:
        raise typer.Exit(1)
