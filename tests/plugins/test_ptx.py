import re

import numpy as np
import pytest

from rpnkit.errors import RequirementError
from rpnkit.kernels.launch import flatten
from rpnkit.plugins.ptx import compile_ptx, keep_parameters
from support.gpu.compiled import assemble, base_chains, launches
from support.gpu.emulator import Emulator
from support.gpu.launching import launch_plugin, size_of, upload
from tests.kernels.worker import compiling, interpreting

slow = pytest.mark.slow
ENTRY = ".entry k(\n.param .u64 k_param_0,\n.param .u32 k_param_1,\n.param .u64 k_param_2\n)\n{ld [k_param_%d];}"
CHAINS = [name if name == "proposals" else pytest.param(name, marks=slow) for name in base_chains()]


def test_tritons_scratch_parameters_are_cut():
    assert "k_param_2" not in (text := keep_parameters(ENTRY % 1, "k", 2)) and ".param .u32 k_param_1\n)" in text


@pytest.mark.parametrize(("used", "count", "fault"), [(2, 2, "uses scratch memory"), (0, 4, "does not have its 4")])
def test_a_kernel_that_tensorrt_could_not_call_is_refused(used, count, fault):
    with pytest.raises(RequirementError, match=fault):
        keep_parameters(ENTRY % used, "k", count)


def compile_chain(name, capability, version, heads="float32"):
    chain = [
        compile_ptx(launch, types, geometry.scalars, capability, version)
        for launch, types, _, geometry in launches(base_chains()[name], heads=heads)
    ]
    return [(ptx, assemble(ptx, capability)) for ptx in chain]


def test_compiling_under_the_interpreter_says_what_to_unset():
    with pytest.raises(RequirementError, match="TRITON_INTERPRET"):
        interpreting(compile_chain, "merge", 90, 80)


@pytest.mark.parametrize("heads", ["float32", pytest.param("float16", marks=slow)])
@pytest.mark.parametrize("name", CHAINS)
def test_every_plugin_assembles_with_no_spill_and_nothing_that_a_driver_could_fuse(name, heads):
    for ptx, resources in compiling(compile_chain, name, 90, 80, heads):
        assert resources["spilled_bytes"] == 0 and resources["registers"] * ptx.threads <= 65536, ptx.name
        assert ".version 8.0\n" in ptx.text
        assert not re.search(r"\b(add|sub|mul|mad)(\.ftz)?\.f(32|64)", ptx.text), ptx.name  # only .rn is never fused


@slow
@pytest.mark.parametrize(("capability", "version"), [(75, 78), (87, 82), (120, 87)], ids=["T4", "Orin", "RTX-50"])
@pytest.mark.parametrize("name", ["proposals", "pooling", "detections"])
def test_the_plugins_assemble_for_other_gpus_at_their_drivers_ptx_version(name, capability, version):
    for ptx, resources in compiling(compile_chain, name, capability, version):
        assert f".version {version / 10}\n" in ptx.text and resources["registers"] > 0


def test_a_driver_too_old_for_the_gpus_ptx_is_named():
    with pytest.raises(RequirementError, match=r"PTX 7\.8.*Update the driver"):
        compiling(compile_chain, "merge", 90, 78)


def launch_each_on_made_up_inputs(name):
    random = np.random.default_rng(0)
    fillings = (
        lambda shape, dtype: np.zeros(shape, dtype),
        lambda shape, dtype: random.uniform(-3, 300, shape).astype(dtype),
        lambda shape, dtype: random.integers(0, 256, size_of(shape, dtype), np.uint8).view(dtype),
    )
    for launch, types, shapes, (grid, scalars, outputs) in launches(base_chains(top_k=200)[name], (32, 64), rows=20):
        ptx = compile_ptx(launch, types, scalars, Emulator.compute_capability, Emulator.ptx_version)
        for fill in fillings:
            device = Emulator(exclusive_writes=False)
            inputs = [upload(device, fill(shapes[name], types[name])) for name in launch.input_names]
            sizes = map(size_of, outputs, launch.output_types.values())
            launch_plugin(device, ptx, grid, inputs, flatten(scalars), [device.allocate(size) for size in sizes])


@slow
@pytest.mark.parametrize("name", base_chains())
def test_a_plugin_ends_and_stays_in_bounds_when_the_builder_times_it_on_made_up_inputs(name):
    compiling(launch_each_on_made_up_inputs, name)
