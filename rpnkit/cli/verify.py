"""`rpnkit verify`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from rpnkit.cli import console, options
from rpnkit.files import check_outputs

if TYPE_CHECKING:
    from rpnkit.evaluate.parity import references
    from rpnkit.spec import ModelSpec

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
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    save_reference: SaveReference = None,
    dump: Dump = None,
    batch_size: Annotated[
        int | None, Option("--batch-size", metavar="N", min=1, help="How many photos the model takes at once.")
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    json_report: options.JsonReport = None,
    html_report: options.HtmlReport = None,
) -> None:
    """Check that a model returns its reference's boxes, and explain any that differ."""
    from rpnkit.evaluate.parity import references
    from rpnkit.evaluate.parity import verification as parity
    from rpnkit.runtime import load
    from rpnkit.runtime.formats.sidecar import sidecar_path

    with load(model, device, threads) as loaded:
        opened = open_reference(loaded.spec, data, reference, weights, overrides, class_names)
        inputs = [model, sidecar_path(model), *options.source_files(reference, weights, class_names), *opened.files]
        check_outputs([save_reference, json_report, html_report, dump and dump / "0"], inputs)
        if save_reference is not None:
            cases = console.track(opened.cases, "Saving the reference", opened.count)
            opened = references.save_reference(replace(opened, cases=cases), save_reference)
        found = parity.verify(model, loaded, opened, batch_size, dump, threads, console.track)
        print(found.summary())
        if json_report or html_report:
            from rpnkit.report.schema import verify_report, write_report

            write_report(verify_report(model, loaded, found, command=context.obj), json_report, html_report)
    if not found.passed:
        raise typer.Exit(1)


def open_reference(
    spec: "ModelSpec",
    data: Sequence[Path] | None,
    reference: str | None,
    weights: Path | None,
    overrides: Sequence[str] | None,
    class_names: Path | None,
) -> "references.Reference":
    """What a model of `spec` is compared with, from `--data`, `--reference` and the source's options."""
    from rpnkit.evaluate.parity import references

    if reference is None or references.is_saved_reference(reference):
        given: dict[str, object] = {"--weights": weights, "--set": overrides, "--class-names": class_names}
        options.refuse_unused("without --reference SOURCE", given)
    return references.open_reference(
        spec,
        data or (),
        reference,
        lambda: options.open_source(str(reference), weights, overrides, class_names, spec.kind != "detector"),
    )
