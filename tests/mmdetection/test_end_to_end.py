"""Each family from its files to ONNX Runtime, against mmdetection's own inference."""

import pytest

import rpnkit
from rpnkit import runtime
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from support.comparing import from_runtime
from support.mmdetection import photos, predict, save
from tests.mmdetection.families import FAMILIES, assert_same, model_of


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("cpu_bodies_only")
def test_the_exported_file_gives_mmdetections_boxes_and_masks(family, tmp_path):
    model, path = model_of(family), tmp_path / "model.onnx"
    config, weights = save(model, tmp_path)
    to_onnx(load_source(config, weights), path)
    with runtime.load(path, threads=1) as exported:
        actual = [from_runtime(detections) for detections in exported.detect(photos())]
    assert_same(actual, predict(model, photos()))
    assert rpnkit.verify(path, data=photos()[1:], reference=config, weights=weights, threads=1).passed
