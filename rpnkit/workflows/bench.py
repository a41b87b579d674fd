"""`bench`: the latency of some models, beside PyTorch's and a baseline's."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from rpnkit.errors import InputError
from rpnkit.evaluate.data.samples import DataFile, Sample, read_sample
from rpnkit.evaluate.speed.latency import busy_notes
from rpnkit.evaluate.speed.stopwatch import NOT_WANTED, Stopwatch, TimingOptions
from rpnkit.evaluate.speed.workload import choose_images, made_up_photo, made_up_tensors
from rpnkit.files import StrPath
from rpnkit.frameworks import Source
from rpnkit.plugins.profiles import Profile, make_profile, parse_size
from rpnkit.report.baseline import Baseline, gate_verdict
from rpnkit.report.environment import describe_environment
from rpnkit.report.schema import ModelReport, Report, Step
from rpnkit.report.text import latency_sentence
from rpnkit.runtime import load
from rpnkit.runtime.formats.sidecar import is_engine, read_sidecar
from rpnkit.runtime.model import gpu_index
from rpnkit.spec import ModelSpec

_USUAL_PHOTO = (480, 640)
_MADE_UP_NOTE = "The input was made up, and NMS, the second stage and masks depend on what is in it. Give --data."


def bench(
    paths: Sequence[StrPath],
    files: Sequence[DataFile] = (),
    *,
    original: Source | bool = True,
    timing: TimingOptions | None = None,
    shapes: Sequence[str] = (),
    image_size: str | None = None,
    device: str | None = None,
    baseline: StrPath | None = None,
    command: Sequence[str] = (),
) -> Report:
    """Time ONNX files and engines in turns, on `files` or else on a made-up input of `shapes` or `image_size`.

    `original` is the model to time in PyTorch. True is a post-processor's own spec, and False is none.
    """
    timing = timing or TimingOptions()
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
        if files:
            images = choose_images(read_sample(file, spec) for file in files)
        else:
            images = [_made_up(spec, next(filter(None, profiles), None), shapes, image_size)]
        gpus = (gpu_index(path, device) for path in paths)
        machine = describe_environment(next((gpu for gpu in gpus if gpu is not None), None))
        stopwatch = Stopwatch(images, timing, _to_time(spec, original))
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
    return Report(
        kind="bench",
        passed=all(row.passed for row in comparisons),
        verdict=gate_verdict(comparisons) if earlier else " ".join(map(latency_sentence, entries)),
        notes=busy_notes(chain(*latencies)) + ([] if files else [_MADE_UP_NOTE]),
        steps=[Step(name="bench", status="done", detail=", ".join(names)), stopwatch.pytorch_step()],
        models=entries,
        pytorch=list(stopwatch.pytorch.values()),
        baseline=comparisons,
        environment=machine,
        command=list(command),
    )


def _takes(spec: ModelSpec) -> object:
    return spec.proposals.anchors_per_cell if spec.kind == "postprocessor" else spec.preprocess is not None


def _made_up(spec: ModelSpec, engine: Profile | None, shapes: Sequence[str], image_size: str | None) -> Sample:
    """Of the size asked for, or else the one that the engine is, or would be, tuned for."""
    if spec.preprocess and not shapes and (image_size or not engine):
        return made_up_photo(parse_size(image_size or _USUAL_PHOTO))
    profile = engine if engine and not (shapes or image_size) else make_profile(spec, shapes, image_size)
    if spec.preprocess and not shapes:
        bounds = profile["images"]
        return made_up_photo((bounds.opt[2], bounds.opt[3]) if bounds.min[2:] == bounds.max[2:] else _USUAL_PHOTO)
    return made_up_tensors(spec, {name: bounds.opt for name, bounds in profile.items()})


def _to_time(spec: ModelSpec, original: Source | bool) -> Source | str:
    """What PyTorch is to run, or else why it is not timed."""
    if original is False:
        return NOT_WANTED
    if original is True and spec.kind != "postprocessor":
        return "It needs the original model: give --reference SOURCE."
    try:
        import rpnkit.evaluate.parity.expectations  # noqa: F401
    except ImportError as error:
        return f"PyTorch or torchvision is not installed ({error}). In rpnkit's folder, run: pip install '.[export]'"
    return Source(spec, spec.proposals) if original is True else original
