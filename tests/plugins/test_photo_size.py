import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rpnkit.plugins.photo_size import fix_photo_size
from support import seeded
from support.models import session
from tests.runtime.specs import detector_spec, end_to_end_toy


@pytest.mark.parametrize("dialect", ["torchvision", "detectron2", "mmdetection"])
@pytest.mark.parametrize("size", [(41, 67), (333, 150)])
def test_the_fixed_graph_gives_the_same_bits_and_leaves_tensorrt_no_long_arithmetic(tmp_path, dialect, size):
    model = ir.load(end_to_end_toy(tmp_path / "toy.onnx", detector_spec(dialect, min_size=96, max_size=133)))
    model.graph.outputs.append(ir.convenience.create_value_mapping(model.graph)["images"])
    feeds = {"photos": np.stack([seeded.photo(*size, seed) for seed in range(2)])}
    expected = session(ir.to_proto(model).SerializeToString()).run(None, feeds)
    fix_photo_size(model, size)
    RemoveUnusedNodesPass()(model)
    np.testing.assert_equal(session(ir.to_proto(model).SerializeToString()).run(None, feeds), expected)
    constants = [node.attributes["value"].value.numpy() for node in model.graph if node.op_type == "Constant"]
    assert max(np.abs(array).max() for array in constants if array.dtype == np.int64) < 2**31
