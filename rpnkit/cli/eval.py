"""`rpnkit eval`."""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from rpnkit.cli import console, options
from rpnkit.files import check_outputs, write_file


def evaluate(
    model: options.ModelArgument,
    images: Annotated[Path, Option("--images", metavar="DIR", help="The folder of the annotated photos.")],
    annotations: Annotated[Path, Option("--annotations", metavar="FILE", help="COCO instances JSON.")],
    reference: Annotated[
        str | None, Option("--reference", metavar="SOURCE", help="The original model, to score and compare.")
    ] = None,
    max_drop: options.MaxDrop = None,
    weights: options.Weights = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    device: options.Device = None,
    json_report: options.JsonReport = None,
) -> None:
    """Score a model's box and mask AP, or its proposals' recall, on COCO annotations."""
    from rpnkit.evaluate.accuracy.evaluation import MAX_DROP, evaluate_accuracy
    from rpnkit.runtime import read_spec
    from rpnkit.runtime.formats.sidecar import sidecar_path
    from rpnkit.runtime.photos import is_photo
    from rpnkit.runtime.preprocessing import recipe_of

    inputs = [model, sidecar_path(model), annotations, *options.source_files(reference, weights, class_names)]
    check_outputs([json_report], chain(inputs, (path for path in images.rglob("*") if is_photo(path))))
    source = None
    if reference is None:
        given: dict[str, object] = {"--weights": weights, "--set": overrides, "--max-drop": max_drop is not None}
        options.refuse_unused("without --reference", given)
    else:
        recipe_of(spec := read_spec(model))
        source = options.open_source(reference, weights, overrides, class_names, spec.kind == "proposer")
    report = evaluate_accuracy(
        model,
        images,
        annotations,
        reference=source,
        max_drop=MAX_DROP if max_drop is None else max_drop,
        class_names=class_names,
        device=device,
        track=console.track,
    )
    print(report.summary())
    if json_report:
        write_file(json_report, report.model_dump_json(indent=2, exclude_none=True) + "\n")
    if not report.passed:
        raise typer.Exit(1)
