"""From an exported file to an engine and its metadata."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rpnkit.errors import InputError, RequirementError
from rpnkit.files import StrPath, check_outputs, write_file, write_files
from rpnkit.plugins.build_job import Job, run_job
from rpnkit.plugins.profiles import Profile, make_profile
from rpnkit.plugins.timing_cache import default_path
from rpnkit.plugins.toolkit import Toolkit, find_toolkit
from rpnkit.runtime.formats.onnx_file import read_onnx, spec_from_metadata
from rpnkit.runtime.formats.sidecar import ENGINE_SUFFIXES, Sidecar, is_engine, sidecar_path
from rpnkit.runtime.model import gpu_index
from rpnkit.runtime.preprocessing import Size
from rpnkit.spec import ModelSpec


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
    device: str | None = None,
) -> BuildResult:
    """Build `plan_path`, with its metadata beside it. A failure leaves both old files as they were.

    Args:
        lowering: by default, the first of fused, merge and plain that this machine and the spec allow.
        shapes, image_size, max_batch: the profile, as `rpnkit build` takes it.
        save_onnx: where to write the lowered graph. That needs no TensorRT, and `plan_path` may then be None.
        timing_cache: by default, a file for this TensorRT and GPU in the user's cache folder. TensorRT-RTX uses none.
        device: "cuda" or "cuda:N", the GPU to build on and for. By default the first, if there is one.
    """
    import onnx_ir

    from rpnkit.plugins.lowerings import lower, refusal
    from rpnkit.plugins.photo_size import fix_photo_size

    start = time.perf_counter()
    _check_paths(onnx_path, plan_path, save_onnx, timing_cache)
    gpu = _gpu_to_build_on(onnx_path, device)
    model = read_onnx(onnx_path)
    onnx_sha256 = hashlib.sha256(Path(onnx_path).read_bytes()).hexdigest()  # now, since a build can take minutes
    spec = spec_from_metadata(model.metadata_props, onnx_path)
    profile = make_profile(spec, shapes, image_size, max_batch)
    if lowering and (reason := refusal(spec, lowering)):
        raise InputError(reason)
    toolkit, obstacle = None, None
    if plan_path is not None:
        try:
            toolkit = find_toolkit(gpu)
            lowering = _choose(toolkit, spec, lowering)
        except RequirementError as error:
            if save_onnx is None:
                raise
            obstacle = error
    lowering = lowering or "plain"  # the one that trtexec can build
    if spec.end_to_end:
        _, height, width, _ = profile["photos"].max
        fix_photo_size(model, (height, width))
    graph = onnx_ir.to_proto(lower(model, spec, lowering)).SerializeToString()
    if save_onnx is not None:
        write_file(save_onnx, graph)
    if obstacle:
        raise RequirementError(f"Wrote {save_onnx}, but no engine (leave out -o if you need none). {obstacle}")
    if plan_path is None or toolkit is None:
        return BuildResult(lowering, time.perf_counter() - start, profile)
    job = Job(
        toolkit=toolkit,
        gpu_index=gpu or 0,
        profile=profile,
        has_plugins=lowering != "plain",
        tf32=bool(spec.steps_of("network")),  # for the convolutions, as in PyTorch; a post-processor stays exact
        timing_cache=Path(timing_cache or default_path(toolkit)).absolute() if toolkit.times_kernels else None,
    )
    engine, warnings = run_job(job, graph, f"the {lowering} engine of {onnx_path}")
    if timing_cache and not toolkit.times_kernels:
        warnings += (f"{toolkit} times no kernels, so it neither read nor wrote {timing_cache}.",)
    _save(plan_path, engine, spec, onnx_sha256, lowering, job)
    return BuildResult(lowering, time.perf_counter() - start, profile, toolkit, warnings)


def _check_paths(onnx: StrPath, plan: StrPath | None, save_onnx: StrPath | None, cache: StrPath | None) -> None:
    if plan is None and save_onnx is None:
        raise InputError("There is nothing to write. Give -o MODEL.plan, --save-onnx FILE, or both.")
    if is_engine(onnx):
        raise InputError(f"{onnx} is an engine already. Give the ONNX file that `rpnkit export` wrote.")
    check_outputs([plan, plan and sidecar_path(plan), save_onnx, cache], [onnx])
    if plan is not None and not is_engine(plan):
        raise InputError(f"The engine's name {plan} must end in one of {', '.join(ENGINE_SUFFIXES)}.")


def _gpu_to_build_on(onnx: StrPath, device: str | None) -> int | None:
    gpu = gpu_index(onnx, device)
    if device is not None and gpu is None:
        raise InputError(f"An engine is built for a GPU, not for {device}. Give --device cuda:N, or leave it out.")
    return gpu


def _choose(toolkit: Toolkit, spec: ModelSpec, wanted: str | None) -> str:
    from rpnkit.plugins.lowerings import LOWERINGS, refusal

    reason = None
    for lowering in [wanted] if wanted else LOWERINGS:
        if not (reason := toolkit.refusal(lowering) or refusal(spec, lowering)):
            return lowering
    raise RequirementError(reason)


def _save(plan: StrPath, engine: bytes, spec: ModelSpec, onnx_sha256: str, lowering: str, job: Job) -> None:
    sidecar = Sidecar(
        model=spec,
        onnx_sha256=onnx_sha256,
        lowering=lowering,
        size=len(engine),
        sha256=hashlib.sha256(engine).hexdigest(),
        toolkit=job.toolkit.package,
        tensorrt_version=job.toolkit.version,
        gpu=job.toolkit.gpu.name if job.toolkit.gpu else None,
        profile=job.profile,
    )
    write_files({sidecar_path(plan): sidecar.model_dump_json(indent=1) + "\n", plan: engine})
