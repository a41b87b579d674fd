"""`eval`: a model's AP on annotated photos, beside its reference's."""

from collections.abc import Sequence
from dataclasses import replace

from rpnkit.evaluate.accuracy.evaluation import Benchmark, Scored, spec_of
from rpnkit.evaluate.accuracy.findings import AccuracyReport
from rpnkit.evaluate.parity.findings import assumption_clause
from rpnkit.evaluate.progress import Progress, Silent
from rpnkit.files import StrPath, check_outputs, write_file
from rpnkit.frameworks import Source
from rpnkit.frameworks.loading.class_names import describe_classes
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.workflows.sources import Overrides, SourceLike, SourceOptions, is_model_file, refuse_unused, require_file


def evaluate(
    model: StrPath,
    *,
    images: StrPath,
    annotations: StrPath,
    reference: SourceLike | None = None,
    max_drop: float | None = None,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    set: Overrides | None = None,
    class_names: StrPath | Sequence[str] | None = None,
    bit_depth: int | None = None,
    device: str | None = None,
    json: StrPath | None = None,
    progress: Progress | None = None,
) -> AccuracyReport:
    """Score an ONNX file or an engine. The keywords are the options of `rpnkit eval`.

    `reference` is a SOURCE, a live model or an earlier model's file. Where AP falls, the report's `passed` is false.
    """
    require_file(model)
    progress, opening = progress or Silent(), SourceOptions(weights, set, class_names, weights_key=weights_key)
    inputs = [*opening.files(model), *opening.files(reference), annotations]
    check_outputs([json], inputs)
    if reference is None:
        refuse_unused("without --reference", {"--max-drop": max_drop})
    recipe_of(spec := spec_of(model, class_names))
    benchmark = Benchmark.read(images, annotations, max_drop, bit_depth)
    check_outputs([json], benchmark.files)
    compared: Scored | None
    if reference is None or is_model_file(reference):
        replace(opening, class_names=None).refuse("without --reference SOURCE")
        compared = None if reference is None else str(reference)
        if class_names is not None:
            progress.say(describe_classes(spec))
    else:
        compared = opening.open(reference, spec.kind == "proposer", progress)
    report = benchmark.evaluate(model, compared, progress, device, class_names)
    if isinstance(compared, Source) and compared.spec.assumed and report.passed:
        report = report.model_copy(update={"verdict": f"{report.verdict} {assumption_clause(compared.spec.assumed)}"})
    if json is not None:
        write_file(json, report.model_dump_json(indent=2, exclude_none=True) + "\n")
    return report
