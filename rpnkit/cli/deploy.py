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
    bit_depth: options.BitDepth = None,
    require: Require = None,
    weights: options.Weights = None,
    weights_key: options.WeightsKey = None,
    overrides: options.Overrides = None,
    class_names: options.ClassNames = None,
    random_weights: options.RandomWeights = False,
    precision: options.Precision = None,
    calibration: options.Calibration = None,
    min_agreement: options.MinAgreement = None,
    target: options.Target = None,
    end_to_end: options.EndToEnd = False,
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
    from rpnkit.workflows.deploy import deploy as workflow

    report = workflow(
        source,
        output=output,
        data=data,
        bit_depth=bit_depth,
        require=require,
        weights=weights,
        weights_key=weights_key,
        set=overrides,
        class_names=class_names,
        random_weights=random_weights,
        precision=precision,
        calibration=calibration,
        min_agreement=min_agreement,
        target=target,
        end_to_end=end_to_end,
        proposals_only=proposals_only,
        inline=inline,
        lowering=lowering,
        shape=shape,
        image_size=image_size,
        max_batch=max_batch,
        save_onnx=save_onnx,
        timing_cache=timing_cache,
        reference=reference,
        save_reference=save_reference,
        dump=dump,
        batch_size=batch_sizes,
        seconds=seconds,
        no_pytorch=no_pytorch,
        baseline=baseline,
        annotations=annotations,
        images=images,
        max_drop=max_drop,
        device=device,
        threads=threads,
        json=json_report,
        html=html_report,
        progress=console,
        command=context.obj,
    )
    bench.conclude(report)
