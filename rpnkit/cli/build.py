"""`rpnkit build`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rpnkit.cli.console import note
from rpnkit.cli.options import ImageSize, MaxBatch, Shapes, TimingCache


def build(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", help="A file that `rpnkit export` wrote.")],
    output: Annotated[Path | None, Option("--output", "-o", metavar="MODEL.plan", help="The engine to write.")] = None,
    lowering: Annotated[
        Literal["fused", "merge", "plain"] | None,
        Option("--lowering", help="By default, the first of these that this machine and the model allow."),
    ] = None,
    shape: Shapes = None,
    image_size: ImageSize = None,
    max_batch: MaxBatch = None,
    save_onnx: Annotated[
        Path | None,
        Option("--save-onnx", metavar="FILE", help="Write the lowered graph. Needs no TensorRT, and no -o."),
    ] = None,
    timing_cache: TimingCache = None,
) -> None:
    """Build a TensorRT engine from an exported file."""
    from rpnkit.plugins import build_engine
    from rpnkit.plugins.profiles import spell
    from rpnkit.runtime.formats.sidecar import sidecar_path

    result = build_engine(
        model,
        output,
        lowering=lowering,
        shapes=shape or (),
        image_size=image_size,
        max_batch=max_batch,
        save_onnx=save_onnx,
        timing_cache=timing_cache,
    )
    for warning in result.warnings:
        note(f"Warning: {warning}")
    if output:
        name, bounds = next(iter(result.profile.items()))
        print(
            f"Wrote {output} and {sidecar_path(output).name}: the {result.lowering} lowering, for {name} from "
            f"{spell(bounds.min)} to {spell(bounds.max)}, built by {result.toolkit} in {result.seconds:.1f} s."
        )
    if save_onnx:
        print(f"Wrote {save_onnx}: the {result.lowering} lowering. Its profile, as trtexec spells it:")
        for end in ("min", "opt", "max"):
            print(f"  --{end}Shapes=" + ",".join(f"{n}:{spell(getattr(b, end))}" for n, b in result.profile.items()))
