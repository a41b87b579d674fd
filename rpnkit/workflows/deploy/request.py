"""From the options of `deploy` to a model, its reference and what is to be done with them."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal

from rpnkit.errors import InputError, unknown_name
from rpnkit.evaluate.accuracy.evaluation import Benchmark
from rpnkit.evaluate.data.samples import Data, as_items
from rpnkit.evaluate.parity.references import Reference, is_saved_reference, open_reference
from rpnkit.evaluate.progress import Progress, Silent
from rpnkit.evaluate.speed.stopwatch import TimingOptions
from rpnkit.files import StrPath
from rpnkit.frameworks import Source
from rpnkit.report.schema import Report
from rpnkit.runtime.model import gpu_index
from rpnkit.runtime.preprocessing import Size, recipe_of
from rpnkit.spec import ModelSpec
from rpnkit.spec.model import Precision, Target
from rpnkit.workflows.deploy.deployment import run_deployment
from rpnkit.workflows.deploy.engines import EngineOptions
from rpnkit.workflows.deploy.plan import ONNX, DeployOptions, deployed_spec
from rpnkit.workflows.export import ExportOptions
from rpnkit.workflows.sources import (
    Overrides,
    SourceLike,
    SourceOptions,
    as_list,
    as_path,
    is_model_file,
    name_of,
    refuse_unused,
)


def deploy(
    source: SourceLike,
    *,
    output: StrPath,
    data: Data | None = None,
    bit_depth: int | None = None,
    require: Literal["tensorrt"] | None = None,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    set: Overrides | None = None,
    class_names: StrPath | Sequence[str] | None = None,
    random_weights: bool = False,
    precision: Precision | None = None,
    calibration: Data | None = None,
    min_agreement: float | None = None,
    target: Target | None = None,
    end_to_end: bool = False,
    proposals_only: bool = False,
    inline: bool = False,
    lowering: str | None = None,
    shape: str | Sequence[str] | None = None,
    image_size: str | Size | None = None,
    max_batch: int | None = None,
    save_onnx: StrPath | None = None,
    timing_cache: StrPath | None = None,
    reference: SourceLike | None = None,
    save_reference: StrPath | None = None,
    dump: StrPath | None = None,
    batch_size: int | Sequence[int] | None = None,
    seconds: float | None = None,
    no_pytorch: bool = False,
    baseline: StrPath | None = None,
    annotations: StrPath | None = None,
    images: StrPath | None = None,
    max_drop: float | None = None,
    device: str | None = None,
    threads: int | None = None,
    json: StrPath | None = None,
    html: StrPath | None = None,
    progress: Progress | None = None,
    command: Sequence[str] = (),
) -> Report:
    """Export, verify, build, time and report, into the folder `output`. The keywords are `rpnkit deploy`'s options.

    `source` is a SOURCE, a live model or an ONNX file. A failed check gives a report whose `passed` is false.
    Bad input raises, and leaves `output` as it was.
    """
    progress, items = progress or Silent(), as_items(data)
    opening = SourceOptions(weights, set, class_names, random_weights, weights_key)
    if require not in (None, "tensorrt"):
        raise InputError(unknown_name("requirement", str(require), ["tensorrt"]))
    if annotations is None:
        refuse_unused("without --annotations", {"--images": images, "--max-drop": max_drop})
    if exported := is_model_file(source):
        numbers = {"--precision": precision, "--calibration": as_items(calibration), "--min-agreement": min_agreement}
        form = {"--target": target, "--end-to-end": end_to_end, "--proposals-only": proposals_only, "--inline": inline}
        refuse_unused("on a file that is exported already", {**numbers, **form, "--random-weights": random_weights})
    calibrates = precision == "int8"
    exporting = ExportOptions(
        precision=precision or "fp32",
        calibration=as_items(calibration) or (items if calibrates else None),
        min_agreement=min_agreement,
        bit_depth=bit_depth if calibrates else None,
        target=target or ("cpu" if gpu_index(ONNX, device) is None else "cuda"),
        end_to_end=end_to_end,
        inline=inline,
    )
    timing = TimingOptions.of(as_list(batch_size), seconds, threads)

    model = Path(str(source)) if exported else opening.open(source, proposals_only, progress)
    spec = deployed_spec(model, exporting)
    if reference is None and isinstance(model, Source):
        expected = open_reference(spec, items, name_of(source), lambda: model, bit_depth)
    else:
        expected = _open(reference, opening if exported else SourceOptions(), spec, items, bit_depth, progress)
    benchmark = None
    if annotations is not None:
        recipe_of(spec)
        benchmark = Benchmark.read(images or _only_folder(items), annotations, max_drop, bit_depth)

    options = DeployOptions(
        exporting=exporting,
        engines=EngineOptions(lowering, tuple(as_list(shape)), image_size, max_batch),
        timing_cache=as_path(timing_cache),
        require_tensorrt=require is not None,
        device=device,
        timing=timing,
        time_pytorch=not no_pytorch,
        baseline=as_path(baseline),
        benchmark=benchmark,
        save_onnx=as_path(save_onnx),
        save_reference=as_path(save_reference),
        dump=as_path(dump),
        json=as_path(json),
        html=as_path(html),
        protected=[*opening.files(source), *opening.files(reference), annotations],
        command=command,
    )
    return run_deployment(model, expected, output, options, progress)


def _open(
    reference: SourceLike | None,
    opening: SourceOptions,
    spec: ModelSpec,
    data: Data,
    bit_depth: int | None,
    progress: Progress,
) -> Reference:
    name = None if reference is None else name_of(reference)
    if name is None or is_saved_reference(name):
        opening.refuse("without --reference SOURCE")

    def load() -> Source:
        assert reference is not None
        return opening.open(reference, spec.kind != "detector", progress)

    return open_reference(spec, data, name, load, bit_depth)


def _only_folder(data: Sequence[object]) -> Path:
    if len(data) != 1 or not isinstance(data[0], str | PathLike) or not Path(data[0]).is_dir():
        raise InputError("--annotations needs --images DIR, the folder that its file names start from.")
    return Path(data[0])
