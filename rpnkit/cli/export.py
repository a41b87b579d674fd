"""`rpnkit export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from rpnkit.cli import console, options
from rpnkit.errors import InputError, require
from rpnkit.files import check_outputs


def export(
    source: options.SourceArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.onnx", help="The file to write.")],
    weights: options.Weights = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    random_weights: options.RandomWeights = False,
    precision: options.Precision = None,
    proposals_only: options.ProposalsOnly = False,
    inline: options.Inline = False,
) -> None:
    """Export a post-processor or a whole detector to one ONNX file."""
    from rpnkit.runtime.formats.sidecar import is_engine

    check_outputs([output], options.source_files(source, weights, class_names))
    if is_engine(output):
        raise InputError(f"{output} is an engine's name. Export to MODEL.onnx, and then run `rpnkit build` on that.")
    for module in ("torch", "torchvision", "onnxscript"):
        require(module, "export", "Exporting")
    opened = options.open_source(source, weights, overrides, class_names, proposals_only, random_weights)

    from rpnkit.export import to_onnx
    from rpnkit.report.description import assumptions

    if assumed := assumptions(opened.spec):
        console.say(assumed)
    with console.working("Exporting"):
        spec = to_onnx(opened.exportable, output, precision=precision or "fp32", inline=inline)
    print(
        f"Wrote {output}: a {spec.proposals.dialect} {spec.kind} in {spec.precision}, {output.stat().st_size:,} bytes."
    )
