"""A report's figures as lines for the terminal."""

from collections.abc import Iterable

from rpnkit.evaluate.accuracy.findings import AccuracyReport
from rpnkit.evaluate.speed.latency import Timing
from rpnkit.report.schema import Comparison, ModelReport, Report, Step
from rpnkit.runtime.formats.sidecar import format_shape

_MOST_NOISE = 0.25  # of both sides together, for a ratio to be shown


def figure(value: float) -> str:
    """Three significant digits, and no exponent on a large number."""
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def runs_on(model: ModelReport) -> str:
    backend = f"TensorRT ({model.lowering})" if model.lowering else "ONNX Runtime"
    return f"{backend} on {model.device}" if model.device else f"{backend}, never run"


def step_line(step: Step) -> str:
    took = "" if step.seconds is None else f" ({step.seconds:.1f} s)"
    return f"{step.status:<9}{step.name}{took}: {step.detail}"


def accuracy_sentence(accuracy: AccuracyReport) -> str:
    scores = [
        f"{task} {metric} {value:.4f}" + ("" if other is None else f" (the original's is {other:.4f})")
        for task, metric, value, other, _ in accuracy.rows()
        if metric in ("AP", "AR@1000")
    ]
    return " ".join([f"{', '.join(scores)}.", *accuracy.notes, accuracy.verdict]).rstrip()


def supported_speedup(timing: Timing, pytorch: Iterable[Timing]) -> float | None:
    """The ratio to PyTorch, unless the noise is large, or larger than the difference."""
    pytorch_timing = next((other for other in pytorch if other.device == timing.device), None)
    if pytorch_timing is None or not timing.speedup:
        return None
    noise, gap = timing.noise + pytorch_timing.noise, max(timing.speedup, 1 / timing.speedup) - 1
    return timing.speedup if noise <= min(_MOST_NOISE, gap) else None


def latency_sentence(model: ModelReport, pytorch: Iterable[Timing]) -> str:
    first = model.latency[0]
    took = f"{model.name} takes {figure(first.p50_ms)} ms at batch {first.batch} on {first.device}"
    if speedup := supported_speedup(first, pytorch):
        return f"{took}, {speedup:.1f}x PyTorch's speed."
    return f"{took}; the noise is too large for a ratio to PyTorch." if first.speedup else f"{took}."


def latency_lines(report: Report) -> list[str]:
    """A line for each model and batch size, with its parts; then PyTorch's, and the comparison with a baseline."""
    lines = []
    for model in report.models:
        if (work := model.workload) is None:
            continue
        name, shape = next(iter(work.shapes.items()))
        size = f"{format_shape(work.photo_size)} photos" if work.photo_size else f"{name} {format_shape(shape[1:])}"
        threads = f", {plural(work.threads, 'thread')}" if model.device == "cpu" else ""
        lines.append(f"{model.name}: {model.spec.precision}, {runs_on(model)}{threads}, {size}")
        for timing in model.latency:
            lines.append(_timing_line(timing, report.pytorch))
            if model.spec.kind != "postprocessor" or model.device != "cpu":
                lines.append(" " * 13 + _parts(timing.parts_ms))
        if model.stages_ms:
            lines.append(f"  profiled   {_parts(model.stages_ms)}")
    for timing in report.pytorch:
        lines += [f"PyTorch on {timing.device}", _timing_line(timing, ())]
    for row in report.baseline:
        lines.append(
            f"{row.model} at batch {row.batch}: p50 {figure(row.p50_ms)} ms, baseline {figure(row.baseline_ms)} ms, "
            f"limit {figure(row.limit_ms)} ms{_outcome(row)}"
        )
    return lines


def _outcome(row: Comparison) -> str:
    return "" if row.passed else ": TOO NOISY TO TELL" if row.too_noisy else ": SLOWER"


def _timing_line(timing: Timing, pytorch: Iterable[Timing]) -> str:
    line = (
        f"  batch {timing.batch:<5}p50 {figure(timing.p50_ms)} ms, p99 {figure(timing.p99_ms)} ms, "
        f"n={timing.runs}, noise {timing.noise:.0%} | {figure(timing.images_per_second)} images/s"
    )
    if speedup := supported_speedup(timing, pytorch):
        return f"{line} | {speedup:.1f}x vs PyTorch"
    return f"{line} | too noisy for a ratio vs PyTorch" if timing.speedup else line


def _parts(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {figure(time)} ms" for name, time in times.items())
