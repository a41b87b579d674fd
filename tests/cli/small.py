"""Small inputs for the tests of `bench`, `deploy` and their reports."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from support.cases import hard_case, small_spec
from support.models import exported
from tests.runtime.specs import toy_detector

SPEC = small_spec()
QUICK = ("--seconds", 0.01, "--threads", 1, "--batch-size", 1)


def fill_folder():
    """Put spec.json, its export, two images' head outputs, a toy detector and a photo in the current folder."""
    Path("spec.json").write_text(json.dumps(SPEC.to_dict()))
    shutil.copy(exported(SPEC), "rpn.onnx")
    np.savez("heads.npz", **hard_case(SPEC, "plain").feeds)
    toy_detector("toy.onnx")
    Image.fromarray(np.full((48, 64, 3), 200, np.uint8)).save("photo.png")


def read_json(path):
    return json.loads(Path(path).read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(result, cause):
    assert result.status == 2 and cause in result.err, result
    assert result.err.count("Error: ") == 1
