import errno
from itertools import count

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime import load
from rpnkit.runtime.jobs import pipeline
from rpnkit.runtime.photos import find_photos
from tests.runtime.specs import toy_detector


def python_fault():
    np.empty(1 << 60, np.uint8)


def opencv_fault():
    cv2.resize(np.zeros((1, 1, 4)), (1 << 25, 1 << 25))


def onnxruntime_fault():
    text = '<ir_version: 8, opset_import: ["" : 18]> fill (int64[1] n) => (float[N] y) { y = ConstantOfShape(n) }'
    onnxruntime.set_default_logger_severity(4)
    try:
        onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString()).run(None, {"n": [1 << 55]})
    except Exception as error:
        raise InputError("ONNX Runtime could not run it.") from error


def disk_fault():
    raise OSError(errno.EIO, "Input/output error")


each_fault = pytest.mark.parametrize("fault", [python_fault, opencv_fault, onnxruntime_fault, disk_fault])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Detect in six photos, with `fault` called in place of the model at the calls that `fails` picks."""
    for number in range(6):
        Image.new("RGB", (64, 48), (150 + 10 * number,) * 3).save(tmp_path / f"{number}.png")
    monkeypatch.setattr(pipeline, "RETRY_PAUSES", (0, 0))

    def run(fault=None, fails=lambda call: False, **options):
        with load(toy_detector(tmp_path / "toy.onnx")) as model:
            infer, calls = model.infer, count()
            model.infer = lambda arrays: fault() if fails(next(calls)) else infer(arrays)
            return list(pipeline.detect_photos(model, find_photos([tmp_path]), **options))

    return run


@each_fault
@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_passing_fault_is_retried_and_costs_no_photo(run, fault, batch_size):
    results = run(fault, lambda call: call in (1, 2), batch_size=batch_size)
    assert [(result.error, result.rows[0]["image_id"]) for result in results] == [(None, n) for n in range(6)]


@each_fault
def test_a_lasting_fault_stops_the_job_and_blames_no_photo(run, fault):
    with pytest.raises(RequirementError, match="Input/output" if fault is disk_fault else "Memory ran out"):
        run(fault, lambda call: call >= 2)


def test_a_photo_that_the_model_refuses_is_named_and_the_rest_go_on(run):
    def refusal():
        raise InputError("It is too thin.")

    errors = [result.error for result in run(refusal, lambda call: call == 2, workers=1)]
    assert errors == [None, None, "2.png: It is too thin.", None, None, None]
