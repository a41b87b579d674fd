"""`rpnkit deploy`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from rpnkit.cli import bench, console, options, verify

Folder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the model, the engine and the reports.")]
Require = Annotated[
    Literal["tensorrt"] | None, Option("--require", help="Fail unless an engine is built, verified and timed.")
]


def deploy(
    context: typer.Context,
    source: Annotated[str, Argument(metavar="SOURCE|MODEL.onnx", help=f"{options.SOURCE_HELP} Or an exported file.")],
    output: Folder,
    data: options.Data = None,
    require: Require = None,
    weights: options.Weights = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    random_weights: options.RandomWeights = False,
    precision: options.Precision = None,
    proposals_only: options.ProposalsOnly = False,
    inline: options.Inline = False,
    lowering: Annotated[
        Literal["fused", "merge", "plain"] | None, Option("--lowering", help="Build only this one.")
    ] = None,
    shape: options.Shapes = None,
    image_size: options.ImageSize = None,
    max_batch: options.MaxBatch = None,
    save_onnx: Annotated[
        Path | None, Option("--save-onnx", metavar="FILE", help="Write the kept engine's lowered graph.")
    ] = None,
    timing_cache: options.TimingCache = None,
    reference: verify.Reference = None,
    save_reference: verify.SaveReference = None,
    dump: verify.Dump = None,
    batch_sizes: bench.BatchSizes = None,
    seconds: bench.Seconds = None,
    no_pytorch: bench.NoPytorch = False,
    baseline: bench.Baseline = None,
    annotations: Annotated[
        Path | None, Option("--annotations", metavar="FILE", help="COCO instances JSON, to score AP on.")
    ] = None,
    images: Annotated[
        Path | None, Option("--images", metavar="DIR", help="The annotated photos.  [default: the --data folder]")
    ] = None,
    max_drop: options.MaxDrop = None,
    device: options.Device = None,
    threads: options.Threads = None,
    json_report: options.JsonReport = None,
    html_report: options.HtmlReport = None,
) -> None:
    """Export, build, verify, time and report, in one go."""
    from rpnkit.evaluate.accuracy.evaluation import MAX_DROP
    from rpnkit.evaluate.parity import references
    from rpnkit.evaluate.speed.stopwatch import TimingOptions
    from rpnkit.runtime.formats.sidecar import is_engine
    from rpnkit.workflows.deploy import deployment
    from rpnkit.workflows.deploy.engines import EngineOptions
    from rpnkit.workflows.deploy.plan import DeployOptions, deployed_spec

    if annotations is None:
        options.refuse_unused("without --annotations", {"--images": images, "--max-drop": max_drop is not None})
    chosen = DeployOptions(
        precision=precision or "fp32",
        inline=inline,
        engines=EngineOptions(lowering, tuple(shape or ()), image_size, max_batch),
        timing_cache=timing_cache,
        require_tensorrt=require is not None,
        device=device,
        timing=TimingOptions.of(batch_sizes, seconds, threads),
        time_pytorch=not no_pytorch,
        baseline=baseline,
        annotations=annotations,
        images=images or (data[0] if data and len(data) == 1 and data[0].is_dir() else None),
        max_drop=MAX_DROP if max_drop is None else max_drop,
        save_onnx=save_onnx,
        save_reference=save_reference,
        dump=dump,
        json=json_report,
        html=html_report,
        protected=[*options.source_files(source, weights, class_names), *options.source_files(reference, None, None)],
        command=context.obj,
    )
    if Path(source).suffix.lower() == ".onnx" or is_engine(source):
        exporting = {"--precision": precision, "--proposals-only": proposals_only, "--inline": inline}
        options.refuse_unused("on a file that is exported already", {**exporting, "--random-weights": random_weights})
        spec = deployed_spec(source, chosen.precision)
        expected = verify.open_reference(spec, data, reference, weights, overrides, class_names)
        report = deployment.deploy(source, expected, output, chosen, console)
    else:
        opened = options.open_source(source, weights, overrides, class_names, proposals_only, random_weights)
        spec = deployed_spec(opened, chosen.precision)
        if reference is None:
            expected = references.open_reference(spec, data or (), source, lambda: opened)
        else:
            expected = verify.open_reference(spec, data, reference, None, None, None)
        report = deployment.deploy(opened, expected, output, chosen, console)
    bench.conclude(report)
