"""Each lowering of a cascade and of a C4 detector, and their heads' blocks of rows."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from rpnkit.plugins import row_blocks
from rpnkit.plugins.lowerings import lower
from rpnkit.runtime import read_spec
from rpnkit.runtime.formats.block_sizes import block_rows
from rpnkit.spec import DOMAIN
from support import families
from support.models import exported_family, session
from tests.plugins.graphs import lowered
from tests.plugins.test_lowerings import through_tensorrt

IMAGES, SIZES = families.inputs()
FEEDS = {"images": IMAGES.numpy(), "image_sizes": SIZES.numpy()}


def assert_is_the_references(name, outputs):
    detector = getattr(families, name)()
    with torch.no_grad():
        expected = detector.trace(IMAGES, SIZES)
    assert expected["counts"].min() > 3  # more than one block
    for output, found in zip(detector.spec.output_names, outputs, strict=True):
        # Pooling sums in another order, which the heads amplify.
        np.testing.assert_allclose(found, expected[output].numpy(), rtol=0, atol=2e-3, err_msg=output, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lowering"), [("cascade", "fused"), ("cascade", "plain"), ("c4", "merge")])
def test_each_operation_gives_the_references_results(name, lowering):
    assert_is_the_references(name, through_tensorrt(exported_family(name), lowering, [FEEDS])[0])


@pytest.mark.slow
@pytest.mark.parametrize(("most", "rounds"), [(0, 1), (3, 1), (4, 2), (10, 4)])
def test_a_plain_engine_runs_the_mask_head_only_until_the_last_real_row(most, rounds):
    """The detections' counts are given from outside, and the loop's own result is laid open."""
    model = ir.load(exported_family("c4"))
    values = ir.convenience.create_value_mapping(model.graph)
    given = ir.val("given_counts", ir.DataType.INT32, ["batch"])
    for node, position in list(values["counts"].uses()):
        node.replace_input_with(position, given)
    model.graph.inputs.append(given)
    feeds = FEEDS | {"given_counts": np.int32([most // 2, most])}
    (expected,) = session(ir.to_proto(model).SerializeToString()).run(["masks"], feeds)

    lower(model, read_spec(exported_family("c4")), "plain")
    onnx.checker.check_model(ir.to_proto(model))
    assert "mask_pooled" not in ir.convenience.create_value_mapping(model.graph)
    loop = [node for node in model.graph if node.op_type == "Loop"][-1]
    model.graph.outputs.append(loop.outputs[0])
    *_, masks, by_block = session(ir.to_proto(model).SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(masks, expected, rtol=0, atol=1e-4)
    assert [bool(by_block[:, block].any()) for block in range(4)] == [block < rounds for block in range(4)]


@pytest.mark.slow
def test_plugins_and_int8_take_blocks_one_after_another_only_where_memory_asks_for_it(monkeypatch):
    def poolings():
        model = lowered(exported_family("c4"), "fused")
        assert "Loop" not in {node.op_type for node in model.graph}
        return sum(node.domain == DOMAIN and "mask_pooling" in node.op_type for node in model.graph)

    assert poolings() == 1
    monkeypatch.setattr(row_blocks, "blocks_for_memory", lambda *_: 2)
    assert poolings() == 4
    path = exported_family("c4")
    model = lower(ir.load(path), read_spec(path).model_copy(update={"precision": "int8"}), "plain")
    assert_is_the_references("c4", session(ir.to_proto(model).SerializeToString()).run(None, FEEDS))


def test_c4s_box_head_is_cut_into_blocks_and_an_fpns_is_not():
    box_pooling, mask_pooling = families.c4().spec.steps_of("roi_align")

    def rows(step, size, *shape):
        return block_rows(step.replace(spec=step.spec.replace(output_size=size)), *shape)

    assert rows(box_pooling, 14, 1000, 1024) == 167 and rows(box_pooling, 7, 1000, 256) == 1000
    assert rows(mask_pooling, 14, 100, 256) == 25
