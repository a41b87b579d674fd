"""The four ways to run a kernel: its source or its PTX, on the CPU or on a GPU."""

import pytest

from support.gpu.emulator import Emulator
from support.gpu.launching import Gpu, through_ptx
from tests.kernels.worker import compiling, interpreting


def interpreted(job):
    return interpreting(_through_pytorch, job, "cpu")


def emulated(job):
    return compiling(_emulate, job)


def cuda(job):
    return _through_pytorch(job, "cuda")


def cuda_ptx(job):
    with Gpu() as gpu:
        return through_ptx(gpu, job.function, job.spec, *job.inputs)


def backends(*quick, without=()):
    """Runs a test on each backend. Of those on the CPU, only the `quick` ones are not marked slow."""
    on_cpu = [pytest.param(run, marks=[] if run in quick else pytest.mark.slow) for run in (interpreted, emulated)]
    on_gpu = [pytest.param(run, marks=pytest.mark.gpu) for run in (cuda, cuda_ptx)]
    return pytest.mark.parametrize("run", [param for param in on_cpu + on_gpu if param.values[0] not in without])


def _through_pytorch(job, device):
    return job.function(job.spec, *job.inputs_on(device))


def _emulate(job):
    return through_ptx(Emulator(), job.function, job.spec, *job.inputs)
