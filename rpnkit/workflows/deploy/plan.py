"""What `deploy` is asked for, what this machine allows of it, and all that can be refused before the slow export."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rpnkit.errors import InputError, RequirementError, require
from rpnkit.evaluate.accuracy.evaluation import Benchmark
from rpnkit.evaluate.parity.references import Reference
from rpnkit.evaluate.speed.stopwatch import TimingOptions, batch_range
from rpnkit.evaluate.speed.workload import input_shapes
from rpnkit.files import StrPath, check_outputs, resolved
from rpnkit.frameworks import Source
from rpnkit.report.baseline import Baseline
from rpnkit.report.environment import Environment, describe_environment
from rpnkit.report.schema import Workload
from rpnkit.runtime import read_spec
from rpnkit.runtime.backends.onnx_runner import check_available
from rpnkit.runtime.formats.onnx_file import read_proto
from rpnkit.runtime.formats.sidecar import is_engine, sidecar_path
from rpnkit.runtime.model import gpu_index
from rpnkit.spec import ModelSpec
from rpnkit.workflows.deploy.engines import EngineOptions, check_fits, obstacles, why_no_gpu
from rpnkit.workflows.export import ExportOptions

ONNX, ENGINE, FAILED = "model.onnx", "model.plan", "failed"  # in the output folder
_EVERY_BATCH_UP_TO = {ONNX: 8, ENGINE: 32}  # verifying every size takes time as the square of the largest
_SEVERAL_SIZES = "An end-to-end engine takes photos of one size, but the data has several. Give --image-size."


@dataclass(frozen=True)
class DeployOptions:
    """The options of `rpnkit deploy`, which docs/commands.md describes."""

    exporting: ExportOptions = field(default_factory=ExportOptions)
    engines: EngineOptions = field(default_factory=EngineOptions)
    timing_cache: Path | None = None
    require_tensorrt: bool = False
    device: str | None = None  # of the ONNX file. Engines run there too if it is a GPU, and otherwise on the first
    timing: TimingOptions = field(default_factory=TimingOptions)
    time_pytorch: bool = True
    baseline: Path | None = None
    benchmark: Benchmark | None = None
    save_onnx: Path | None = None
    save_reference: Path | None = None
    dump: Path | None = None
    json: Path | None = None
    html: Path | None = None
    protected: Sequence[StrPath | None] = ()  # further inputs, which no output may overwrite
    command: Sequence[str] = ()


@dataclass(frozen=True)
class Plan:
    options: DeployOptions
    spec: ModelSpec
    folder: Path
    gpu: int | None  # of the ONNX file
    obstacles: dict[str, str | None]  # why each lowering cannot be built
    no_gpu: str | None  # why no engine can run
    baseline: Baseline | None

    @property
    def builds_engines(self) -> bool:
        return not all(self.obstacles.values())

    @property
    def runs_engines(self) -> bool:
        return self.builds_engines and not self.no_gpu

    def reports(self, home: Path) -> tuple[Path, Path]:
        return self.options.json or home / "report.json", self.options.html or home / "report.html"

    def device(self, model: StrPath) -> str:
        return f"cuda:{self.gpu or 0}" if is_engine(model) or self.gpu is not None else "cpu"

    def batch_sizes(self, model: StrPath) -> list[int]:
        return self.options.timing.sizes_for(self.options.engines.profile(self.spec) if is_engine(model) else None)

    def verified_batch_sizes(self, model: StrPath) -> list[int]:
        """Those that are timed, or that an engine will serve. The ONNX file stands in for one that cannot run."""
        sizes = set(self.batch_sizes(model))
        if is_engine(model) or (self.builds_engines and not self.runs_engines):
            low, high = batch_range(self.options.engines.profile(self.spec))
            sizes |= set(range(low, min(high, _EVERY_BATCH_UP_TO[ENGINE if is_engine(model) else ONNX]) + 1))
            sizes |= {high} if is_engine(model) else set()
        return sorted(sizes)

    def environment(self) -> Environment:
        return describe_environment((self.gpu or 0) if self.runs_engines else self.gpu)

    def fitted(self, reference: Reference, workload: Workload) -> "Plan":
        """The plan once the data has been read: the engines take all of it, and the baseline was timed on its like."""
        plan = self
        if self.builds_engines or self.options.save_onnx:
            shapes = {case.sample.name: input_shapes(self.spec, case.sample) for case in reference.cases}
            engines = self.options.engines.widened(self.spec, list(shapes.values()))
            plan = replace(self, options=replace(self.options, engines=engines))
            if engines.lacks_size(self.spec):
                if self.options.require_tensorrt or self.options.save_onnx:
                    raise InputError(_SEVERAL_SIZES)
                plan = replace(plan, obstacles={key: old or _SEVERAL_SIZES for key, old in self.obstacles.items()})
            elif self.runs_engines:
                check_fits(engines.profile(self.spec), shapes)
                plan.batch_sizes(ENGINE)
        if self.baseline:
            timed = [ONNX, ENGINE] if plan.runs_engines else [ONNX]
            for name in [name for name in timed if self.baseline.covers(name)] or [ONNX]:
                self.baseline.check(
                    name, plan.device(name), plan.spec, workload, plan.batch_sizes(name), plan.environment()
                )
        return plan


def deployed_spec(model: Source | StrPath, exporting: ExportOptions) -> ModelSpec:
    """What the ONNX file is, or will be."""
    if isinstance(model, Source):
        return exporting.foreseen(model)
    if is_engine(model):
        raise InputError(f"{model} is an engine already. Give its ONNX file, or check it with `rpnkit verify`.")
    return read_spec(model)


def make_plan(model: Source | StrPath, reference: Reference, folder: Path, options: DeployOptions) -> Plan:
    """Nothing is run, and no data is read."""
    spec, gpu = deployed_spec(model, options.exporting), gpu_index(ONNX, options.device)
    check_available(gpu)
    if isinstance(model, Source):
        require("onnxscript", "export", "Exporting")
    flattened = options.exporting.inline if isinstance(model, Source) else not read_proto(model).functions
    if flattened and options.save_onnx:
        raise InputError("--save-onnx cannot lower a flattened file. Export it without --inline.")
    blocked = obstacles(spec, options.engines.lowering, flattened, gpu)
    baseline = None if options.baseline is None else Baseline.read(options.baseline)
    plan = Plan(options, spec, folder, gpu, blocked, why_no_gpu(gpu or 0), baseline)
    if options.require_tensorrt and not plan.runs_engines:
        reason = plan.no_gpu if plan.builds_engines else next(iter(blocked.values()))
        raise RequirementError(f"--require tensorrt was given, but no engine can be verified here. {reason}")
    wants_engines = plan.builds_engines or options.save_onnx or options.engines != EngineOptions()
    if wants_engines and not options.engines.lacks_size(spec):
        options.engines.profile(spec)
    given = None if isinstance(model, Source) else Path(model)
    inputs = [given, options.baseline, *options.protected, *reference.files, *options.exporting.calibration_files()]
    if benchmark := options.benchmark:
        benchmark.match(spec, reference.source.spec if reference.source else None)
        inputs += benchmark.files
        if baseline:
            baseline.check_annotations(benchmark.annotations)
    check_outputs(_outputs(plan, given), inputs)
    return plan


def _outputs(plan: Plan, given: Path | None) -> list[Path | None]:
    """An ONNX file that is in its place already is left there, and so is no output."""
    homes, options = (plan.folder, plan.folder / FAILED), plan.options
    models = [home / name for home in homes for name in (ONNX, ENGINE, sidecar_path(ENGINE))]
    written = [path for path in models if not given or resolved(path) != resolved(given)]
    dumped = options.dump and options.dump / "any.safetensors"
    reports = [*plan.reports(homes[0]), *(set(plan.reports(homes[1])) - {options.json, options.html})]
    return [*written, *reports, options.save_onnx, options.save_reference, options.timing_cache, dumped]
