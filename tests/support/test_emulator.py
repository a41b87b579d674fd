"""The emulator vouches for the kernels, so it must see each fault that it claims to."""

import numpy as np
import pytest

from rpnkit.plugins.ptx import Ptx
from support.gpu.emulator import Emulator, KernelFault
from support.gpu.launching import download, launch_plugin

THREADS = 64
STORE = "st.global.b32 [%rd2], %r1;"
LOAD_OPPOSITE = "xor.b32 %r2, %r1, 63; mad.wide.u32 %rd3, %r2, 4, %rd1; ld.global.b32 %r3, [%rd3];"


def run(body, programs=1):
    """%r1 is the thread, and %rd2 the address of its word in the output."""
    text = f""".entry k(.param .u64 k_param_0) .reqntid {THREADS} {{
        ld.param.b64 %rd1, [k_param_0]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 4, %rd1; {body} ret;
    $L__func_end0: }}"""
    output = (device := Emulator()).allocate(4 * THREADS)
    launch_plugin(device, Ptx("k", text, THREADS, 0), (programs, 1, 1), [], [], [output])
    return download(device, output, [THREADS], np.int32)


def test_threads_may_exchange_values_across_a_barrier():
    reverse = f"{STORE} bar.sync 0; {LOAD_OPPOSITE} bar.sync 0; st.global.b32 [%rd2], %r3;"
    assert run(reverse).tolist() == list(reversed(range(THREADS)))


def test_what_no_thread_wrote_comes_back_as_minus_one():
    assert run(f"setp.lt.u32 %p1, %r1, 2; @%p1 {STORE}")[:4].tolist() == [0, 1, -1, -1]


@pytest.mark.parametrize(
    ("body", "programs", "fault"),
    [
        ("st.global.b32 [%rd2+4], %r1;", 1, "out of bounds"),
        (LOAD_OPPOSITE, 1, "never written"),
        (f"{STORE} {LOAD_OPPOSITE}", 1, "read after write"),
        (f"{STORE} bar.sync 0; {LOAD_OPPOSITE} {STORE}", 1, "write after read"),
        (f"{STORE} bar.sync 0; {LOAD_OPPOSITE}", 2, "read after write"),
        ("st.global.b32 [%rd1], %r1;", 1, "write beside write"),
        ("setp.lt.u32 %p1, %r1, 32; @%p1 bra $L__end; bar.sync 0; $L__end:", 1, "reach a barrier"),
        ("st.shared.b32 [global_smem], %r1;", 1, "out of shared memory"),
    ],
)
def test_each_kind_of_fault_is_named(body, programs, fault):
    with pytest.raises(KernelFault, match=fault):
        run(body, programs)
