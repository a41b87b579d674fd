"""The kernels through PyTorch, against the reference."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from scripts.gpu_checks.jobs import jobs
from support.gpu.workload import Check, Options, capture, needs_torch_on_cuda
from support.kernel_jobs import Job

_REPEATS = 50


def checks(options: Options) -> Iterator[Check]:
    needs_torch_on_cuda(options)
    for name, job in jobs(options):
        yield name, partial(_check, job, options)


def _check(job: Job, options: Options) -> dict[str, Any]:
    """A race would show as a replay that differs. Capturing fails if the host waits for the GPU."""
    call = partial(job.function, job.spec, *job.inputs_on(options.device))
    job.check(first := call())
    replay, outputs = capture(call, options)
    repeats = 1 if options.dry_run else _REPEATS
    for _ in range(repeats):
        for output in tree_leaves(outputs):
            output.fill_(-1)
        replay()
        assert all(map(torch.equal, tree_leaves(outputs), tree_leaves(first))), "a replay gave another result"
    return {"identical_replays": repeats}
