"""The gate: whether a model has become slower than an earlier report says, by more than the measurements' own noise."""

import json
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict

from rpnkit.errors import InputError
from rpnkit.evaluate.speed.latency import Timing
from rpnkit.files import StrPath
from rpnkit.report.environment import Environment
from rpnkit.report.schema import Comparison, ModelReport, Workload
from rpnkit.runtime.formats.sidecar import format_shape, is_engine
from rpnkit.spec import ModelSpec, limits
from rpnkit.spec.record import FormatVersion, Record

LEAST_NOISE = 0.05  # two processes differ by about this much (memory layout, clocks), which no round can show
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

    def compare(self, model: ModelReport) -> list[Comparison]:
        """Each batch size that both have timed."""
        earlier = {timing.batch: timing for timing in self._entry(model.name, model.backend).latency}
        comparisons = []
        for new in model.latency:
            if old := earlier.get(new.batch):
                busier = max(old.machine_speed / new.machine_speed, 1) if new.device == "cpu" else 1
                limit = round(old.p50_ms * busier * (1 + max(old.noise + new.noise, LEAST_NOISE)), 4)
                times = {"baseline_ms": old.p50_ms, "p50_ms": new.p50_ms, "limit_ms": limit}
                comparisons.append(Comparison(model=model.name, batch=new.batch, passed=new.p50_ms <= limit, **times))
        return comparisons

    def _entry(self, name: str, backend: str) -> _Entry:
        """The only model of that backend, or else the one of that name."""
        alike = [entry for entry in self.models if entry.backend == backend]
        found = alike if len(alike) == 1 else [entry for entry in alike if Path(entry.name).name == Path(name).name]
        found = found if len(found) == 1 else [entry for entry in found if entry.name == name]
        if not found:
            timed = ", ".join(f"{entry.name} ({entry.backend})" for entry in self.models)
            raise InputError(f"The baseline has no timings for {name} ({backend}), only for {timed}. {_AGAIN}")
        return found[0]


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
    if slower := [comparison for comparison in comparisons if not comparison.passed]:
        worst = max(slower, key=lambda comparison: comparison.p50_ms / comparison.limit_ms)
        return (
            f"{worst.model} is {worst.p50_ms / worst.baseline_ms - 1:.0%} slower than the baseline at batch "
            f"{worst.batch}; noise explains {worst.limit_ms / worst.baseline_ms - 1:.0%}."
        )
    return "Nothing is slower than the baseline beyond the measured noise."
