"""From an exported file to an engine and its metadata."""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rpnkit.errors import InputError, RequirementError
from rpnkit.files import StrPath, check_outputs, write_file, write_files
from rpnkit.plugins.profiles import Profile, make_profile
from rpnkit.plugins.timing_cache import default_path
from rpnkit.plugins.toolkit import Toolkit, find_toolkit
from rpnkit.runtime.formats.onnx_file import read_onnx, spec_from_metadata
from rpnkit.runtime.formats.sidecar import ENGINE_SUFFIXES, Sidecar, is_engine, sidecar_path
from rpnkit.runtime.preprocessing import Size
from rpnkit.spec import ModelSpec
from rpnkit.spec.record import Record

JOB, GRAPH, ENGINE = "job.json", "lowered.onnx", "engine.plan"  # in the folder that the builder's process runs in
UNPARSED = 3  # that process's exit status when TensorRT does not take the graph


class Job(Record):
    """What the builder's process is asked to do."""

    toolkit: Toolkit
    profile: Profile
    has_plugins: bool
    tf32: bool
    timing_cache: Path | None


@dataclass(frozen=True)
class BuildResult:
    lowering: str
    seconds: float
    profile: Profile
    toolkit: Toolkit | None = None  # None if only the lowered graph was asked for
    warnings: tuple[str, ...] = ()  # the builder's own

    @property
    def tensorrt_version(self) -> str | None:
        return self.toolkit.version if self.toolkit else None


def build_engine(
    onnx_path: StrPath,
    plan_path: StrPath | None,
    *,
    lowering: str | None = None,
    shapes: Sequence[str] = (),
    image_size: str | Size | None = None,
    max_batch: int | None = None,
    save_onnx: StrPath | None = None,
    timing_cache: StrPath | None = None,
) -> BuildResult:
    """Build `plan_path`, with its metadata beside it. A failure leaves both old files as they were.

    Args:
        lowering: by default, the first of fused, merge and plain that this machine and the spec allow.
        shapes, image_size, max_batch: the profile, as `rpnkit build` takes it.
        save_onnx: where to write the lowered graph. That needs no TensorRT, and `plan_path` may then be None.
        timing_cache: by default, a file for this TensorRT and GPU in the user's cache folder. TensorRT-RTX uses none.
    """
    import onnx_ir

    from rpnkit.plugins.lowerings import lower, refusal

    start = time.perf_counter()
    _check_paths(onnx_path, plan_path, save_onnx, timing_cache)
    model = read_onnx(onnx_path)
    spec = spec_from_metadata(model.metadata_props, onnx_path)
    profile = make_profile(spec, shapes, image_size, max_batch)
    if lowering and (reason := refusal(spec, lowering)):
        raise InputError(reason)
    toolkit, obstacle = None, None
    if plan_path is not None:
        try:
            toolkit = find_toolkit()
            lowering = _choose(toolkit, spec, lowering)
        except RequirementError as error:
            if save_onnx is None:
                raise
            obstacle = error
    lowering = lowering or "plain"  # the one that trtexec can build
    graph = onnx_ir.to_proto(lower(model, spec, lowering)).SerializeToString()
    if save_onnx is not None:
        write_file(save_onnx, graph)
    if obstacle:
        raise RequirementError(f"Wrote {save_onnx}, but no engine (leave out -o if you need none). {obstacle}")
    if plan_path is None or toolkit is None:
        return BuildResult(lowering, time.perf_counter() - start, profile)
    job = Job(
        toolkit=toolkit,
        profile=profile,
        has_plugins=lowering != "plain",
        tf32=spec.kind != "postprocessor",  # for the convolutions, as in PyTorch; a post-processor stays exact
        timing_cache=Path(timing_cache or default_path(toolkit)).absolute() if toolkit.times_kernels else None,
    )
    engine, warnings = _build_apart(job, graph, f"the {lowering} engine of {onnx_path}")
    if timing_cache and not toolkit.times_kernels:
        warnings += (f"{toolkit} times no kernels, so it neither read nor wrote {timing_cache}.",)
    _save(plan_path, engine, spec, lowering, job)
    return BuildResult(lowering, time.perf_counter() - start, profile, toolkit, warnings)


def _check_paths(onnx: StrPath, plan: StrPath | None, save_onnx: StrPath | None, cache: StrPath | None) -> None:
    if plan is None and save_onnx is None:
        raise InputError("There is nothing to write. Give -o MODEL.plan, --save-onnx FILE, or both.")
    if is_engine(onnx):
        raise InputError(f"{onnx} is an engine already. Give the ONNX file that `rpnkit export` wrote.")
    check_outputs([plan, plan and sidecar_path(plan), save_onnx, cache], [onnx])
    if plan is not None and not is_engine(plan):
        raise InputError(f"The engine's name {plan} must end in one of {', '.join(ENGINE_SUFFIXES)}.")


def _choose(toolkit: Toolkit, spec: ModelSpec, wanted: str | None) -> str:
    from rpnkit.plugins.lowerings import LOWERINGS, refusal

    reason = None
    for lowering in [wanted] if wanted else LOWERINGS:
        if not (reason := toolkit.refusal(lowering) or refusal(spec, lowering)):
            return lowering
    raise RequirementError(reason)


def _build_apart(job: Job, graph: bytes, subject: str) -> tuple[bytes, tuple[str, ...]]:
    """The engine and the builder's warnings. A builder can abort its process, so it gets one of its own."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "POLYGRAPHY_USE_TENSORRT_RTX": str(int(job.toolkit.package == "tensorrt_rtx")),
        "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
        "TRITON_INTERPRET": "0",  # the interpreter cannot compile the plugins
    }
    with tempfile.TemporaryDirectory(prefix="rpnkit-build-") as folder:
        Path(folder, JOB).write_text(job.model_dump_json(), encoding="utf-8")
        Path(folder, GRAPH).write_bytes(graph)
        done = subprocess.run(
            [sys.executable, "-m", "rpnkit.plugins.build_process"],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        log = [line.strip() for line in done.stdout.decode(errors="replace").splitlines() if line.strip()]
        if done.returncode:
            raise _failure(job, subject, done.returncode, log)
        # The builder only warns when a layer cannot take the profile's smallest or largest shapes.
        if problem := next((line for line in log if "not self-consistent" in line), None):
            raise InputError(
                f"{job.toolkit} found that {subject} would fail at one end of its shape range. "
                f"Narrow the range with --shape or --image-size. It said: {problem}"
            )
        return Path(folder, ENGINE).read_bytes(), tuple(line[4:] for line in log if line.startswith("[W] "))


def _failure(job: Job, subject: str, status: int, log: list[str]) -> RequirementError:
    ending = "could not build"
    remedy = "Try --lowering plain." if job.has_plugins else "Try a lower --max-batch, or one --image-size."
    if status < 0:
        cause = "perhaps out of memory" if -status == signal.SIGKILL else signal.strsignal(-status)
        ending = f"crashed (signal {-status}, {cause}) while building"
    elif status == UNPARSED and not job.has_plugins:
        remedy = "Replace this layer in the network and export it again, or try a newer TensorRT."
    errors = [line for line in log if line.startswith("[E] ")]
    # The parser leads up to its cause, and the builder starts with it.
    shown = (errors[-1:] if status == UNPARSED else errors[:3]) or log[-1:]
    return RequirementError(
        f"{job.toolkit} {ending} {subject}. {remedy}" + "".join(f"\n  {line[:600]}" for line in shown)
    )


def _save(plan: StrPath, engine: bytes, spec: ModelSpec, lowering: str, job: Job) -> None:
    sidecar = Sidecar(
        model=spec,
        lowering=lowering,
        size=len(engine),
        sha256=hashlib.sha256(engine).hexdigest(),
        toolkit=job.toolkit.package,
        tensorrt_version=job.toolkit.version,
        gpu=job.toolkit.gpu.name if job.toolkit.gpu else None,
        profile=job.profile,
    )
    write_files({sidecar_path(plan): sidecar.model_dump_json(indent=1) + "\n", plan: engine})
