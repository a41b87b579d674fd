import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

from rpnkit import runtime
from rpnkit.runtime.photos import read_photo
from support import seeded
from support.cases import ROOT
from tests.cli.environments import environment_for
from tests.cli.readers_files import write_annotations
from tests.cli.small import read_json
from tests.docs_blocks import code_blocks
from tests.runtime.serving.triton_server import require_server, serve

CLASSES = ["cat", "dog & <b>pup</b>", "vélo"]


def write_the_readers_files():
    """A seeded checkpoint, its classes, one photo and its annotations."""
    Path("photos").mkdir()
    Image.fromarray(seeded.photo(480, 640)).save("photo.jpg")
    shutil.copy("photo.jpg", "photos/1.jpg")
    torch.manual_seed(0)
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=len(CLASSES) + 1)
    for layer in model.modules():  # with the initial statistics every activation fades to zero, and all scores tie
        layer.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform([torch.tensor(read_photo("photo.jpg")).permute(2, 0, 1) / 255])[0].tensors)
    torch.save({"model": model.state_dict()}, "best.pth")
    Path("classes.txt").write_text("\n".join(CLASSES), encoding="utf-8")
    write_annotations(Path("instances.json"), model, Path("photos/1.jpg"), CLASSES)


def steps():
    """Each numbered step's install line, and its commands."""
    for text in re.split(r"^## \d", (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8"), flags=re.M)[1:]:
        (install_line,) = re.findall(r"`(pip install [^`]+)`", text)
        commands = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)).replace("\\\n", "")
        yield install_line, [shlex.split(line) for line in commands.splitlines()]


def call(python, *arguments, status=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([python, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == status, (arguments, done.stdout + done.stderr)
    return done.stdout


@pytest.mark.slow
def test_the_walkthrough_goes_from_a_checkpoint_to_an_answer_from_the_real_server(tmp_path, monkeypatch):
    require_server()
    monkeypatch.chdir(tmp_path)
    write_the_readers_files()
    printed = []
    for number, (install_line, commands) in enumerate(steps(), 1):
        python = environment_for(install_line, tmp_path / f"environment-{number}")
        if number > 1:
            call(python, "-c", "import torch", status=1)
        printed += [call(python, "-m", *command) for command in commands]

    report, page = read_json("out/report.json"), Path("out/report.html").read_text(encoding="utf-8")
    assert "min_size=320" in printed[0] and "FILE.py:function" in printed[0]
    assert report["models"][0]["spec"]["assumed"]["min_size"] == "320" and "rpn_nms_thresh" in page
    assert report["accuracy"]["bbox"]["AP"] > 0 and "dog &amp; &lt;b&gt;pup" in page
    assert read_json("results.json") and list(Path("drawn").iterdir())

    client = code_blocks("serving.md", "python")[0] + "import numpy; numpy.save('served.npy', found.boxes)"
    assert "localhost:8001" in client
    with serve(tmp_path / "models") as address:
        assert re.search("cat|pup|lo'", call(python, "-c", client.replace("localhost:8001", address)))
    with runtime.load("out/model.onnx", threads=1) as local:
        (expected,) = local.detect([read_photo("photo.jpg")])
    assert len(expected) > 0
    np.testing.assert_allclose(np.load("served.npy"), expected.boxes, rtol=0, atol=1e-3)
