import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

from rpnkit import runtime
from rpnkit.runtime.photos import read_photo
from support.cases import shared
from tests.cli.running import rpnkit
from tests.cli.small import read_json
from tests.docs_blocks import code_blocks
from tests.runtime.serving.triton_server import serve

CLASSES = ["cat", "dog & <b>pup</b>", "vélo"]


def write_the_reader_s_files():
    """A seeded checkpoint, one photo, and annotations that are the model's own best boxes, so that its AP is not 0."""
    Path("photos").mkdir()
    for target in ("photos/1.jpg", "photo.jpg"):
        shutil.copy(min(shared("coco/images").iterdir()), target)
    photo = torch.tensor(read_photo("photo.jpg")).permute(2, 0, 1) / 255
    torch.manual_seed(0)
    model = fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, num_classes=len(CLASSES) + 1)
    for layer in model.modules():  # with the initial statistics every activation fades to zero, and all scores tie
        layer.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform([photo])[0].tensors)
        (found,) = model.eval()([photo])
    torch.save({"model": model.state_dict()}, "best.pth")
    Path("classes.txt").write_text("\n".join(CLASSES), encoding="utf-8")
    objects = [
        {"image_id": 1, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for (x1, y1, x2, y2), label in zip(found["boxes"][:5].tolist(), found["labels"].tolist(), strict=False)
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES, 1)]
    coco = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": objects, "categories": categories}
    Path("instances.json").write_text(json.dumps(coco))


@pytest.mark.slow
def test_the_walkthrough_goes_from_a_checkpoint_to_a_served_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_reader_s_files()
    printed = []
    for line in "".join(code_blocks("walkthrough.md", "sh")).replace("\\\n", "").splitlines():
        result = rpnkit(*shlex.split(line)[1:])
        assert result.status == 0, (line, result)
        printed.append(result.out)

    report, page = read_json("out/report.json"), Path("out/report.html").read_text(encoding="utf-8")
    assert "  min_size=320\n" in printed[0] and "FILE.py:function" in printed[0]
    assert report["models"][0]["spec"]["assumed"]["min_size"] == "320" and "rpn_nms_thresh" in page
    assert report["accuracy"]["bbox"]["AP"] > 0 and "dog &amp; &lt;b&gt;pup" in page
    assert read_json("results.json") and list(Path("drawn").iterdir())

    client, names = code_blocks("serving.md", "python")[0], {}
    assert "localhost:8001" in client
    with serve(tmp_path / "models") as address:
        exec(client.replace("localhost:8001", address), names)
    with runtime.load("out/model.onnx", threads=1) as local:
        (expected,) = local.detect([read_photo("photo.jpg")])
    assert len(expected) > 0
    np.testing.assert_allclose(names["found"].boxes, expected.boxes, atol=1e-3)
