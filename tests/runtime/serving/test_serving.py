import hashlib
import json

import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2, service_pb2

from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.runtime.formats.bodies import serialize_for
from rpnkit.runtime.formats.sidecar import Sidecar, sidecar_path
from rpnkit.runtime.serving import spec_from_config
from rpnkit.spec import ModelSpec
from support.cases import small_spec
from support.models import exported
from tests.cli.running import rpnkit, rpnkit_process
from tests.runtime.specs import detector_spec, end_to_end_toy, toy_detector


def read_config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


def kind(config):
    (group,) = config.instance_group
    return group.Kind.Name(group.kind)


def toy(path, class_names=None):
    path.parent.mkdir(exist_ok=True)
    detections = {"dialect": "torchvision", "num_classes": 3, "max_detections": 1}
    return toy_detector(path, detector_spec().replace(detections=detections, class_names=class_names))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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


def test_a_postprocessor_is_packaged_without_torch_or_tritons_client(tmp_path):
    model, folder = exported(small_spec()), tmp_path / "rpn"
    absent = ["torch", "tritonclient", "grpc", "onnxruntime"]
    assert rpnkit_process("package", model, "-o", tmp_path, "--name", "rpn", without=absent).status == 0
    config = read_config(folder)
    assert (config.name, config.platform, config.max_batch_size) == ("rpn", "onnxruntime_onnx", 8)
    assert config.HasField("dynamic_batching") and (folder / "1/model.onnx").read_bytes() == model.read_bytes()
    assert kind(config) == "KIND_CPU" and not (folder / "labels.txt").exists()


def test_the_target_decides_the_bodies_and_the_instance_kind_and_defaults_to_the_files(tmp_path):
    model, served = exported(small_spec()), tmp_path / "gpu/1/model.onnx"
    assert "GPU" in rpnkit("package", model, "-o", tmp_path, "--name", "gpu", "--target", "cuda").out
    assert served.read_bytes() == serialize_for(model, "cuda") != model.read_bytes()
    assert rpnkit("package", served, "-o", tmp_path, "--name", "again").status == 0
    for name in ("gpu", "again"):
        config = read_config(tmp_path / name)
        assert (kind(config), spec_from_config(config).target) == ("KIND_GPU", "cuda")


def test_an_end_to_end_file_is_served_photos_and_warms_up_at_a_size_that_it_takes(tmp_path):
    upright = detector_spec().replace(valid_sizes={"smallest": [128, 32], "largest": [160, 96]})
    assert rpnkit("package", end_to_end_toy(tmp_path / "toy.onnx", upright), "-o", tmp_path).status == 0
    config = read_config(tmp_path / "toy")
    (photos,) = config.input
    assert (photos.name, photos.data_type, photos.dims) == ("photos", model_config_pb2.TYPE_UINT8, [-1, -1, 3])
    assert config.model_warmup[0].inputs["photos"].dims == [640, 480, 3]


def test_an_engine_is_described_by_its_profile(tmp_path):
    result = rpnkit("package", described_engine(tmp_path / "my model.plan"), "-o", tmp_path)
    folder = tmp_path / "my_model"
    config = read_config(folder)
    assert "TensorRT version that built it, here 10.9.0" in result.out
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 4)
    assert kind(config) == "KIND_GPU"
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
        ([engine, "--target", "cpu"], "only on a GPU"),
        ([engine, "--name", "../outside"], "--name"),
    ):
        result = rpnkit("package", *arguments, "-o", tmp_path / "models")
        assert result.status == 2 and message in result.err
    assert not (tmp_path / "models").exists()
    rpnkit("package", engine, "-o", tmp_path)
    assert "overwrite" in rpnkit("package", tmp_path / "good/1/model.plan", "-o", tmp_path, "--name", "good").err


def test_another_model_of_the_same_stem_replaces_nothing(tmp_path):
    models, cats = tmp_path / "models", toy(tmp_path / "cats/model.onnx", ["tabby", "siamese", "manx"])
    assert rpnkit("package", cats, "-o", models).status == 0
    before = contents(models)
    (tmp_path / "rpn").mkdir()
    (tmp_path / "rpn/model.onnx").write_bytes(exported(small_spec()).read_bytes())
    dogs, engine = toy(tmp_path / "dogs/model.onnx", ["pug", "collie", "akita"]), tmp_path / "model.plan"
    for other in (dogs, tmp_path / "rpn/model.onnx", described_engine(engine)):
        result = rpnkit("package", other, "-o", models)
        assert result.status == 2 and "--name" in result.err and contents(models) == before


@pytest.mark.parametrize("file", ["config.pbtxt", "labels.txt", "1/model.onnx", "2/model.onnx"])
def test_the_same_model_may_be_packaged_again_unless_its_folder_was_changed(tmp_path, file):
    arguments, folder = ("package", toy(tmp_path / "toy.onnx"), "-o", tmp_path / "models"), tmp_path / "models/toy"
    assert rpnkit(*arguments).status == 0
    (folder / "NOTES").write_text("mine")
    assert rpnkit(*arguments, "--max-batch", 4, "--target", "cuda").status == 0
    assert read_config(folder).max_batch_size == 4 and (folder / "NOTES").read_text() == "mine"
    (folder / file).parent.mkdir(exist_ok=True)
    with (folder / file).open("a") as edited:
        edited.write("# mine")
    before = contents(folder)
    assert rpnkit(*arguments).status == 2 and contents(folder) == before


def test_every_form_of_the_servers_reply_gives_the_spec_and_its_batch_limit(tmp_path):
    model = toy(tmp_path / "toy.onnx", ['a "cat" \\ \'}', "two\nlines # }", "vélo 猫"])
    assert rpnkit("package", model, "-o", tmp_path, "--max-batch", 4).status == 0
    reply = service_pb2.ModelConfigResponse(config=read_config(tmp_path / "toy"))
    data = json_format.MessageToDict(reply, preserving_proto_field_name=True)
    photos = [np.zeros((6, 8, 3), np.uint8)] * 9
    for config in (reply, reply.config, data, data["config"], json_format.MessageToDict(reply), json.dumps(data)):
        spec = spec_from_config(config)
        assert spec == runtime.read_spec(model) == spec
        assert [len(batch.positions) for batch in runtime.preprocess(spec, photos)] == [4, 4, 1]
    with pytest.raises(InputError, match="the server takes at most 4"):
        runtime.preprocess(spec.replace(class_names=None), photos, batch_size=5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (model_config_pb2.ModelConfig(name="other", max_batch_size=2), "'other' holds no spec"),
        (service_pb2.ModelMetadataResponse(name="detector"), "get_model_config"),
        (None, "get_model_config"),
    ],
)
def test_what_is_not_a_packaged_models_config_is_named(config, message):
    with pytest.raises(InputError, match=message):
        spec_from_config(config)
