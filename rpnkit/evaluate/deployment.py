"""`deploy`: export, verify, build, time and report. All the work is done aside, and published at the end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, Literal

from rpnkit.errors import InputError, RequirementError, RpnkitError, require
from rpnkit.evaluate.accuracy import MAX_DROP, AccuracyReport, annotated_photos, evaluate_accuracy
from rpnkit.evaluate.accuracy_data import match_classes, read_annotations
from rpnkit.evaluate.baseline import Baseline, gate_verdict
from rpnkit.evaluate.benchmark import latency_sentence
from rpnkit.evaluate.deployment_engines import EngineOptions, check_fits, choose, obstacles, why_no_gpu
from rpnkit.evaluate.description import assumptions
from rpnkit.evaluate.environment import describe_environment
from rpnkit.evaluate.parity import verify
from rpnkit.evaluate.progress import Progress, Silent
from rpnkit.evaluate.references import Reference, save_reference
from rpnkit.evaluate.report import Comparison, ModelReport, Report, Step
from rpnkit.evaluate.report_text import plural, step_line
from rpnkit.evaluate.stopwatch import NOT_WANTED, Stopwatch, TimingOptions
from rpnkit.evaluate.workload import choose_images, input_shapes
from rpnkit.files import StrPath, check_outputs, write_files
from rpnkit.frameworks import Source
from rpnkit.plugins import build_engine
from rpnkit.runtime import load, read_spec
from rpnkit.runtime.model import gpu_index
from rpnkit.runtime.onnx_file import read_proto
from rpnkit.runtime.onnx_runner import check_available
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.runtime.sidecar import is_engine, sidecar_path
from rpnkit.spec import ModelSpec

ONNX, PLAN, FAILED = "model.onnx", "model.plan", "failed"


@dataclass(frozen=True)
class DeployOptions:
    """The options of `rpnkit deploy`, which docs/commands.md describes."""

    precision: Literal["fp32", "fp16"] = "fp32"
    inline: bool = False
    engines: EngineOptions = field(default_factory=EngineOptions)
    timing_cache: Path | None = None
    require_tensorrt: bool = False
    device: str | None = None  # of the ONNX file. Engines run there too if it is a GPU, and otherwise on the first
    timing: TimingOptions = field(default_factory=TimingOptions)
    time_pytorch: bool = True
    baseline: Path | None = None
    annotations: Path | None = None
    images: Path | None = None
    max_drop: float = MAX_DROP
    save_onnx: Path | None = None
    save_reference: Path | None = None
    dump: Path | None = None
    json: Path | None = None
    html: Path | None = None
    protected: Sequence[StrPath | None] = ()  # further inputs, which no output may overwrite
    command: Sequence[str] = ()


def deployed_spec(model: Source | StrPath, precision: str) -> ModelSpec:
    """What the ONNX file is, or will be."""
    if isinstance(model, Source):
        return model.spec.replace(precision=precision)
    if is_engine(model):
        raise InputError(f"{model} is an engine already. Give its ONNX file, or check it with `rpnkit verify`.")
    return read_spec(model)


def deploy(
    model: Source | StrPath,
    reference: Reference,
    folder: StrPath,
    options: DeployOptions | None = None,
    progress: Progress | None = None,
) -> Report:
    """Deploy a source or an ONNX file into `folder`, and return the report that is written there.

    An error leaves `folder` as it was. A failed check replaces only the report: its models go to `folder`/failed.
    """
    with TemporaryDirectory(prefix="rpnkit-deploy-") as scratch:
        return _Deployment(model, reference, Path(folder), Path(scratch), options, progress).run()


class _Deployment:
    def __init__(
        self,
        model: Source | StrPath,
        reference: Reference,
        folder: Path,
        scratch: Path,
        options: DeployOptions | None,
        progress: Progress | None,
    ) -> None:
        """Refuse all that can be refused without running anything."""
        self.model, self.reference, self.folder, self.scratch = model, reference, folder, scratch
        self.options = options = options or DeployOptions()
        self.progress, self.steps, self.notes = progress or Silent(), list[Step](), list[str]()
        self.spec = deployed_spec(model, options.precision)
        self.onnx = scratch / ONNX if isinstance(model, Source) else Path(model)
        self.json, self.html = options.json or folder / "report.json", options.html or folder / "report.html"
        self.baseline = None if options.baseline is None else Baseline.read(options.baseline)

        gpu = gpu_index(ONNX, options.device)
        check_available(gpu)
        self.device, self.engine_device = "cpu" if gpu is None else f"cuda:{gpu}", f"cuda:{gpu or 0}"
        if isinstance(model, Source):
            require("onnxscript", "export", "Exporting")
        flattened = options.inline if isinstance(model, Source) else not read_proto(model).functions
        if flattened and options.save_onnx:
            raise InputError("--save-onnx cannot be used on a flattened file. Export it without --inline.")
        self.obstacles = obstacles(self.spec, options.engines.lowering, flattened)
        self.no_gpu = why_no_gpu(gpu or 0)
        unbuildable = next(iter(self.obstacles.values())) if all(self.obstacles.values()) else None
        self.engines_run = not (unbuildable or self.no_gpu)
        if options.require_tensorrt and not self.engines_run:
            raise RequirementError(
                f"--require tensorrt was given, but no engine can be verified here. {unbuildable or self.no_gpu}"
            )
        self.engine_options = options.engines
        if not unbuildable or options.engines != EngineOptions():
            options.timing.sizes_for(options.engines.profile(self.spec) if self.engines_run else None)
            options.engines.profile(self.spec)
        self.machine = describe_environment(gpu or 0 if self.engines_run else gpu)
        self._check_outputs(self._annotated_photos())

    def _annotated_photos(self) -> list[Path]:
        options = self.options
        if options.annotations is None:
            return []
        recipe_of(self.spec)
        require("faster_coco_eval", "export", "Scoring accuracy")
        if options.images is None:
            raise InputError("--annotations needs --images DIR, the folder that its file names start from.")
        if not 0 <= options.max_drop <= 1:
            raise InputError(f"--max-drop is {options.max_drop}, but must be from 0 to 1: AP is a fraction here.")
        found = read_annotations(options.annotations)
        if self.spec.detections:
            match_classes(self.spec if self.spec.class_names else self.reference.spec, found)
        return [Path(str(photo.path)) for photo in annotated_photos(found, options.images)]

    def _check_outputs(self, photos: Iterable[Path]) -> None:
        options = self.options
        homes = (self.folder, self.folder / FAILED)
        models = [home / name for home in homes for name in (ONNX, PLAN, sidecar_path(PLAN))]
        outputs = [path for path in models if path.resolve() != self.onnx.resolve()]  # that one is left where it is
        outputs += filter(None, [self.json, self.html, options.save_onnx, options.save_reference, options.timing_cache])
        inputs = [self.onnx, options.baseline, options.annotations, *options.protected, *self.reference.files]
        check_outputs([*outputs, options.dump and options.dump / ONNX], [*inputs, *photos])

    def run(self) -> Report:
        self._compute_reference()
        self._check_against_data()
        if assumed := assumptions(self.spec):
            self.progress.say(assumed)
        self._export()
        onnx = self._try(self.onnx, ONNX, self.device)
        engines = [engine for lowering in self.obstacles if (engine := self._engine(lowering))]
        kept = choose(engines) if self.engines_run else next(iter(engines[::-1]), None)
        self._log(self.stopwatch.pytorch_step())
        accuracy = self._score(kept if kept and kept.device else onnx)
        comparisons = self._compare([entry for entry in (onnx, kept) if entry and entry.latency])

        wrong = [entry for entry in ([onnx] if kept else [onnx, *engines]) if entry.parity and not entry.parity.passed]
        failures = [f"{entry.name}: {entry.parity.verdict}" for entry in wrong if entry.parity]
        failures += [f"Accuracy did not hold: {', '.join(accuracy.drops())}."] if accuracy and accuracy.drops() else []
        failures += [] if all(row.passed for row in comparisons) else [gate_verdict(comparisons)]
        unmet = self.options.require_tensorrt and not kept and not failures
        failures += ["--require tensorrt was given, but no engine could be built and run."] if unmet else []

        files = self._files(self.folder / FAILED if failures else self.folder, kept)
        placed = {str(source): str(target) for target, source in files.items()}
        report = Report(
            kind="deploy",
            passed=not failures,
            verdict=" ".join(failures) or self._success(onnx, kept),
            notes=self.notes,
            steps=self.steps,
            models=[entry.model_copy(update={"file": placed.get(str(entry.file))}) for entry in (onnx, *engines)],
            pytorch=list(self.stopwatch.pytorch.values()),
            accuracy=accuracy,
            baseline=comparisons,
            environment=self.machine,
            command=self.options.command,
        )
        changed = {target: source for target, source in files.items() if target.resolve() != source.resolve()}
        write_files({self.json: report.to_json(), self.html: report.to_html(), **changed})
        self.progress.say(f"Wrote {', '.join(map(str, [*changed, self.json, self.html]))}.")
        if unmet:
            raise RequirementError(f"{report.verdict} The steps in {self.html} say why.")
        return report

    def _compute_reference(self) -> None:
        """Once, and before the export, since it reads and checks all of the data."""
        start, reference = perf_counter(), self.reference
        cases = self.progress.track(reference.cases, "Computing the reference", reference.count)
        self.reference = save_reference(replace(reference, cases=cases), self.scratch / "reference.npz")
        self.first_step = _step(
            "reference", "done", f"{plural(reference.count, 'file')}; {reference.description}.", start
        )

    def _check_against_data(self) -> None:
        options, spec = self.options, self.spec
        original = self.reference.source or "The reference is a saved one, which needs no PyTorch."
        images = choose_images(case.sample for case in self.reference.cases)
        self.stopwatch = Stopwatch(images, options.timing, original if options.time_pytorch else NOT_WANTED)
        if not all(self.obstacles.values()):
            shapes = {case.sample.name: input_shapes(spec, case.sample) for case in self.reference.cases}
            self.engine_options = options.engines.widened(spec, list(shapes.values()))
            for name, found in shapes.items() if self.engines_run else ():
                check_fits(self.engine_options.profile(spec), name, found)
        if self.baseline:
            workload = self.stopwatch.workload(spec)
            if self.engines_run and self.baseline.has("tensorrt"):
                self.baseline.check(PLAN, self.engine_device, spec, workload, self._batches(PLAN), self.machine)
            if self.baseline.has("onnxruntime") or not self.engines_run:
                self.baseline.check(ONNX, self.device, spec, workload, self._batches(ONNX), self.machine)
        self._log(self.first_step)

    def _export(self) -> None:
        if not isinstance(self.model, Source):
            return self._log(Step(name="export", status="not run", detail=f"{self.model} is exported already."))
        from rpnkit.export import to_onnx

        start, options = perf_counter(), self.options
        with self.progress.working("Exporting"):
            self.spec = to_onnx(self.model.exportable, self.onnx, precision=options.precision, inline=options.inline)
        self._log(_step("export", "done", f"A {self.spec.kind} in {self.spec.precision}.", start))

    def _engine(self, lowering: str) -> ModelReport | None:
        """Build it, and try it if there is a GPU. What goes wrong with one engine does not stop the others."""
        name, plan, start = f"{lowering} engine", self.scratch / f"{lowering}.plan", perf_counter()
        if obstacle := self.obstacles[lowering]:
            return self._log(Step(name=f"build {name}", status="not run", detail=obstacle))
        try:
            with self.progress.working(f"Building the {name}"):
                built = self._build(plan, lowering, timing_cache=self.options.timing_cache)
        except RpnkitError as error:
            return self._log(_step(f"build {name}", "failed", str(error), start))
        self._log(_step(f"build {name}", "done", " ".join([f"By {built.toolkit}.", *built.warnings]), start))
        if self.no_gpu:
            self._log(Step(name=f"verify {name}", status="not run", detail=self.no_gpu))
            self._log(Step(name=f"time {name}", status="not run", detail="That needs a GPU too."))
        else:
            try:
                return self._try(plan, name, self.engine_device)
            except RpnkitError as error:
                self._log(Step(name=f"run {name}", status="failed", detail=str(error)))
        return ModelReport.of(plan, self.spec, lowering, None, name=name)

    def _build(self, plan: Path | None, lowering: str | None, **more: Any) -> Any:
        return build_engine(self.onnx, plan, **vars(self.engine_options) | {"lowering": lowering}, **more)

    def _batches(self, path: StrPath) -> list[int]:
        return self.options.timing.sizes_for(self.engine_options.profile(self.spec) if is_engine(path) else None)

    def _try(self, path: Path, name: str, device: str) -> ModelReport:
        """Verify a model, and time it if it passes."""
        start, options = perf_counter(), self.options
        dump = options.dump and (options.dump / path.stem if is_engine(path) else options.dump)
        with load(path, device, options.timing.threads) as model:
            batch = max(options.timing.batch_sizes, default=None)
            parity = verify(path, model, self.reference, batch, dump, options.timing.threads, self.progress.track)
            entry = ModelReport.of(path, model.spec, model.lowering, device, name=name, parity=parity)
            self._log(_step(f"verify {name}", "done" if parity.passed else "failed", parity.verdict, start))
            if not parity.passed:
                self.progress.say(parity.summary())
                self._log(Step(name=f"time {name}", status="not run", detail="Its results are wrong."))
                return entry
            start = perf_counter()
            with self.progress.working(f"Timing {name}"):
                (latency,) = self.stopwatch.time([(model, self._batches(path))])
                stages = self.stopwatch.stages(path, model)
        workload = self.stopwatch.workload(self.spec)
        entry = entry.model_copy(update={"latency": latency, "stages_ms": stages, "workload": workload})
        self._log(_step(f"time {name}", "done", latency_sentence(entry), start))
        return entry

    def _score(self, entry: ModelReport) -> AccuracyReport | None:
        start, options = perf_counter(), self.options
        if options.annotations is None or options.images is None:
            if self.spec.preprocess:
                self._log(Step(name="accuracy", status="not run", detail="It needs --annotations FILE."))
            return None
        accuracy = evaluate_accuracy(
            str(entry.file),
            options.images,
            options.annotations,
            reference=self.reference.source,
            max_drop=options.max_drop,
            device=entry.device,
            track=self.progress.track,
        )
        detail = f"Of {entry.name}, on {plural(accuracy.images, 'photo')}."
        self._log(_step("accuracy", "done" if accuracy.passed else "failed", detail, start))
        return accuracy

    def _compare(self, entries: Sequence[ModelReport]) -> list[Comparison]:
        if (baseline := self.baseline) is None:
            return []
        rows = [row for entry in entries if baseline.has(entry.backend) for row in baseline.compare(entry)]
        if rows:
            status: Any = "done" if all(row.passed for row in rows) else "failed"
            self._log(Step(name="baseline", status=status, detail=gate_verdict(rows)))
        else:
            self._log(Step(name="baseline", status="not run", detail="Nothing that it holds was timed in this run."))
        return rows

    def _files(self, home: Path, kept: ModelReport | None) -> dict[Path, Path]:
        """Each file to publish, and where it is now."""
        files, options = {home / ONNX: self.onnx}, self.options
        if kept:
            files |= {home / PLAN: Path(str(kept.file)), sidecar_path(home / PLAN): sidecar_path(str(kept.file))}
        elif (home / PLAN).exists():
            self.notes.append(f"{home / PLAN} is left from an earlier run. This report says nothing about it.")
        if home != self.folder:
            self.notes.append(f"The models of this run are in {home}, so that they replace none that passed.")
        if options.save_reference:
            files[options.save_reference] = self.scratch / "reference.npz"
        if options.save_onnx:
            files[options.save_onnx] = self.scratch / "lowered.onnx"
            self._build(None, kept.lowering if kept else options.engines.lowering, save_onnx=files[options.save_onnx])
        return files

    def _success(self, onnx: ModelReport, kept: ModelReport | None) -> str:
        assert onnx.parity is not None
        if kept and kept.parity:
            return f"{ONNX}: {onnx.parity.verdict} {PLAN}, the {kept.name}: {kept.parity.verdict}"
        if kept:
            return f"{ONNX}: {onnx.parity.verdict} {PLAN} was built but never run, since there is no GPU."
        return f"{ONNX}: {onnx.parity.verdict} There is no engine; the steps say why."

    def _log(self, step: Step) -> None:
        self.steps.append(step.replace(detail=step.detail.replace(f"{self.scratch}/", "")))
        self.progress.say(step_line(self.steps[-1]))


def _step(name: str, status: Literal["done", "failed"], detail: str, start: float) -> Step:
    return Step(name=name, status=status, detail=detail, seconds=round(perf_counter() - start, 2))
