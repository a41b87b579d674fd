"""An end-to-end file in stock ONNX Runtime, beside detectron2's own predictor."""

import numpy as np
import pytest

from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from support import seeded
from support.models import session
from tests.detectron2.small import predictor, write_files

pytestmark = pytest.mark.usefixtures("cpu_bodies_only")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    config, weights = write_files(tmp_path_factory.mktemp("small"))
    path, no_masks = config.with_suffix(".onnx"), {"MODEL.MASK_ON": False}  # pasting 4K masks takes gigabytes
    original = predictor(config, weights, no_masks)
    to_onnx(load_source(config, weights), path, end_to_end=True)
    return session(path), original


@pytest.mark.parametrize("size", [(480, 640), (640, 427), (2400, 1080), (18, 24), (2160, 3840)])
def test_decoded_pixels_alone_give_detectron2s_boxes(models, size):
    (stock, original), photo = models, seeded.photo(*size)
    boxes, scores, labels, [count], _ = stock.run(None, {"photos": photo[None]})
    expected = original(photo[:, :, ::-1])["instances"]
    assert count > 0 and labels[0, :count].tolist() == expected.pred_classes.tolist()
    np.testing.assert_allclose(boxes[0, :count], expected.pred_boxes.tensor, rtol=0, atol=0.1)
    np.testing.assert_allclose(scores[0, :count], expected.scores, rtol=0, atol=1e-4)
