"""What `package` writes, in the real Triton Inference Server."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from rpnkit import runtime
from rpnkit.runtime.photos import read_photo
from rpnkit.runtime.serving import spec_from_config
from support import seeded
from support.cases import ROOT, hard_case, small_spec
from support.models import exported, exported_seeded
from tests.cli.running import rpnkit
from tests.docs_blocks import code_blocks
from tests.runtime.serving.triton_server import require_server, serve
from tests.runtime.specs import keypoint_spec, toy_detector

pytestmark = pytest.mark.slow
DETECTORS = ["detector", "end_to_end", "format_1", "keypoints"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    require_server()
    return {
        "detector": exported_seeded(),
        "end_to_end": exported_seeded(end_to_end=True),
        "format_1": ROOT / "tests/data/format_1/detector.onnx",
        "keypoints": toy_detector(tmp_path_factory.mktemp("toy") / "toy.onnx", keypoint_spec()),
        "rpn": exported(small_spec()),
    }


@pytest.fixture(scope="module")
def repository(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, path in files.items():
        assert rpnkit("package", path, "-o", folder, "--name", name).status == 0
    return folder


@pytest.fixture(scope="module")
def address(repository):
    with serve(repository) as address:
        yield address


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def infer(client, name, arrays):
    inputs = [
        triton.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for key, array in arrays.items()
    ]
    reply = client.infer(name, inputs)
    return {output.name: reply.as_numpy(output.name) for output in reply.get_response().outputs}


def assert_same(actual, expected):
    assert len(expected) > 0 and actual.labels.tolist() == expected.labels.tolist() and actual.names == expected.names
    # The server has an ONNX Runtime of its own, perhaps of another version.
    np.testing.assert_allclose(actual.boxes, expected.boxes, rtol=0, atol=1e-3)
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=0, atol=1e-5)
    np.testing.assert_allclose(actual.box_masks, expected.box_masks, rtol=0, atol=1e-4)
    if expected.has("keypoints"):
        np.testing.assert_allclose(actual.keypoints, expected.keypoints, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", DETECTORS)
def test_the_manuals_client_gets_what_detect_does(name, files, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(seeded.photo()).save("photo.jpg")
    script, names = code_blocks("serving.md", "python")[0], {}
    assert "localhost:8001" in script and '"detector"' in script
    exec(script.replace("localhost:8001", address).replace('"detector"', repr(name)), names)
    with runtime.load(files[name], threads=1) as local:
        assert_same(names["found"], *local.detect([read_photo("photo.jpg")]))


@pytest.mark.parametrize("name", ["detector", "end_to_end"])
def test_concurrent_requests_form_batches_and_each_gets_its_own_answer(name, files, client):
    spec = spec_from_config(client.get_model_config(name))
    photos = [seeded.photo(*((240, 320) if seed % 8 else (320, 240)), seed=seed) for seed in range(24)]
    batches = runtime.preprocess(spec, photos, batch_size=1)

    def executions():
        return client.get_inference_statistics(name).model_stats[0].execution_count

    before = executions()
    with ThreadPoolExecutor(len(batches)) as pool:
        replies = list(pool.map(lambda batch: infer(client, name, batch.inputs), batches))
    assert 3 <= executions() - before < len(photos)
    with runtime.load(files[name], threads=1) as local:
        expected = local.detect(photos)
    for batch, reply in zip(batches, replies, strict=True):
        assert_same(*runtime.postprocess(spec, batch, reply), expected[batch.positions[0]])


def test_nine_photos_go_in_batches_that_the_server_takes(files, client):
    photos, plain = [seeded.photo(60, 80)] * 9, runtime.read_spec(files["detector"])
    with pytest.raises(InferenceServerException, match="batch-size must be <= 8"):
        infer(client, "detector", runtime.preprocess(plain, photos)[0].inputs)
    reply = client.get_model_config("detector", as_json=True)
    for config in (reply, reply["config"], client.get_model_config("detector")):
        assert spec_from_config(config) == plain
        batches = runtime.preprocess(spec_from_config(config), photos)
        assert [len(batch.positions) for batch in batches] == [8, 1]
    assert [len(infer(client, "detector", batch.inputs)["boxes"]) for batch in batches] == [8, 1]


def test_a_postprocessor_is_served(client):
    case = hard_case(small_spec(), "plain", batch=3)
    outputs = infer(client, "rpn", case.feeds)
    assert outputs["counts"].tolist() == case.expected[2][:, None].tolist()
    np.testing.assert_allclose(outputs["boxes"], case.expected[0], atol=1e-3)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [("dynamic_batching", "dynamic_batch", "dynamic_batch"), ("KIND_CPU", "KIND_GPU", "no GPUs are available")],
)
def test_the_server_would_refuse_a_wrong_config(repository, tmp_path, monkeypatch, right, wrong, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    config = shutil.copytree(repository / "rpn", tmp_path / "rpn") / "config.pbtxt"
    config.write_text(config.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match=message), serve(tmp_path):
        pass
