import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime import cores, load, read_spec
from rpnkit.runtime.formats.onnx_file import read_onnx, spec_from_metadata
from rpnkit.spec import METADATA_KEY
from support.cases import HARD_KINDS, ROOT, assert_same_proposals, hard_case, small_spec
from support.models import exported
from tests.docs_blocks import code_blocks
from tests.runtime.backends.fake_gpu import OnGpu
from tests.runtime.specs import detector_spec, toy_detector

SPEC = small_spec()


@pytest.fixture(scope="module")
def model():
    with load(exported(SPEC), threads=1) as loaded:
        yield loaded


def test_one_model_takes_any_frames_in_any_order_and_never_overwrites_a_result(model):
    cases = [hard_case(SPEC, kind, size=(96, 64 + 32 * n), batch=1 + n % 3) for n, kind in enumerate(HARD_KINDS * 2)]
    for case, outputs in [(case, model.infer(case.feeds)) for case in cases]:
        assert_same_proposals(outputs.values(), case.expected)


def test_eight_threads_get_their_own_answers(model):
    cases = [hard_case(SPEC, "plain", seed, (64, 64 + 32 * (seed % 3))) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for case, outputs in zip(cases, pool.map(model.infer, [case.feeds for case in cases]), strict=True):
            assert_same_proposals(outputs.values(), case.expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.astype(np.float16),
        lambda array: array.astype(np.float64),
        lambda array: array.astype(">f4"),
        np.asfortranarray,
        torch.from_numpy,
        np.ndarray.tolist,
    ],
)
def test_inputs_may_have_any_float_type_and_layout(model, convert):
    feeds = {
        name: array.astype(np.float16).astype(array.dtype) for name, array in hard_case(SPEC, "plain").feeds.items()
    }
    np.testing.assert_equal(model.infer({name: convert(array) for name, array in feeds.items()}), model.infer(feeds))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: list(f.values()), "dict of arrays"),
        (lambda f: {n.replace("deltas_1", "delta_1"): a for n, a in f.items()}, "'delta_1'. Did you mean 'deltas_1'"),
        (lambda f: {n: a for n, a in f.items() if n != "image_sizes"}, "'image_sizes' is missing"),
        (lambda f: f | {"objectness_3": f["objectness_2"]}, "only 3 level"),
        (lambda f: f | {"deltas_1": f["deltas_1"].transpose(0, 2, 3, 1)}, "channels-last"),
        (lambda f: f | {"deltas_0": f["deltas_0"].astype(int)}, "deltas_0 is int64"),
        (lambda f: f | {"deltas_0": OnGpu(f["deltas_0"])}, "is on a GPU"),
        (lambda f: f | {"image_sizes": [[0, 5], [5, 5]]}, "whole numbers from 1"),
        (lambda f: f | {"image_sizes": [[5.5, 5], [5, 5]]}, "whole numbers from 1"),
        (lambda f: f | {"image_sizes": [[5], [5, 5]]}, "cannot be read"),
    ],
)
def test_a_wrong_input_is_named(model, spoil, message):
    with pytest.raises(InputError, match=message):
        model.infer(spoil(hard_case(SPEC, "plain").feeds))


@pytest.mark.parametrize(
    ("images", "sizes", "message"),
    [
        (np.zeros((1, 32, 64, 3)), [[32, 64]], "channels-last"),
        (np.zeros((1, 3, 32, 64), np.uint8), [[32, 64]], "call `detect`"),
        (np.zeros((1, 3, 32, 64)), [[64, 32]], "height, then its width"),
        (np.zeros((2, 3, 32, 64)), [[32, 64]], r"must be \[2, 2\]"),
    ],
)
def test_wrong_images_are_named(tmp_path, images, sizes, message):
    with load(toy_detector(tmp_path / "toy.onnx")) as toy, pytest.raises(InputError, match=message):
        toy.infer({"images": images, "image_sizes": sizes})


def test_a_closed_model_says_so():
    with load(exported(SPEC)) as closed:
        assert (closed.backend, closed.device, closed.lowering) == ("onnxruntime", "cpu", None)
    with pytest.raises(InputError, match="closed"):
        closed.infer(hard_case(SPEC, "plain").feeds)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("listed", [False, True])  # the GPU build lists CUDA even where it then uses the CPU
def test_a_missing_gpu_is_an_error_not_a_run_on_the_cpu(monkeypatch, listed):
    if listed:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(RequirementError, match="cuda:99"):
        load(exported(SPEC), "cuda:99")


@pytest.mark.parametrize(("options", "message"), [({"device": "gpu0"}, "cuda:N"), ({"threads": 0}, "at least 1")])
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        load(exported(SPEC), **options)


@pytest.mark.parametrize("read", [load, read_spec, read_onnx])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_named(tmp_path, read, share):
    content = exported(SPEC).read_bytes()
    (tmp_path / "cut.onnx").write_bytes(content[: int(len(content) * share)])
    with pytest.raises(InputError, match=r"cut\.onnx is truncated"):
        read(tmp_path / "cut.onnx")


@pytest.mark.parametrize("read", [load, read_spec, read_onnx])
@pytest.mark.parametrize("in_function", [False, True])
def test_external_data_is_not_followed(tmp_path, read, in_function):
    (tmp_path / "other").write_bytes(bytes(4))
    tensor = onnx.numpy_helper.from_array(np.zeros(1, np.float32), "outside")
    onnx.external_data_helper.set_external_data(tensor, "other")
    tensor.ClearField("raw_data")
    proto = onnx.load(exported(SPEC))
    if in_function:
        proto.functions[0].node.append(onnx.helper.make_node("Constant", [], ["unused"], value=tensor))
    else:
        proto.graph.initializer.append(tensor)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="'outside' as external data"):
        read(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "no rpnkit metadata"),
        ({METADATA_KEY: "[" * 100_000}, "not valid JSON"),
        ({METADATA_KEY: " " * 5_000_000}, "past the limit"),
        ({METADATA_KEY: json.dumps(detector_spec().to_dict())}, "not those that its metadata says"),
    ],
)
def test_wrong_metadata_is_named(tmp_path, metadata, message):
    proto = onnx.load(exported(SPEC))
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, tmp_path / "model.onnx")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "model.onnx")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.data(), JSON)
def test_any_metadata_is_either_read_or_refused_clearly(data, value):
    holder = root = detector_spec().to_dict()
    key = data.draw(st.sampled_from(list(holder)))
    if holder[key] and isinstance(holder[key], dict):
        holder, key = holder[key], data.draw(st.sampled_from(list(holder[key])))
    holder[key] = value
    try:
        spec = spec_from_metadata({METADATA_KEY: json.dumps(root)}, "model.onnx")
    except InputError as error:
        assert "metadata" in str(error)
    else:
        assert spec.from_dict(spec.to_dict()) == spec


MANY_SHAPES = """
import resource, sys
sys.modules["torch"] = None
import numpy as np, rpnkit.runtime
random = np.random.default_rng(0)
values = random.normal(size=40_000).astype(np.float32)
with rpnkit.runtime.load(sys.argv[1], threads=1) as model:
    for call in range(10_000):
        batch, (height, width) = 1 + call % 2, random.integers(20, 200, 2)
        feeds = {"image_sizes": [[height, width]] * batch}
        for level, stride in enumerate(model.spec.proposals.strides):
            for name, channels in ("objectness", 3), ("deltas", 12):
                shape = batch, channels, -(-height // 32) * 32 // stride, -(-width // 32) * 32 // stride
                feeds[f"{name}_{level}"] = values[: np.prod(shape)].reshape(shape)
        model.infer(feeds)
        if call in (200, 9_999):
            print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
"""


@pytest.mark.slow
def test_ten_thousand_calls_with_changing_shapes_hold_flat_memory_with_no_torch():
    output = subprocess.check_output([sys.executable, "-c", MANY_SHAPES, exported(SPEC)], cwd=ROOT)
    early, late = map(int, output.split())
    assert late - early < 4 << 20


@pytest.mark.gpu
def test_onnx_runtime_on_a_gpu_takes_host_and_device_arrays():
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    case = hard_case(SPEC, "plain")
    with load(exported(SPEC), "cuda") as model:
        for feeds in (case.feeds, {name: torch.from_numpy(array).cuda() for name, array in case.feeds.items()}):
            assert_same_proposals(model.infer(feeds).values(), case.expected)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy_detector("detector.onnx")
    Image.new("RGB", (128, 96), "white").save("photo.jpg")
    exec(*code_blocks("runtime.md", "python"), names := {})
    assert names["found"].boxes.tolist() == [[32, 24, 96, 72]] and names["mask"].any()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_containers_cpu_quota_bounds_the_default_threads(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.cores() == expected
