"""One probe for each way to run a model. Each gets a process of its own, since a broken GPU library can abort it.

A probe takes the GPU's index, or None if there is none, and returns what it found. It raises `Absent` if this machine
is not set up for it, and any other error if it is and does not work.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np

from rpnkit.errors import RequirementError, RpnkitError
from rpnkit.plugins import build_engine
from rpnkit.plugins.lowerings import LOWERINGS
from rpnkit.plugins.toolkit import find_toolkit
from rpnkit.runtime import load, read_spec
from rpnkit.runtime.backends import requirements
from rpnkit.runtime.backends.cuda import find_gpu
from rpnkit.runtime.backends.onnx_runner import check_available
from rpnkit.runtime.formats.sidecar import format_shape
from rpnkit.spec.record import Record
from rpnkit.workflows.doctor.sample import MODEL, check_answer, sample_inputs

FINDING = "finding.json"  # in the folder that the probe's process runs in
_NO_GPU = "It needs a GPU."
_CONVOLUTION = """
    <ir_version: 8, opset_import: ["" : 18]>
    convolution (float[1, 8, 9, 9] image, float[8, 8, 3, 3] weights) => (float[1, 8, 7, 7] sums)
    { sums = Conv(image, weights) }
"""


class Finding(Record):
    subject: str
    status: Literal["ok", "absent", "failed"]
    detail: str  # what was found, or what is wrong and how to mend it
    ran_sample: bool = False


class Absent(Exception):
    """Why this machine is not set up for a probe, and how it could be."""


Result = tuple[str, bool]  # the detail, and whether the sample ran


def probe_providers(gpu: int | None) -> Result:
    if not find_spec("onnxruntime"):
        extra = "cpu" if gpu is None else _extra("gpu", gpu)
        raise Absent(f"It is not installed. In rpnkit's folder, run: pip install '.[{extra}]'")
    onnxruntime = check_available(None)
    if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
        raise RequirementError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
            "In rpnkit's folder, run: pip uninstall onnxruntime onnxruntime-gpu && pip install '.[gpu]'"
        )
    return f"{onnxruntime.__version__}, with {', '.join(onnxruntime.get_available_providers())}.", False


def probe_cpu(gpu: int | None) -> Result:
    if not find_spec("onnxruntime"):
        raise Absent("It needs ONNX Runtime.")
    return _run_sample(MODEL, "cpu", calls=1)


def probe_cuda(gpu: int | None) -> Result:
    if gpu is None:
        raise Absent(_NO_GPU)
    if not find_spec("onnxruntime") or "CUDAExecutionProvider" not in check_available(None).get_available_providers():
        raise Absent(f"In rpnkit's folder, run: pip uninstall onnxruntime && pip install '.[{_extra('gpu', gpu)}]'")
    result = _run_sample(MODEL, f"cuda:{gpu}", calls=1)
    _check_cudnn(gpu)
    return result


def probe_tensorrt(gpu: int | None) -> Result:
    if not any(map(find_spec, requirements.EXTRAS)):
        extra = "rtx" if gpu is None else _extra("tensorrt", gpu)
        raise Absent(f"It is not installed. In rpnkit's folder, run: pip install '.[{extra}]'")
    toolkit = find_toolkit(gpu)
    if reason := toolkit.refusal("plain"):
        raise Absent(reason) if gpu is None else RequirementError(reason)
    return f"{toolkit}, for CUDA {toolkit.cuda_major}." if toolkit.cuda_major else f"{toolkit}.", False


def probe_lowering(lowering: str, gpu: int | None) -> Result:
    try:
        reason = find_toolkit(gpu).refusal(lowering)
    except RequirementError as error:
        raise Absent("It needs TensorRT.") from error
    if reason:
        raise Absent(reason)
    plan, device = Path(f"{lowering}.plan"), None if gpu is None else f"cuda:{gpu}"
    shapes = [f"{name}:{format_shape(array.shape)}" for name, array in sample_inputs().items()]
    build_engine(MODEL, plan, lowering=lowering, shapes=shapes, device=device)
    if device is None:
        return "It builds. There is no GPU to run it on.", False
    return _run_sample(plan, device, calls=3)  # the later calls replay a CUDA graph


def probe_kernels(gpu: int | None) -> Result:
    if gpu is None:
        raise Absent(_NO_GPU)
    if not find_spec("torch") or not find_spec("triton"):
        raise Absent("It needs PyTorch and Triton. In rpnkit's folder, run: pip install '.[export]'")
    import torch

    from rpnkit import kernels

    if not torch.version.cuda:
        raise Absent(f"It needs a CUDA build of PyTorch, and {torch.__version__} is for the CPU.")
    requirements.check_torch(torch, gpu)
    spec, inputs = read_spec(MODEL), sample_inputs()
    *heads, sizes = (torch.from_numpy(inputs[name]).to(f"cuda:{gpu}") for name in spec.input_names)
    levels = spec.proposals.levels
    found = kernels.propose(spec.proposals, heads[:levels], heads[levels:], sizes)
    outputs = {name: tensor.cpu().numpy() for name, tensor in zip(spec.output_names, found, strict=True)}
    return check_answer(outputs), True


PROBES: dict[str, Callable[[int | None], Result]] = {
    "ONNX Runtime": probe_providers,
    "CPU provider": probe_cpu,
    "CUDA provider": probe_cuda,
    "TensorRT": probe_tensorrt,
    **{f"{lowering} lowering": partial(probe_lowering, lowering) for lowering in LOWERINGS},
    "accelerate on CUDA": probe_kernels,
}


def run_probe(subject: str, gpu: int | None) -> Finding:
    try:
        detail, ran_sample = PROBES[subject](gpu)
    except Absent as reason:
        return Finding(subject=subject, status="absent", detail=str(reason))
    except RpnkitError as error:
        return Finding(subject=subject, status="failed", detail=str(error))
    except Exception as error:  # a broken installation can raise anything
        return Finding(subject=subject, status="failed", detail=f"{type(error).__name__}: {error}")
    return Finding(subject=subject, status="ok", detail=detail, ran_sample=ran_sample)


def _run_sample(path: Path, device: str, calls: int) -> Result:
    with load(path, device) as model:
        details = [check_answer(model.infer(sample_inputs())) for _ in range(calls)]
    return details[-1], True


def _check_cudnn(gpu: int) -> None:
    """The sample has no convolution, and the CUDA provider may start without the library that runs one."""
    import onnx.parser

    model = onnx.parser.parse_model(_CONVOLUTION).SerializeToString()
    feeds = {"image": np.ones((1, 8, 9, 9), np.float32), "weights": np.ones((8, 8, 3, 3), np.float32)}
    try:
        session = check_available(gpu).InferenceSession(
            model, providers=[("CUDAExecutionProvider", {"device_id": gpu})]
        )
        session.disable_fallback()
        np.testing.assert_allclose(session.run(None, feeds)[0], 8 * 3 * 3, rtol=1e-3)
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        raise RequirementError(
            f"It runs the sample, but no convolution, so cuDNN is missing or broken. In rpnkit's folder, run: "
            f"pip install '.[{_extra('gpu', gpu)}]'. It said: {error}"
        ) from error


def _extra(name: str, gpu: int) -> str:
    return requirements.fitting_extra(name, find_gpu(gpu))


def _is_installed(distribution: str) -> bool:
    return any(distributions(name=distribution))


if __name__ == "__main__":
    subject, *index = sys.argv[1:]
    Path(FINDING).write_text(run_probe(subject, int(index[0]) if index else None).model_dump_json(), encoding="utf-8")
