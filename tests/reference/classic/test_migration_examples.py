import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from rpnkit import ProposalSpec
from rpnkit.spec import DIALECTS
from support.cases import ROOT, hard_case, small_spec
from support.models import session
from tests.docs_blocks import code_blocks
from tests.reference.classic.upstream_style import anchor_lists, placed_anchors


@pytest.mark.slow
def test_the_maskrcnn_benchmark_example_exports_what_its_selector_computes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rpn = {"ANCHOR_SIZES": [32, 64], "NMS_THRESH": 0.7, "MIN_SIZE": 0, "PRE_NMS_TOP_N_TEST": 60}
    rpn |= {"POST_NMS_TOP_N_TEST": 20, "FPN_POST_NMS_TOP_N_TEST": 2000}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"MODEL": {"RPN": rpn}}))
    case = hard_case(ProposalSpec.from_file("config.yaml"), "plain")
    names = {"cfg": SimpleNamespace(MODEL=SimpleNamespace(RPN=SimpleNamespace(**rpn))), "anchors": anchor_lists(case)}
    names |= {"objectness": case.objectness, "box_regression": case.deltas}
    exec(code_blocks("dialects.md", "python")[0], names)
    boxes, scores, _ = session("rpn.onnx").run(None, case.feeds)
    np.testing.assert_allclose(names["boxes"], boxes[0], atol=1e-3)
    np.testing.assert_allclose(names["scores"], scores[0], atol=1e-6)


def test_the_tf_faster_rcnn_example_gives_a_training_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "res101.yml").write_text("TRAIN: {BATCH_SIZE: 256, BG_THRESH_LO: 0.0}")
    case = hard_case(small_spec("tf-faster-rcnn", strides=[16], anchor_sizes=[[32, 64, 128]]), "plain", batch=1)
    logits, deltas = (part[0].permute(0, 2, 3, 1) for part in (case.objectness, case.deltas))
    names = {"rpn_cls_prob": torch.cat([-logits, logits], 3).sigmoid().numpy(), "rpn_bbox_pred": deltas.numpy()}
    names |= {"im_info": [96, 128, 1], "anchors": placed_anchors(case, 0).numpy(), "gt_boxes": [[20, 20, 80, 80, 7]]}
    exec(code_blocks("dialects.md", "python")[1], names)
    assert names["targets"].shape == (256, 84) and set(names["labels"].ravel()) == {0, 7}


def test_the_manual_covers_every_dialect_and_spec_key():
    assert ProposalSpec.from_dict(json.loads(code_blocks("specs.md", "json")[0])).levels == 5
    for page, names in (("dialects.md", DIALECTS), ("specs.md", ProposalSpec.model_fields)):
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        assert [name for name in names if f"\n| `{name}` |" not in text] == []
