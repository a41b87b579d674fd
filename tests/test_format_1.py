"""What the first release wrote must open, whole, in every later one.

Its sidecars and reports are tested beside their readers.
"""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from rpnkit import runtime
from rpnkit.plugins.lowerings import LOWERINGS, lower
from support.cases import ROOT
from support.models import session
from support.seeded import photo
from tests.cli.running import rpnkit

STORED = ROOT / "tests/data/format_1"
KINDS = ["postprocessor", "detector"]
DATA = {"postprocessor": STORED / "heads.npz", "detector": STORED / "photos"}


def assert_holds(now, stored, path=""):
    """Every value that was stored is still there."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format_version"}:
            assert_holds(now[key], stored[key], f"{path}.{key}")
    else:
        assert now == stored, path


@pytest.mark.parametrize("kind", KINDS)
def test_metadata_keeps_every_value(kind):
    (metadata,) = (entry.value for entry in onnx.load(STORED / f"{kind}.onnx").metadata_props if entry.key == "rpnkit")
    assert_holds(runtime.read_spec(STORED / f"{kind}.onnx").to_dict(), json.loads(metadata))


def test_the_detector_runs_and_is_described(tmp_path):
    assert rpnkit("run", STORED / "detector.onnx", DATA["detector"], "-o", tmp_path / "out.json").status == 0
    rows = json.loads((tmp_path / "out.json").read_text())
    assert len(rows) == 80 and all("segmentation" in row for row in rows)
    assert "torchvision" in rpnkit("inspect", STORED / "detector.onnx").out


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_reference_still_verifies_and_says_that_it_is_old(kind):
    result = rpnkit("verify", STORED / f"{kind}.onnx", "--reference", STORED / f"{kind}_reference.npz")
    assert result.status == 0 and "80 of 80" in result.out and "format 1" in result.out


def test_the_detector_verifies_against_its_live_source():
    source = f"{ROOT / 'support/seeded.py'}:mask_rcnn"
    result = rpnkit("verify", STORED / "detector.onnx", "--reference", source, "--data", DATA["detector"])
    assert result.status == 0 and "80 of 80" in result.out


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_model_lowers(kind, lowering):
    path = STORED / f"{kind}.onnx"
    model = lower(ir.load(path), runtime.read_spec(path), lowering)
    assert any(node.domain == "rpnkit" for node in model.graph) == (lowering != "plain")
    if lowering == "plain":
        with runtime.load(path) as loaded:
            feeds = dict(np.load(DATA[kind])) if kind == "postprocessor" else loaded.preprocess([photo()])[0].inputs
            expected = loaded.infer(feeds)
        outputs = session(ir.to_proto(model).SerializeToString()).run(list(expected), feeds)
        for found, wanted in zip(outputs, expected.values(), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-3)
