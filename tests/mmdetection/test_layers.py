"""A stand-in exports, and gives what mmcv's own layer gives."""

from copy import deepcopy

import onnx_ir as ir
import torch
from mmcv.cnn import ConvAWS2d, GeneralizedAttention

from rpnkit.export.tracing import trace
from rpnkit.frameworks.mmdetection.layers import make_traceable
from support.models import session


@torch.no_grad()
def test_attention_by_position_and_adaptive_standardisation_export_at_any_size():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(ConvAWS2d(4, 16, 1), GeneralizedAttention(16, num_heads=2, attention_type="1111"))
    layers[1].gamma.fill_(1)
    make_traceable(stand_in := deepcopy(layers.eval()), first_stage=True)
    model = trace(stand_in, [(torch.zeros(2, 4, 14, 20), (0, 2, 3))], ["maps"])
    maps = torch.randn(1, 4, 9, 13)
    (actual,) = session(ir.to_proto(model).SerializeToString()).run(None, {"maps": maps.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), layers(maps), rtol=0, atol=1e-4)
