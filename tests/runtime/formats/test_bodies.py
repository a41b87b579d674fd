import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes import common as passes
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from rpnkit.errors import InputError
from rpnkit.plugins.lowerings import LOWERINGS, lower
from rpnkit.runtime import read_spec
from rpnkit.runtime.formats import cuda_fixes
from rpnkit.runtime.formats.bodies import serialize_for, stage_calls
from support import seeded
from support.cases import ROOT, assert_same_proposals, hard_case, small_spec
from support.cuda_provider import emulated_session
from support.models import exported, exported_seeded, session

RELEASED = ROOT / "tests/data/format_1"


def written_for(path, target, folder):
    (copy := folder / f"{target}.onnx").write_bytes(serialize_for(path, target))
    return copy


def called(path):
    return [node.op_type for node in stage_calls(ir.load(path))]


def test_a_file_can_change_its_target_and_change_back(tmp_path):
    on_cuda = written_for(exported_seeded(), "cuda", tmp_path)
    onnx.checker.check_model(on_cuda, full_check=True)
    on_cpu = written_for(on_cuda, "cpu", tmp_path)
    assert read_spec(on_cuda) == read_spec(exported_seeded()).replace(target="cuda")
    assert read_spec(on_cpu) == read_spec(exported_seeded())
    assert called(on_cpu) == called(exported_seeded()) != called(on_cuda)
    assert serialize_for(on_cpu, "cuda") == on_cuda.read_bytes()


def test_exporting_for_cuda_calls_the_bodies_that_loading_there_would(tmp_path):
    path, case = exported(small_spec(), target="cuda"), hard_case(small_spec(), "ties", size=(256, 256))
    assert called(path) == called(written_for(exported(small_spec()), "cuda", tmp_path))
    assert_same_proposals(emulated_session(path).run(None, case.feeds), case.expected)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_lowering_is_the_same_from_either_target(lowering, tmp_path):
    def operators(path):
        return [node.op_type for node in lower(ir.load(path), read_spec(exported_seeded()), lowering).graph.all_nodes()]

    assert operators(written_for(exported_seeded(), "cuda", tmp_path)) == operators(exported_seeded())


def test_a_released_postprocessor_is_wrong_on_cuda_until_it_is_mended():
    path = RELEASED / "postprocessor.onnx"
    case = hard_case(read_spec(path).proposals, "tiny")
    with pytest.raises((AssertionError, Fail, InvalidArgument)):  # wrong boxes, or an index out of range
        assert_same_proposals(emulated_session(path, ties=False).run(None, case.feeds), case.expected)
    assert_same_proposals(emulated_session(serialize_for(path, "cuda")).run(None, case.feeds), case.expected)


def test_a_released_detector_is_mended():
    path = RELEASED / "detector.onnx"
    images = np.float32([seeded.photo(64, 96).transpose(2, 0, 1) / 64 - 2] * 2)
    feeds = {"images": images, "image_sizes": np.int32([[64, 96], [3, 3]])}
    expected = session(path).run(None, feeds)
    assert 0 < expected[3][1] < expected[3][0]
    for actual, wanted in zip(emulated_session(serialize_for(path, "cuda")).run(None, feeds), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_a_file_flattened_for_a_cpu_is_refused_for_cuda_with_the_command(tmp_path):
    model = passes.InlinePass()(ir.load(RELEASED / "postprocessor.onnx")).model
    ir.save(model, tmp_path / "flat.onnx")
    with pytest.raises(InputError, match="rpnkit export --inline --target cuda"):
        serialize_for(tmp_path / "flat.onnx", "cuda")


def test_the_fixed_operators_are_exact_for_neighbouring_floats_ties_and_infinities():
    text = """
        <ir_version: 10, opset_import: ["" : 18]>
        ranking (float[2, N] scores) => (float[2, 3000] best, int64[2, 3000] indices, float[2, 1] largest) {
            k = Constant <value_ints = [3000]> ()
            axes = Constant <value_ints = [1]> ()
            best, indices = TopK (scores, k)
            largest = ReduceMax (scores, axes)
        }"""
    limits = np.finfo(np.float32)
    values = np.float32([0.0, -0.0, 1, -1, 2, -2, limits.tiny, limits.max, limits.min, np.inf])
    values = np.concatenate([values, np.nextafter(values, np.float32(0)), [limits.smallest_subnormal]])
    scores, random = np.full((2, 200_000), -np.inf, np.float32), np.random.default_rng(0)
    scores[0, random.choice(200_000, 2500, replace=False)] = random.choice(values, 2500)
    order = np.argsort(-scores, kind="stable")[:, :3000]
    expected = [np.take_along_axis(scores, order, 1), order, scores.max(1, keepdims=True)]

    def agrees(model):
        outputs = emulated_session(model).run(None, {"scores": scores})
        return [np.array_equal(actual, wanted) for actual, wanted in zip(outputs, expected, strict=True)]

    fixed = ir.from_onnx_text(text)
    cuda_fixes.apply_fixes(fixed.graph)
    assert agrees(ir.from_onnx_text(text)) == [False] * 3
    assert agrees(fixed) == [True] * 3
