"""Real engines, built by TensorRT-RTX, which needs no GPU. None of them is run."""

import hashlib
from importlib import import_module
from importlib.util import find_spec

import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rpnkit.export.end_to_end import take_photos
from rpnkit.plugins import build_engine
from rpnkit.plugins.build_job import Job, run_job
from rpnkit.plugins.photo_size import fix_photo_size
from rpnkit.plugins.profiles import make_profile
from rpnkit.plugins.toolkit import find_toolkit
from rpnkit.runtime import read_spec
from rpnkit.runtime.formats.sidecar import read_engine
from rpnkit.spec import METADATA_KEY
from rpnkit.spec.dialects import DIALECTS
from support.cases import missing, small_spec
from support.models import exported, exported_family, exported_seeded
from tests.export.test_postprocessor import UNUSUAL
from tests.runtime.specs import detector_spec, end_to_end_toy


@pytest.fixture
def rtx():
    if not find_spec("tensorrt_rtx"):
        missing("needs tensorrt-rtx")
    return import_module("tensorrt_rtx")


def check_builds(rtx, model, folder, **options):
    result = build_engine(model, folder / "model.plan", lowering="plain", save_onnx=folder / "lowered.onnx", **options)
    engine, sidecar = read_engine(folder / "model.plan")
    assert result.warnings == () and len(engine) > 100_000 and sidecar.sha256 == hashlib.sha256(engine).hexdigest()
    assert (sidecar.model, sidecar.lowering, sidecar.profile) == (read_spec(model), "plain", result.profile)

    # The runner sizes its buffers from the input shapes alone, and keeps every input on the GPU.
    builder = rtx.Builder(logger := rtx.Logger(rtx.Logger.ERROR))
    parser = rtx.OnnxParser(network := builder.create_network(0), logger)
    assert parser.parse_from_file(str(folder / "lowered.onnx"))
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    assert [output.name for output in outputs] == sidecar.model.output_names
    assert all(side > 0 for output in outputs for side in tuple(output.shape)[1:])
    assert not any(network.get_input(index).is_shape_tensor for index in range(network.num_inputs))


def test_a_post_processor_builds(rtx, tmp_path):
    check_builds(rtx, exported(small_spec()), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_builds(rtx, dialect, tmp_path):
    check_builds(rtx, exported(small_spec(dialect)), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["large-k", "no-top-k", "no-nms"])  # the first is past TensorRT's TopK and its NMS
def test_unusual_settings_build(rtx, name, tmp_path):
    check_builds(rtx, exported(UNUSUAL[name]), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=["fp32", "fp16"])
def test_a_whole_mask_detector_builds(rtx, options, tmp_path):
    check_builds(rtx, exported_seeded(**options), tmp_path)


@pytest.mark.slow
def test_an_end_to_end_detector_builds_for_one_size_of_photo(rtx, tmp_path):
    model = ir.load(exported_seeded())
    spec = read_spec(exported_seeded())
    spec = spec.replace(end_to_end=True)
    take_photos(model, spec)
    model.metadata_props[METADATA_KEY] = spec.model_dump_json()
    ir.save(model, tmp_path / "model.onnx")
    check_builds(rtx, tmp_path / "model.onnx", tmp_path, image_size="1080x1920")


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["detectron2", "mmdetection"])
def test_the_other_frameworks_resizing_builds(rtx, dialect, tmp_path):
    path = end_to_end_toy(tmp_path / "toy.onnx", detector_spec(dialect, min_size=800, max_size=1333))
    fix_photo_size(model := ir.load(path), (1080, 1920))
    RemoveUnusedNodesPass()(model)
    profile = make_profile(read_spec(path), image_size="1080x1920")
    job = Job(toolkit=find_toolkit(), gpu_index=0, profile=profile, has_plugins=False, tf32=True, timing_cache=None)
    engine, warnings = run_job(job, ir.to_proto(model).SerializeToString(), "the toy")
    assert engine and warnings == ()


@pytest.mark.slow
def test_a_cascade_with_masks_and_keypoints_builds(rtx, tmp_path):
    check_builds(rtx, exported_family("cascade"), tmp_path, image_size="64x96")
