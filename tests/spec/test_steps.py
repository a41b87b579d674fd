import json

import pytest
import torch

from rpnkit.errors import InputError
from rpnkit.frameworks import adapt
from rpnkit.reference import Detector
from rpnkit.reference.operations import REFERENCE
from rpnkit.spec import Backend, ModelSpec
from support import seeded
from support.cases import ROOT

FORMAT_1 = json.loads((ROOT / "tests/data/format_1/detector.plan.json").read_text())["model"]
SPEC = ModelSpec.from_dict(FORMAT_1)


def test_format_1_is_read_into_steps():
    stored = SPEC.to_dict()
    assert stored["format_version"] == 2
    assert [step.name for step in SPEC.steps_of("roi_align")] == ["box_pooling", "mask_pooling"]
    assert (SPEC.kind, SPEC.output_names) == ("detector", ["boxes", "scores", "labels", "counts", "masks"])
    assert (SPEC.box_pooling.output_size, SPEC.mask_pooling.output_size, SPEC.detections.num_classes) == (7, 14, 4)
    assert ModelSpec.from_dict(json.loads(json.dumps(stored))) == SPEC


def changed_step(name, /, **changes):
    return {"steps": [step | changes if step["name"] == name else step for step in SPEC.to_dict()["steps"]]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "Upgrade rpnkit"),
        ({"detections": None}, "lacks its settings"),
        (changed_step("box_head", operation="teleport"), "operation"),
        (changed_step("box_head", inputs=["masks"]), "no earlier step writes"),
        (changed_step("mask_head", outputs=["boxes"]), "an earlier step wrote"),
        (changed_step("mask_head", name="box_head"), "same name"),
    ],
)
def test_steps_that_make_no_sense_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        SPEC.replace(**changes)


def test_an_operation_that_a_backend_lacks_is_named():
    lacking = Backend("this backend", {name: entry for name, entry in REFERENCE.entries.items() if name != "roi_align"})
    with pytest.raises(InputError, match="box_pooling needs the operation roi_align, which this backend lacks"):
        adapt(seeded.faster_rcnn()).trace(torch.zeros(1, 3, 64, 64), torch.tensor([[64, 64]]), lacking)


def test_a_step_whose_settings_would_be_stored_under_another_key_is_refused():
    steps = [step.model_copy(update={"name": "target"}) if step.name == "box_pooling" else step for step in SPEC.steps]
    with pytest.raises(ValueError, match="target, which is a key of the metadata"):
        ModelSpec(steps=steps)


def test_a_network_that_is_missing_is_named():
    with pytest.raises(InputError, match="backbone needs a network"):
        Detector(SPEC, {})
