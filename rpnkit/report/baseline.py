"""The gate: whether a model has become slower, or less accurate, than an earlier report says, beyond the noise."""

import json
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict

from rpnkit.errors import InputError
from rpnkit.evaluate.accuracy.annotations import Annotations
from rpnkit.evaluate.accuracy.findings import AccuracyReport
from rpnkit.evaluate.speed.latency import Timing
from rpnkit.files import StrPath
from rpnkit.report.environment import Environment
from rpnkit.report.schema import Comparison, FormatVersion, ModelReport, Workload
from rpnkit.report.text import figure
from rpnkit.runtime.formats.sidecar import format_shape, is_engine
from rpnkit.spec import ModelSpec, limits
from rpnkit.spec.record import Record

LEAST_NOISE = 0.05  # two processes differ by about this much (memory layout, clocks), which no round can show
MOST_HIDDEN = 1.5  # a pass must rule out this many times the baseline's p50, with all of the noise against it
_AGAIN = "Write one here with `rpnkit bench --json FILE`."


class _Entry(Record):
    model_config = ConfigDict(extra="ignore")

    name: str
    file: str | None
    backend: str
    spec: ModelSpec
    workload: Workload | None
    latency: tuple[Timing, ...]


class Baseline(Record):
    """The parts of a report that the gate reads."""

    model_config = ConfigDict(extra="ignore")
    title: ClassVar[str] = "baseline"

    format_version: FormatVersion
    environment: Environment
    models: tuple[_Entry, ...]
    accuracy: AccuracyReport | None = None

    @classmethod
    def read(cls, path: StrPath) -> "Baseline":
        if not Path(path).is_file():
            raise InputError(f"The baseline {path} is not a file. {_AGAIN}")
        if Path(path).stat().st_size > limits.MAX_ANNOTATION_BYTES:
            raise InputError(f"The baseline {path} is past the limit of {limits.MAX_ANNOTATION_BYTES:,} bytes.")
        try:
            baseline = cls.from_dict(json.loads(Path(path).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a JSON report of rpnkit ({str(error).rstrip('.')}). {_AGAIN}") from error
        timed = tuple(entry for entry in baseline.models if entry.latency and entry.workload and entry.file)
        if not timed:
            raise InputError(f"The baseline {path} holds no timings. {_AGAIN}")
        return baseline.model_copy(update={"models": timed})

    def covers(self, path: StrPath) -> bool:
        return any(entry.backend == _backend(path) for entry in self.models)

    def check(
        self, path: StrPath, device: str, spec: ModelSpec, workload: Workload, batches: list[int], machine: Environment
    ) -> None:
        """Raise unless the baseline's times can be compared with those about to be taken of `path`."""
        name = str(path)
        entry = self._entry(name, _backend(path))
        assert entry.workload is not None
        old = _conditions(entry.latency[0].device, entry.spec, entry.workload, self.environment)
        new = _conditions(device, spec, workload, machine)
        for key in old:
            if old[key] != new[key]:
                raise InputError(
                    f"The baseline cannot be compared with {name}: its {key} is {old[key]}, and this run's is "
                    f"{new[key]}. {_AGAIN}"
                )
        if not set(batches) & set(timed := [timing.batch for timing in entry.latency]):
            raise InputError(
                f"The baseline cannot be compared with {name}: its batch sizes are {timed}, and this run's are "
                f"{batches}. Give the same --batch-size."
            )

    def check_annotations(self, annotations: Annotations) -> None:
        """Raise if the baseline has an AP that was scored on other photos or objects."""
        if self.accuracy is None:
            return
        digest = self.accuracy.annotations_digest
        if self.accuracy.images != len(annotations.images) or digest not in (None, annotations.digest()):
            raise InputError(
                f"The baseline's AP is of other annotations ({self.accuracy.images:,} photos) than these "
                f"({len(annotations.images):,}). Give the same --annotations, or deploy the earlier model on these."
            )

    def compare(self, model: ModelReport) -> list[Comparison]:
        """Each batch size that both have timed."""
        earlier = {timing.batch: timing for timing in self._entry(model.name, model.backend).latency}
        return [_compare(model.name, earlier[new.batch], new) for new in model.latency if new.batch in earlier]

    def _entry(self, name: str, backend: str) -> _Entry:
        """The only model of that backend, or else the one of that name."""
        alike = [entry for entry in self.models if entry.backend == backend]
        found = alike if len(alike) == 1 else [entry for entry in alike if Path(entry.name).name == Path(name).name]
        found = found if len(found) == 1 else [entry for entry in found if entry.name == name]
        if not found:
            timed = ", ".join(f"{entry.name} ({entry.backend})" for entry in self.models)
            raise InputError(f"The baseline has no timings for {name} ({backend}), only for {timed}. {_AGAIN}")
        return found[0]


def _compare(name: str, old: Timing, new: Timing) -> Comparison:
    busier = max(old.machine_speed / new.machine_speed, 1) if new.device == "cpu" else 1
    slack = 1 + max(old.noise + new.noise, LEAST_NOISE)
    limit = round(old.p50_ms * busier * slack, 4)
    too_noisy = new.p50_ms <= limit and new.p50_ms * slack > old.p50_ms * MOST_HIDDEN
    return Comparison(
        model=name,
        batch=new.batch,
        baseline_ms=old.p50_ms,
        p50_ms=new.p50_ms,
        limit_ms=limit,
        passed=new.p50_ms <= limit and not too_noisy,
        too_noisy=too_noisy,
    )


def _backend(path: StrPath) -> str:
    return "tensorrt" if is_engine(path) else "onnxruntime"


def _conditions(device: str, spec: ModelSpec, workload: Workload, machine: Environment) -> dict[str, Any]:
    shapes = (f"{name}:{format_shape(shape)}" for name, shape in workload.shapes.items())
    return {
        "device": device.partition(":")[0],
        "hardware": f"{machine.cpu} with {machine.cores} core(s)" + ("" if device == "cpu" else f" and {machine.gpu}"),
        "thread count": workload.threads,
        "kind of model": spec.kind,
        "precision": spec.precision,
        "input shape": ",".join(sorted(shapes)),
        "photo size": workload.photo_size and format_shape(workload.photo_size),
        "data": "made up" if workload.made_up else "given with --data",
    }


def gate_verdict(comparisons: list[Comparison]) -> str:
    if slower := [comparison for comparison in comparisons if comparison.p50_ms > comparison.limit_ms]:
        worst = max(slower, key=lambda comparison: comparison.p50_ms / comparison.limit_ms)
        return (
            f"{worst.model} is {worst.p50_ms / worst.baseline_ms - 1:.0%} slower than the baseline at batch "
            f"{worst.batch}; noise explains {worst.limit_ms / worst.baseline_ms - 1:.0%}."
        )
    if noisy := next((comparison for comparison in comparisons if comparison.too_noisy), None):
        return (
            f"The timings are too noisy to tell whether {noisy.model} is slower than the baseline at batch "
            f"{noisy.batch}: noise takes the limit from {figure(noisy.baseline_ms)} ms to {figure(noisy.limit_ms)} ms. "
            "Time both again on a quiet machine, or with more --seconds."
        )
    return "Nothing is slower than the baseline beyond the measured noise."
