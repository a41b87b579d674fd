"""`rpnkit verify`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rpnkit.cli import console, options

Reference = Annotated[
    str | None,
    Option("--reference", metavar="SOURCE|FILE", help="What to compare with: a source, or a saved reference."),
]
SaveReference = Annotated[
    Path | None,
    Option("--save-reference", metavar="FILE", help="Save the inputs and expected outputs, to verify with no PyTorch."),
]
Dump = Annotated[Path | None, Option("--dump", metavar="DIR", help="Save the worst images' tensors, stage by stage.")]


def verify(
    context: typer.Context,
    model: options.ModelArgument,
    data: options.Data = None,
    reference: Reference = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    bit_depth: options.BitDepth = None,
    save_reference: SaveReference = None,
    dump: Dump = None,
    batch_size: Annotated[
        list[int] | None,
        Option("--batch-size", metavar="N", min=1, help="A batch size to verify besides 1 and 2. Repeatable."),
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    json_report: options.JsonReport = None,
    html_report: options.HtmlReport = None,
) -> None:
    """Check that a model returns its reference's boxes, and explain any that differ."""
    from rpnkit.workflows import verify as workflow

    report = workflow.verify(
        model,
        data=data,
        reference=reference,
        weights=weights,
        weights_key=weights_key,
        set=overrides,
        class_names=class_names,
        bit_depth=bit_depth,
        save_reference=save_reference,
        dump=dump,
        batch_size=batch_size,
        device=device,
        threads=threads,
        json=json_report,
        html=html_report,
        progress=console,
        command=context.obj,
    )
    if not report.passed:
        raise typer.Exit(1)
