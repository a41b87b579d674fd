import os
import shutil
import sys
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report to its maker
HAS_GPU = shutil.which("nvidia-smi") is not None and os.system("nvidia-smi -L > /dev/null 2>&1") == 0
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def bodies_are_traced_once():
    """One operator that needs the exporter's second trace would make every first export several times slower."""
    if tracing := sys.modules.get("rpnkit.export.tracing"):
        refusal = AssertionError("A stage's body needs a second trace: see export/single_trace.py.")
        trace_bodies = tracing._trace_bodies

        def in_one_trace(jobs):
            with patch("torch.export.ExportedProgram.run_decompositions", side_effect=refusal):
                return trace_bodies(jobs)

        tracing._trace_bodies = in_one_trace


@pytest.fixture
def cpu_bodies_only():
    from support.models import without_gpu_bodies

    with without_gpu_bodies():
        yield


def pytest_runtest_setup(item):
    if not HAS_GPU and (item.get_closest_marker("gpu") or item.get_closest_marker("tensorrt")):
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("tensorrt"):
        pytest.importorskip("tensorrt")
