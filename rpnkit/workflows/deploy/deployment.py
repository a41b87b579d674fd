"""`deploy`: export, verify, build, time and report. All the work is done aside, and published at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from rpnkit.errors import RequirementError, RpnkitError
from rpnkit.evaluate.accuracy.evaluation import AccuracyReport, evaluate_accuracy
from rpnkit.evaluate.parity.references import Reference, save_reference
from rpnkit.evaluate.parity.verification import verify
from rpnkit.evaluate.progress import Progress, Silent, Status, Step
from rpnkit.evaluate.speed.latency import busy_notes
from rpnkit.evaluate.speed.stopwatch import NOT_WANTED, Stopwatch
from rpnkit.evaluate.speed.workload import choose_images
from rpnkit.files import StrPath, write_files
from rpnkit.frameworks import Source
from rpnkit.plugins import BuildResult, build_engine
from rpnkit.report.baseline import gate_verdict
from rpnkit.report.description import assumptions
from rpnkit.report.schema import Comparison, ModelReport, Report
from rpnkit.report.text import accuracy_sentence, latency_sentence, plural, step_line
from rpnkit.runtime import load
from rpnkit.runtime.formats.sidecar import is_engine, sidecar_path
from rpnkit.workflows.deploy.engines import choose
from rpnkit.workflows.deploy.plan import ENGINE, FAILED, ONNX, DeployOptions, Plan, make_plan

_REFERENCE = "reference.npz"
_NO_ENGINE = "--require tensorrt was given, but no engine could be built and run."


def deploy(
    model: Source | StrPath,
    reference: Reference,
    folder: StrPath,
    options: DeployOptions | None = None,
    progress: Progress | None = None,
) -> Report:
    """Deploy a source or an ONNX file into `folder`, and return the report that is written there.

    An error leaves `folder` as it was. After a failed check the models go to `folder`/failed, and so do the
    reports if an earlier deployment is there.
    """
    plan, progress = make_plan(model, reference, Path(folder), options or DeployOptions()), progress or Silent()
    with TemporaryDirectory(prefix="rpnkit-deploy-") as scratch:
        # Computing the reference reads and checks all of the data, so it comes before the export.
        start, cases = perf_counter(), progress.track(reference.cases, "Computing the reference", reference.count)
        reference = save_reference(replace(reference, cases=cases), Path(scratch, _REFERENCE))
        original = reference.source or "The reference is a saved one, so PyTorch was not loaded."
        images = choose_images(case.sample for case in reference.cases)
        stopwatch = Stopwatch(images, plan.options.timing, original if plan.options.time_pytorch else NOT_WANTED)
        plan = plan.fitted(reference, stopwatch.workload(plan.spec))
        if assumed := assumptions(plan.spec):
            progress.say(assumed)
        onnx = Path(scratch, ONNX) if isinstance(model, Source) else Path(model)
        job = _Job(plan, reference, stopwatch, onnx, Path(scratch), progress)
        job.log("reference", "done", f"{plural(reference.count, 'file')}; {reference.description}.", start)
        job.export(model)
        return job.finish()


@dataclass
class _Job:
    plan: Plan
    reference: Reference
    stopwatch: Stopwatch
    onnx: Path
    scratch: Path
    progress: Progress
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def log(self, name: str, status: Status, detail: str, start: float | None = None) -> None:
        seconds = None if start is None else round(perf_counter() - start, 2)
        detail = detail.replace(str(self.onnx), self.onnx.name).replace(f"{self.scratch}/", "")
        self.steps.append(Step(name=name, status=status, detail=detail, seconds=seconds))
        self.progress.say(step_line(self.steps[-1]))

    def export(self, model: Source | StrPath) -> None:
        if not isinstance(model, Source):
            return self.log("export", "not run", f"{model} is exported already.")
        from rpnkit.export import to_onnx

        start, options = perf_counter(), self.plan.options
        with self.progress.working("Exporting"):
            spec = to_onnx(model.exportable, self.onnx, precision=options.precision, inline=options.inline)
        self.log("export", "done", f"A {spec.proposals.dialect} {spec.kind} in {spec.precision}.", start)

    def finish(self) -> Report:
        plan, machine = self.plan, self.plan.environment()
        onnx = self._try(self.onnx, ONNX)
        engines = [engine for lowering in plan.obstacles if (engine := self._engine(lowering, onnx))]
        kept = choose(engines) if plan.runs_engines else next(iter(engines), None)
        self.log(**self.stopwatch.pytorch_step().model_dump(exclude={"seconds"}))
        accuracy = self._score(kept if kept and kept.device else onnx)
        comparisons = self._compare([entry for entry in (onnx, kept) if entry and entry.latency])
        failures = list(_failures([onnx] if kept else [onnx, *engines], accuracy, comparisons))
        if plan.options.require_tensorrt and not kept and not failures:
            failures = [_NO_ENGINE]
        home = plan.folder / FAILED if failures else plan.folder
        files = self._files(home, kept)
        placed = {str(source): str(target) for target, source in files.items()}
        report = Report(
            kind="deploy",
            passed=not failures,
            verdict=" ".join(failures or _successes(onnx, kept)),
            notes=self.notes + busy_notes(timing for entry in (onnx, *engines) for timing in entry.latency),
            steps=self.steps,
            models=[entry.model_copy(update={"file": placed.get(str(entry.file))}) for entry in (onnx, *engines)],
            pytorch=list(self.stopwatch.pytorch.values()),
            accuracy=accuracy,
            baseline=comparisons,
            environment=machine,
            command=list(plan.options.command),
        )
        json, html = plan.reports(home if (plan.folder / ONNX).exists() else plan.folder)  # a model keeps its proof
        changed = {target: source for target, source in files.items() if target.resolve() != source.resolve()}
        contents: dict[Any, Any] = {json: report.to_json(), html: report.to_html(), **changed}
        write_files(contents)  # which replaces the last first, so a report never comes before its models
        self.progress.say(f"Wrote {', '.join(map(str, [*changed, json, html]))}.")
        if failures == [_NO_ENGINE]:
            raise RequirementError(f"{_NO_ENGINE} The steps in {html} say why.")
        return report

    def _engine(self, lowering: str, onnx: ModelReport) -> ModelReport | None:
        """Build it, and try it if there is a GPU. What goes wrong with one engine does not stop the others."""
        name, path, start = f"{lowering} engine", self.scratch / f"{lowering}.plan", perf_counter()
        if obstacle := self.plan.obstacles[lowering] or (None if onnx.latency else f"{ONNX} failed."):
            self.log(f"build {name}", "not run", obstacle)
            return None
        try:
            with self.progress.working(f"Building the {name}"):
                built = self._build(path, lowering, timing_cache=self.plan.options.timing_cache)
        except RpnkitError as error:
            self.log(f"build {name}", "failed", str(error), start)
            return None
        self.log(f"build {name}", "done", " ".join([f"By {built.toolkit}.", *built.warnings]), start)
        if self.plan.no_gpu:
            self.log(f"verify {name}", "not run", self.plan.no_gpu)
            self.log(f"time {name}", "not run", "That needs a GPU too.")
        else:
            try:
                return self._try(path, name)
            except RpnkitError as error:
                self.log(f"run {name}", "failed", str(error))
        return ModelReport.of(path, onnx.spec, lowering, None, name=name)

    def _build(self, path: Path | None, lowering: str | None, **more: Any) -> BuildResult:
        return build_engine(self.onnx, path, **vars(replace(self.plan.options.engines, lowering=lowering)), **more)

    def _try(self, path: Path, name: str) -> ModelReport:
        """Verify a model, and time it if it passes."""
        start, options = perf_counter(), self.plan.options
        dump = options.dump and (options.dump / path.stem if is_engine(path) else options.dump)
        batch, threads = max(options.timing.batch_sizes, default=None), options.timing.threads
        with load(path, self.plan.device(path), threads) as model:
            parity = verify(path, model, self.reference, batch, dump, threads, self.progress.track)
            entry = ModelReport.of(path, model.spec, model.lowering, model.device, name=name, parity=parity)
            self.log(f"verify {name}", "done" if parity.passed else "failed", parity.verdict, start)
            if not parity.passed:
                self.progress.say(parity.summary())
                self.log(f"time {name}", "not run", "Its results are wrong.")
                return entry
            start = perf_counter()
            with self.progress.working(f"Timing {name}"):
                (latency,) = self.stopwatch.time([(model, self.plan.batch_sizes(path))])
                measured = {"workload": self.stopwatch.workload(model.spec), "latency": latency}
                entry = entry.model_copy(update=measured | {"stages_ms": self.stopwatch.stages(path, model)})
        self.log(f"time {name}", "done", latency_sentence(entry), start)
        return entry

    def _score(self, entry: ModelReport) -> AccuracyReport | None:
        start, options = perf_counter(), self.plan.options
        if options.annotations is None or options.images is None:
            if entry.spec.preprocess:
                self.log("accuracy", "not run", "It needs --annotations FILE.")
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
        detail = f"{entry.name} on {plural(accuracy.images, 'photo')}: {accuracy_sentence(accuracy)}"
        self.log("accuracy", "done" if accuracy.passed else "failed", detail, start)
        return accuracy

    def _compare(self, entries: Sequence[ModelReport]) -> list[Comparison]:
        if (baseline := self.plan.baseline) is None:
            return []
        rows = [row for entry in entries if baseline.covers(str(entry.file)) for row in baseline.compare(entry)]
        if rows:
            self.log("baseline", "done" if all(row.passed for row in rows) else "failed", gate_verdict(rows))
        else:
            self.log("baseline", "not run", "Nothing that it holds was timed in this run.")
        return rows

    def _files(self, home: Path, kept: ModelReport | None) -> dict[Path, Path]:
        """Each file to publish, and where it is now."""
        files, options = {home / ONNX: self.onnx}, self.plan.options
        if kept:
            files |= {home / ENGINE: Path(str(kept.file)), sidecar_path(home / ENGINE): sidecar_path(str(kept.file))}
        elif (home / ENGINE).exists():
            self.notes.append(f"{home / ENGINE} is left from an earlier run. This report says nothing about it.")
        if home != self.plan.folder:
            self.notes.append(f"This run's models are in {home}, so that they replace none that passed.")
        if options.save_reference:
            files[options.save_reference] = self.scratch / _REFERENCE
        if options.save_onnx:
            files[options.save_onnx] = self.scratch / "lowered.onnx"
            self._build(None, kept.lowering if kept else options.engines.lowering, save_onnx=files[options.save_onnx])
        return files


def _failures(
    models: Sequence[ModelReport], accuracy: AccuracyReport | None, comparisons: list[Comparison]
) -> Iterator[str]:
    yield from (f"{model.name}: {model.parity.verdict}" for model in models if model.parity and not model.parity.passed)
    if accuracy and not accuracy.passed:
        yield f"Accuracy did not hold: {', '.join(accuracy.drops())}."
    if not all(row.passed for row in comparisons):
        yield gate_verdict(comparisons)


def _successes(onnx: ModelReport, kept: ModelReport | None) -> Iterator[str]:
    assert onnx.parity is not None
    yield f"{ONNX}: {onnx.parity.verdict}"
    if kept is None:
        yield "There is no engine; the steps say why."
    elif kept.parity:
        yield f"{ENGINE}, the {kept.name}: {kept.parity.verdict}"
    else:
        yield f"{ENGINE} was built but never run, since there is no GPU."
