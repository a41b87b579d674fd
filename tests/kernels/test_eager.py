import subprocess
import sys

import pytest
import torch

from rpnkit import kernels
from rpnkit.errors import InputError, RequirementError
from support.cases import hard_case, small_spec
from support.kernel_jobs import Job, pooling, selecting
from tests.kernels.backends import interpreted
from tests.kernels.worker import compiling


def test_cpu_tensors_are_refused_unless_triton_interprets():
    case = hard_case(small_spec(), "tiny")
    with pytest.raises(RequirementError, match=r"need CUDA tensors.*TRITON_INTERPRET=1"):
        compiling(kernels.propose, case.spec, *case.inputs)


def test_heads_as_models_leave_them_give_the_references_boxes_and_are_not_changed():
    case = hard_case(small_spec(), "plain", batch=1)
    objectness = [t.contiguous(memory_format=torch.channels_last) for t in case.objectness]
    deltas = [case.deltas[0].half(), *case.deltas[1:]]
    before = [t.clone() for t in (*objectness, *deltas)]
    inputs = (objectness, [t.requires_grad_() for t in deltas], case.image_sizes.long())
    result = interpreted(job := Job("propose", case.spec, inputs))
    with torch.no_grad():
        job.check(result)
    assert all(map(torch.equal, before, (*objectness, *deltas)))


def test_inputs_that_do_not_fit_are_named():
    case, pool, select = hard_case(small_spec(), "tiny"), pooling("torchvision", 7, [2]), selecting([9], num_classes=3)
    with pytest.raises(InputError, match="objectness_0 has shape"):
        kernels.propose(case.spec, case.deltas, case.deltas, case.image_sizes)
    with pytest.raises(InputError, match="deltas_0 is on meta"):
        kernels.propose(case.spec, case.objectness, [t.to("meta") for t in case.deltas], case.image_sizes)
    with pytest.raises(InputError, match="4 levels, but there are 3"):
        kernels.multi_level_roi_align(pool.spec, pool.inputs[0][:3], *pool.inputs[1:])
    with pytest.raises(InputError, match="features_0 has shape"):
        kernels.multi_level_roi_align(pool.spec, [t[:, :, :0] for t in pool.inputs[0]], *pool.inputs[1:])
    with pytest.raises(InputError, match=r"class_logits has shape \[1, 60, 4\], but must be \[1, 60, 6\]"):
        kernels.select_detections(select.spec.replace(num_classes=5), *select.inputs)


def test_the_plugins_need_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; import rpnkit.plugins.nodes, rpnkit.plugins.ptx"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_the_kernels_follow_the_current_stream_and_never_make_the_host_wait():
    case = hard_case(small_spec(), "plain")
    job = Job("propose", case.spec, case.inputs)
    objectness, deltas, sizes = job.inputs_on("cuda")
    kernels.propose(case.spec, objectness, deltas, sizes)
    late = [torch.zeros_like(t) for t in objectness]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # another stream would run ahead, and read the zeros
        torch._foreach_copy_(late, objectness)
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = kernels.propose(case.spec, late, deltas, sizes)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        job.check(outputs)
