"""A cascade with masks and keypoints, and a C4 detector, exported and held to the reference."""

import numpy as np
import pytest
import torch

from rpnkit.runtime import read_spec
from rpnkit.runtime.formats.bodies import serialize_for
from support import families
from support.cuda_provider import emulated_session
from support.models import exported_family, session

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["cascade", "c4"])
def test_each_target_gives_the_references_outputs(name, target):
    detector, path = getattr(families, name)(), exported_family(name)
    assert read_spec(path).steps == detector.spec.steps
    loaded = session(path) if target == "cpu" else emulated_session(serialize_for(path, "cuda"))
    for sizes in ([(64, 96), (50, 70), (64, 9)], [(8, 16)]):
        images, image_sizes = families.inputs(sizes)
        with torch.no_grad():
            expected = detector(images, image_sizes)
        assert expected[3].min() > 0
        outputs = loaded.run(None, {"images": images.numpy(), "image_sizes": image_sizes.numpy()})
        for output, found, wanted in zip(detector.spec.output_names, outputs, expected, strict=True):
            np.testing.assert_allclose(found, wanted.numpy(), rtol=0, atol=1e-3, err_msg=output, strict=True)
