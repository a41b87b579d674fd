import json
import os
import subprocess
import sys

import pytest

from support.cases import ROOT
from tests.conftest import HAS_GPU


def gpu_check(folder, *arguments, without=()):
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({without}))")
    command, environment = [sys.executable, ROOT / "scripts/gpu_check.py"], os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([*command, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    report = folder / "gpu_check.json"
    return done, json.loads(report.read_text()) if report.exists() else None


@pytest.mark.slow
def test_the_dry_run_walks_every_section_and_judges_no_speed(tmp_path):
    done, report = gpu_check(tmp_path, "--dry-run")
    assert done.returncode == 0, done.stdout + done.stderr
    sections = report["sections"]
    assert report["passed"] and report["dry_run"] and report["environment"]["gpu"] is None
    assert list(sections) == [
        "provider",
        "accelerated",
        "lowerings",
        "kernels",
        "timings",
        "engines",
        "ptx",
        "compiled",
    ]
    assert all(found and all(row["passed"] for row in found) for found in sections.values())
    whole = [sections["provider"][-1], sections["accelerated"][0], sections["lowerings"][0]]
    assert all(row["matched"] > 50 and row["torchvision_us"] > 0 for row in whole)
    assert sections["provider"][0]["name"].startswith("K = 1000")
    assert [row["meets_target"] for row in sections["timings"][:3]] == [None] * 3

    compiled = {row["name"]: row for row in sections["compiled"]}
    assert sum(name.startswith("proposals") for name in compiled) == 7
    assert all(row["sectors_per_load"] <= 8 for row in compiled.values())  # what 32 consecutive keys take
    heavy = ("proposals: group_maxima", "proposals: gather_anchors", "proposals: mark_overlaps", "pooling: roi_align")
    assert all(compiled[name]["programs"] >= 132 for name in heavy)  # an H100's multiprocessors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("without", "runs", "left_out"),
    [
        (("triton", "onnxscript", "tensorrt_rtx", "polygraphy"), "provider", "kernels"),
        (("onnxruntime", "onnxscript", "tensorrt_rtx", "polygraphy"), "accelerated", "provider"),
    ],
)
def test_a_section_runs_where_the_packages_of_the_others_are_missing(tmp_path, without, runs, left_out):
    done, report = gpu_check(tmp_path, "--dry-run", "--only", runs, left_out, without=without)
    assert done.returncode == 0 and report["sections"][runs][0]["passed"], done.stdout + done.stderr
    assert report["sections"][left_out] == [{"name": "the section", "passed": None, "reason": f"it needs {without[0]}"}]


@pytest.mark.slow
def test_a_check_whose_turn_comes_too_late_is_listed_as_not_run(tmp_path):
    request = json.dumps({"options": {"dry_run": True, "heads": None, "folder": str(tmp_path)}, "end": 0})
    section = [sys.executable, "-m", "scripts.gpu_checks", "accelerated", tmp_path / "log", request]
    subprocess.run(section, cwd=ROOT, check=True)
    late = json.loads((tmp_path / "log").read_text())
    assert late["passed"] is None and "--only accelerated" in late["reason"]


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
