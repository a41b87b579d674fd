"""GroupNorm of a large map with a flat region, as the padding makes."""

import numpy as np
import onnx_ir as ir
import torch

from rpnkit.export.group_norms import sum_group_norms_by_row
from rpnkit.export.tracing import trace
from support.models import session


def test_a_large_map_is_normalised_as_exactly_as_pytorch_does_it():
    norm = torch.nn.GroupNorm(2, 16).eval()
    maps = torch.randn(1, 16, 200, 336, generator=torch.Generator().manual_seed(0)) + 0.7
    maps[:, :, 170:] = 0.31
    with torch.no_grad():
        norm.weight.copy_(torch.linspace(0.5, 1.5, 16))
        model = trace(norm, [(torch.zeros(2, 16, 24, 32), (0, 2, 3))], ["maps"])
        expected = norm.double()(maps.double()).numpy()
    sum_group_norms_by_row(model)
    (actual,) = session(ir.to_proto(model).SerializeToString()).run(None, {"maps": maps.numpy()})
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)  # one sum over the group is off by 1e-4 or more
