"""Past a stated limit the command refuses at once. Configs have their own such test."""

import json
import resource

import numpy as np
import pytest

from rpnkit.spec import limits
from support.cases import hard_case, small_spec
from support.models import exported
from tests.cli.running import rpnkit_process


def refusal(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    result = rpnkit_process(*arguments, preexec_fn=cap)
    assert result.status == 2
    return result.err.replace(",", "")


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({"fpn_post_nms_top_n": 10**9}, limits.MAX_K),
        ({"strides": [8] * 5000, "anchor_sizes": [[32]] * 5000}, limits.MAX_LEVELS),
        ({"anchor_sizes": [[32] * 200] * 3, "aspect_ratios": [1] * 200}, limits.MAX_ANCHORS_PER_CELL),
    ],
    ids=["k", "levels", "anchors"],
)
def test_a_spec_past_a_limit(changes, limit, tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(small_spec().to_dict() | changes))
    assert str(limit) in refusal("export", tmp_path / "spec.json", "-o", tmp_path / "rpn.onnx")


@pytest.mark.parametrize(
    ("options", "limit"),
    [(["--batch-size", 10**6], limits.MAX_BATCH), (["--image-size", "90000x90000"], limits.MAX_SIDE)],
)
def test_a_benchmark_past_a_limit(options, limit):
    assert str(limit) in refusal("bench", exported(small_spec()), "--no-pytorch", *options)


def test_heads_with_too_large_a_batch(tmp_path):
    feeds = hard_case(small_spec(), "tiny", batch=limits.MAX_BATCH + 1).feeds
    np.savez_compressed(tmp_path / "heads.npz", **feeds)
    assert str(limits.MAX_BATCH) in refusal("bench", exported(small_spec()), "--data", tmp_path / "heads.npz")
