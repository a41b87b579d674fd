import json
import shutil

import pytest

from rpnkit.runtime import read_spec
from rpnkit.runtime.formats.sidecar import is_built_from, read_sidecar, sidecar_path
from support.cases import ROOT

FORMAT_1 = ROOT / "tests/data/format_1"


@pytest.mark.parametrize("name", ["postprocessor", "detector"])
def test_format_1_opens_whole_and_is_tied_to_no_file(tmp_path, name):
    plan, onnx = tmp_path / f"{name}.plan", FORMAT_1 / f"{name}.onnx"
    stored = json.loads(shutil.copy(FORMAT_1 / f"{name}.plan.json", sidecar_path(plan)).read_text())
    plan.write_bytes(bytes(stored["size"]))
    sidecar = read_sidecar(plan)
    assert sidecar.model == read_spec(onnx) and sidecar.max_batch == stored["profile"]["image_sizes"]["max"][0]
    assert all(sidecar.to_dict()[key] == value for key, value in stored.items() if key != "model")
    assert not is_built_from(plan, onnx)
