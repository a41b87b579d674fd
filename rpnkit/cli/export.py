"""`rpnkit export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rpnkit.cli import console, options


def export(
    source: options.SourceArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.onnx", help="The file to write.")],
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    random_weights: options.RandomWeights = False,
    precision: options.Precision = None,
    calibration: options.Calibration = None,
    min_agreement: options.MinAgreement = None,
    bit_depth: options.BitDepth = None,
    target: options.Target = None,
    end_to_end: options.EndToEnd = False,
    proposals_only: options.ProposalsOnly = False,
    inline: options.Inline = False,
) -> None:
    """Export a post-processor or a whole detector to one ONNX file."""
    from rpnkit.report.description import export_summary
    from rpnkit.workflows import export as workflow
    from rpnkit.workflows.sources import SourceOptions

    opening = SourceOptions(weights, overrides, class_names, random_weights, weights_key)
    exporting = workflow.ExportOptions(
        precision=precision or "fp32",
        calibration=calibration or None,
        min_agreement=min_agreement,
        bit_depth=bit_depth,
        target=target or "cpu",
        end_to_end=end_to_end,
        inline=inline,
    )
    spec = workflow.export(source, output, opening, proposals_only, exporting, console)
    print(f"Wrote {output} ({output.stat().st_size:,} bytes): {export_summary(spec)}")
