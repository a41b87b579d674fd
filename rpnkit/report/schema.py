"""The report of `verify`, `bench` and `deploy`, as it is stored. docs/reports.md describes each key."""

import json
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rpnkit.evaluate.accuracy.findings import AccuracyReport, Drop
from rpnkit.evaluate.data.samples import sha256
from rpnkit.evaluate.parity.findings import Parity
from rpnkit.evaluate.progress import Step
from rpnkit.evaluate.speed.latency import Timing
from rpnkit.evaluate.speed.workload import Workload
from rpnkit.files import StrPath
from rpnkit.report.environment import Environment, describe_environment
from rpnkit.runtime import Model
from rpnkit.runtime.model import gpu_index
from rpnkit.spec import ModelSpec
from rpnkit.spec.record import Record, versions_up_to

FormatVersion = Annotated[int, versions_up_to(2)]


class ModelReport(Record):
    name: str
    file: str | None  # None for an engine that `deploy` did not keep
    size: int  # in bytes
    sha256: str
    backend: str
    lowering: str | None
    device: str | None  # None if it never ran
    spec: ModelSpec
    parity: Parity | None = None
    workload: Workload | None = None
    latency: list[Timing] = Field(default_factory=list)  # by rising batch size
    stages_ms: dict[str, float] = Field(default_factory=dict)  # inside the model, from ONNX Runtime's profiler

    @classmethod
    def of(cls, path: StrPath, spec: ModelSpec, lowering: str | None, device: str | None, **rest: Any) -> "ModelReport":
        """The entry for a file. Only an engine has a `lowering`."""
        backend = "tensorrt" if lowering else "onnxruntime"
        named: dict[str, Any] = {"name": Path(path).name, "file": str(path), "size": Path(path).stat().st_size} | rest
        return cls(sha256=sha256(path), backend=backend, lowering=lowering, device=device, spec=spec, **named)


class Comparison(Record):
    """One model at one batch size, against a baseline."""

    model: str
    batch: int
    baseline_ms: float
    p50_ms: float
    limit_ms: float  # the baseline with the measured noise on top
    passed: bool
    too_noisy: bool = False  # it is within the limit, but the noise could hide a large slowdown


class Report(Record):
    title: ClassVar[str] = "report"

    format_version: FormatVersion = 2
    kind: Literal["verify", "bench", "deploy"]
    passed: bool
    verdict: str
    assumed: dict[str, str] = Field(default_factory=dict)  # the settings for which alone a pass holds
    notes: list[str] = Field(default_factory=list)
    steps: list[Step] = Field(default_factory=list)
    models: list[ModelReport]
    pytorch: list[Timing] = Field(default_factory=list)  # on each device
    accuracy: AccuracyReport | None = None
    baseline: list[Comparison] = Field(default_factory=list)
    baseline_accuracy: list[Drop] = Field(default_factory=list)
    environment: Environment
    command: list[str] = Field(default_factory=list)
    created: str = Field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"


def verify_report(path: StrPath, model: Model, parity: Parity, command: Sequence[str] = ()) -> Report:
    """The report of `model`, which was loaded from `path` and verified."""
    return Report(
        kind="verify",
        passed=parity.passed,
        verdict=parity.verdict,
        assumed=parity.assumed,
        models=[ModelReport.of(path, model.spec, model.lowering, model.device, parity=parity)],
        environment=describe_environment(gpu_index(path, model.device)),
        command=list(command),
    )
