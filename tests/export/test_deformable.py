import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx_ir.passes.common import InlinePass
from torch import nn
from torchvision.ops import deform_conv2d

from rpnkit import runtime
from rpnkit.export import to_onnx
from rpnkit.export.deformable import replace_deformable_convolutions
from rpnkit.export.precision import narrow_networks
from rpnkit.export.tracing import trace
from rpnkit.spec import DOMAIN
from support import field_models
from support.comparing import assert_match, from_runtime, portraits
from support.models import session
from support.tiny import predict
from tests.plugins.test_build import check_builds, rtx  # noqa: F401


class BothVersions(nn.Module):
    """v2 with every option uneven, and v1 with weights that are computed."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.geometry = {"stride": (2, 1), "padding": (1, 3), "dilation": (1, 2)}
        self.moves = nn.Conv2d(8, 3 * 4 * 6, (2, 3), **self.geometry)  # 4 groups of 6 taps
        self.v2, self.v1 = nn.Conv2d(8, 6, (2, 3), groups=2), nn.Conv2d(8, 6, 1)

    def forward(self, maps):
        offsets, mask = self.moves(maps).split([48, 24], 1)
        return (
            deform_conv2d(maps, 4 * offsets, self.v2.weight, self.v2.bias, **self.geometry, mask=mask.sigmoid()),
            deform_conv2d(maps, maps[:, :2], self.v1.weight * maps[0, 0, 0, 0]),
        )


@pytest.fixture(scope="module")
def traced():
    network = BothVersions()
    with torch.no_grad():
        model = trace(network, [(torch.zeros(2, 8, 9, 12), (0, 2, 3))], ["maps"])
    replace_deformable_convolutions(model)
    model.opset_imports[DOMAIN] = 1
    return network, model


# In half precision a coordinate near 600 would be a quarter of a cell out, which is an error of about 0.3 here.
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-4), ("fp16", 0.03)])
@pytest.mark.parametrize("shape", [(3, 8, 7, 5), (1, 8, 1, 600)])
def test_both_versions_give_torchvisions_values_at_any_size(traced, precision, tolerance, shape):
    network, model = traced[0], traced[1].clone()
    if precision == "fp16":
        narrow_networks(model)
    InlinePass()(model)
    maps = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    actual = session(ir.to_proto(model).SerializeToString()).run(None, {"maps": maps.numpy()})
    for ours, theirs in zip(actual, network(maps), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=0, atol=tolerance)


@pytest.mark.slow
def test_a_deformable_detector_gives_torchvisions_boxes(tmp_path):
    model, photos = field_models.deformable(), portraits()
    to_onnx(model, tmp_path / "model.onnx", target="cuda")
    with runtime.load(tmp_path / "model.onnx") as exported:
        assert_match([from_runtime(found) for found in exported.detect(photos)], predict(model, photos), pixels=0.05)


@pytest.mark.slow
def test_a_deformable_network_builds_in_tensorrt_in_half_precision(rtx, tmp_path):  # noqa: F811
    to_onnx(field_models.deformable(), tmp_path / "model.onnx", precision="fp16", proposals_only=True)
    check_builds(rtx, tmp_path / "model.onnx", tmp_path)
