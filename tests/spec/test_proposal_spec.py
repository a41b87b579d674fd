import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpnkit import ProposalSpec
from rpnkit.errors import InputError
from rpnkit.spec import ModelSpec
from support.cases import small_spec

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=8,
)


def test_a_spec_survives_json_with_its_version():
    spec = small_spec(anchor_offset=0.5, aspect_ratios=[[1], [0.5], [2]])
    stored = json.loads(json.dumps(spec.to_dict()))
    assert stored["format_version"] == 1
    assert ProposalSpec.from_dict(stored) == spec


def test_the_classic_anchor_is_the_published_one():
    spec = small_spec("tf-faster-rcnn", strides=[8], anchor_sizes=[[128]])
    np.testing.assert_array_equal(spec.cell_anchors(0)[0], [-84, -40, 99, 55])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nms_tresh": 0.5}, "'nms_tresh'. Did you mean 'nms_thresh'"),
        ({"dialect": "detectron"}, "Did you mean 'detectron2'"),
        ({"nms_thresh": 1.5}, "nms_thresh is 1.5"),
        ({"nms_thresh": float("nan")}, "nms_thresh is nan"),
        ({"pre_nms_top_n": 0}, "pre_nms_top_n is 0"),
        ({"pre_nms_top_n": True}, "pre_nms_top_n: must be a number"),
        ({"pre_nms_top_n": 10**9}, "pre_nms_top_n is 1000000000.*100000"),
        ({"strides": [8, 16]}, "anchor_sizes has 3 levels, but strides has 2"),
        ({"aspect_ratios": [0, 1]}, r"aspect_ratios\.0 is 0"),
        ({"aspect_ratios": [[1], [1], [-1]]}, r"aspect_ratios\.2\.0 is -1"),
        ({"dialect": "tf-faster-rcnn"}, "has no size test"),
        ({"format_version": 2}, "Upgrade rpnkit"),
    ],
)
def test_a_wrong_value_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        small_spec().replace(**changes)


@settings(max_examples=300)
@given(st.sampled_from(list(ProposalSpec.model_fields)), JSON)
def test_any_value_gives_a_usable_spec_or_one_clear_error(key, value):
    try:
        spec = small_spec().replace(**{key: value})
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert np.isfinite(spec.cell_anchors(0)).all() and spec.level_cap >= 1


@settings(max_examples=200)
@given(st.sampled_from(list(ModelSpec.model_fields)), JSON)
def test_any_metadata_reads_back_or_gives_one_clear_error(key, value):
    try:
        spec = ModelSpec(kind="postprocessor", proposals=small_spec()).replace(**{key: value})
    except InputError as error:
        assert str(error).startswith("Invalid model metadata")
    else:
        assert ModelSpec.from_dict(spec.to_dict()) == spec
