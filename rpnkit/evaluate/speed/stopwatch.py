"""Timing loaded models, and PyTorch beside them, on the same images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

import numpy as np

from rpnkit.errors import InputError
from rpnkit.evaluate.data.samples import Sample, input_type
from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.progress import Step
from rpnkit.evaluate.speed.latency import Call, Contestant, Timing, measure
from rpnkit.evaluate.speed.stage_times import stage_times
from rpnkit.evaluate.speed.workload import MADE_UP, Workload, input_shapes
from rpnkit.files import StrPath
from rpnkit.frameworks import Source
from rpnkit.runtime import Detections, Model
from rpnkit.runtime.backends.requirements import check_torch
from rpnkit.runtime.cores import cores
from rpnkit.runtime.formats.sidecar import ShapeRange
from rpnkit.spec import ModelSpec, limits

NOT_WANTED = "--no-pytorch was given."
_BATCH_SIZES = (1, 2, 4)


@dataclass(frozen=True)
class TimingOptions:
    batch_sizes: Sequence[int] = ()  # by default 1, 2, 4 and an engine's largest
    seconds: float = 2.0  # for each model and batch size
    threads: int = field(default_factory=cores)

    @classmethod
    def of(
        cls, batch_sizes: Sequence[int] | None = None, seconds: float | None = None, threads: int | None = None
    ) -> "TimingOptions":
        """With the default for each None."""
        return cls(
            batch_sizes or (), cls.seconds if seconds is None else seconds, cores() if threads is None else threads
        )

    def __post_init__(self) -> None:
        if not 0 < self.seconds <= 3600:
            raise InputError(f"--seconds is {self.seconds}, but must be above 0 and at most 3600.")
        if self.threads < 1:
            raise InputError(f"--threads is {self.threads}, but must be at least 1.")
        if wrong := [size for size in self.batch_sizes if not 1 <= size <= limits.MAX_BATCH]:
            raise InputError(f"--batch-size is {wrong[0]}, but must be 1 to {limits.MAX_BATCH}.")

    def sizes_for(self, profile: dict[str, ShapeRange] | None) -> list[int]:
        """The batch sizes to time an engine with `profile` at, or with None an ONNX file."""
        if profile is None:
            return sorted(set(self.batch_sizes or _BATCH_SIZES))
        low, high = batch_range(profile)
        if outside := [size for size in self.batch_sizes if not low <= size <= high]:
            raise InputError(
                f"--batch-size is {outside[0]}, but the engine takes {low} to {high}. "
                f"Build it with --max-batch {max(*self.batch_sizes, high)}."
            )
        return sorted({size for size in self.batch_sizes or (*_BATCH_SIZES, high) if low <= size <= high})


def batch_range(profile: dict[str, ShapeRange]) -> tuple[int, int]:
    bounds = next(iter(profile.values()))
    return bounds.min[0], bounds.max[0]


@dataclass
class Stopwatch:
    """`original` is the model in PyTorch, or else the reason why that is not to be timed."""

    images: Sequence[Sample]
    options: TimingOptions
    original: Source | str
    pytorch: dict[str, Timing] = field(default_factory=dict)  # by device

    def workload(self, spec: ModelSpec) -> Workload:
        first = self.images[0]
        return Workload(
            inputs=[image.name for image in self.images],
            made_up=first.name == MADE_UP,
            photo_size=None if first.photo is None else first.photo.shape[:2],
            shapes=input_shapes(spec, first),
            threads=self.options.threads,
        )

    def time(self, models: Sequence[tuple[Model, Sequence[int]]]) -> list[list[Timing]]:
        """Each model at each of its batch sizes. Those on one device take turns, and PyTorch joins their first."""
        found: list[list[Timing]] = [[] for _ in models]
        models_by_batch_and_device = defaultdict(list)
        for number, (model, sizes) in enumerate(models):
            for batch in sizes:
                models_by_batch_and_device[batch, model.device].append(number)
        for (batch, device), numbers in sorted(models_by_batch_and_device.items()):
            contestants = [self._contestant(models[number][0], batch) for number in numbers]
            with self._rival(device) as rival:
                timings = measure([*contestants, *rival], self.options.seconds, self.options.threads)
            if rival:
                self.pytorch[device] = timings.pop()
            for number, timing in zip(numbers, timings, strict=True):
                pytorch_timing = self.pytorch.get(device) if batch == 1 else None
                speedup = None if pytorch_timing is None else round(pytorch_timing.p50_ms / timing.p50_ms, 3)
                found[number].append(timing.replace(speedup=speedup))
        return found

    def stages(self, path: StrPath, model: Model) -> dict[str, float]:
        """The time inside `model`, by stage, where it can be seen: in ONNX Runtime on the CPU."""
        if not model.traits.can_profile:
            return {}
        first = self.images[0]
        inputs = _stacked(model.spec, [first]) if first.photo is None else model.preprocess([first.photo])[0].inputs
        return stage_times(path, model.spec, inputs, self.options.threads)

    def pytorch_step(self) -> Step:
        if self.pytorch:
            detail = f"On {' and '.join(self.pytorch)}, at batch 1."
            if isinstance(self.original, Source) and (self.original.reference_is_ours or not self.original.original):
                detail += " It is rpnkit's own PyTorch code, and not the framework's."
            return Step(name="time PyTorch", status="done", detail=detail)
        reason = self.original if isinstance(self.original, str) else "No model was timed on a device that it can use."
        return Step(name="time PyTorch", status="not run", detail=reason)

    def _contestant(self, model: Model, batch: int) -> Contestant:
        calls: list[Call] = []
        for start in range(0, len(self.images), batch):
            members = [self.images[(start + row) % len(self.images)] for row in range(batch)]
            if members[0].photo is None:
                calls.append(partial(_infer, model, _stacked(model.spec, members)))
            else:
                calls.append(partial(_detect, model, [np.asarray(member.photo) for member in members]))
        return Contestant(model.device, batch, calls)

    @contextmanager
    def _rival(self, device: str) -> Iterator[list[Contestant]]:
        """PyTorch at batch 1, unless it has been timed on `device` or cannot be."""
        if isinstance(source := self.original, str) or device in self.pytorch:
            yield []
            return
        import torch

        if device != "cpu" and not torch.cuda.is_available():
            yield []
            return
        if device != "cpu":
            check_torch(torch, torch.device(device).index)
        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.options.threads)
            networks = [source.original.model, source.exportable] if source.original else []
            for network in networks:
                undo.callback(network.to, next(network.parameters(), torch.empty(0)).device)
            for network in networks:
                network.to(device)
            if source.original:
                undo.enter_context(source.original.running())
            yield [Contestant(device, 1, [partial(_run_original, source, image, device) for image in self.images])]


def _stacked(spec: ModelSpec, images: Sequence[Sample]) -> dict[str, Array]:
    """One batch, in the model's own types, so that no conversion is timed."""
    types = dict.fromkeys(spec.input_names, input_type(spec)) | {"image_sizes": np.int32}
    return {name: np.concatenate([image.inputs[name] for image in images], dtype=kind) for name, kind in types.items()}


def _infer(model: Model, inputs: dict[str, Array]) -> dict[str, float]:
    parts: dict[str, float] = {}
    model.infer(inputs, parts)
    return parts


def _detect(model: Model, photos: list[Array]) -> dict[str, float]:
    parts: dict[str, float] = {}
    start = perf_counter()
    (batch,) = model.preprocess(photos)
    prepared = perf_counter()
    outputs = model.infer(batch.inputs, parts)
    inferred = perf_counter()
    for found in model.postprocess(batch, outputs):
        _decode(found)
    return {"pre-processing": prepared - start, **parts, "post-processing": perf_counter() - inferred}


def _run_original(source: Source, image: Sample, device: str) -> dict[str, float]:
    from rpnkit.evaluate.parity.expectations import run_source

    if image.photo is None or source.original is None:
        run_source(source, image.inputs, device)
        return {}
    source.original.call(image.photo)  # the bare call, so that none of our work is counted as the framework's
    if device != "cpu":
        import torch

        torch.cuda.synchronize(device)
    return {}


def _decode(found: Detections) -> None:
    """Masks are pasted, and keypoints found, only when asked for, and `run` asks."""
    for index in range(len(found) if found.extras else 0):
        found.coco_fields(index)
