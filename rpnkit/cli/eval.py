"""`rpnkit eval`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rpnkit.cli import console, options


def evaluate(
    model: options.ModelArgument,
    images: Annotated[Path, Option("--images", metavar="DIR", help="The folder of the annotated photos.")],
    annotations: Annotated[Path, Option("--annotations", metavar="FILE", help="COCO instances or keypoints JSON.")],
    reference: Annotated[
        str | None,
        Option("--reference", metavar="SOURCE|MODEL", help="The original, or an earlier model, to score and compare."),
    ] = None,
    max_drop: options.MaxDrop = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    bit_depth: options.BitDepth = None,
    device: options.Device = None,
    json_report: options.JsonReport = None,
) -> None:
    """Score box, mask and keypoint AP, or proposal recall, on COCO annotations."""
    from rpnkit.workflows import eval as workflow

    report = workflow.evaluate(
        model,
        images=images,
        annotations=annotations,
        reference=reference,
        max_drop=max_drop,
        weights=weights,
        weights_key=weights_key,
        set=overrides,
        class_names=class_names,
        bit_depth=bit_depth,
        device=device,
        json=json_report,
        progress=console,
    )
    print(report.summary())
    if not report.passed:
        raise typer.Exit(1)
