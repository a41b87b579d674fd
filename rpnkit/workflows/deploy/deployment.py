"""`deploy`: export, verify, build, time and report. All the work is done aside, and published at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from rpnkit.errors import InputError, RequirementError, RpnkitError
from rpnkit.evaluate.accuracy.findings import AccuracyReport, Drop, drop_verdict, find_drops
from rpnkit.evaluate.data.samples import sha256
from rpnkit.evaluate.parity.findings import Parity, assumption_clause
from rpnkit.evaluate.parity.references import Reference, save_reference
from rpnkit.evaluate.parity.verification import verify
from rpnkit.evaluate.progress import Progress, Status, Step
from rpnkit.evaluate.speed.latency import busy_notes
from rpnkit.evaluate.speed.stopwatch import NOT_WANTED, Stopwatch
from rpnkit.evaluate.speed.workload import choose_images
from rpnkit.files import StrPath, resolved, scratch_folder, write_files
from rpnkit.frameworks import Source
from rpnkit.plugins import BuildResult, build_engine
from rpnkit.plugins.build_job import TemporaryFolderError
from rpnkit.report.baseline import gate_verdict
from rpnkit.report.description import assumptions, export_summary
from rpnkit.report.schema import Comparison, ModelReport, Report
from rpnkit.report.text import accuracy_sentence, latency_sentence, plural, step_line
from rpnkit.report.writing import report_files
from rpnkit.runtime import load, read_spec
from rpnkit.runtime.formats.sidecar import is_built_from, is_engine, read_sidecar, sidecar_path
from rpnkit.workflows.deploy.engines import choose
from rpnkit.workflows.deploy.plan import ENGINE, FAILED, ONNX, DeployOptions, Plan, make_plan

_REFERENCE = "reference.npz"
_NO_ENGINE = "--require tensorrt was given, but no engine could be built and run."


def run_deployment(
    model: Source | StrPath,
    reference: Reference,
    folder: StrPath,
    options: DeployOptions,
    progress: Progress,
) -> Report:
    """Deploy a source or an ONNX file into `folder`, and return the report that is written there.

    An error leaves `folder` as it was. After a failed check the models go to `folder`/failed, and so do the
    reports if an earlier deployment is there.
    """
    plan = make_plan(model, reference, Path(folder), options)
    with scratch_folder() as scratch:
        # Computing the reference reads and checks all of the data, so it comes before the export.
        start, cases = perf_counter(), progress.track(reference.cases, "Computing the reference", reference.count)
        reference = save_reference(replace(reference, cases=cases), scratch / _REFERENCE)
        original = reference.source or "The reference is a saved one, so PyTorch was not loaded."
        images = choose_images(case.sample for case in reference.cases)
        stopwatch = Stopwatch(images, plan.options.timing, original if plan.options.time_pytorch else NOT_WANTED)
        plan = plan.fitted(reference, stopwatch.workload(plan.spec))
        if assumed := assumptions(plan.spec):
            progress.say(assumed)
        onnx = scratch / ONNX if isinstance(model, Source) else Path(model)
        job = _Job(plan, reference, stopwatch, onnx, scratch, progress)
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
        start = perf_counter()
        spec = self.plan.options.exporting.write(model, self.onnx, self.progress)
        self.plan = replace(self.plan, spec=spec)
        self.log("export", "done", export_summary(spec), start)

    def finish(self) -> Report:
        plan, machine = self.plan, self.plan.environment()
        onnx = self._try(self.onnx, ONNX)
        engines = [engine for lowering in plan.obstacles if (engine := self._engine(lowering, onnx))]
        kept = choose(engines) if plan.runs_engines else next(iter(engines), None)
        self.log(**self.stopwatch.pytorch_step().model_dump(exclude={"seconds"}))
        accuracy = self._score(kept if kept and kept.device else onnx)
        comparisons = self._compare([entry for entry in (onnx, kept) if entry and entry.latency])
        drops, accuracy_sentences = self._compare_accuracy(accuracy)
        failures = list(_failures([onnx] if kept else [onnx, *engines], accuracy, comparisons))
        if any(drop.status == "fell" for drop in drops):
            failures += accuracy_sentences
        if plan.options.require_tensorrt and not kept and not failures:
            failures = [_NO_ENGINE]
        gates = [
            accuracy.verdict if accuracy else "",
            *accuracy_sentences,
            gate_verdict(comparisons) * bool(comparisons),
        ]
        home = plan.folder / FAILED if failures else plan.folder
        files = self._files(home, kept)
        stale = [] if kept else self._stale_engine(home)
        placed = {str(source): str(target) for target, source in files.items()}
        report = Report(
            kind="deploy",
            passed=not failures,
            verdict=" ".join(failures) or _success(onnx, kept, gates),
            assumed=self.reference.spec.assumed,
            notes=self.notes + busy_notes(timing for entry in (onnx, *engines) for timing in entry.latency),
            steps=self.steps,
            models=[entry.model_copy(update={"file": placed.get(str(entry.file))}) for entry in (onnx, *engines)],
            pytorch=list(self.stopwatch.pytorch.values()),
            accuracy=accuracy,
            baseline=comparisons,
            baseline_accuracy=drops,
            environment=machine,
            command=list(plan.options.command),
        )
        # A failure does not overwrite an earlier deployment's reports.
        json, html = plan.reports(home if (plan.folder / ONNX).exists() else plan.folder)
        changed = {target: source for target, source in files.items() if resolved(target) != resolved(source)}
        contents: dict[Any, Any] = {**report_files(report, json, html), **changed}
        write_files(contents, stale)  # the last first, so a report never comes before its models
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
        except TemporaryFolderError:
            raise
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
        device = None if self.plan.gpu is None else f"cuda:{self.plan.gpu}"
        chosen = vars(replace(self.plan.options.engines, lowering=lowering))
        return build_engine(self.onnx, path, device=device, **chosen, **more)

    def _try(self, path: Path, name: str) -> ModelReport:
        """Verify a model, and time it if it passes."""
        start, options = perf_counter(), self.plan.options
        dump = options.dump and (options.dump / path.stem if is_engine(path) else options.dump)
        batches, threads = self.plan.verified_batch_sizes(path), options.timing.threads
        with load(path, self.plan.device(path), threads) as model:
            parity = verify(path, model, self.reference, batches, dump, threads, self.progress.track)
            entry = ModelReport.of(path, model.spec, model.lowering, model.device, name=name, parity=parity)
            self.log(f"verify {name}", "done" if parity.passed else "failed", _unconditional(parity), start)
            if not parity.passed:
                self.progress.say(parity.summary())
                self.log(f"time {name}", "not run", "Its results are wrong.")
                return entry
            start = perf_counter()
            with self.progress.working(f"Timing {name}"):
                (latency,) = self.stopwatch.time([(model, self.plan.batch_sizes(path))])
                measured = {"workload": self.stopwatch.workload(model.spec), "latency": latency}
                entry = entry.model_copy(update=measured | {"stages_ms": self.stopwatch.stages(path, model)})
        self.log(f"time {name}", "done", latency_sentence(entry, self.stopwatch.pytorch.values()), start)
        return entry

    def _score(self, entry: ModelReport) -> AccuracyReport | None:
        start, benchmark = perf_counter(), self.plan.options.benchmark
        if benchmark is None:
            if entry.spec.preprocess:
                self.log("accuracy", "not run", "It needs --annotations FILE.")
            return None
        accuracy = benchmark.evaluate(str(entry.file), self.reference.source, self.progress, entry.device)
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

    def _compare_accuracy(self, accuracy: AccuracyReport | None) -> tuple[list[Drop], list[str]]:
        """Each metric against the baseline's, and what the verdict says of that."""
        earlier = self.plan.baseline.accuracy if self.plan.baseline else None
        if earlier is None and (accuracy is None or self.plan.baseline is None):
            return [], []
        drops = list(find_drops(earlier, accuracy, accuracy.max_drop)) if earlier and accuracy else []
        if accuracy is None or not drops:
            reason = "this run has no --annotations" if accuracy is None else "that has none"
            self.log("baseline accuracy", "not run", sentence := f"AP was not compared with the baseline: {reason}.")
            return [], [sentence]
        sentence = drop_verdict(drops, "the baseline", accuracy.images, accuracy.max_drop)
        self.log("baseline accuracy", "failed" if any(drop.status == "fell" for drop in drops) else "done", sentence)
        return drops, [sentence]

    def _stale_engine(self, home: Path) -> list[Path]:
        """An earlier run's engine and its metadata, unless that shows that it was built from this very model."""
        engine = home / ENGINE
        if not engine.exists():
            return []
        if is_built_from(engine, self.onnx) or _came_with(engine, self.onnx):
            self.notes.append(f"{engine} is an earlier run's, from this same {ONNX}. This report does not cover it.")
            return []
        self.notes.append(f"The earlier {engine} was removed, since nothing shows that it was built from this {ONNX}.")
        return [engine, sidecar_path(engine)]

    def _files(self, home: Path, kept: ModelReport | None) -> dict[Path, Path]:
        """Each file to publish, and where it is now."""
        files, options = {home / ONNX: self.onnx}, self.plan.options
        if kept:
            files |= {home / ENGINE: Path(str(kept.file)), sidecar_path(home / ENGINE): sidecar_path(str(kept.file))}
        if home != self.plan.folder:
            self.notes.append(f"A check failed, so the models are in {home}. Any earlier deployment is unchanged.")
        if options.save_reference:
            files[options.save_reference] = self.scratch / _REFERENCE
        if options.save_onnx:
            files[options.save_onnx] = self.scratch / "lowered.onnx"
            self._build(None, kept.lowering if kept else options.engines.lowering, save_onnx=files[options.save_onnx])
        return files


def _came_with(engine: Path, onnx: Path) -> bool:
    """Metadata of format 1 records no hash. Such an engine stays if it fits the model beside it, and that stays."""
    try:
        sidecar = read_sidecar(engine)
    except InputError:
        return False
    beside = engine.with_name(ONNX)
    unchanged = beside.is_file() and sha256(beside) == sha256(onnx)
    return sidecar.onnx_sha256 is None and unchanged and sidecar.model == read_spec(onnx)


def _failures(
    models: Sequence[ModelReport], accuracy: AccuracyReport | None, comparisons: list[Comparison]
) -> Iterator[str]:
    yield from (f"{model.name}: {model.parity.verdict}" for model in models if model.parity and not model.parity.passed)
    if accuracy and not accuracy.passed:
        yield accuracy.verdict
    if not all(row.passed for row in comparisons):
        yield gate_verdict(comparisons)


def _success(onnx: ModelReport, kept: ModelReport | None, gates: Sequence[str]) -> str:
    assert onnx.parity is not None
    if kept is None:
        engine = "There is no engine; the steps say why."
    elif kept.parity:
        engine = f"{ENGINE}, the {kept.name}: {_unconditional(kept.parity)}"
    else:
        engine = f"{ENGINE} was built but never run, since there is no GPU."
    condition = assumption_clause(onnx.parity.assumed) if onnx.parity.assumed else ""
    return " ".join(filter(None, [f"{ONNX}: {_unconditional(onnx.parity)}", engine, *gates, condition]))


def _unconditional(parity: Parity) -> str:
    """The verdict without the assumed settings, which end the deployment's own."""
    return parity.verdict.removesuffix(assumption_clause(parity.assumed)).rstrip()
