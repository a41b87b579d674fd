import hashlib
import json

import numpy as np
import onnx
import pytest
from PIL import Image

from rpnkit import runtime
from rpnkit.runtime.formats.sidecar import Sidecar, sidecar_path
from rpnkit.runtime.photos import read_photo
from rpnkit.spec import ModelSpec
from support.cases import hard_case, small_spec
from support.models import exported, exported_detector
from tests.cli.running import rpnkit, rpnkit_process
from tests.docs_blocks import code_blocks
from tests.runtime.serving.triton_stand_in import infer, read_config, serve, warm_up
from tests.runtime.specs import detector_spec, toy_detector


def described_engine(path, toolkit="tensorrt", least=1):
    """Packaging never opens an engine, so any bytes do, under a true sidecar."""
    spec = ModelSpec.from_dict(
        {"kind": "detector", "proposals": small_spec(), "class_names": ['a "cat"', "two\nlines"]}
        | dict.fromkeys(("box_pooling", "mask_pooling"), POOLING)
        | {"detections": {"dialect": "torchvision", "num_classes": 2, "max_detections": 20}}
    )
    images = {"min": [least, 3, 64, 96], "opt": [2, 3, 128, 96], "max": [4, 3, 256, 96]}
    profile = {"images": images, "image_sizes": {key: [shape[0], 2] for key, shape in images.items()}}
    fields = {"model": spec, "lowering": "plain", "size": 4, "sha256": hashlib.sha256(b"plan").hexdigest()}
    fields |= {"toolkit": toolkit, "tensorrt_version": "10.9.0", "gpu": "L4", "profile": profile}
    path.write_bytes(b"plan")
    sidecar_path(path).write_text(json.dumps(Sidecar.from_dict(fields).to_dict()))
    return path


POOLING = {"dialect": "torchvision", "features": [0], "strides": [8], "output_size": 7, "sampling_ratio": 2}
POOLING |= {"aligned": False}


def test_a_postprocessor_is_packaged_without_torch_and_fits_its_config(tmp_path):
    model, folder = exported(small_spec()), tmp_path / "rpn"
    assert rpnkit_process("package", model, "-o", tmp_path, "--name", "rpn", without=["torch"]).status == 0
    config = read_config(folder)
    assert (config.name, config.platform, config.max_batch_size) == ("rpn", "onnxruntime_onnx", 8)
    assert config.HasField("dynamic_batching") and (folder / "1/model.onnx").read_bytes() == model.read_bytes()
    assert warm_up(folder)["counts"].min() > 0
    case = hard_case(small_spec(), "plain", batch=3)
    assert infer(folder, case.feeds)["counts"].tolist() == case.expected[2][:, None].tolist()


def test_an_engine_is_described_by_its_profile(tmp_path):
    result = rpnkit("package", described_engine(tmp_path / "my model.plan"), "-o", tmp_path)
    folder = tmp_path / "my_model"
    config = read_config(folder)
    assert "TensorRT version that built it, here 10.9.0" in result.out
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 4)
    dims = {entry.name: list(entry.dims) for entry in [*config.input, *config.output]}
    assert (dims["images"], dims["masks"], dims["counts"]) == ([3, -1, 96], [20, -1, -1], [1])
    assert [entry.name for entry in config.output if entry.HasField("reshape")] == ["counts"]
    assert config.model_warmup[0].inputs["images"].dims == [3, 128, 96]
    assert (folder / "labels.txt").read_text() == 'background\na "cat"\ntwo lines\n'
    assert runtime.read_spec(folder / "1/model.plan").class_names == ('a "cat"', "two\nlines")
    assert (
        "TensorRT-RTX" in rpnkit("package", described_engine(tmp_path / "r.plan", "tensorrt_rtx"), "-o", tmp_path).out
    )


def test_what_a_server_could_not_load_is_refused_and_nothing_is_written(tmp_path):
    edited = onnx.load(exported(small_spec()))
    edited.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(edited, tmp_path / "fixed.onnx")
    engine, damaged = described_engine(tmp_path / "good.plan"), described_engine(tmp_path / "damaged.plan")
    damaged.write_bytes(b"nalp")
    for arguments, message in (
        ([tmp_path / "fixed.onnx"], "objectness_0"),
        ([damaged], "damaged"),
        ([engine, "--max-batch", 5], "--max-batch 5"),
        ([described_engine(tmp_path / "two.plan", least=2)], "batches of 2 to 4"),
        ([engine, "--name", "../outside"], "--name"),
    ):
        result = rpnkit("package", *arguments, "-o", tmp_path / "models")
        assert result.status == 2 and message in result.err
    assert not (tmp_path / "models").exists()
    rpnkit("package", engine, "-o", tmp_path)
    assert "overwrite" in rpnkit("package", tmp_path / "good/1/model.plan", "-o", tmp_path, "--name", "good").err


@pytest.mark.slow
def test_a_mask_detector_warms_up_under_its_config(tmp_path):
    assert rpnkit("package", exported_detector(), "-o", tmp_path, "--name", "masks").status == 0
    assert warm_up(tmp_path / "masks")["masks"].shape == (1, 100, 28, 28)


def test_the_manuals_client_gets_what_detect_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (90, 60), "white").save("photo.jpg")
    spec = detector_spec().replace(detections={"dialect": "torchvision", "num_classes": 3, "max_detections": 1})
    assert rpnkit("package", toy_detector(tmp_path / "detector.onnx", spec), "-o", "models").status == 0
    (client,), names = code_blocks("serving.md", "python"), {}
    assert "localhost:8001" in client
    with serve(tmp_path / "models") as address:
        exec(client.replace("localhost:8001", address), names)
    with runtime.load("detector.onnx") as local:
        (expected,) = local.detect([read_photo("photo.jpg")])
    assert len(expected) > 0 and names["found"].rles() == expected.rles()
    np.testing.assert_array_equal(names["found"].boxes, expected.boxes)
