"""`bench`: the latency of some models, beside PyTorch's and a baseline's."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from rpnkit.errors import InputError
from rpnkit.evaluate.data.samples import Data, Sample, as_items, find_data, read_sample
from rpnkit.evaluate.progress import Progress, Silent
from rpnkit.evaluate.speed.latency import busy_notes
from rpnkit.evaluate.speed.stopwatch import NOT_WANTED, Stopwatch, TimingOptions
from rpnkit.evaluate.speed.workload import choose_images, made_up_photo, made_up_tensors
from rpnkit.files import StrPath, check_outputs
from rpnkit.frameworks import Source
from rpnkit.plugins.profiles import Profile, make_profile, parse_size
from rpnkit.report.baseline import Baseline, gate_verdict
from rpnkit.report.environment import describe_environment
from rpnkit.report.schema import ModelReport, Report, Step
from rpnkit.report.text import latency_sentence
from rpnkit.report.writing import write_report
from rpnkit.runtime import load, read_spec
from rpnkit.runtime.formats.sidecar import is_engine, read_sidecar, sidecar_path
from rpnkit.runtime.model import gpu_index
from rpnkit.runtime.preprocessing import Size
from rpnkit.spec import ModelSpec
from rpnkit.workflows.sources import Overrides, Paths, SourceLike, SourceOptions, as_list, refuse_unused, require_file

_USUAL_PHOTO = (480, 640)
_MADE_UP_NOTE = "The input was made up, and NMS, the second stage and masks depend on what is in it. Give --data."


def bench(
    models: Paths,
    *,
    data: Data | None = None,
    shape: str | Sequence[str] | None = None,
    image_size: str | Size | None = None,
    bit_depth: int | None = None,
    reference: SourceLike | None = None,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    set: Overrides | None = None,
    class_names: StrPath | Sequence[str] | None = None,
    random_weights: bool = False,
    no_pytorch: bool = False,
    batch_size: int | Sequence[int] | None = None,
    seconds: float | None = None,
    baseline: StrPath | None = None,
    device: str | None = None,
    threads: int | None = None,
    json: StrPath | None = None,
    html: StrPath | None = None,
    progress: Progress | None = None,
    command: Sequence[str] = (),
) -> Report:
    """Time one or several ONNX files and engines in turns. The keywords are the options of `rpnkit bench`.

    `reference`, a SOURCE or a live model, is timed in PyTorch. Only a `baseline` can make `passed` false.
    """
    paths: list[StrPath] = as_list(models)
    progress, items = progress or Silent(), as_items(data)
    opening = SourceOptions(weights, set, class_names, random_weights, weights_key)
    if not paths:
        raise InputError("There is no model to time. Give an ONNX file or an engine.")
    for path in paths:
        require_file(path)
    if items:
        refuse_unused("with --data, which has its own size", {"--shape": shape, "--image-size": image_size})
    else:
        refuse_unused("without --data", {"--bit-depth": bit_depth})
    if no_pytorch:
        refuse_unused("with --no-pytorch", {"--reference": reference is not None})
    if reference is None:
        opening.refuse("without --reference")
    timing, spec = TimingOptions.of(as_list(batch_size), seconds, threads), read_spec(paths[0])
    files = find_data(items, spec, bit_depth) if items else []
    inputs = [*paths, *map(sidecar_path, paths), baseline, *opening.files(reference), *(file.path for file in files)]
    check_outputs([json, html], inputs)
    original: Source | str = NOT_WANTED
    if reference is not None:
        original = opening.open(reference, spec.kind != "detector", progress)
        if spec.kind == "postprocessor":
            original = Source.of_postprocessor(original.spec.proposals)
    elif not no_pytorch:
        original = _own_reference(spec)
    if files:
        images = choose_images(read_sample(file, spec) for file in files)
    else:
        engine = next((read_sidecar(path).profile for path in paths if is_engine(path)), None)
        images = [_made_up(spec, engine, as_list(shape), image_size)]
    with progress.working("Timing"):
        report = _measure(paths, Stopwatch(images, timing, _if_installed(original)), device, baseline, command)
    write_report(report, json, html)
    return report


def _measure(
    paths: Sequence[StrPath], stopwatch: Stopwatch, device: str | None, baseline: StrPath | None, command: Sequence[str]
) -> Report:
    timing, original = stopwatch.options, stopwatch.original
    earlier = None if baseline is None else Baseline.read(baseline)
    short = [Path(path).name for path in paths]
    names = short if len(set(short)) == len(short) else [str(path) for path in paths]
    with ExitStack() as stack:
        models = [stack.enter_context(load(path, device, timing.threads)) for path in paths]
        spec = models[0].spec
        for name, model in zip(names, models, strict=True):
            if _takes(model.spec) != _takes(spec):
                raise InputError(f"{names[0]} and {name} take different inputs. Time them in separate runs.")
        if isinstance(original, Source) and _takes(original.spec) != _takes(spec):
            raise InputError(f"{names[0]} and the reference take different inputs. Give the source that it came from.")
        profiles = [read_sidecar(path).profile if is_engine(path) else None for path in paths]
        sizes = [timing.sizes_for(profile) for profile in profiles]
        gpus = (gpu_index(path, device) for path in paths)
        machine = describe_environment(next((gpu for gpu in gpus if gpu is not None), None))
        workloads = [stopwatch.workload(model.spec) for model in models]
        if earlier:
            for name, model, workload, batches in zip(names, models, workloads, sizes, strict=True):
                earlier.check(name, model.device, model.spec, workload, batches, machine)
        latencies = stopwatch.time(list(zip(models, sizes, strict=True)))
        entries = []
        for path, name, model, workload, latency in zip(paths, names, models, workloads, latencies, strict=True):
            measured = {"workload": workload, "latency": latency, "stages_ms": stopwatch.stages(path, model)}
            entries.append(ModelReport.of(path, model.spec, model.lowering, model.device, name=name, **measured))
    comparisons = [row for entry in entries for row in earlier.compare(entry)] if earlier else []
    sentences = [latency_sentence(entry, stopwatch.pytorch.values()) for entry in entries]
    return Report(
        kind="bench",
        passed=all(row.passed for row in comparisons),
        verdict=gate_verdict(comparisons) if earlier else " ".join(sentences),
        notes=busy_notes(chain(*latencies)) + ([_MADE_UP_NOTE] if workloads[0].made_up else []),
        steps=[Step(name="bench", status="done", detail=", ".join(names)), stopwatch.pytorch_step()],
        models=entries,
        pytorch=list(stopwatch.pytorch.values()),
        baseline=comparisons,
        environment=machine,
        command=list(command),
    )


def _takes(spec: ModelSpec) -> object:
    return (
        spec.proposals.anchors_per_cell
        if spec.kind == "postprocessor"
        else spec.preprocess and [spec.preprocess.channels]
    )


def _made_up(spec: ModelSpec, engine: Profile | None, shapes: Sequence[str], image_size: str | Size | None) -> Sample:
    """Of the size asked for, or else the one that the engine is, or would be, tuned for."""
    if spec.preprocess and not shapes and (image_size or not engine):
        return made_up_photo(spec, parse_size(image_size or _USUAL_PHOTO))
    profile = engine if engine and not (shapes or image_size) else make_profile(spec, shapes, image_size)
    if "photos" in profile:
        return made_up_photo(spec, (profile["photos"].opt[1], profile["photos"].opt[2]))
    if spec.preprocess and not shapes:
        bounds = profile["images"]
        return made_up_photo(spec, (bounds.opt[2], bounds.opt[3]) if bounds.min[2:] == bounds.max[2:] else _USUAL_PHOTO)
    return made_up_tensors(spec, {name: bounds.opt for name, bounds in profile.items()})


def _own_reference(spec: ModelSpec) -> Source | str:
    """What PyTorch runs when no reference is given, or else why it is not timed."""
    if spec.kind != "postprocessor":
        return "It needs the original model: give --reference SOURCE."
    return Source.of_postprocessor(spec.proposals)


def _if_installed(original: Source | str) -> Source | str:
    if isinstance(original, Source):
        try:
            import rpnkit.evaluate.parity.expectations  # noqa: F401
        except ImportError as error:
            return (
                f"PyTorch or torchvision is not installed ({error}). In rpnkit's folder, run: pip install '.[export]'"
            )
    return original
