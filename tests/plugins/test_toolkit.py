import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from rpnkit.errors import RequirementError
from rpnkit.plugins import toolkit
from rpnkit.plugins.lowerings import LOWERINGS
from rpnkit.plugins.toolkit import Toolkit, find_toolkit
from rpnkit.runtime.backends.cuda import Gpu

GPU = Gpu("L4", 89, 12040)


@pytest.mark.parametrize(
    ("found", "allowed", "reason"),
    [
        (Toolkit("tensorrt", "11.1.0.2", GPU), ["fused", "merge", "plain"], None),
        (Toolkit("tensorrt", "10.13.2.6", GPU), ["fused", "merge", "plain"], None),
        (Toolkit("tensorrt", "11.4.0", GPU, 12), ["fused", "merge", "plain"], None),
        (Toolkit("tensorrt", "11.4.0", GPU, 13), [], "tensorrt-cu12"),
        (Toolkit("tensorrt_rtx", "1.7.1", GPU, 13), [], "tensorrt-rtx-cu12"),
        (Toolkit("tensorrt", "10.3.0", GPU), ["plain"], "10.9 or later"),
        (Toolkit("tensorrt", "10.9.0", Gpu("Xavier", 72, 11040)), ["plain"], "CUDA 11.8"),
        (Toolkit("tensorrt", "8.6.1.post1", GPU), [], "too old"),
        (Toolkit("tensorrt", "10.9.0", None), [], "only on a GPU"),
        (Toolkit("tensorrt_rtx", "1.7.1.116", None, 13), ["plain"], "no plugins"),
    ],
)
def test_each_tensorrt_says_what_it_cannot_build(found, allowed, reason):
    assert [lowering for lowering in LOWERINGS if not found.refusal(lowering)] == allowed
    assert reason is None or reason in found.refusal("fused")


@pytest.mark.parametrize(("cuda", "ptx"), [(11080, 78), (12020, 82), (12060, 85), (12080, 87), (13010, 90)])
def test_the_ptx_is_no_newer_than_the_driver(cuda, ptx):
    assert Toolkit("tensorrt", "10.9.0", Gpu("L4", 89, cuda)).ptx_version == ptx


@pytest.mark.parametrize(("gpu", "package"), [(GPU, "tensorrt"), (None, "tensorrt_rtx")])
def test_with_both_installed_the_one_that_can_build_is_taken(monkeypatch, gpu, package):
    def find_gpu(index):
        if gpu is None:
            raise RequirementError("no GPU")
        return gpu

    for name in ("tensorrt", "tensorrt_rtx", "polygraphy", "cuda"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__="10.9.0", __spec__=ModuleSpec(name, None)))
    monkeypatch.setattr(toolkit, "find_gpu", find_gpu)
    found = find_toolkit()
    assert (found.package, found.version, found.gpu) == (package, "10.9.0", gpu)
    if gpu is None:
        with pytest.raises(RequirementError, match="no GPU"):
            find_toolkit(1)
