import sysconfig
from types import SimpleNamespace

import pytest
import torch
import triton.runtime

from rpnkit.errors import RequirementError
from rpnkit.kernels import eager
from rpnkit.kernels.merge import merge_launch


def test_triton_without_a_compiler_or_headers_names_both(tmp_path, monkeypatch):
    def build():
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=build)))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: str(tmp_path))
    with pytest.raises(RequirementError, match=r"There is no gcc or clang.*There is no Python\.h in .*-dev"):
        eager._compiled(merge_launch(1, 8, 8), (torch.int32,) * 3, (0,), torch.device("cuda"))
