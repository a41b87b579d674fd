"""Each example, run as its README says."""

import json
import os
import re
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from rpnkit import runtime
from rpnkit.runtime.photos import read_photo
from support import seeded
from support.cases import ROOT, missing
from support.models import exported_seeded
from tests.cli.readers_files import write_annotations

EXAMPLES = ROOT / "examples"


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_the_node_client_gets_what_detect_does(tmp_path):
    if not shutil.which("npm"):
        missing("needs Node.js and npm")
    folder = shutil.copytree(EXAMPLES / "node", tmp_path / "node", ignore=shutil.ignore_patterns("node_modules"))
    run("npm", "install", "--no-audit", "--no-fund", cwd=folder)
    photo, turned = Image.fromarray(seeded.photo(333, 250)), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    photo.save(folder / "turned.jpg", exif=turned)
    photo.convert("L").save(folder / "grey.png")
    photo.putalpha(100)
    photo.save(folder / "clear.png")

    with runtime.load(exported_seeded(), threads=1) as model:
        for name in ("turned.jpg", "grey.png", "clear.png"):
            rows = json.loads(run("node", "detect.mjs", exported_seeded(end_to_end=True), name, cwd=folder).stdout)
            (expected,) = model.detect([read_photo(folder / name)])
            assert len(rows) > 10 and [row["label"] for row in rows] == expected.labels.tolist()
            np.testing.assert_allclose([row["box"] for row in rows], expected.boxes, rtol=0, atol=0.01)
    assert "--end-to-end" in run("node", "detect.mjs", exported_seeded(), "grey.png", cwd=folder, status=2).stderr


def test_the_video_loop_gives_each_frames_confident_detections(tmp_path):
    frames, clip = [seeded.photo(seed=seed) for seed in range(3)], str(tmp_path / "clip.avi")
    writer = cv2.VideoWriter(clip, cv2.VideoWriter_fourcc(*"FFV1"), 10, (320, 240))  # lossless
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
    model_path = ROOT / "tests/data/format_1/detector.onnx"  # it has class names
    rows = [
        json.loads(line) for line in run(sys.executable, EXAMPLES / "video.py", model_path, clip).stdout.splitlines()
    ]
    assert [row["frame"] for row in rows] == [0, 1, 2]
    with runtime.load(model_path) as model:
        for row, expected in zip(rows, model.detect(frames, min_score=0.5), strict=True):
            assert row["classes"] and row["classes"] == expected.names
            np.testing.assert_allclose(row["boxes"], expected.boxes, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("min_ap", "most_ms", "failures"), [(0.5, 1e9, []), (1.01, 0, ["test_ap", "test_latency"])])
def test_the_gate_holds_a_checkpoint_to_its_limits(tmp_path, min_ap, most_ms, failures):
    shutil.copy(EXAMPLES / "test_checkpoint.py", tmp_path)
    model = seeded.faster_rcnn()
    torch.save(model.state_dict(), tmp_path / "best.pth")
    (photo,) = seeded.write_photos(tmp_path / "photos", 1)
    write_annotations(tmp_path / "instances.json", model, photo, seeded.CLASSES)
    settings = {"SOURCE": f"{seeded.__file__}:faster_rcnn", "CHECKPOINT": "best.pth"}
    settings |= {"MIN_AP": str(min_ap), "MAX_MILLISECONDS": str(most_ms)}
    command = sys.executable, "-m", "pytest", "test_checkpoint.py"
    done = run(*command, cwd=tmp_path, env=os.environ | settings, status=1 if failures else 0)
    assert re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.M) == failures
    assert f"{3 - len(failures)} passed" in done.stdout
