"""`rpnkit bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rpnkit.cli import console, options
from rpnkit.files import check_outputs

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
    Option("--baseline", metavar="OLD.json", help="Exit 1 if slower than in this report, beyond the measured noise."),
]
NoPytorch = Annotated[bool, Option("--no-pytorch", help="Do not time PyTorch beside the model.")]


def bench(
    context: typer.Context,
    models: Annotated[list[Path], Argument(metavar="MODEL...", help=".onnx files or .plan engines.")],
    data: options.Data = None,
    shape: options.Shapes = None,
    image_size: options.ImageSize = None,
    reference: Annotated[
        str | None, Option("--reference", metavar="SOURCE", help="The original model, to time in PyTorch.")
    ] = None,
    weights: options.Weights = None,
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
    from rpnkit.evaluate.data.samples import find_data
    from rpnkit.evaluate.speed.stopwatch import TimingOptions
    from rpnkit.report.schema import write_report
    from rpnkit.report.text import step_line
    from rpnkit.runtime import read_spec
    from rpnkit.runtime.formats.sidecar import sidecar_path
    from rpnkit.workflows import bench as benchmark

    if data:
        options.refuse_unused("with --data, which has its own size", {"--shape": shape, "--image-size": image_size})
    if no_pytorch:
        options.refuse_unused("with --no-pytorch", {"--reference": reference})
    if reference is None:
        given: dict[str, object] = {"--weights": weights, "--set": overrides, "--class-names": class_names}
        options.refuse_unused("without --reference", given | {"--random-weights": random_weights})
    timing, spec = TimingOptions.of(batch_sizes, seconds, threads), read_spec(models[0])
    files = find_data(data, spec) if data else []
    inputs = [*models, *map(sidecar_path, models), baseline, *options.source_files(reference, weights, class_names)]
    check_outputs([json_report, html_report], [*inputs, *(file.path for file in files)])
    original = reference and options.open_source(
        reference, weights, overrides, class_names, spec.kind != "detector", random_weights
    )
    with console.working("Timing"):
        report = benchmark.bench(
            models,
            files,
            original=original or not no_pytorch,
            timing=timing,
            shapes=shape or (),
            image_size=image_size,
            device=device,
            baseline=baseline,
            command=context.obj,
        )
    write_report(report, json_report, html_report)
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
