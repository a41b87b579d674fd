import json
import subprocess
import sys

import pytest

from support.cases import ROOT
from tests.conftest import HAS_GPU


def gpu_check(folder, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/gpu_check.py", *arguments], cwd=folder, capture_output=True, text=True
    )
    report = folder / "gpu_check.json"
    return done, json.loads(report.read_text()) if report.exists() else None


@pytest.mark.slow
def test_the_dry_run_walks_every_section_and_judges_no_speed(tmp_path):
    done, report = gpu_check(tmp_path, "--dry-run")
    assert done.returncode == 0, done.stdout + done.stderr
    sections = report["sections"]
    assert report["passed"] and report["dry_run"] and report["environment"]["gpu"] is None
    assert list(sections) == ["kernels", "ptx", "timings", "engines", "compiled"]
    assert all(rows and all(row["passed"] for row in rows) for rows in sections.values())
    assert [row["meets_target"] for row in sections["timings"][:3]] == [None] * 3

    compiled = {row["name"]: row for row in sections["compiled"]}
    assert sum(name.startswith("proposals") for name in compiled) == 7
    assert all(row["sectors_per_load"] <= 8 for row in compiled.values())  # what 32 consecutive keys take
    heavy = ("proposals: group_maxima", "proposals: gather_anchors", "proposals: mark_overlaps", "pooling: roi_align")
    assert all(compiled[name]["programs"] >= 132 for name in heavy)  # an H100's multiprocessors


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_missing_gpu_is_an_error_and_never_a_run_on_the_cpu(tmp_path):
    done, report = gpu_check(tmp_path)
    assert (done.returncode, report) == (2, None) and "no usable NVIDIA GPU" in done.stderr


@pytest.mark.slow
def test_a_section_that_dies_is_a_failure_in_the_report(tmp_path):
    (tmp_path / "heads.safetensors").write_text("not tensors")
    done, report = gpu_check(tmp_path, "--dry-run", "--only", "ptx", "--heads", "heads.safetensors")
    assert done.returncode == 1 and not report["passed"] and "status 1" in report["sections"]["ptx"][-1]["error"]


@pytest.mark.gpu
@pytest.mark.slow
def test_everything_passes_on_this_gpu(tmp_path):
    done, report = gpu_check(tmp_path)
    assert done.returncode == 0 and report["environment"]["gpu"], done.stdout + done.stderr
