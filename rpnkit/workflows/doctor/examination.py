"""Looking at the GPU and its driver, and then running each probe."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime.backends.cuda import find_gpu
from rpnkit.runtime.model import gpu_index
from rpnkit.workflows.doctor.probes import FINDING, PROBES, Finding
from rpnkit.workflows.doctor.sample import MODEL

_PROBE_SECONDS = 600  # a build takes well under this; a kernel that hangs never ends


def examine(device: str | None = None) -> Iterator[Finding]:
    """Each finding, as soon as it is known. `device` is "cuda:N", which must exist, or None for the first GPU."""
    index = gpu_index(MODEL, device or "cuda")
    if index is None:
        raise InputError("The CPU is always checked. Give --device cuda:N to choose a GPU, or leave it out.")
    try:
        gpu = find_gpu(index)
    except RequirementError as error:
        if device is not None:
            raise
        index = None
        yield Finding(subject="GPU", status="absent", detail=str(error))
        yield Finding(subject="Driver", status="absent", detail="None answered.")
    else:
        yield Finding(subject="GPU", status="ok", detail=f"cuda:{index} is {gpu.name}, sm_{gpu.compute_capability}.")
        yield Finding(subject="Driver", status="ok", detail=f"It runs CUDA up to {gpu.cuda_release}.")
    for subject in PROBES:
        yield _probe_apart(subject, index)


def is_healthy(findings: list[Finding]) -> bool:
    """Whether something ran the sample, and nothing that is installed is broken."""
    return any(found.ran_sample for found in findings) and all(found.status != "failed" for found in findings)


def _probe_apart(subject: str, gpu: int | None) -> Finding:
    command = [sys.executable, "-m", "rpnkit.workflows.doctor.probes", subject, *([] if gpu is None else [str(gpu)])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    with TemporaryDirectory(prefix="rpnkit-doctor-") as folder:
        try:
            done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            return Finding(subject=subject, status="failed", detail=f"It did not end within {_PROBE_SECONDS} s.")
        log = [line.strip() for line in done.stderr.decode(errors="replace").splitlines() if line.strip()]
        if done.returncode:
            detail = f"Its process ended with status {done.returncode}. Install the package again."
            finding = Finding(subject=subject, status="failed", detail=detail)
        else:
            finding = Finding.model_validate_json(Path(folder, FINDING).read_bytes())
    if finding.status != "failed":
        return finding
    # ONNX Runtime and TensorRT only log why they fail.
    return finding.replace(detail="\n".join([finding.detail, *(line[:600] for line in log[-3:])]))
