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
    device: Annotated[
        str | None, Option("--device", metavar="cuda:N", help="The GPU to build on and for. By default, the first.")
    ] = None,
) -> None:
    """Build a TensorRT engine from an exported file."""
    from rpnkit.plugins import build_engine
    from rpnkit.runtime.formats.sidecar import format_shape, sidecar_path

    result = build_engine(
        model,
        output,
        lowering=lowering,
        shapes=shape or (),
        image_size=image_size,
        max_batch=max_batch,
        save_onnx=save_onnx,
        timing_cache=timing_cache,
        device=device,
    )
    for warning in result.warnings:
        note(f"Warning: {warning}")
    if output:
        name, bounds = next(iter(result.profile.items()))
        print(
            f"Wrote {output} and {sidecar_path(output).name}: the {result.lowering} lowering, for {name} from "
            f"{format_shape(bounds.min)} to {format_shape(bounds.max)}, "
            f"built by {result.toolkit} in {result.seconds:.1f} s."
        )
    if save_onnx:
        print(f"Wrote {save_onnx}: the {result.lowering} lowering. Its profile, as trtexec spells it:")
        for end in ("min", "opt", "max"):
            shapes = (f"{name}:{format_shape(getattr(bounds, end))}" for name, bounds in result.profile.items())
            print(f"  --{end}Shapes={','.join(shapes)}")
