"""The plugins' own PTX, launched through cuda-bindings as TensorRT would launch it, against the reference."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from scripts.gpu_checks.jobs import jobs
from support.gpu.emulator import Emulator
from support.gpu.launching import Gpu, through_ptx
from support.gpu.workload import Check, Options
from support.kernel_jobs import Job


def checks(options: Options) -> Iterator[Check]:
    for name, job in jobs(options):
        yield name, partial(_check, job, options)


def _check(job: Job, options: Options) -> None:
    with nullcontext(Emulator()) if options.dry_run else Gpu() as device:
        job.check(through_ptx(device, job.function, job.spec, *job.inputs))
